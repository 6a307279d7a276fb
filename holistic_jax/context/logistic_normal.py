"""Context as a Gaussian of an SMN's log ratios.

Unlike a Dirichlet it has a covariance between concepts, which all classes share.
Shapes: D draws, L concepts, C classes, M rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from holistic_jax.context.layer import ContextConfig, ContextData, Draws, Program, cast_to_float32
from holistic_jax.inference.em import EmResult
from holistic_jax.inference.logistic_normal import (
    LogisticNormals,
    build_log_ratio_basis,
    fit_logistic_normals,
)
lazy from holistic_jax.models import logistic_normal_context


class LogisticNormalDensity(NamedTuple):
    """A logistic normal for each class, averaged over posterior draws."""

    draws: LogisticNormals  # along a first axis; EM gives one

    def log_density(self, log_smns: Float[Array, "M L"]) -> Float[Array, "M C"]:
        """Return the log density of each row under each class."""
        log_densities = jax.lax.map(lambda draw: draw.log_density(log_smns), self.draws)
        return jax.nn.logsumexp(log_densities, 0, b=1 / len(log_densities))

    def get_prototypes(self) -> tuple[Float[np.ndarray, "C 1"], Float[np.ndarray, "C 1 L"]]:
        """Return the SMN at each class's mean, with weight 1."""
        prototypes = np.asarray(jax.nn.softmax(self.draws.means.mean(0)))
        return np.ones((len(prototypes), 1)), prototypes[:, None]

    def marginalise(self, concepts: Sequence[int]) -> LogisticNormalDensity:
        """Project onto the log ratios among `concepts`, which are linear in all the log ratios."""
        colouring = np.linalg.pinv(self.draws.whitening)[..., list(concepts)]
        colouring = colouring @ build_log_ratio_basis(len(concepts))
        factors = np.linalg.cholesky(colouring.mT @ colouring)
        return _build_density(self.draws.means[..., list(concepts)], factors)


def _build_density(means: Any, factors: Any) -> LogisticNormalDensity:
    return LogisticNormalDensity(jax.vmap(LogisticNormals.from_cholesky)(means, factors))


class LogisticNormalConfig(ContextConfig, frozen=True, tag="logistic-normal"):
    """A logistic normal for each class, with a shared covariance."""

    density = LogisticNormalDensity

    def fit(self, data: ContextData) -> EmResult[Any]:
        """Fit by EM. An image counts once, however many subsets it has."""
        basis = build_log_ratio_basis(data.log_smns.shape[2])
        members, ratios = data.included_targets.astype(float), (data.log_smns @ basis).astype(float)
        counts = members.sum(0)
        means = members.T @ ratios.mean(1) / np.maximum(counts, 1)[:, None]
        rows = ratios * np.sqrt(members.sum(1) / ratios.shape[1])[:, None, None]
        rows = rows.reshape(-1, basis.shape[1])
        scatter = rows.T @ rows - (means.T * counts) @ means
        directions = basis if data.classes_are_concepts else np.zeros_like(means)
        statistics = cast_to_float32(counts, means, scatter, directions)
        fit: EmResult[Any] = jax.device_get(fit_logistic_normals(*statistics))
        draws = jax.tree.map(lambda leaf: leaf[None], fit.params)
        return fit._replace(params=LogisticNormalDensity(draws))

    def build_program(self, data: ContextData) -> Program:
        """Return `logistic_normal_context`."""
        return Program(logistic_normal_context)

    def get_initial_values(self, data: ContextData) -> Draws:
        """Return the class means of the centred log SMNs."""
        members = data.included_targets
        centred = data.log_smns.mean(1) - data.log_smns.mean((1, 2))[:, None]
        return {"means": members.T @ centred / np.maximum(members.sum(0), 1)[:, None]}

    def build_density(self, draws: Draws, data: ContextData) -> LogisticNormalDensity:
        """Build the density from the drawn means and Cholesky factors."""
        return _build_density(jnp.asarray(draws["means"]), jnp.asarray(draws["factor"]))

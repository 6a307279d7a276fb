"""The papers' context: a Dirichlet mixture over SMNs for each class (HCM Eq. 5).

Under validation every Dirichlet is shrunk towards a tied model, in which all classes have the same
shape and context reproduces the appearance layer. Shapes: n images, L concepts, C classes,
K components, M rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from msgspec import Meta
lazy from scipy.special import log_softmax

from holistic_jax.config import Fraction
from holistic_jax.context.layer import (
    MIN_VALIDATION_CLASS_SIZE,
    ContextConfig,
    ContextData,
    Draws,
    Fitter,
    Program,
)
from holistic_jax.inference.arrays import compute_padded_size, pad_rows
from holistic_jax.inference.compilation import compile_function
from holistic_jax.inference.dirichlet import (
    Dirichlets,
    compute_log_power_jacobian,
    dirichlet_log_density,
    fit_dirichlets,
    initialise_dirichlets,
)
from holistic_jax.inference.em import EmResult
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.progress import track_progress
from holistic_jax.pytrees import stack_trees
lazy from holistic_jax.models import dirichlet_context

# The maximum number of SMNs per class, and GEM's limits, for maximum-likelihood and MAP fits.
ML_MAX_ROWS, ML_ITERATIONS, ML_TOLERANCE = 80_000, 40, 1e-3
MAP_MAX_ROWS, MAP_ITERATIONS, MAP_TOLERANCE = 512, 10, 1e-2
TIED_PRIOR_ROWS = 1e8  # so many that the data have no effect


@dataclass(frozen=True)
class DirichletParameters:
    """Tuned constants of the validated Dirichlet context.

    The `contexts` benchmark measures their effect; no record says which benchmark set them.
    """

    softening: float = 0.3  # the default power of SMNs, since a Dirichlet fits peaked ones poorly
    powers: tuple[float, ...] = 1.0, 0.55, 0.3, 0.15  # the candidates when `softening` is 0
    # Each candidate's number of components, and the tied model's pseudo-observations in each.
    sizes: tuple[tuple[int, float], ...] = (1, 60.0), (2, 30.0), (4, 10.0)


DIRICHLET = DirichletParameters()


class DirichletDensity(NamedTuple):
    """A Dirichlet mixture for each class."""

    log_weights: Float[Array | np.ndarray, "C K"]
    alpha: Float[Array | np.ndarray, "C K L"]

    def log_density(self, log_smns: Float[Array, "M L"]) -> Float[Array, "M C"]:
        """Return the log density of each row under each class."""
        densities: Array = dirichlet_log_density(Dirichlets._make(self), log_smns)
        return densities

    def get_prototypes(self) -> tuple[Float[np.ndarray, "C K"], Float[np.ndarray, "C K L"]]:
        """Return the weight and the mean of each component."""
        return np.exp(self.log_weights), np.asarray(self.alpha / self.alpha.sum(2, keepdims=True))

    def marginalise(self, concepts: Sequence[int]) -> DirichletDensity:
        """Select entries of α: those of a Dirichlet, divided by their sum, are Dirichlet."""
        return self._replace(alpha=self.alpha[..., list(concepts)])


class DirichletConfig(ContextConfig, frozen=True, tag="dirichlet"):
    """A Dirichlet mixture for each class."""

    dirichlets: Annotated[int, Meta(ge=0, le=512)] = 0  # 0 selects their number by validation
    validate: bool = True  # else it is fitted as in the papers, and left uncalibrated
    softening: Fraction = DIRICHLET.softening  # 0 selects the power by likelihood

    density = DirichletDensity

    @property
    def is_validated(self) -> bool:
        """Whether validation is requested, or needed to select `dirichlets`."""
        return self.validate or not self.dirichlets

    def select_softening(self, data: ContextData) -> float:
        """Return `softening` or, if it is 0, the power of maximum likelihood."""
        return self.softening or max(DIRICHLET.powers, key=partial(_score_softening, data))

    def fit(self, data: ContextData, iterations: int = ML_ITERATIONS) -> EmResult[Any]:
        """Fit by maximum likelihood, as in the papers."""
        key, n_components = jax.random.key(data.seed), self.dirichlets or 1

        def fit_class(_: int, rows: np.ndarray, weights: np.ndarray) -> Any:
            return _fit_without_prior(key, rows, weights, n_components, iterations)

        return _fit_classes(fit_class, data, 1024, ML_MAX_ROWS, n_components)

    def list_candidates(self, data: ContextData) -> list[Fitter]:
        """List the tied model, then ever larger mixtures that are shrunk towards it."""
        sizes = [(self.dirichlets or count, prior_rows) for count, prior_rows in DIRICHLET.sizes]
        fit = partial(_fit_shrunk_mixtures, capacity=sizes[-1][0])
        return [partial(fit, *size) for size in [(1, TIED_PRIOR_ROWS), *sizes]]

    def build_program(self, data: ContextData) -> Program:
        """Bind `dirichlet_context` to the number of components and the softening."""
        n_components = self.dirichlets or 1
        return Program(dirichlet_context, n_components=n_components, softening=data.softening)

    def get_initial_values(self, data: ContextData) -> Draws:
        """Return GEM's initial values: moment estimates from k-means clusters."""
        log_alpha = np.log(self.fit(data, iterations=0).params.alpha.clip(0.05, 1000))
        if log_alpha.shape[1] == 1:
            return {"log_alpha": log_alpha[:, 0]}
        return {"log_alpha": log_alpha, "profiles": log_alpha.mean(1)}

    def build_density(self, draws: Draws, data: ContextData) -> DirichletDensity:
        """Average the drawn mixtures into one mixture of all their components."""
        alpha = jnp.exp(draws["log_alpha"]).swapaxes(0, 1)
        alpha = alpha.reshape(len(alpha), -1, alpha.shape[-1])
        beta = draws.get("beta", jnp.ones((alpha.shape[1], len(alpha)), alpha.dtype))
        log_weights = jnp.log(beta / len(beta)).swapaxes(0, 1).reshape(len(alpha), -1)
        return DirichletDensity(log_weights, alpha)


def _score_softening(data: ContextData, power: float) -> float:
    """Return the SMNs' log likelihood under one Dirichlet per class of their softened form."""
    softened = data._replace(log_smns=log_softmax(power * data.log_smns, -1))
    density = _fit_shrunk_mixtures(1, 1.0, softened, DIRICHLET.sizes[-1][0]).params
    step = 1 + len(data.targets) // 5000
    before, after = data.log_smns[::step, 0], softened.log_smns[::step, 0]
    jacobians = compute_log_power_jacobian(jnp.asarray(before), jnp.asarray(after), power)
    return float(jnp.sum((density.log_density(after) + jacobians[:, None]) * data.targets[::step]))


def _fit_shrunk_mixtures(
    n_components: int, prior_rows: float, data: ContextData, capacity: int
) -> EmResult[Any]:
    """Fit MAP mixtures, padded to `capacity` components so that all sizes share compiled code."""
    compute_prior = compute_tied_means if data.classes_are_concepts else _compute_class_means
    priors = compute_prior(data.log_smns.mean(1), data.included_targets)
    is_large = data.targets.sum(0) >= MIN_VALIDATION_CLASS_SIZE

    def fit_class(index: int, rows: np.ndarray, weights: np.ndarray) -> Any:
        count, strength = (n_components, prior_rows) if is_large[index] else (1, TIED_PRIOR_ROWS)
        is_used = np.arange(capacity) < count
        weights = weights / data.log_smns.shape[1]
        return _fit_with_prior(rows, weights, priors[index], is_used, strength)

    return _fit_classes(fit_class, data, 128, MAP_MAX_ROWS, n_components)


def _fit_classes(
    fit_class: Callable[[int, np.ndarray, np.ndarray], EmResult[Dirichlets]],
    data: ContextData,
    min_rows: int,
    max_rows: int,
    n_components: int,
) -> EmResult[Any]:
    """Call `fit_class` on each class's SMNs and weights, shuffled and padded to one length."""
    n_subsets, n_classes = data.log_smns.shape[1], data.targets.shape[1]
    length = compute_padded_size(int(data.targets.sum(0).max()) * n_subsets, min_rows)
    length = min(max_rows, length)

    def sample_and_fit(index: int) -> Any:
        members = np.flatnonzero(data.targets[:, index])
        sample = np.random.default_rng(data.seed).permutation(len(members) * n_subsets)[:length]
        images = members[sample // n_subsets]
        rows, _ = pad_rows(data.log_smns[images, sample % n_subsets], length)
        # A class with no included image is determined by its prior.
        weights, _ = pad_rows(np.maximum(data.included[images], 1e-6), length)
        return jax.device_get(fit_class(index, rows, weights))

    fits = map_in_threads(sample_and_fit, range(n_classes))
    result: EmResult[Any] = stack_trees(track_progress(fits, "Classes", n_classes))
    log_weights, alpha = (leaf[:, :n_components] for leaf in result.params)
    return result._replace(params=DirichletDensity(log_weights, alpha))


@partial(compile_function, static_argnames="n_components")
def _fit_without_prior(
    key: PRNGKeyArray, rows: Float[Array, "M L"], weights: Array, n_components: int, iterations: int
) -> Any:
    start = initialise_dirichlets(key, rows, weights, n_components)
    return fit_dirichlets(start, rows, weights, iterations, ML_TOLERANCE)


@compile_function
def _fit_with_prior(
    rows: Float[Array, "M L"], weights: Array, prior: Array, is_used: Array, prior_rows: float
) -> Any:
    # Each component starts halfway between the tied model and one included SMN.
    seeds = rows[jnp.resize(jnp.argsort(-weights), is_used.shape)]
    concentration = (len(prior) - 1) / (-2 * jax.nn.logsumexp(prior))
    alpha = concentration * jax.nn.softmax((seeds + prior) / 2) + 0.5
    start = Dirichlets(jnp.log(is_used / is_used.sum(dtype=rows.dtype)), alpha)
    fit = partial(fit_dirichlets, prior=prior, prior_rows=prior_rows)
    return fit(start, rows, weights, MAP_ITERATIONS, MAP_TOLERANCE)


def compute_tied_means(
    log_smns: Float[np.ndarray, "n L"], targets: Bool[np.ndarray, "n L"] | Float[np.ndarray, "n L"]
) -> Float[np.ndarray, "L L"]:
    """Compute mean log SMNs with one value on the diagonal and one value off it."""
    n_concepts = targets.shape[1]
    diagonal = np.sum(log_smns * targets, dtype=float) / targets.sum(dtype=float)
    row_sum = np.average(log_smns.sum(1), weights=targets.sum(1))
    # Even if the held-out scores are uninformative, a class expects more of its own concept.
    off_diagonal = min((row_sum - diagonal) / (n_concepts - 1), diagonal - 0.1)
    return equalise_dispersion(np.where(np.eye(n_concepts), diagonal, off_diagonal))


def _compute_class_means(log_smns: np.ndarray, targets: np.ndarray) -> Float[np.ndarray, "C L"]:
    """Compute mean log SMNs with each class's centre and the average dispersion."""
    weights = (targets + 1e-9) / (targets + 1e-9).sum(0)
    return equalise_dispersion(weights.T @ log_smns)


def equalise_dispersion(mean_logs: Float[np.ndarray, "C L"]) -> Float[np.ndarray, "C L"]:
    """Give every row the mean of −log Σ exp(mean log), which sets a Dirichlet's dispersion."""
    centres = log_softmax(mean_logs, -1)
    return np.asarray(centres - max(np.mean(centres - mean_logs), 0.02), np.float32)

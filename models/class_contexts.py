"""The built-in context models as programs over all classes, and a transform for custom ones.

A context program takes `(log_smns, y, n_classes)`. Its latent sites are global, and its site `smn`
observes the rows. Shapes: N SMNs, L concepts, C classes, K components.
"""

# mypy: allow-subclassing-any

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int

from holistic_jax.inference import Dirichlets
from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.dirichlet import compute_log_joint, compute_log_power_jacobian
from holistic_jax.inference.logistic_normal import build_log_ratio_basis
from holistic_jax.models.distributions import build_dirichlet

_PROBABILITIES = dist.constraints.independent(dist.constraints.unit_interval, 1)


def dirichlet_context(
    log_smns: Float[Array, "N L"],
    y: Int[Array, " N"],
    n_classes: int,
    n_components: int = 1,
    softening: float = 1.0,
) -> None:
    """Run HCM Eq. 5 for every class: k_n ~ β[y_n];  softened π_n ~ Dir(α[y_n, k_n]).

    Parameters
    ----------
    log_smns : array of shape (N, L)
        Smoothed log SMNs.
    y : int array of shape (N,)
        Each row's class index.
    n_classes : int
        Number of classes, C.
    n_components : int, default=1
        Components per class, K.
    softening : float, default=1.0
        The exponent applied to each SMN before renormalising. The density includes the Jacobian.
    """
    n_concepts = log_smns.shape[1]
    shape = n_classes, n_components, n_concepts
    if n_components == 1:
        beta = jnp.ones((n_classes, 1))
        log_alpha = _sample_class_profiles("log_alpha", n_classes, n_concepts)
    else:
        profiles = _sample_class_profiles("profiles", n_classes, n_concepts)
        component_std = numpyro.sample("variety", dist.LogNormal(-1, 1))
        with numpyro.plate("class", n_classes):
            beta = numpyro.sample("beta", build_dirichlet(jnp.ones(n_components)))
            prior = dist.Normal(jnp.broadcast_to(profiles[:, None], shape), component_std)
            log_alpha = numpyro.sample("log_alpha", prior.to_event(2))
    mixtures = Dirichlets(jnp.log(beta), jnp.exp(log_alpha).reshape(shape))
    likelihood = _ClassConditionalDirichlet(mixtures, y, softening)
    with numpyro.plate("smns", len(y)):
        numpyro.sample("smn", likelihood, obs=jnp.exp(log_smns))


def logistic_normal_context(
    log_smns: Float[Array, "N L"], y: Int[Array, " N"], n_classes: int
) -> None:
    """Run the program log-ratios(π_n) ~ N(means[y_n], Σ), with Σ shared by the classes.

    Parameters
    ----------
    log_smns : array of shape (N, L)
        Smoothed log SMNs.
    y : int array of shape (N,)
        Each row's class index.
    n_classes : int
        Number of classes, C.
    """
    n_ratios = log_smns.shape[1] - 1
    means = _sample_class_profiles("means", n_classes, n_ratios + 1)
    log_scale_mean = numpyro.sample("size", dist.Normal(0, 2))
    scale_prior = dist.LogNormal(log_scale_mean, 0.5).expand([n_ratios]).to_event(1)
    scales = numpyro.sample("scales", scale_prior)
    prior = dist.Normal(0, n_ratios**-0.5).expand([n_ratios, n_ratios]).to_event(2)
    couplings = jnp.tril(numpyro.sample("couplings", prior), -1)
    factor = numpyro.deterministic("factor", (couplings + jnp.eye(n_ratios)) * scales)
    centres = matmul(means, build_log_ratio_basis(n_ratios + 1))
    with numpyro.plate("smns", len(y)):
        ratios = dist.MultivariateNormal(centres[y], scale_tril=factor)
        smns = dist.TransformedDistribution(ratios, LogRatiosToSimplex())
        numpyro.sample("smn", smns, obs=jnp.exp(log_smns))


def _sample_class_profiles(name: str, n_classes: int, n_concepts: int) -> Any:
    """Declare a (C, L) site centred on a shared base plus a bonus for each class's own concept.

    The standard deviation is latent too, so a class with few images shrinks towards the others.
    """
    tied_means = numpyro.sample("base", dist.Normal(0, 5).expand([n_concepts]).to_event(1))
    if n_classes == n_concepts:
        tied_means += numpyro.sample("bonus", dist.Normal(0, 10)) * jnp.eye(n_classes)
    class_std = numpyro.sample("spread", dist.LogNormal(-1, 1))
    with numpyro.plate("class", n_classes):
        return numpyro.sample(name, dist.Normal(tied_means, class_std).to_event(1))


class LogRatiosToSimplex(dist.transforms.ParameterFreeTransform):
    """The bijection from L − 1 isometric log ratios to L probabilities.

    It takes no parameters, and is accurate for very small probabilities.
    """

    domain = dist.constraints.real_vector
    codomain = _PROBABILITIES

    def __call__(self, x: Array) -> Array:
        """Map log ratios to probabilities.

        Parameters
        ----------
        x : array of shape (..., L-1)
            Log ratios.

        Returns
        -------
        y : array of shape (..., L)
        """
        return jax.nn.softmax(matmul(x, build_log_ratio_basis(x.shape[-1] + 1).T))

    def _inverse(self, y: Array) -> Array:
        return matmul(jnp.log(y), build_log_ratio_basis(y.shape[-1]))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        """Compute the log absolute determinant of the Jacobian.

        Parameters
        ----------
        x : array of shape (..., L-1)
            Log ratios.
        y : array of shape (..., L)
            The corresponding probabilities.
        intermediates : object, default=None
            Unused; part of NumPyro's interface.

        Returns
        -------
        log_determinant : array of shape (...)
        """
        return jnp.log(y).sum(-1) + float(np.log(y.shape[-1]) / 2)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Compute the shape of the probabilities.

        Parameters
        ----------
        shape : tuple of int
            (..., L-1), the shape of the log ratios.

        Returns
        -------
        shape : tuple of int
            (..., L).
        """
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Compute the shape of the log ratios.

        Parameters
        ----------
        shape : tuple of int
            (..., L), the shape of the probabilities.

        Returns
        -------
        shape : tuple of int
            (..., L-1).
        """
        return (*shape[:-1], shape[-1] - 1)


class _ClassConditionalDirichlet(dist.Distribution):
    """The mixture of each row's class. `MixtureSameFamily` would recompute ln B(α) per row."""

    support = _PROBABILITIES
    pytree_data_fields = ("mixtures", "y", "power")

    def __init__(self, mixtures: Dirichlets, y: Int[Array, " N"], power: float) -> None:
        self.mixtures, self.y, self.power = mixtures, jnp.asarray(y), power
        super().__init__(self.y.shape, mixtures.alpha.shape[-1:])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        (log_weights, alpha), keys = self.mixtures, jax.random.split(key)
        shape = (*sample_shape, *self.batch_shape)
        k = jax.random.categorical(keys[0], log_weights[self.y], shape=shape)
        return jax.nn.softmax(jax.random.loggamma(keys[1], alpha[self.y, k]) / self.power)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        log_p = jnp.log(value)
        softened = jax.nn.log_softmax(self.power * log_p)
        log_joint = compute_log_joint(self.mixtures, softened)[jnp.arange(len(self.y)), self.y]
        log_jacobian = compute_log_power_jacobian(log_p, softened, self.power)
        return jax.nn.logsumexp(log_joint, 1) + log_jacobian

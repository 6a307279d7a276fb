"""Mixtures, proportions and word counts as NumPyro distributions.

Shapes: K components, D dimensions, L concepts or topics, V words.
"""

# mypy: allow-subclassing-any

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float

from holistic_jax.inference.semantic import TINY


def build_gaussian_mixture(log_weights: ArrayLike, means: ArrayLike, variances: ArrayLike) -> Any:
    """Build the distribution of Eq. 4 from the fields of `Gaussians`.

    Parameters
    ----------
    log_weights : array-like of shape (..., K)
        Log mixture weights.
    means : array-like of shape (..., K, D)
        Component means.
    variances : array-like of shape (..., K, D)
        Diagonal covariances.

    Returns
    -------
    mixture : numpyro.distributions.Distribution
        With event shape (D,).
    """
    gaussians = dist.Normal(jnp.asarray(means), jnp.sqrt(variances)).to_event(1)
    return dist.MixtureSameFamily(dist.Categorical(jax.nn.softmax(log_weights)), gaussians)


def build_dirichlet_mixture(log_weights: ArrayLike, alpha: ArrayLike) -> Any:
    """Build the distribution of Eq. 5 from the fields of `Dirichlets`.

    Parameters
    ----------
    log_weights : array-like of shape (..., K)
        Log mixture weights.
    alpha : array-like of shape (..., K, L)
        Positive concentrations.

    Returns
    -------
    mixture : numpyro.distributions.Distribution
        With event shape (L,).
    """
    weights = dist.Categorical(jax.nn.softmax(log_weights))
    return dist.MixtureSameFamily(weights, build_dirichlet(alpha), validate_args=False)


def build_dirichlet(alpha: ArrayLike) -> Any:
    """Build a Dirichlet without validation, which rejects long vectors for float32 rounding.

    Parameters
    ----------
    alpha : array-like of shape (..., L)
        Positive concentrations.

    Returns
    -------
    dirichlet : numpyro.distributions.Dirichlet
    """
    return dist.Dirichlet(jnp.asarray(alpha), validate_args=False)


class Masses(dist.Distribution):
    """Positive vectors whose normalised values follow `proportions`, with a Gamma(n, n) sum.

    The sum does not affect the proportions. After n observations it leaves the entries nearly
    independent, so a mean-field guide fits them far better than stick-breaking coordinates.

    Parameters
    ----------
    proportions : numpyro.distributions.Distribution
        A distribution on the simplex, with event shape (L,).
    n : array of the batch shape
        The concentration and rate of the sum.
    """

    support = dist.constraints.independent(dist.constraints.positive, 1)
    pytree_data_fields = ("proportions", "total")

    def __init__(self, proportions: Any, n: Float[Array, " *N"]) -> None:
        batch_shape = jnp.broadcast_shapes(proportions.batch_shape, jnp.shape(n))
        self.proportions = proportions.expand(batch_shape)
        self.total = dist.Gamma(n, n).expand(batch_shape)
        super().__init__(batch_shape, proportions.event_shape)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Sample proportions, and scale them by a sampled sum.

        Parameters
        ----------
        key : object
            The source of randomness.
        sample_shape : tuple of int, default=()
            Leading shape of the independent samples.

        Returns
        -------
        masses : array of shape sample_shape + batch_shape + (L,)
        """
        keys = jax.random.split(key)
        total = self.total.sample(keys[0], sample_shape)
        return jnp.asarray(self.proportions.sample(keys[1], sample_shape) * total[..., None])

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Compute the log density, including the Jacobian of the normalisation.

        Parameters
        ----------
        value : array of shape (..., L)
            Positive masses.
        intermediates : object, default=None
            Unused; part of NumPyro's interface.

        Returns
        -------
        log_density : array of shape (...)
        """
        total = value.sum(-1)
        densities = self.proportions.log_prob(value / total[..., None]) + self.total.log_prob(total)
        return jnp.asarray(densities - (value.shape[-1] - 1) * jnp.log(total))


class WordCounts(dist.Distribution):
    """A multinomial whose density omits the multinomial coefficient, which is constant.

    Parameters
    ----------
    probs : array of shape (..., V)
        Word probabilities.
    total : array of the batch shape
        Number of words.
    """

    support = dist.constraints.independent(dist.constraints.nonnegative, 1)
    pytree_data_fields = ("probs", "total")

    def __init__(self, probs: Float[Array, "*N V"], total: Float[Array, " *N"]) -> None:
        self.probs, self.total = probs, total
        super().__init__(probs.shape[:-1], probs.shape[-1:])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Sample word counts from the multinomial.

        Parameters
        ----------
        key : object
            The source of randomness.
        sample_shape : tuple of int, default=()
            Leading shape of the independent samples.

        Returns
        -------
        counts : int array of shape sample_shape + batch_shape + (V,)
        """
        shape = (*sample_shape, *self.batch_shape)
        return jnp.asarray(jax.random.multinomial(key, self.total, self.probs, shape=shape), int)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        """Compute the log probability of the words in any one order.

        Parameters
        ----------
        value : array of shape (..., V)
            Word counts.
        intermediates : object, default=None
            Unused; part of NumPyro's interface.

        Returns
        -------
        log_probability : array of shape (...)
        """
        return jnp.sum(value * jnp.log(jnp.maximum(self.probs, TINY)), -1)

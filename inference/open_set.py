"""The open-set mixture: components that belong to the user's classes, and free ones.

p(x, k) ∝ w_k · N(x | μ_k, I) · exp(e), where e is the row's evidence for the user's classes if
component k is fixed to one of them, and 0 if it is free. Shapes: N rows, D dimensions,
K components.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.compilation import compile_function
from holistic_jax.inference.em import EmResult, run_em
from holistic_jax.inference.kmeans import score_centres


class OpenSetMixture(NamedTuple):
    """A mixture of unit-variance Gaussians, some of which are fixed to known classes.

    Attributes
    ----------
    log_weights : array of shape (K,)
        The log proportions. A component at −inf stays empty.
    means : array of shape (K, D)
    is_free : bool array of shape (K,)
        Whether each component belongs to no known class.
    """

    log_weights: Float[Array | np.ndarray, " K"]
    means: Float[Array | np.ndarray, "K D"]
    is_free: Bool[Array | np.ndarray, " K"]

    def compute_log_joint(self, x: Array, evidence: ArrayLike = 0.0) -> Float[Array, "... K"]:
        """Compute log p(x, k), less log N(x | 0, I).

        Parameters
        ----------
        x : array of shape (..., D)
            The rows to score.
        evidence : array of shape (...), default=0
            Each row's log odds of belonging to a known class, from any other source.

        Returns
        -------
        log_joint : array of shape (..., K)
        """
        scores = score_centres(jnp.asarray(self.means), x) + self.log_weights
        return scores + jnp.where(self.is_free, 0, jnp.expand_dims(evidence, -1))


@compile_function
def fit_open_set(
    start: OpenSetMixture,
    x: Float[Array, "N D"],
    evidence: Float[Array, " N"],
    weights: Float[Array, " N"],
    max_iter: int = 100,
    tol: float = 1e-4,
) -> EmResult[OpenSetMixture]:
    """Fit by MAP EM, with uniform proportions and standard normal means as the prior.

    Parameters
    ----------
    start : OpenSetMixture
        The initial parameters. `is_free` does not change.
    x : array of shape (N, D)
        The rows to cluster.
    evidence : array of shape (N,)
        Each row's log odds of belonging to a known class, from any other source.
    weights : array of shape (N,)
        The count of each row; 0 for padding.
    max_iter : int, default=100
        Maximum number of iterations.
    tol : float, default=1e-4
        Stop when the objective changes by less than this.

    Returns
    -------
    result : EmResult
        Its objective is the log posterior density per row, up to a constant.
    """

    def run_e_step(mixture: OpenSetMixture) -> tuple[Array, Array]:
        log_joint = mixture.compute_log_joint(x, evidence)
        total = jnp.sum(weights * jax.nn.logsumexp(log_joint, 1)) - jnp.sum(mixture.means**2) / 2
        return weights[:, None] * jax.nn.softmax(log_joint), total / weights.sum()

    def run_m_step(mixture: OpenSetMixture, responsibilities: Array) -> OpenSetMixture:
        return OpenSetMixture._make(estimate_open_set(x, responsibilities, mixture.is_free))

    return run_em(start, run_e_step, run_m_step, max_iter, tol)


@compile_function
def estimate_open_set(
    x: Float[Array, "N D"], responsibilities: Float[Array, "N K"], is_free: Bool[ArrayLike, " K"]
) -> OpenSetMixture:
    """Run the M step of `fit_open_set`, which also initialises it from any clustering.

    Parameters
    ----------
    x : array of shape (N, D)
        The rows to cluster.
    responsibilities : array of shape (N, K)
        Each row's weight in each component.
    is_free : bool array of shape (K,)
        Whether each component belongs to no known class.

    Returns
    -------
    mixture : OpenSetMixture
    """
    counts = responsibilities.sum(0)
    means = matmul(responsibilities.T, x) / (counts[:, None] + 1)
    return OpenSetMixture(jnp.log(counts / counts.sum()), means, jnp.asarray(is_free))

"""Diagonal Gaussian mixtures: the appearance model of a concept (HCM Eq. 4).

Shapes: N rows, D dimensions, K components, L concepts. These functions need standardised rows and
a large variance floor, or the expanded square x² − 2xμ + μ² cancels in float32.
`mixed_precision_gaussian` needs no such floor.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from holistic_jax.inference.arrays import log_sum_exp, map_blocks, matmul, replace_jvp, sum_blocks
from holistic_jax.inference.em import (
    EmResult,
    SufficientStatistics,
    compute_mixture_statistics,
    normalise_statistics,
    run_em,
)
from holistic_jax.inference.kmeans import fit_kmeans


class Gaussians(NamedTuple):
    """A diagonal Gaussian mixture, or one for each concept along a leading axis.

    Attributes
    ----------
    log_weights : array of shape (K,) or (L, K)
        log w. Unused components have −inf.
    means : array of shape (K, D) or (L, K, D)
        μ.
    variances : array of shape (K, D) or (L, K, D)
        s, the diagonal of each covariance.
    """

    log_weights: Float[Array, "*L K"]
    means: Float[Array, "*L K D"]
    variances: Float[Array, "*L K D"]


def compute_moments(x: Float[Array, "N D"]) -> Float[Array, "N 2*D"]:
    """Compute the sufficient statistics T(x) = [x, x²].

    Parameters
    ----------
    x : array of shape (N, D)
        Standardised rows.

    Returns
    -------
    moments : array of shape (N, 2*D)
    """
    return jnp.concatenate([x, x * x], -1)


def compute_linear_form(
    mixture: Gaussians,
) -> tuple[Float[Array, "*L 2*D K"], Float[Array, "*L K"]]:
    """Compute W and b such that log N(x; μ_k, s_k) = T(x) @ W + b.

    Parameters
    ----------
    mixture : Gaussians
        One mixture, or mixtures stacked along a leading axis.

    Returns
    -------
    slopes : array of shape (..., 2*D, K)
        W.
    offsets : array of shape (..., K)
        b, which excludes the mixture weights.
    """
    _, means, variances = mixture
    slopes = jnp.concatenate([means / variances, -0.5 / variances], -1)
    offsets = -0.5 * jnp.sum(jnp.log(2 * jnp.pi * variances) + means**2 / variances, -1)
    return jnp.swapaxes(slopes, -1, -2), offsets


def compute_log_joint(mixture: Gaussians, x: Float[Array, "N D"]) -> Float[Array, "N K"]:
    """Compute log w_k + log N(x_n; μ_k, s_k).

    Parameters
    ----------
    mixture : Gaussians
        One mixture.
    x : array of shape (N, D)
        Standardised rows.

    Returns
    -------
    log_joint : array of shape (N, K)
    """
    slopes, offsets = compute_linear_form(mixture)
    return matmul(compute_moments(x), slopes) + (offsets + mixture.log_weights)


@jax.jit
def concept_log_densities(
    concepts: Gaussians, x: Float[Array, "N D"], valid: Bool[Array, " N"] | None = None
) -> Float[Array, "N L"]:
    """Compute the patch scores A[n, i] = log p(x_n | concept i).

    Parameters
    ----------
    concepts : Gaussians
        L mixtures, stacked along the leading axis.
    x : array of shape (N, D)
        Standardised rows.
    valid : bool array of shape (N,), default=None
        Mask of the rows to score. The others get zeros. None scores all.

    Returns
    -------
    A : array of shape (N, L)
    """
    slopes, offsets = compute_linear_form(concepts)
    forms = slopes, offsets + concepts.log_weights

    def score_rows(forms: tuple[Array, Array], x: Array, valid: Array | None = None) -> Array:
        t = compute_moments(x)
        scores: Array = jax.lax.map(lambda form: log_sum_exp(matmul(t, form[0]) + form[1]), forms)
        return scores.T if valid is None else jnp.where(valid[:, None], scores.T, 0)

    def score_blocks(forms: tuple[Array, Array], x: Array, valid: Array | None) -> Array:
        return map_blocks(lambda block: score_rows(forms, block), x, valid)

    return replace_jvp(score_rows, score_blocks)(forms, x, valid)


@jax.jit
def compute_gaussian_log_density(mixture: Gaussians, x: Float[Array, "N D"]) -> Float[Array, " N"]:
    """Compute log Σ_k w_k N(x_n; μ_k, s_k).

    Parameters
    ----------
    mixture : Gaussians
        One mixture.
    x : array of shape (N, D)
        Standardised rows.

    Returns
    -------
    log_density : array of shape (N,)
    """
    densities: Array = concept_log_densities(jax.tree.map(lambda a: a[None], mixture), x)
    return densities[:, 0]


def compute_gaussian_statistics(
    mixture: Gaussians,
    x: Float[Array, "N D"],
    weights: Float[Array, " N"],
    spread: Float[Array, "N D"] | None = None,
    virtual_samples: float | Array = 1.0,
    block: int | None = None,
) -> SufficientStatistics:
    """Run the E step of EM or of hierarchical EM.

    Parameters
    ----------
    mixture : Gaussians
        One mixture.
    x : array of shape (N, D)
        Standardised rows.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    spread : array of shape (N, D), default=None
        The variances of the rows, for hierarchical EM: row n is then the Gaussian N(x_n, spread_n).
    virtual_samples : float or array, default=1.0
        In hierarchical EM, the number of points that a row represents, all assigned to one
        component.
    block : int, default=None
        Rows per block. None uses `arrays.get_block_size()`.

    Returns
    -------
    stats : SufficientStatistics
        Each component's Σ r and Σ r·[x, x²], with the log likelihood.
    """
    slopes, offsets = compute_linear_form(mixture)
    slopes, offsets = virtual_samples * slopes, virtual_samples * offsets + mixture.log_weights

    def process_block(rows: tuple[Array, Array | None], weights: Array) -> SufficientStatistics:
        x, spread = rows
        t = compute_moments(x) if spread is None else jnp.concatenate([x, x * x + spread], 1)
        return compute_mixture_statistics(matmul(t, slopes) + offsets, t, weights)

    return sum_blocks(process_block, (x, spread), weights, block)


def update_gaussians(
    old: Gaussians, stats: SufficientStatistics, floor: float | Array
) -> Gaussians:
    """Run the M step. Clipping the variances is the exact constrained maximum.

    Parameters
    ----------
    old : Gaussians
        The current parameters. An inactive component keeps its mean and variance.
    stats : SufficientStatistics
        The result of the E step.
    floor : float or array
        Minimum variance.

    Returns
    -------
    mixture : Gaussians
    """
    log_weights, average, is_active = normalise_statistics(stats)
    means, squares = jnp.split(average, 2, axis=1)
    variances = jnp.maximum(squares - means**2, floor)
    means = jnp.where(is_active, means, old.means)
    return Gaussians(log_weights, means, jnp.where(is_active, variances, old.variances))


@partial(jax.jit, static_argnames="n_components")
def initialise_gaussians(
    key: PRNGKeyArray,
    x: Float[Array, "N D"],
    weights: Float[Array, " N"],
    n_components: int,
    floor: float | Array,
) -> Gaussians:
    """Initialise a mixture with k-means centres, equal weights and the pooled variance.

    Parameters
    ----------
    key : PRNG key
        The source of randomness.
    x : array of shape (N, D)
        Standardised rows.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    n_components : int
        Number of components, K. Those beyond the number of weighted rows are unused.
    floor : float or array
        Minimum variance.

    Returns
    -------
    start : Gaussians
        The initial parameters for `fit_gaussians`.
    """
    clusters = fit_kmeans(key, x, weights, n_components, max_iter=2)
    variance = jnp.maximum(-clusters.objective / x.shape[1], floor).astype(x.dtype)
    is_used = jnp.arange(n_components) < jnp.sum(weights > 0)
    log_weights = jnp.log(is_used / is_used.sum()).astype(x.dtype)
    means = clusters.params
    return Gaussians(log_weights, means, jnp.broadcast_to(variance, means.shape))


@partial(jax.jit, static_argnames=("block", "axis"))
def fit_gaussians(
    start: Gaussians,
    x: Float[Array, "N D"],
    weights: Float[Array, " N"],
    floor: float | Array,
    max_iter: int,
    tol: float = 0.0,
    *,
    spread: Float[Array, "N D"] | None = None,
    virtual_samples: float = 1.0,
    block: int | None = None,
    axis: str | None = None,
) -> EmResult[Gaussians]:
    """Fit a diagonal Gaussian mixture to weighted rows, by EM or hierarchical EM.

    Parameters
    ----------
    start : Gaussians
        Initial parameters of one mixture, such as those of `initialise_gaussians`.
    x : array of shape (N, D)
        Standardised rows.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    floor : float or array
        Minimum variance.
    max_iter : int
        Maximum number of iterations.
    tol : float, default=0.0
        Stop when the objective changes by less than this. 0 disables early stopping.
    spread : array of shape (N, D), default=None
        The variances of the rows, for hierarchical EM: row n is then the Gaussian N(x_n, spread_n).
    virtual_samples : float, default=1.0
        In hierarchical EM, the number of points that a row represents, all assigned to one
        component.
    block : int, default=None
        Rows per block. None uses `arrays.get_block_size()`.
    axis : str, default=None
        Name of a `shard_map` axis over which the rows are sharded.

    Returns
    -------
    result : EmResult[Gaussians]
        `objective` is the weighted mean log likelihood.
    """

    def e_step(mixture: Gaussians) -> tuple[SufficientStatistics, Array]:
        stats = compute_gaussian_statistics(mixture, x, weights, spread, virtual_samples, block)
        if axis is not None:
            stats = jax.lax.psum(stats, axis)
        return stats, stats.log_likelihood / stats.count.sum()

    return run_em(start, e_step, partial(update_gaussians, floor=floor), max_iter, tol)

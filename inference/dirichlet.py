"""Dirichlet mixtures over SMNs (HCM Eq. 5), fitted by generalised EM with Newton steps.

Shapes: N rows, L concepts, K components, C classes. Rows are log probabilities, and finite.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from holistic_jax.inference.arrays import log_sum_exp, map_blocks, matmul, sum_blocks
from holistic_jax.inference.em import (
    EmResult,
    SufficientStatistics,
    compute_mixture_statistics,
    normalise_statistics,
    run_em,
)
from holistic_jax.inference.kmeans import compute_cluster_moments, initialise_centres

MAX_CONCENTRATION = 1e4  # of Σα; above it, the float32 log density loses its second decimal


class Dirichlets(NamedTuple):
    """A Dirichlet mixture, or one for each class along a leading axis.

    Attributes
    ----------
    log_weights : array of shape (K,) or (C, K)
        log β. Unused components have −inf.
    alpha : array of shape (K, L) or (C, K, L)
        Positive concentrations.
    """

    log_weights: Float[Array, "*C K"]
    alpha: Float[Array, "*C K L"]


def log_beta(alpha: Float[Array, "... L"]) -> Float[Array, "..."]:
    """Compute ln B(α) = Σ ln Γ(α_i) − ln Γ(Σ α_i).

    Parameters
    ----------
    alpha : array of shape (..., L)
        Positive Dirichlet concentrations.

    Returns
    -------
    log_normaliser : array of shape (...,)
    """
    return gammaln(alpha).sum(-1) - gammaln(alpha.sum(-1))


def compute_expected_log(alpha: Float[Array, "... L"]) -> Float[Array, "... L"]:
    """Compute E[log π] = ψ(α) − ψ(Σα) under Dir(α).

    Parameters
    ----------
    alpha : array of shape (..., L)
        Positive Dirichlet concentrations.

    Returns
    -------
    expected_log : array of shape (..., L)
    """
    return digamma(alpha) - digamma(alpha.sum(-1, keepdims=True))


def compute_log_joint(mixture: Dirichlets, log_p: Float[Array, "N L"]) -> Float[Array, "N *C K"]:
    """Compute log β_k + log Dir(p_n; α_k).

    Parameters
    ----------
    mixture : Dirichlets
        One mixture, or C mixtures stacked along a leading axis.
    log_p : array of shape (N, L)
        Finite log probabilities. Each row's exponentials sum to 1.

    Returns
    -------
    log_joint : array of shape (N, K) or (N, C, K)
    """
    exponents = (mixture.alpha - 1).reshape(-1, log_p.shape[1])
    kernel = matmul(log_p, exponents.T).reshape(-1, *mixture.log_weights.shape)
    return kernel + (mixture.log_weights - log_beta(mixture.alpha))


@jax.jit
def dirichlet_log_density(mixture: Dirichlets, log_p: Float[Array, "N L"]) -> Float[Array, "N *C"]:
    """Compute Eq. 5, log Σ_k β_k Dir(p_n; α_k).

    Parameters
    ----------
    mixture : Dirichlets
        One mixture, or C mixtures stacked along a leading axis.
    log_p : array of shape (N, L)
        Finite log probabilities. Each row's exponentials sum to 1.

    Returns
    -------
    log_density : array of shape (N,) or (N, C)
    """
    return map_blocks(lambda block: log_sum_exp(compute_log_joint(mixture, block)), log_p)


def compute_log_power_jacobian(
    log_p: Float[Array, "N L"], softened: Float[Array, "N L"], power: float
) -> Float[Array, " N"]:
    """Compute the log Jacobian determinant of p ↦ p^power / Σ p^power.

    Parameters
    ----------
    log_p : array of shape (N, L)
        Finite log probabilities. Each row's exponentials sum to 1.
    softened : array of shape (N, L)
        The log of the transformed rows.
    power : float
        The positive exponent.

    Returns
    -------
    log_jacobian : array of shape (N,)
        The term that converts a log density of `softened` to one of p.
    """
    return jnp.sum(softened - log_p, 1) + (log_p.shape[1] - 1) * jnp.log(power)


def trigamma(x: Array) -> Array:
    """Compute ψ′(x) by six recurrence steps and an asymptotic series; faster than ζ(2, x).

    Parameters
    ----------
    x : array
        Positive values, of any shape.

    Returns
    -------
    values : array
    """
    r = 1 / (x + 6)
    series = r * (1 + r * (1 / 2 + r * (1 / 6 - r**2 * (1 / 30 - r**2 * (1 / 42 - r**2 / 30)))))
    return series + jnp.sum((x[..., None] + jnp.arange(6, dtype=x.dtype)) ** -2, -1)


def compute_newton_direction(
    alpha: Float[Array, "... L"], mean_log: Float[Array, "... L"]
) -> Float[Array, "... L"]:
    """Compute −H⁻¹g for f(α) = α·t − ln B(α), in O(L): H = −diag(q) + z·11ᵀ.

    Parameters
    ----------
    alpha : array of shape (..., L)
        Positive Dirichlet concentrations.
    mean_log : array of shape (..., L)
        t, the mean log probability of the data.

    Returns
    -------
    direction : array of shape (..., L)
    """
    g = mean_log - compute_expected_log(alpha)
    q, z = trigamma(alpha), trigamma(alpha.sum(-1, keepdims=True))
    offset = jnp.sum(g / q, -1, keepdims=True) / (1 / z - jnp.sum(1 / q, -1, keepdims=True))
    return (g + offset) / q


def run_newton_steps(
    alpha: Float[Array, "... L"], mean_log: Float[Array, "... L"], steps: int = 1
) -> Float[Array, "... L"]:
    """Increase f(α) = α·t − ln B(α) by damped Newton steps.

    Each step takes the best of six step sizes, including zero, so f never decreases.

    Parameters
    ----------
    alpha : array of shape (..., L)
        Positive Dirichlet concentrations.
    mean_log : array of shape (..., L)
        t, the mean log probability of the data.
    steps : int, default=1
        Number of Newton steps.

    Returns
    -------
    alpha : array of shape (..., L)
        The updated concentrations, still positive.
    """
    step_sizes = jnp.array([1, 1 / 2, 1 / 4, 1 / 16, 1 / 128, 0], alpha.dtype)

    def apply_step(_: int, alpha: Array) -> Array:
        direction = jnp.nan_to_num(compute_newton_direction(alpha, mean_log), posinf=0, neginf=0)
        direction *= 0.9 / jnp.max(-direction / alpha, -1, keepdims=True, initial=0.9)
        candidates = alpha[..., None, :] + step_sizes[:, None] * direction[..., None, :]
        objectives = jnp.sum(candidates * mean_log[..., None, :], -1) - log_beta(candidates)
        best = jnp.argmax(jnp.where(jnp.isfinite(objectives), objectives, -jnp.inf), -1)
        return (alpha + step_sizes[best][..., None] * direction).astype(alpha.dtype)

    improved: Array = jax.lax.fori_loop(0, steps, apply_step, alpha)
    return improved


def match_cluster_moments(stats: SufficientStatistics, max_concentration: float) -> Dirichlets:
    """Build a mixture with one moment-matched component for each cluster.

    Parameters
    ----------
    stats : SufficientStatistics
        Each cluster's Σ [p, p²], from `kmeans.compute_cluster_moments`.
    max_concentration : float
        Upper bound of Σα.

    Returns
    -------
    mixture : Dirichlets
        An empty cluster gets α = 1.
    """
    log_weights, average, is_active = normalise_statistics(stats)
    mean, square = jnp.split(average, 2, axis=1)
    variance = jnp.sum(square - mean**2, 1, keepdims=True)  # Σ_i Var(π_i)
    concentration = (1 - jnp.sum(mean**2, 1, keepdims=True)) / jnp.maximum(variance, 1e-12) - 1
    alpha = jnp.maximum(jnp.clip(concentration, 1, max_concentration) * mean, 1e-3)
    return Dirichlets(log_weights, jnp.where(is_active, alpha, 1))


@partial(jax.jit, static_argnames="n_components")
def initialise_dirichlets(
    key: PRNGKeyArray, log_p: Float[Array, "N L"], weights: Float[Array, " N"], n_components: int
) -> Dirichlets:
    """Initialise a mixture by k-means on the probabilities, then moment matching.

    Parameters
    ----------
    key : PRNG key
        The source of randomness.
    log_p : array of shape (N, L)
        Finite log probabilities. Each row's exponentials sum to 1.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    n_components : int
        Number of components, K.

    Returns
    -------
    start : Dirichlets
        The initial parameters for `fit_dirichlets`.
    """
    p = jnp.exp(log_p)
    centres = initialise_centres(key, p, weights, n_components)
    stats = compute_cluster_moments(centres, p, p, weights, steps=3)
    return match_cluster_moments(stats, MAX_CONCENTRATION)


@partial(jax.jit, static_argnames="block")
def fit_dirichlets(
    start: Dirichlets,
    log_p: Float[Array, "N L"],
    weights: Float[Array, " N"],
    max_iter: int,
    tol: float = 0.0,
    *,
    prior: Float[Array, " L"] | None = None,
    prior_rows: float | Array = 0.0,
    max_concentration: float = MAX_CONCENTRATION,
    block: int | None = None,
) -> EmResult[Dirichlets]:
    """Fit a Dirichlet mixture by generalised EM (GEM), with Newton steps in the M step.

    A component that collapses on one point has unbounded likelihood, so the objective subtracts
    ε·Σα from each component's log density, with ε = (L − 1) / (2 · `max_concentration`).

    Parameters
    ----------
    start : Dirichlets
        Initial parameters of one mixture, such as those of `initialise_dirichlets`.
    log_p : array of shape (N, L)
        Finite log probabilities. Each row's exponentials sum to 1.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    max_iter : int
        Maximum number of iterations.
    tol : float, default=0.0
        Stop when the objective changes by less than this. 0 disables early stopping.
    prior : array of shape (L,), default=None
        The mean log probability of pseudo-observations that are added to every component.
    prior_rows : float, default=0.0
        Number of those pseudo-observations.
    max_concentration : float, default=1e4
        The penalty keeps Σα near or below this.
    block : int, default=None
        Rows per block. None uses `arrays.get_block_size()`.

    Returns
    -------
    result : EmResult[Dirichlets]
        `objective` is the penalised log likelihood divided by the total weight.
    """
    penalty = (log_p.shape[1] - 1) / (2 * max_concentration)

    def e_step(mixture: Dirichlets) -> tuple[SufficientStatistics, Array]:
        log_weights, alpha = mixture
        exponents, offsets = (alpha - 1).T, log_weights - log_beta(alpha) - penalty * alpha.sum(1)

        def process_block(log_p: Array, weights: Array) -> SufficientStatistics:
            return compute_mixture_statistics(matmul(log_p, exponents) + offsets, log_p, weights)

        stats = sum_blocks(process_block, log_p, weights, block)
        objective = stats.log_likelihood
        if prior is not None:
            objective += prior_rows * jnp.sum(matmul(alpha, prior - penalty) - log_beta(alpha))
        return stats, objective / stats.count.sum()

    def m_step(old: Dirichlets, stats: SufficientStatistics) -> Dirichlets:
        log_weights, mean_log, is_active = normalise_statistics(stats)
        if prior is not None:
            mean_log += (prior - mean_log) * prior_rows / (prior_rows + stats.count[:, None] + 1e-9)
        alpha = run_newton_steps(old.alpha, mean_log - penalty, 3)
        return Dirichlets(log_weights, jnp.where(is_active, alpha, old.alpha))

    return run_em(start, e_step, m_step, max_iter, tol)

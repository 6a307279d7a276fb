"""The generic EM driver, and the E step that all mixtures share.

Shapes: N rows, K components, T sufficient statistics.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from holistic_jax.inference.arrays import matmul


class StopReason(enum.IntEnum):
    """The reason that an iteration ended.

    Attributes
    ----------
    ITERATION_LIMIT
        It reached `max_iter`.
    CONVERGED
        It met `tol`.
    NOT_FINITE
        A step gave a NaN or infinite value.
    """

    ITERATION_LIMIT = 0
    CONVERGED = 1
    NOT_FINITE = 2


class EmResult[Params](NamedTuple):
    """The result of an EM fit.

    Attributes
    ----------
    params : pytree
        The fitted parameters.
    objective : scalar array
        The objective at the last E step, before the last update.
    n_iter : int scalar array
        Number of iterations run.
    stop_reason : int scalar array
        A `StopReason` value.
    """

    params: Params
    objective: Float[Array, ""]
    n_iter: Int[Array, ""]
    stop_reason: Int[Array, ""]


def run_em[Params, Stats](
    start: Params,
    e_step: Callable[[Params], tuple[Stats, Float[Array, ""]]],
    m_step: Callable[[Params, Stats], Params],
    max_iter: int | Array,
    tol: float | Array,
) -> EmResult[Params]:
    """Alternate an E step and an M step, in a loop that `jit` and `vmap` can trace.

    An update that is not finite is discarded and ends the loop. A field named `log_weights` may
    hold −inf.

    Parameters
    ----------
    start : pytree
        Initial parameters. The result has the same structure and data types.
    e_step : callable
        Maps parameters to `(statistics, objective)`, with a scalar objective.
    m_step : callable
        Maps `(parameters, statistics)` to new parameters.
    max_iter : int
        Maximum number of iterations.
    tol : float
        Stop when the objective changes by less than this. 0 disables early stopping.

    Returns
    -------
    result : EmResult
    """

    def run_iteration(state: EmResult[Params]) -> EmResult[Params]:
        statistics, objective = e_step(state.params)
        updated = m_step(state.params, statistics)
        is_finite = jnp.isfinite(objective) & _is_finite(updated)
        has_converged = jnp.abs(objective - state.objective) < tol

        def select_finite(new: Array, old: Array) -> Array:
            return jnp.where(is_finite, new, old).astype(old.dtype)

        params = jax.tree.map(select_finite, updated, state.params)
        reason = select_stop_reason(has_converged, is_finite)
        return EmResult(params, objective.astype(state.objective.dtype), state.n_iter + 1, reason)

    initial_state = EmResult(start, jnp.array(-jnp.inf, float), jnp.int32(0), jnp.int32(0))
    return jax.lax.while_loop(partial(should_continue, max_iter), run_iteration, initial_state)


def select_stop_reason(has_converged: Array, is_finite: Array) -> Int[Array, ""]:
    """Select the `StopReason` value after one iteration.

    Parameters
    ----------
    has_converged : bool scalar array
        Whether the iteration met its tolerance.
    is_finite : bool scalar array
        Whether its results are finite. False overrides `has_converged`.

    Returns
    -------
    stop_reason : int scalar array
        `ITERATION_LIMIT` if the loop may continue.
    """
    reason = jnp.where(has_converged, StopReason.CONVERGED.value, StopReason.ITERATION_LIMIT.value)
    return jnp.where(is_finite, reason, StopReason.NOT_FINITE.value).astype(jnp.int32)


def should_continue(max_iter: int | Array, state: Any) -> Array:
    """Evaluate the loop condition of an iterative fit.

    Parameters
    ----------
    max_iter : int
        Maximum number of iterations.
    state : pytree
        The loop state, with the fields `n_iter` and `stop_reason`.

    Returns
    -------
    condition : bool scalar array
    """
    is_running = state.stop_reason == StopReason.ITERATION_LIMIT.value
    return jnp.logical_and(state.n_iter < max_iter, is_running)


def _is_finite(params: Any) -> Array:
    """Return whether every leaf is finite, allowing −inf in `log_weights`."""
    leaves = [
        jnp.exp(leaf) if jax.tree_util.keystr(path).endswith(".log_weights") else leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    ]
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()


class SufficientStatistics(NamedTuple):
    """The input of a mixture's M step. Statistics of blocks of rows are additive.

    Attributes
    ----------
    count : array of shape (K,)
        Σ_n r_nk, where r is the weighted responsibility.
    total : array of shape (K, T)
        Σ_n r_nk T_n.
    log_likelihood : scalar array
        The weighted sum over the rows.
    """

    count: Float[Array, " K"]  # type: ignore[assignment]  # shadows tuple.count
    total: Float[Array, "K T"]
    log_likelihood: Float[Array, ""]


def compute_mixture_statistics(
    joint: Float[Array, "N K"], sufficient: Float[Array, "N T"], weights: Float[Array, " N"]
) -> SufficientStatistics:
    """Run the E step of any mixture, with responsibilities r = weights · softmax(joint).

    Parameters
    ----------
    joint : array of shape (N, K)
        log p(x_n, k).
    sufficient : array of shape (N, T)
        The sufficient statistics T_n of each row.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.

    Returns
    -------
    stats : SufficientStatistics
    """
    maximum = joint.max(1)
    unnormalised = jnp.exp(joint - maximum[:, None])
    norm = unnormalised.sum(1)
    # Scaling T, not the far larger r, saves a pass; a column of ones gives the counts.
    scaled = jnp.pad(sufficient, ((0, 0), (0, 1)), constant_values=1) * (weights / norm)[:, None]
    sums = matmul(scaled.T, unnormalised)
    return SufficientStatistics(sums[-1], sums[:-1].T, jnp.sum(weights * (maximum + jnp.log(norm))))


def normalise_statistics(stats: SufficientStatistics) -> tuple[Array, Array, Array]:
    """Convert summed statistics to mixture weights and per-component means.

    Parameters
    ----------
    stats : SufficientStatistics
        The result of an E step.

    Returns
    -------
    log_weights : array of shape (K,)
    means : array of shape (K, T)
        Each component's mean statistic. Meaningful only where `is_active`.
    is_active : bool array of shape (K, 1)
        Whether the component's weight exceeds 1e-8.
    """
    fractions = stats.count / stats.count.sum()
    is_active = (fractions > 1e-8)[:, None]
    means = stats.total / jnp.where(is_active, stats.count[:, None], 1)
    return jnp.log(fractions), means, is_active

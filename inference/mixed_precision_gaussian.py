"""Gaussian mixtures in float32, with the ill-conditioned components in float64.

A component is ill-conditioned if its mean is many standard deviations from the origin, as for
repeated values or a tight, distant cluster. Its expanded square and its variance then cancel in
float32. Call these functions under `jax.enable_x64`, with float64 parameters.

Shapes: N rows, D dimensions, K components, R of them in float64 and the other Q in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from holistic_jax.inference.arrays import log_sum_exp, matmul, sum_blocks
from holistic_jax.inference.em import (
    EmResult,
    SufficientStatistics,
    compute_mixture_statistics,
    run_em,
)
from holistic_jax.inference.gaussian import (
    Gaussians,
    compute_linear_form,
    compute_moments,
    update_gaussians,
)

# Of Σ_d μ²/s. The float32 error of a log density is up to 1e-6 times that sum.
MAX_FLOAT32_CONDITION = 2e4


class MixedPrecisionForm(NamedTuple):
    """W and b of log w_k + log N(x; μ_k, s_k) = T(x) @ W + b, split by precision.

    Attributes
    ----------
    single : tuple of float32 arrays of shapes (2*D, Q) and (Q,)
        W and b of the well-conditioned components.
    double : tuple of float64 arrays of shapes (2*D, R) and (R,)
        W and b of the ill-conditioned components.
    order : int array of shape (K,)
        Each component's index in the concatenation of `single` and `double`.
    """

    single: tuple[Float[Array, "2*D Q"], Float[Array, " Q"]]
    double: tuple[Float[Array, "2*D R"], Float[Array, " R"]]
    order: Int[Array, " K"]


def find_ill_conditioned_components(mixture: Gaussians) -> Int[np.ndarray, " R"]:
    """Find the components whose Σ_d μ²/s exceeds `MAX_FLOAT32_CONDITION`.

    Parameters
    ----------
    mixture : Gaussians
        One mixture, in float64.

    Returns
    -------
    double_indices : int ndarray of shape (R,)
        Extended by the next worst components to a multiple of 16, to limit the number of compiled
        shapes.
    """
    condition = np.sum(np.square(np.asarray(mixture.means)) / np.asarray(mixture.variances), 1)
    count = int(np.sum(condition > MAX_FLOAT32_CONDITION))
    return np.argsort(-condition)[: count + -count % 16]


@jax.jit
def split_by_precision(mixture: Gaussians, double_indices: Int[Array, " R"]) -> MixedPrecisionForm:
    """Compute a mixture's linear form, with the given components in float64.

    Parameters
    ----------
    mixture : Gaussians
        One mixture, in float64.
    double_indices : int array of shape (R,)
        The components to evaluate in float64, from `find_ill_conditioned_components`.

    Returns
    -------
    form : MixedPrecisionForm
    """
    slopes, offsets = compute_linear_form(mixture)
    offsets += mixture.log_weights
    indices = jnp.arange(len(offsets))
    single_indices = jnp.delete(indices, double_indices, assume_unique_indices=True)
    single = slopes[:, single_indices].astype("float32"), offsets[single_indices].astype("float32")
    order = jnp.argsort(jnp.concatenate([single_indices, double_indices]))
    return MixedPrecisionForm(single, (slopes[:, double_indices], offsets[double_indices]), order)


def compute_log_joint(form: MixedPrecisionForm, x: Float[Array, "N D"]) -> Float[Array, "N K"]:
    """Compute log w_k + log N(x_n; μ_k, s_k).

    Parameters
    ----------
    form : MixedPrecisionForm
        The result of `split_by_precision`.
    x : array of shape (N, D)
        The rows.

    Returns
    -------
    log_joint : array of shape (N, K)
    """
    return jnp.concatenate(_compute_partial_joints(form, x), 1)[:, form.order]


def compute_log_density(form: MixedPrecisionForm, x: Float[Array, "N D"]) -> Float[Array, " N"]:
    """Compute the logsumexp of `compute_log_joint`, without reordering the components.

    Parameters
    ----------
    form : MixedPrecisionForm
        The result of `split_by_precision`.
    x : array of shape (N, D)
        The rows.

    Returns
    -------
    log_density : array of shape (N,)
    """
    joints = _compute_partial_joints(form, x)
    maximum = jnp.maximum(*(joint.max(1, initial=-np.inf) for joint in joints))
    return maximum + jnp.log(sum(jnp.exp(joint - maximum[:, None]).sum(1) for joint in joints))


def _compute_partial_joints(
    form: MixedPrecisionForm, x: Float[Array, "N D"]
) -> list[Float[Array, "N _"]]:
    """Return the log joints of the float32 components and of the float64 components."""
    return [
        (matmul(compute_moments(x.astype(slopes.dtype)), slopes) + offsets).astype(jnp.float32)
        for slopes, offsets in (form.single, form.double)
    ]


@jax.jit
def run_em_step(
    mixture: Gaussians,
    double_indices: Int[Array, " R"],
    x: Float[Array, "N D"],
    weights: Float[Array, " N"],
    floor: float,
) -> EmResult[Gaussians]:
    """Run one EM iteration. The ill-conditioned components may differ after it.

    Parameters
    ----------
    mixture : Gaussians
        One mixture, in float64.
    double_indices : int array of shape (R,)
        The components to evaluate in float64, from `find_ill_conditioned_components`.
    x : array of shape (N, D)
        The rows.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    floor : float
        Minimum variance.

    Returns
    -------
    result : EmResult[Gaussians]
        As from `gaussian.fit_gaussians` with `max_iter=1`.
    """
    form = split_by_precision(mixture, double_indices)
    tail = slice(len(mixture.means) - len(double_indices), None)  # the float64 components

    def process_block(x: Array, weights: Array) -> SufficientStatistics:
        joint = jnp.concatenate(_compute_partial_joints(form, x), 1)
        single = compute_mixture_statistics(joint, compute_moments(x.astype(joint.dtype)), weights)
        count, total, log_likelihood = (part.astype(float) for part in single)
        r = weights[:, None] * jnp.exp(joint[:, tail] - log_sum_exp(joint)[:, None])
        total = total.at[tail].set(matmul(r.T, compute_moments(x.astype(float))))
        return SufficientStatistics(count.at[tail].set(r.sum(0, float)), total, log_likelihood)

    def e_step(_: Gaussians) -> tuple[SufficientStatistics, Array]:
        count, total, log_likelihood = sum_blocks(process_block, x, weights)
        stats = SufficientStatistics(count[form.order], total[form.order], log_likelihood)
        return stats, log_likelihood / count.sum()

    return run_em(mixture, e_step, lambda old, stats: update_gaussians(old, stats, floor), 1, 0.0)

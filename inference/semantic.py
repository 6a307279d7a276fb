"""Semantic multinomials (SMNs): from patch scores A[n, i] = log p(x_n | concept i) to log π.

Shapes: N patches, L concepts, S subsets of M patches.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from holistic_jax.errors import HolisticError
from holistic_jax.inference.arrays import is_cpu_backend, matmul, replace_jvp
from holistic_jax.inference.dirichlet import compute_expected_log, log_beta
from holistic_jax.inference.em import select_stop_reason, should_continue

RULES = ("product", "geometric", "variational", "map", "counts")
Rule = str | Callable[[Float[Array, "N L"]], Float[Array, " L"]]

# Stopping limits of the "map" and "variational" rules. Tolerances are per patch. Subsets are
# themselves noisy, so theirs are looser.
TOLERANCE = 1e-5
MAX_ITER = 10_000
SUBSET_TOLERANCE = 1e-4
SUBSET_MAX_ITER = 200
TINY = 1e-30  # the lower bound of divisors and of arguments of log

# π ↦ Σ_n P[n, i] / (P @ π)_n, the gradient of Fig. 8b's log likelihood. Concepts come first.
Gradient = Callable[[Float[Array, "L *S"]], Float[Array, "L *S"]]


class _Solution(NamedTuple):
    """The expected patch count of each concept, Σ_n φ_ni, with the state of the iteration."""

    counts: Float[Array, "L *S"]
    n_iter: Int[Array, ""]
    stop_reason: Int[Array, ""]


class VariationalPosterior(NamedTuple):
    """The variational approximation of p(π | patches).

    Attributes
    ----------
    gamma : array of shape (L,)
        The parameters of the approximating Dirichlet.
    elbo : scalar array
        A lower bound of log p(patches).
    n_iter : int scalar array
        Number of iterations run.
    stop_reason : int scalar array
        A `StopReason` value.
    """

    gamma: Float[Array, " L"]
    elbo: Float[Array, ""]
    n_iter: Int[Array, ""]
    stop_reason: Int[Array, ""]


def log_smn(
    A: Float[ArrayLike, "... N L"],
    rule: Rule = "geometric",
    *,
    alpha: Float[ArrayLike, "*#L"] = 1.0,
    valid: Bool[ArrayLike, "... N"] | None = None,
) -> Float[Array, "... L"]:
    """Compute each image's unsmoothed log SMN from its patch scores.

    The rules are:

    - "product" (Eq. 3): π ∝ Π_n p(x_n | i), the posterior if one concept generates every patch.
    - "geometric" (Eq. 10): π ∝ Π_n p(x_n | i)^(1/N), nearest in KL to the patches' posteriors.
    - "map" (Eq. 11): the mode of p(π | patches) under the prior Dir(α).
    - "variational" (Eq. 12): the mode of the Dirichlet that approximates that posterior.
    - "counts" (QBCE Eq. 4): the mode of a multinomial's π, given each concept's patch count. A
      patch is divided among the concepts by its posterior.

    Parameters
    ----------
    A : array-like of shape (..., N, L)
        Patch scores log p(x_n | concept i), finite or −inf.
    rule : str or callable, default="geometric"
        One of the names above, or a traceable function from A of shape (N, L) to unnormalised log π
        of shape (L,). The function receives padding as rows of zeros, so one that averages must
        mask them with `A.any(1)`.
    alpha : float or array-like of shape (L,), default=1.0
        The Dirichlet prior of the "map", "variational" and "counts" rules. At least 1.
    valid : bool array-like of shape (..., N), default=None
        Mask of the real patches of padded images. None selects all.

    Returns
    -------
    log_smns : array of shape (..., L)
        Normalised log probabilities, which may include −inf.

    Examples
    --------
    >>> jnp.exp(log_smn(np.log([[0.9, 0.1], [0.5, 0.5]]))).round(2).tolist()
    [0.75, 0.25]
    """
    scores, mask = validate_scores(A, valid)
    check_rule(rule, alpha, scores.shape[-1])
    log_smns: Array = _compute_image_log_smns(scores, mask, jnp.asarray(alpha, scores.dtype), rule)
    if is_concrete(log_smns) and np.isnan(np.asarray(log_smns)).any():
        cause = ": every concept has a patch with a score of -inf; use floor_patches"
        raise HolisticError(f"rule {rule!r} returned NaN{'' if callable(rule) else cause}")
    return log_smns


def subset_log_smns(
    A: Float[Array, "N L"],
    count: int | Int[Array, ""],
    key: PRNGKeyArray,
    n_subsets: int,
    subset_size: int,
    rule: Rule = "geometric",
    alpha: Float[ArrayLike, "*#L"] = 1.0,
) -> Float[Array, "S L"]:
    """Compute the log SMNs of random subsets of an image's patches.

    Patches are sampled with replacement. The subsets depend only on `key` and `count`, not on N.

    Parameters
    ----------
    A : array of shape (N, L)
        Patch scores log p(x_n | concept i), finite or −inf.
    count : int or int scalar array
        Number of real patches. Later rows are padding.
    key : PRNG key
        The source of randomness.
    n_subsets : int
        Number of subsets, S.
    subset_size : int
        Patches per subset, M.
    rule : str or callable, default="geometric"
        A name in `RULES` or a function; see `log_smn`.
    alpha : float or array-like of shape (L,), default=1.0
        The Dirichlet prior of the "map", "variational" and "counts" rules. At least 1.

    Returns
    -------
    log_smns : array of shape (S, L)
        Unsmoothed.
    """
    check_rule(rule, alpha, A.shape[1])
    patches = sample_subsets(key, count, n_subsets, subset_size)
    log_smns: Array = _compute_subset_log_smns(A, patches, jnp.asarray(alpha, A.dtype), rule)
    return log_smns


def sample_subsets(
    key: PRNGKeyArray, count: int | Int[Array, ""], n_subsets: int, subset_size: int
) -> Int[Array, "M S"]:
    """Sample subsets of patches, with replacement.

    Parameters
    ----------
    key : PRNG key
        The source of randomness.
    count : int or int scalar array
        Number of real patches. Later rows are padding.
    n_subsets : int
        Number of subsets, S.
    subset_size : int
        Patches per subset, M.

    Returns
    -------
    patch_indices : int array of shape (M, S)
        Indices below `count`, a column for each subset.
    """
    bits = jax.random.bits(jax.random.fold_in(key, count), (subset_size, n_subsets), jnp.uint32)
    return (bits % jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)


def smooth(log_smn: Float[Array, "... L"], floor: float | Array) -> Float[Array, "... L"]:
    """Compute log((π + π0) / (1 + Lπ0)), an SMN with no zeros, as a Dirichlet density needs.

    Parameters
    ----------
    log_smn : array of shape (..., L)
        log π.
    floor : float
        π0, the probability added to each concept.

    Returns
    -------
    smoothed : array of shape (..., L)
    """
    return jnp.logaddexp(log_smn, jnp.log(floor)) - jnp.log1p(log_smn.shape[-1] * floor)


def floor_patches(A: Float[Array, "... L"], floor: float | Array) -> Float[Array, "... L"]:
    """Compute log(softmax(A) + floor), so that no single patch can exclude a concept.

    Parameters
    ----------
    A : array of shape (..., L)
        Patch scores log p(x_n | concept i), finite or −inf.
    floor : float
        The probability added to each concept of each patch.

    Returns
    -------
    scores : array of shape (..., L)
    """
    return jnp.logaddexp(jax.nn.log_softmax(centre_scores(A)), jnp.log(floor))


def compute_single_concept_log_likelihood(A: Float[Array, "N L"]) -> Float[Array, ""]:
    """Compute log (1/L) Σ_i Π_n p(x_n | i): Fig. 2 with the image's concept marginalised.

    Parameters
    ----------
    A : array of shape (N, L)
        Patch scores log p(x_n | concept i), finite or −inf.

    Returns
    -------
    log_likelihood : scalar array
    """
    return jax.lax.stop_gradient(A.max(1)).sum() + jax.nn.logmeanexp(centre_scores(A).sum(0))


def patch_log_likelihoods(pi: Float[Array, " L"], A: Float[Array, "N L"]) -> Float[Array, " N"]:
    """Compute log Σ_i π_i p(x_n | i): Fig. 8b with each patch's concept marginalised.

    Parameters
    ----------
    pi : array of shape (L,)
        Concept proportions π.
    A : array of shape (N, L)
        Patch scores log p(x_n | concept i), finite or −inf.

    Returns
    -------
    log_likelihoods : array of shape (N,)
    """
    maximum = jax.lax.stop_gradient(A.max(1))
    return maximum + jnp.log(jnp.maximum(matmul(jnp.exp(centre_scores(A)), pi), TINY))


def compute_proportions_log_likelihood(
    pi: Float[Array, " L"], A: Float[Array, "N L"], weights: Float[Array, " N"] | float = 1.0
) -> Float[Array, ""]:
    """Sum `patch_log_likelihoods`, adding the row maxima last to preserve float32 precision.

    Parameters
    ----------
    pi : array of shape (L,)
        Concept proportions π.
    A : array of shape (N, L)
        Patch scores log p(x_n | concept i), finite or −inf.
    weights : array of shape (N,) or float, default=1.0
        Multiplicity of each patch.

    Returns
    -------
    log_likelihood : scalar array
    """
    constant = jnp.sum(weights * jnp.where(weights > 0, jax.lax.stop_gradient(A.max(1)), 0))
    return constant + jnp.sum(weights * patch_log_likelihoods(pi, centre_scores(A)))


@jax.jit
def variational_posterior(
    A: Float[Array, "N L"],
    alpha: Float[ArrayLike, "*#L"] = 1.0,
    weights: Float[Array, " N"] | None = None,
    *,
    start: Float[Array, " L"] | None = None,
    max_iter: int = MAX_ITER,
    tol: float = TOLERANCE,
) -> VariationalPosterior:
    """Approximate one image's posterior over concept proportions, by Eq. 13–14.

    ELBO = ln B(γ) − ln B(α) + (α − γ)·e + Σ_n log Σ_i exp(e_i + A[n, i]),  e = ψ(γ) − ψ(Σγ)

    This is also the E step of LDA, with A[v, k] the log probability of word v in topic k and the
    word counts as `weights`.

    Parameters
    ----------
    A : array of shape (N, L)
        Patch scores log p(x_n | concept i), finite or −inf.
    alpha : float or array-like of shape (L,), default=1.0
        The Dirichlet prior. Any positive values.
    weights : array of shape (N,), default=None
        Multiplicity of each row. None counts each once.
    start : array of shape (L,), default=None
        Initial γ. None assigns the patches uniformly.
    max_iter : int, default=10_000
        Maximum number of iterations.
    tol : float, default=1e-5
        Stop when no entry of γ changes by more than `tol` times the total weight.

    Returns
    -------
    posterior : VariationalPosterior
    """
    weights = jnp.ones(len(A), A.dtype) if weights is None else weights.astype(A.dtype)
    prior = jnp.full(A.shape[1], alpha, A.dtype)
    total = weights.sum()
    uniform = jnp.full_like(prior, total / len(prior))
    counts = uniform if start is None else start.astype(A.dtype) - prior
    gradient = _build_image_gradient(A, weights)
    solution = _solve_variational(gradient, counts, prior, max_iter, tol * total)
    gamma = prior + solution.counts
    e = compute_expected_log(gamma)
    log_likelihood = compute_proportions_log_likelihood(jnp.exp(e - e.max()), A, weights)
    log_likelihood += total * e.max()
    elbo = log_beta(gamma) - log_beta(prior) - jnp.sum(solution.counts * e) + log_likelihood
    return VariationalPosterior(gamma, elbo, solution.n_iter, solution.stop_reason)


def exp_digamma(x: Array) -> Array:
    """Compute exp ψ(x) by three recurrence steps and an asymptotic series, with a single exp.

    Parameters
    ----------
    x : array
        Positive values, of any shape.

    Returns
    -------
    values : array
    """
    y = x + 2.5
    r = 1 / (y * y)
    series = y * (1 + r * (1 / 24 - r * (37 / 5760 - r * (10313 / 2903040))))
    return series * jnp.exp(-1 / x - (2 * x + 3) / ((x + 1) * (x + 2)))


def validate_scores(
    A: ArrayLike, valid: ArrayLike | None = None
) -> tuple[Float[Array, "... N L"], Bool[Array, "... N"]]:
    """Convert patch scores and their mask to arrays, and check them.

    Parameters
    ----------
    A : array-like of shape (..., N, L)
        Patch scores.
    valid : bool array-like of shape (..., N), default=None
        Mask of the real patches. None selects all.

    Returns
    -------
    A : array of shape (..., N, L)
        At least float32.
    valid : bool array of shape (..., N)

    Raises
    ------
    HolisticError
        If a shape is wrong or, outside `jit`, a real patch has a score of NaN or +inf.
    """
    A = jnp.asarray(A)
    A = A.astype(jnp.promote_types(A.dtype, jnp.float32))
    valid = jnp.ones(A.shape[:-1], bool) if valid is None else jnp.asarray(valid, bool)
    if A.ndim < 2 or 0 in A.shape[-2:]:
        raise HolisticError(f"patch scores must have shape (patches, concepts), not {A.shape}")
    if valid.shape != A.shape[:-1]:
        raise HolisticError(f"valid must have shape {A.shape[:-1]}, not {valid.shape}")
    if is_concrete(A, valid):
        scores = np.asarray(A)
        invalid = np.argwhere(~(scores < np.inf) & np.asarray(valid)[..., None])
        if len(invalid):
            index, value = invalid[0].tolist(), scores[tuple(invalid[0])]
            raise HolisticError(f"patch score {index} is {value}; scores must be finite or -inf")
    return A, valid


def check_alpha(alpha: ArrayLike, n_concepts: int) -> None:
    """Raise `HolisticError` unless `alpha` is a valid Dirichlet concentration.

    Parameters
    ----------
    alpha : float or array-like of shape (L,)
        Must be positive and finite. Only the shape of a traced value is checked.
    n_concepts : int
        Number of concepts, L.
    """
    if np.shape(alpha) not in ((), (n_concepts,)):
        raise HolisticError(f"alpha must have shape () or ({n_concepts},), not {np.shape(alpha)}")
    if is_concrete(alpha) and not all(0 < value < np.inf for value in np.ravel(alpha)):
        raise HolisticError(f"alpha must be positive and finite, not {alpha}")


def check_rule(rule: Rule, alpha: ArrayLike, n_concepts: int) -> None:
    """Raise `HolisticError` for an unknown rule, or a prior under which the mode may not exist.

    Parameters
    ----------
    rule : str or callable
        A name in `RULES` or a function; see `log_smn`.
    alpha : float or array-like of shape (L,)
        The Dirichlet prior. Must be at least 1.
    n_concepts : int
        Number of concepts, L.
    """
    if not callable(rule) and rule not in RULES:
        raise HolisticError(f"unknown rule {rule!r}; choose {', '.join(RULES)} or a function")
    check_alpha(alpha, n_concepts)
    if is_concrete(alpha) and np.min(np.asarray(alpha)) < 1:
        raise HolisticError(f"alpha must be at least 1 for the mode to exist, not {alpha}")


def is_concrete(*values: object) -> bool:
    """Return whether values can be inspected, which they cannot while JAX traces them.

    Parameters
    ----------
    *values
        Arrays or pytrees.

    Returns
    -------
    is_concrete : bool
        False if any leaf is a tracer.
    """
    return not any(isinstance(value, jax.core.Tracer) for value in jax.tree.leaves(values))


def centre_scores(A: Float[Array, "... L"]) -> Float[Array, "... L"]:
    """Subtract each patch's maximum score. This preserves every rule, and float32 precision.

    Parameters
    ----------
    A : array of shape (..., L)
        Patch scores log p(x_n | concept i), finite or −inf.

    Returns
    -------
    centred : array of shape (..., L)
        A row whose maximum is not finite becomes zeros, which favour no concept.
    """
    maximum = jax.lax.stop_gradient(A.max(-1, keepdims=True))
    return jnp.where(jnp.isfinite(maximum), A - maximum, 0)


@partial(jax.jit, static_argnames="rule")
def _compute_image_log_smns(A: Array, valid: Array, alpha: Array, rule: Rule) -> Array:
    def process_image(A: Array, valid: Array) -> Array:
        A = jnp.where(valid[:, None], A, 0)
        if callable(rule):
            return _apply_custom_rule(rule, A)
        size = jnp.maximum(valid.sum(), 1).astype(A.dtype)
        if rule in ("product", "geometric"):
            return _pool_scores(rule, centre_scores(A).sum(0), size)
        if rule == "counts":
            return _apply_counts_rule(A, valid, alpha)
        gradient = _build_image_gradient(A, valid.astype(A.dtype))
        prior = jnp.full(A.shape[1], alpha)
        return _compute_log_mode(rule, gradient, size, prior, MAX_ITER, TOLERANCE)

    log_smns: Array = jnp.vectorize(process_image, signature="(n,l),(n)->(l)")(A, valid)
    return log_smns


@partial(jax.jit, static_argnames="rule")
def _compute_subset_log_smns(A: Array, patches: Array, alpha: Array, rule: Rule) -> Array:
    size, n_subsets = patches.shape
    if callable(rule):
        return jax.vmap(partial(_apply_custom_rule, rule))(A[patches.T])
    if rule in ("product", "geometric"):
        scores = centre_scores(A)
        return _pool_scores(rule, _sum_terms(size, lambda m: scores[patches[m]]), size)
    if rule == "counts":
        valid = jnp.ones(size, bool)
        return jax.vmap(_apply_counts_rule, (0, None, None))(A[patches.T], valid, alpha)

    def solve_subsets(A: Array, patches: Array, alpha: Array) -> Array:
        prior = jnp.full((n_subsets, A.shape[1]), alpha).T
        gradient = _build_subset_gradient(A, patches)
        return _compute_log_mode(rule, gradient, size, prior, SUBSET_MAX_ITER, SUBSET_TOLERANCE).T

    # Under a caller's `vmap`, a CPU processes images sequentially, so that each fits in cache.
    fast = sequential_vmap(solve_subsets) if is_cpu_backend() else solve_subsets
    return replace_jvp(solve_subsets, fast)(A, patches, alpha)


def _apply_custom_rule(rule: Callable[[Array], Array], A: Float[Array, "N L"]) -> Array:
    """Apply a user's rule, check the shape of its result, and normalise it."""
    result = jnp.asarray(rule(A), A.dtype)
    if result.shape != A.shape[1:]:
        raise HolisticError(f"the rule must return shape {A.shape[1:]}, not {result.shape}")
    return jax.nn.log_softmax(result)


def _pool_scores(rule: str, summed_scores: Float[Array, "*S L"], size: int | Array) -> Array:
    """Apply Eq. 3 or Eq. 10, which differ only by a temperature."""
    return jax.nn.log_softmax(summed_scores if rule == "product" else summed_scores / size)


def _apply_counts_rule(A: Float[Array, "N L"], valid: Bool[Array, " N"], alpha: Array) -> Array:
    """Compute π ∝ α − 1 + Σ_n p(i | x_n) in log space, because a count may underflow float32."""
    log_posteriors = jnp.where(valid[:, None], jax.nn.log_softmax(centre_scores(A)), -jnp.inf)
    # Clip −inf, which would give NaN gradients.
    log_counts = jax.nn.logsumexp(jnp.maximum(log_posteriors, -1 / TINY), 0)
    return jax.nn.log_softmax(jnp.logaddexp(log_counts, jnp.log(alpha - 1)))


def _compute_log_mode(
    rule: str, gradient: Gradient, size: int | Array, alpha: Array, max_iter: int, tol: float
) -> Float[Array, "L *S"]:
    """Compute Eq. 11 or 12 as π ∝ α − 1 + counts. Forming γ − 1 would round small counts to 0."""
    solve = _solve_variational if rule == "variational" else _solve_map
    uniform = jnp.full_like(alpha, size / len(alpha))
    mass = solve(gradient, uniform, alpha, max_iter, tol * size).counts + (alpha - 1)
    # Mask zeros before the log, whose infinite derivative would make every gradient NaN.
    log_mass = jnp.where(mass == 0, -jnp.inf, jnp.log(jnp.where(mass == 0, 1, mass)))
    return jax.nn.log_softmax(jnp.where(mass.sum(0) == 0, 0, log_mass), axis=0)


def _solve_variational(
    gradient: Gradient, start: Array, alpha: Array, max_iter: int, tol: float | Array
) -> _Solution:
    """Iterate Eq. 13–14 without storing φ_ni ∝ P[n, i]·exp ψ(γ_i), where γ = α + counts."""

    def update_counts(counts: Array) -> tuple[Array, Array]:
        v = jnp.maximum(exp_digamma(alpha + counts), TINY)
        updated = v * gradient(v)
        return updated, jnp.abs(updated - counts).max()

    return _iterate_to_convergence(update_counts, start, max_iter, tol)


def _solve_map(
    gradient: Gradient, start: Array, alpha: Array, max_iter: int, tol: float | Array
) -> _Solution:
    """Run EM on Eq. 11's log posterior F. It is concave, so F* − F(π) ≤ max ∇F − π·∇F."""

    def update_counts(counts: Array) -> tuple[Array, Array]:
        mass = counts + (alpha - 1)
        total = mass.sum(0)
        pi = jnp.maximum(mass / jnp.maximum(total, TINY), TINY)
        slope = gradient(pi)
        return pi * slope, jnp.max(slope + (alpha - 1) / pi - total)

    return _iterate_to_convergence(update_counts, start, max_iter, tol)


def _iterate_to_convergence(
    update: Callable[[Array], tuple[Array, Array]], start: Array, max_iter: int, tol: float | Array
) -> _Solution:
    """Repeat `update`, which returns counts and an error, until error ≤ `tol`."""

    def run_iteration(solution: _Solution) -> _Solution:
        counts, error = update(solution.counts)
        stop_reason = select_stop_reason(error <= tol, ~jnp.isnan(error))
        return _Solution(counts, solution.n_iter + 1, stop_reason)

    initial_state = _Solution(start, jnp.int32(0), jnp.int32(0))
    result = jax.lax.while_loop(partial(should_continue, max_iter), run_iteration, initial_state)
    counts = _attach_implicit_gradient(lambda counts: update(counts)[0], result.counts)
    return result._replace(counts=counts)


def _attach_implicit_gradient(update: Callable[[Array], Array], counts: Array) -> Array:
    """Return `counts` with the implicit derivatives of the fixed point counts = update(counts).

    The unknowns are ratios to the counts, which keeps the log derivatives of tiny counts accurate.
    """
    counts = jax.lax.stop_gradient(counts)
    scale = jnp.maximum(counts, TINY)

    def solve_linear(function: Callable[[Array], Array], target: Array) -> Array:
        directions = jnp.eye(len(scale), dtype=scale.dtype)[..., *[None] * (scale.ndim - 1)]
        columns = jax.vmap(function)(directions * jnp.ones_like(scale))
        inverse = jnp.linalg.pinv(columns.T)  # singular where the mode is not unique
        return jnp.einsum("...ij,j...->i...", inverse, target, precision="highest")

    def compute_residual(ratios: Array) -> Array:
        return update(scale * ratios) / scale - ratios

    ones = jnp.ones_like(counts)
    ratios: Array = jax.lax.custom_root(compute_residual, ones, lambda _, root: root, solve_linear)
    return counts * ratios


def _build_image_gradient(A: Float[Array, "N L"], weights: Float[Array, " N"]) -> Gradient:
    P = jnp.exp(centre_scores(A)).T
    return lambda pi: matmul(P, weights / jnp.maximum(matmul(pi, P), TINY))


def _build_subset_gradient(A: Float[Array, "N L"], patches: Int[Array, "M S"]) -> Gradient:
    P = jnp.exp(centre_scores(A)).T[:, patches]  # (L, M, S): subsets last, for SIMD

    def compute_gradient(pi: Array) -> Array:
        reciprocals = 1 / jnp.maximum(_sum_terms(len(pi), lambda i: P[i] * pi[i]), TINY)
        return _sum_terms(len(patches), lambda m: P[:, m] * reciprocals[m])

    return compute_gradient


def _sum_terms(count: int, compute_term: Callable[[int | Array], Array]) -> Array:
    """Compute Σ_i compute_term(i). On a CPU, a short unrolled sum is faster than a reduction."""
    if count > 64:
        return jax.vmap(compute_term)(jnp.arange(count)).sum(0)
    return sum(map(compute_term, range(1, count)), compute_term(0))

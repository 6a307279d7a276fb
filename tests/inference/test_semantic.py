"""The rules that turn patch scores into SMNs: float32 scores near -300, float64 oracles."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime, minimize
from scipy.special import digamma, gammaln, log_softmax, logsumexp, softmax
from scipy.stats import chisquare, multinomial

from holistic_jax.errors import HolisticError
from holistic_jax.inference.em import StopReason
from holistic_jax.inference.semantic import (
    RULES,
    exp_digamma,
    floor_patches,
    log_smn,
    sample_subsets,
    smooth,
    subset_log_smns,
    variational_posterior,
)

N, L = 8, 3
PRIORS = [1.0, np.array([1.5, 3.0, 1.0])]
score_arrays = arrays(np.float32, (N, L), elements=st.floats(-340, -260, width=32))


def generate_scores(*shape, seed=0):
    return (2 * np.random.default_rng(seed).standard_normal(shape) - 300).astype(np.float32)


def compute_smn(A, rule, **options):
    return np.exp(np.asarray(log_smn(A, rule, **options)))


def compute_log_beta(alpha):
    return gammaln(alpha).sum(-1) - gammaln(alpha.sum(-1))


def run_reference_variational(A, alpha):
    """Compute γ and the ELBO by Eq. 13–14 as printed, storing φ."""
    A, alpha = A.astype(float), np.full(A.shape[1], alpha)
    gamma = alpha + len(A) / len(alpha)
    for _ in range(500):
        log_phi = log_softmax(A + digamma(gamma), 1)
        gamma = alpha + np.exp(log_phi).sum(0)
    e = digamma(gamma) - digamma(gamma.sum())
    patches = np.sum(np.exp(log_phi) * (A + e - log_phi))
    return gamma, compute_log_beta(gamma) - compute_log_beta(alpha) + (alpha - gamma) @ e + patches


def compute_exact_log_evidence(A, alpha):
    w = np.array(list(product(range(L), repeat=N)))
    alpha = np.full(L, alpha)
    priors = compute_log_beta(alpha + np.eye(L)[w].sum(1)) - compute_log_beta(alpha)
    return logsumexp(priors + A.astype(float)[np.arange(N), w].sum(1))


def minimise_on_simplex(loss):
    sums_to_one = {"type": "eq", "fun": lambda pi: pi.sum() - 1}
    start, bounds = np.full(L, 1 / L), [(1e-12, 1)] * L
    result = minimize(
        loss, start, method="SLSQP", bounds=bounds, constraints=sums_to_one, tol=1e-12
    )
    assert result.success
    return result.x


def apply_arithmetic_mean(A):
    return jnp.log(jnp.mean(jax.nn.softmax(A), 0, where=A.any(1, keepdims=True)))


def test_product_is_bayes_rule_for_one_concept():
    A = generate_scores(N, L)
    assert_allclose(log_smn(A, "product"), log_softmax(A.astype(float).sum(0)), atol=1e-5)


def test_geometric_is_nearest_in_kl_to_the_patch_posteriors():
    A = generate_scores(N, L)
    patches = log_softmax(A.astype(float), 1)
    nearest = minimise_on_simplex(lambda pi: np.sum(pi * (np.log(pi) - patches)))
    assert_allclose(compute_smn(A, "geometric"), nearest, atol=1e-5)


@pytest.mark.parametrize("alpha", PRIORS)
@pytest.mark.parametrize("score_penalty", [0, 4], ids=["interior", "boundary"])
def test_map_matches_scipy(alpha, score_penalty):
    A = generate_scores(N, L) - np.float32([0, 0, score_penalty])
    P = softmax(A.astype(float), 1)
    mode = minimise_on_simplex(lambda pi: -np.log(P @ pi).sum() - np.sum((alpha - 1) * np.log(pi)))
    assert_allclose(compute_smn(A, "map", alpha=alpha), mode, atol=1e-3)


@pytest.mark.parametrize("alpha", PRIORS)
def test_variational_rule_matches_reference_mode(alpha):
    A = generate_scores(N, L)
    gamma, _ = run_reference_variational(A, alpha)
    assert_allclose(
        compute_smn(A, "variational", alpha=alpha), (gamma - 1) / (gamma.sum() - L), atol=1e-4
    )


@pytest.mark.parametrize("alpha", PRIORS)
def test_counts_give_the_mode_of_a_multinomial(alpha):
    concept_indices = np.array([0, 0, 2, 1, 0, 2, 0, 0])
    A = np.where(np.eye(L)[concept_indices], -300, -400).astype(np.float32)  # one-hot posteriors
    counts = np.bincount(concept_indices)
    mode = minimise_on_simplex(
        lambda pi: -multinomial.logpmf(counts, N, pi / pi.sum()) - np.sum((alpha - 1) * np.log(pi))
    )
    assert_allclose(compute_smn(A, "counts", alpha=alpha), mode, atol=1e-5)


@pytest.mark.parametrize("alpha", [0.05, 1.0, 4.0])
def test_elbo_increases_to_reference_value_below_evidence(alpha):
    A = generate_scores(N, L)
    elbos = [float(variational_posterior(A, alpha, max_iter=n).elbo) for n in [*range(20), 1000]]
    gamma, elbo = run_reference_variational(A, alpha)
    assert np.diff(elbos).min() > -1e-3  # float32 resolves 2e-4 at N × -300
    assert elbos[0] < elbos[-1] < compute_exact_log_evidence(A, alpha)
    assert elbos[-1] == pytest.approx(elbo, abs=1e-3)
    assert_allclose(variational_posterior(A, alpha, max_iter=1000).gamma, gamma, atol=1e-3)


def test_variational_posterior_reports_stop_reason():
    A = generate_scores(N, L)
    truncated, converged = (variational_posterior(A, 1.0, max_iter=n) for n in (1, 1000))
    assert (truncated.stop_reason, truncated.n_iter) == (StopReason.ITERATION_LIMIT, 1)
    assert converged.stop_reason == StopReason.CONVERGED
    assert converged.n_iter < 1000


def test_weights_equal_repeated_rows_and_warm_start_converges_immediately():
    A, weights = generate_scores(N, L), np.array([3, 0, 1, 2, 0, 1, 5, 1])
    gamma, elbo = run_reference_variational(np.repeat(A, weights, 0), 1.0)
    A[1] = -np.inf  # a word in no topic, and not in this image
    posterior = variational_posterior(A, 1.0, weights, start=gamma.astype(np.float32))
    assert posterior.n_iter == 1
    assert_allclose(posterior.gamma, gamma, atol=1e-3)
    assert posterior.elbo == pytest.approx(elbo, abs=2e-3)


def test_exp_digamma_matches_scipy():
    x = np.geomspace(0.05, 1e5, 200, dtype=np.float32)
    assert_allclose(jax.jit(exp_digamma)(x), np.exp(digamma(x.astype(float))), rtol=1e-5)


def test_rules_are_accurate_for_thousands_of_patches():
    A = generate_scores(5000, L) + np.float32([0.5, 0.2, 0])
    exact, (gamma, _) = A.astype(float), run_reference_variational(A, 1.0)
    P = softmax(exact, 1)
    assert_allclose(log_smn(A, "product"), log_softmax(exact.sum(0)), rtol=1e-5)
    assert_allclose(compute_smn(A, "geometric"), softmax(exact.mean(0)), atol=1e-5)
    assert_allclose(compute_smn(A, "variational"), (gamma - 1) / len(A), atol=2e-4)
    assert_allclose(
        compute_smn(A, "map"), minimise_on_simplex(lambda pi: -np.log(P @ pi).mean()), atol=2e-4
    )


@pytest.mark.parametrize("rule", [*RULES, apply_arithmetic_mean])
def test_smn_is_invariant_to_batching_and_padding(rule):
    A = generate_scores(2, N, L)
    padded = np.concatenate([A, np.full((2, 4, L), np.nan, np.float32)], 1)
    batch = compute_smn(padded, rule, valid=~np.isnan(padded[..., 0]))
    assert_allclose(batch, [compute_smn(image, rule) for image in A], atol=1e-4)


@pytest.mark.parametrize("rule", RULES)
@given(A=score_arrays, order=st.permutations(range(L)))
def test_smn_is_normalised_and_invariant_to_order_and_offsets(rule, A, order):
    pi = compute_smn(A, rule)
    assert pi.sum() == pytest.approx(1, abs=1e-5)
    assert_allclose(compute_smn((A - A[:, :1])[::-1, order], rule), pi[order], atol=2e-3)


@given(A=score_arrays)
def test_map_rule_has_highest_posterior_density(A):
    P = softmax(A.astype(float), 1)
    with np.errstate(divide="ignore"):
        log_posterior = {rule: np.log(P @ compute_smn(A, rule)).sum() for rule in RULES}
    assert log_posterior["map"] > max(log_posterior.values()) - 1e-3


@given(A=score_arrays, alpha=st.floats(0.01, 20))
def test_elbo_is_a_lower_bound(A, alpha):
    posterior = variational_posterior(A, alpha, max_iter=1000)
    assert posterior.elbo < compute_exact_log_evidence(A, alpha) + 1e-3
    assert np.sum(np.asarray(posterior.gamma)) == pytest.approx(L * alpha + N, rel=1e-5)


@pytest.mark.parametrize("rule", [*RULES, apply_arithmetic_mean])
def test_subset_smns_match_image_smns(rule):
    A, key = generate_scores(20, L), jax.random.key(0)
    A[15:] = np.nan
    patches = np.asarray(sample_subsets(key, 15, 6, N)).T
    subsets = np.exp(np.asarray(subset_log_smns(A, 15, key, 6, N, rule)))
    assert_allclose(subsets, [compute_smn(A[rows], rule) for rows in patches], atol=3e-3)


def test_subsets_batch_over_images_of_different_sizes():
    A, counts, key = generate_scores(2, 20, L), np.array([15, 20]), jax.random.key(0)

    def compute_subset_smns(A, count):
        return subset_log_smns(A, count, key, 6, N, "variational")

    expected = [
        compute_subset_smns(image, int(count)) for image, count in zip(A, counts, strict=True)
    ]
    assert_allclose(jax.jit(jax.vmap(compute_subset_smns))(A, counts), expected, atol=1e-4)


def test_large_subsets_match_reference_and_are_uniform():
    A, key = generate_scores(20, L), jax.random.key(0)
    patches = np.asarray(sample_subsets(key, 20, 6, 100))
    expected = log_softmax(A.astype(float)[patches].mean(0), 1)
    assert_allclose(subset_log_smns(A, 20, key, 6, 100), expected, atol=1e-5)
    assert chisquare(np.bincount(patches.ravel(), minlength=20)).pvalue > 0.01


def test_smooth_matches_formula():
    pi = np.float32([1, 0, 0])
    assert_allclose(np.exp(smooth(jnp.log(pi), 0.01)), (pi + 0.01) / 1.03, rtol=1e-6)


def test_impossible_concept_has_zero_probability():
    A = generate_scores(N, L)
    A[:, 1] = -np.inf
    assert_array_equal([compute_smn(A, rule)[1] for rule in RULES], 0)


def test_all_concepts_impossible_raises_unless_floored():
    A = generate_scores(N, L)
    A[range(L), range(L)] = -np.inf
    with pytest.raises(HolisticError, match="floor_patches"):
        log_smn(A)
    expected = softmax(np.log(softmax(A.astype(float), 1) + 1e-3).mean(0))
    assert_allclose(compute_smn(floor_patches(A, 1e-3), "geometric"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("A", "options", "message"),
    [
        (np.zeros(4), {}, r"shape \(patches, concepts\), not \(4,\)"),
        (np.zeros((0, L)), {}, r"not \(0, 3\)"),
        ([[0, 0], [0, np.nan]], {}, r"\[1, 1\] is nan"),
        ([[np.inf, 0], [0, 0]], {}, r"\[0, 0\] is inf"),
        (generate_scores(N, L), {"valid": np.ones(2, bool)}, r"\(8,\), not \(2,\)"),
        (generate_scores(N, L), {"rule": "median"}, "unknown rule 'median'; choose product"),
        (generate_scores(N, L), {"rule": "map", "alpha": 0.5}, r"at least 1 .* not 0\.5"),
        (
            generate_scores(N, L),
            {"rule": "variational", "alpha": [1, 0.9, 2]},
            r"at least 1 .* 0\.9",
        ),
        (generate_scores(N, L), {"alpha": np.nan}, "not nan"),
        (
            generate_scores(N, L),
            {"alpha": [1, 2]},
            r"alpha must have shape \(\) or \(3,\), not \(2,\)",
        ),
        (generate_scores(N, L), {"rule": lambda A: A}, r"return shape \(3,\), not \(8, 3\)"),
        (generate_scores(N, L), {"rule": lambda A: jnp.log(A[0])}, "returned NaN"),
    ],
)
def test_invalid_input_raises_specific_error(A, options, message):
    with pytest.raises(HolisticError, match=message):
        log_smn(A, **options)


def compute_converged_smn(A, rule, alpha):
    """Apply a rule in float64, iterating far past its tolerance."""
    if rule in ("product", "geometric"):
        return softmax(A.sum(0) if rule == "product" else A.mean(0))
    P, mass = softmax(A, 1), np.ones(L)
    if rule == "counts":
        return (alpha - 1 + P.sum(0)) / (alpha.sum() - L + len(A))
    for _ in range(500):
        v = mass if rule == "map" else np.exp(digamma(mass + 1))
        mass = alpha - 1 + v * (P.T @ (1 / (P @ v)))
    return mass / mass.sum()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("case", ["interior", "unlikely concept", "impossible concept"])
def test_gradients_match_finite_differences(rule, case):
    A = generate_scores(N, L).astype(float)
    A[:, 2] -= {"interior": 0, "unlikely concept": 6, "impossible concept": np.inf}[case]
    alpha = np.array([1.5, 3.0, 1.2]) if case == "interior" else np.ones(L)
    expected = approx_fprime(
        np.zeros(N * L),
        lambda d: np.log(compute_converged_smn(A + d.reshape(N, L), rule, alpha)[0]),
        1e-6,
    )
    padded, valid = np.vstack([A, np.full((2, L), np.nan)]), np.arange(N + 2) < N
    actual = jax.grad(lambda A: log_smn(A, rule, alpha=alpha, valid=valid)[0])(padded)
    assert_allclose(np.ravel(actual), np.pad(expected, (0, 2 * L)), atol=3e-4)


@pytest.mark.parametrize("rule", ["map", "variational"])
def test_alpha_gradient_is_correct_and_tied_concepts_give_finite_gradients(rule):
    A, alpha = generate_scores(N, L), np.array([1.5, 3.0, 1.2])
    compute_gradient = jax.jit(jax.grad(lambda A, alpha: log_smn(A, rule, alpha=alpha)[0], (0, 1)))
    expected = approx_fprime(
        alpha, lambda a: np.log(compute_converged_smn(A.astype(float), rule, a)[0])
    )
    assert_allclose(compute_gradient(A, alpha)[1], expected, atol=3e-4)
    assert np.isfinite(compute_gradient(A[:, [0, 0, 1]], np.ones(L))[0]).all()

"""Diagonal Gaussian mixtures and hierarchical EM, against scikit-learn, SciPy and brute force."""

import jax
import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from holistic_jax.inference import gaussian
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.inference.gaussian import Gaussians

N, D, K = 600, 3, 4
ONES = np.ones(N, np.float32)
SEEDS = st.integers(0, 2**31 - 1)


def generate_problem(seed):
    rng = np.random.default_rng(seed)
    parts = (
        np.log(rng.dirichlet([5] * K)),
        rng.normal(size=(K, D)),
        rng.uniform(0.3, 2, (K, D)),
        rng.normal(size=(N, D)) + rng.integers(-1, 2, (N, 1)),
    )
    *mixture, x = (part.astype(np.float32) for part in parts)
    return Gaussians(*mixture), x


def fit_mixture(start, x, weights=ONES, steps=1, floor=1e-6, **options):
    return gaussian.fit_gaussians(start, x, weights, floor, steps, **options)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def compute_component_log_densities(mixture, x):
    return norm.logpdf(x[:, None], mixture.means, np.sqrt(mixture.variances)).sum(2)


def assert_trees_close(actual, expected, atol=1e-4):
    for leaf, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(leaf, other, atol=atol)


def test_densities_match_scipy():
    mixtures, x = [generate_problem(seed)[0] for seed in range(3)], generate_problem(0)[1]
    mixtures[1].log_weights[0] = -np.inf
    expected = np.stack(
        [logsumexp(compute_component_log_densities(m, x) + m.log_weights, 1) for m in mixtures], 1
    )
    assert_trees_close(gaussian.compute_gaussian_log_density(mixtures[0], x), expected[:, 0])
    valid = x[:, 0] > 0
    scores = gaussian.concept_log_densities(stack_trees(mixtures), x, valid)
    assert_trees_close(scores, expected * valid[:, None])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("steps", [1, 5])
def test_steps_match_scikit_learn(steps):
    start, x = generate_problem(0)
    reference = sklearn.mixture.GaussianMixture(
        K,
        covariance_type="diag",
        reg_covar=0,
        tol=0,
        max_iter=steps,
        weights_init=softmax(start.log_weights.astype(float)),
        means_init=start.means,
        precisions_init=1 / start.variances,
    ).fit(x.astype(float))
    result = fit_mixture(start, x, steps=steps)
    assert_trees_close(
        result.params, (np.log(reference.weights_), reference.means_, reference.covariances_)
    )
    assert result.objective == pytest.approx(reference.lower_bound_, abs=1e-4)


@given(SEEDS)
def test_integer_weights_equal_repeated_rows(seed):
    start, x = generate_problem(seed)
    counts = np.random.default_rng(seed).integers(0, 4, N) * (np.arange(N) < N // 3)
    repeated = pad_rows(np.repeat(x, counts, 0), N)
    assert_trees_close(
        fit_mixture(start, x, counts.astype(np.float32), 3), fit_mixture(start, *repeated, 3)
    )


@given(SEEDS, st.integers(100, N))
def test_fit_is_invariant_to_padding_and_block_size(seed, count):
    start, x = generate_problem(seed)
    padded_rows = np.concatenate([x[:count], np.full((1000 - count, D), 99, np.float32)])
    padded = fit_mixture(start, padded_rows, pad_rows(x[:count], 1000)[1], 3, block=77)
    assert_trees_close(padded, fit_mixture(start, *pad_rows(x[:count], N), 3))


@given(SEEDS, st.integers(1, N), st.sampled_from([0.01, 0.3]), st.booleans())
def test_fit_is_valid_and_likelihood_is_monotonic(seed, count, floor, has_ties):
    x = generate_problem(seed)[1][:count]
    x, weights = pad_rows(x.round() if has_ties else x, N)
    start = gaussian.initialise_gaussians(jax.random.key(seed), x, weights, K, floor)
    fits = [fit_mixture(start, x, weights, steps, floor) for steps in range(1, 7)]
    assert np.diff([result.objective for result in fits]).min() > -1e-3
    log_weights, means, variances = map(np.asarray, fits[-1].params)
    assert np.exp(log_weights).sum() == pytest.approx(1, abs=1e-5)
    assert np.isfinite(log_weights).sum() <= count
    assert np.isfinite([means, variances]).all()
    assert variances.min() >= np.float32(floor)


def test_inactive_component_keeps_its_parameters():
    start, x = generate_problem(0)
    start.means[0] = 100
    result = fit_mixture(start, x, steps=3)
    assert result.n_iter == 3
    assert np.exp(result.params.log_weights[0]) == 0
    assert_trees_close([leaf[0] for leaf in result.params[1:]], [leaf[0] for leaf in start[1:]])


def test_vmap_over_concepts_matches_separate_fits():
    concepts = [
        (generate_problem(i)[0], *pad_rows(generate_problem(i)[1][:n], N))
        for i, n in enumerate([N, 90])
    ]
    batched = jax.vmap(lambda *concept: fit_mixture(*concept, 50, tol=0.01))(*stack_trees(concepts))
    assert_trees_close(
        batched, stack_trees([fit_mixture(*concept, 50, tol=0.01) for concept in concepts])
    )


def generate_child_components(seed):
    rng = np.random.default_rng(seed + 1)
    return rng.uniform(0.1, 1, (N, D)).astype(np.float32), rng.random(N, np.float32)


@pytest.mark.parametrize("virtual_samples", [1.0, 10.0])
def test_hierarchical_step_matches_reference_equations(virtual_samples):
    (start, m), (v, mass) = generate_problem(0), generate_child_components(0)
    expected = compute_component_log_densities(start, m) - 0.5 * (v[:, None] / start.variances).sum(
        2
    )
    r = mass[:, None] * softmax(start.log_weights + virtual_samples * expected, 1)
    normalised_r = r / r.sum(0)
    means = normalised_r.T @ m
    variances = np.einsum("jk,jkd->kd", normalised_r, v[:, None] + (m[:, None] - means) ** 2)
    result = fit_mixture(start, m, mass, spread=v, virtual_samples=virtual_samples)
    assert_trees_close(result.params, (np.log(r.sum(0) / r.sum()), means, variances))


@given(SEEDS, st.sampled_from([1.0, 10.0]))
def test_hierarchical_em_is_monotonic_and_preserves_moments(seed, virtual_samples):
    (start, m), (v, mass) = generate_problem(seed), generate_child_components(seed)
    fits = [
        fit_mixture(start, m, mass, n, spread=v, virtual_samples=virtual_samples)
        for n in range(1, 5)
    ]
    assert np.diff([result.objective for result in fits]).min() > -1e-4
    log_weights, means, variances = map(np.asarray, fits[-1].params)
    assert_trees_close(np.exp(log_weights) @ means, np.average(m, 0, mass))
    assert_trees_close(np.exp(log_weights) @ (means**2 + variances), np.average(m**2 + v, 0, mass))


def test_hierarchical_em_with_zero_variances_matches_em():
    start, x = generate_problem(0)
    assert_trees_close(
        fit_mixture(start, x, steps=3, spread=0 * x, virtual_samples=1.0),
        fit_mixture(start, x, steps=3),
    )


def test_every_matmul_uses_highest_precision():
    def fit_and_score(key, x):
        start = gaussian.initialise_gaussians(key, x, ONES, K, 0.1)
        return gaussian.compute_gaussian_log_density(fit_mixture(start, x).params, x)

    program = jax.jit(fit_and_score).lower(jax.random.key(0), generate_problem(0)[1]).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) >= 4
    assert all("[HIGHEST, HIGHEST]" in line for line in products)

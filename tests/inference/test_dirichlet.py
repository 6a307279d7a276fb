"""Dirichlet mixtures against SciPy, a dense solve and a general optimiser."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from holistic_jax.inference import dirichlet
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.inference.dirichlet import MAX_CONCENTRATION, Dirichlets

N, L, K = 600, 3, 4
ONES = np.ones(N, np.float32)
SEEDS = st.integers(0, 2**31 - 1)
PENALTY = (L - 1) / (2 * MAX_CONCENTRATION)

run_newton_steps = jax.jit(dirichlet.run_newton_steps)


def generate_problem(seed, logit_scale=1.0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(K, L))[rng.integers(K, size=N)] + rng.normal(size=(N, L)) / 2
    parts = np.log(rng.dirichlet([5] * K)), rng.uniform(0.5, 8, (K, L))
    log_p = special.log_softmax(logit_scale * logits, 1)
    return Dirichlets(*(part.astype(np.float32) for part in parts)), log_p.astype(np.float32)


def fit_mixture(start, log_p, weights=ONES, steps=1, **options):
    return dirichlet.fit_dirichlets(start, log_p, weights, steps, **options)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def compute_reference_log_joint(mixture, log_p):
    p = special.softmax(log_p.astype(float), 1).T
    densities = [stats.dirichlet.logpdf(p, alpha.astype(float)) for alpha in mixture.alpha]
    return np.transpose(densities) + mixture.log_weights


def compute_objective(alpha, mean_log):
    alpha = np.asarray(alpha, float)
    return alpha @ mean_log - special.gammaln(alpha).sum() + special.gammaln(alpha.sum())


def find_optimal_alpha(mean_log):
    def compute_loss(log_alpha):
        alpha = np.exp(log_alpha)
        gradient = mean_log - special.digamma(alpha) + special.digamma(alpha.sum())
        return -compute_objective(alpha, mean_log), -gradient * alpha

    return np.exp(optimize.minimize(compute_loss, np.zeros(L), jac=True, method="BFGS", tol=1e-8).x)


def assert_trees_close(actual, expected, tolerance=1e-4):
    for leaf, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(leaf, other, rtol=tolerance, atol=tolerance)


def test_densities_match_scipy():
    mixtures, log_p = [generate_problem(seed)[0] for seed in range(2)], generate_problem(0)[1]
    mixtures[1].log_weights[0] = -np.inf
    expected = np.stack(
        [special.logsumexp(compute_reference_log_joint(m, log_p), 1) for m in mixtures], 1
    )
    assert_trees_close(dirichlet.dirichlet_log_density(mixtures[0], log_p), expected[:, 0])
    assert_trees_close(dirichlet.dirichlet_log_density(stack_trees(mixtures), log_p), expected)


def test_trigamma_matches_scipy():
    x = np.logspace(-4, 6, 200, dtype=np.float32)
    np.testing.assert_allclose(jax.jit(dirichlet.trigamma)(x), special.polygamma(1, x), rtol=2e-6)


def test_newton_direction_matches_dense_solve():
    alpha, mean_log = np.array([0.4, 3, 9]), np.array([-2.5, -1.2, -0.7])
    gradient = mean_log - special.digamma(alpha) + special.digamma(alpha.sum())
    hessian = special.polygamma(1, alpha.sum()) - np.diag(special.polygamma(1, alpha))
    direction = jax.jit(dirichlet.compute_newton_direction)(alpha, mean_log)
    assert_trees_close(direction, -np.linalg.solve(hessian, gradient))


@given(SEEDS, st.sampled_from([0.01, 1, 100]), st.sampled_from([0.3, 1, 10]))
def test_newton_steps_stay_positive_and_reach_bfgs_optimum(seed, alpha_scale, logit_scale):
    start, log_p = generate_problem(seed, logit_scale)
    alpha, mean_log = alpha_scale * start.alpha[0], log_p.mean(0, float)
    iterates = [np.asarray(run_newton_steps(alpha, mean_log, steps)) for steps in (0, 1, 2, 3, 40)]
    assert np.min(iterates) > 0
    assert np.diff([compute_objective(alpha, mean_log) for alpha in iterates]).min() > -1e-3
    assert_trees_close(iterates[-1], find_optimal_alpha(mean_log), 0.02)


def test_gem_step_matches_reference_equations():
    start, log_p = generate_problem(0)
    joint = compute_reference_log_joint(start, log_p) - PENALTY * start.alpha.sum(1)
    r = special.softmax(joint, 1)
    mean_log = r.T @ log_p / r.sum(0)[:, None] - PENALTY
    result = fit_mixture(start, log_p)
    assert result.objective == pytest.approx(special.logsumexp(joint, 1).mean(), abs=1e-4)
    assert_trees_close(result.params.log_weights, np.log(r.mean(0)))
    for old, new, t in zip(start.alpha, np.asarray(result.params.alpha), mean_log, strict=True):
        assert compute_objective(new, t) - compute_objective(old, t) > 0.98 * (
            compute_objective(find_optimal_alpha(t), t) - compute_objective(old, t)
        )


@given(SEEDS)
def test_integer_weights_equal_repeated_rows(seed):
    start, log_p = generate_problem(seed)
    counts = np.random.default_rng(seed).integers(0, 4, N) * (np.arange(N) < N // 3)
    repeated = pad_rows(np.repeat(log_p, counts, 0), N)
    assert_trees_close(
        fit_mixture(start, log_p, counts.astype(np.float32), 2),
        fit_mixture(start, *repeated, 2),
        0.01,
    )


@given(SEEDS, st.integers(100, N))
def test_fit_is_invariant_to_padding_and_block_size(seed, count):
    start, log_p = generate_problem(seed)
    padded_rows = np.concatenate([log_p[:count], np.full((1000 - count, L), -99, np.float32)])
    padded = fit_mixture(start, padded_rows, pad_rows(log_p[:count], 1000)[1], 2, block=77)
    assert_trees_close(padded, fit_mixture(start, *pad_rows(log_p[:count], N), 2), 0.01)


@given(SEEDS, st.integers(1, N), st.sampled_from([0.01, 1, 30]))
def test_fit_is_valid_and_objective_is_monotonic(seed, count, logit_scale):
    log_p, weights = pad_rows(generate_problem(seed, logit_scale)[1][:count], N)
    start = dirichlet.initialise_dirichlets(jax.random.key(seed), log_p, weights, K)
    fits = [fit_mixture(start, log_p, weights, steps) for steps in range(1, 7)]
    log_weights, alpha = map(np.asarray, fits[-1].params)
    tolerance = 1e-4 + 3e-6 * alpha.sum(1).max()  # float32's error in the log density
    assert np.diff([result.objective for result in fits]).min() > -tolerance
    assert fits[-1].n_iter == 6
    assert np.exp(log_weights).sum() == pytest.approx(1, abs=1e-5)
    assert alpha.min() > 0
    assert alpha.sum(1).max() < 1.5 * MAX_CONCENTRATION


def test_identical_rows_approach_max_concentration():
    log_p = np.log(np.tile([0.2, 0.3, 0.5], (N, 1)), dtype=np.float32)
    log_weights, alpha = map(
        np.asarray, fit_mixture(generate_problem(0)[0], log_p, steps=20).params
    )
    assert alpha[log_weights.argmax()].sum() == pytest.approx(MAX_CONCENTRATION, rel=0.3)


def test_vmap_over_classes_matches_separate_fits():
    classes = [
        (generate_problem(i)[0], *pad_rows(generate_problem(i)[1][:n], N))
        for i, n in enumerate([N, 90])
    ]
    batched = jax.vmap(lambda *arguments: fit_mixture(*arguments, 2))(*stack_trees(classes))
    assert_trees_close(
        batched, stack_trees([fit_mixture(*arguments, 2) for arguments in classes]), 0.01
    )


def test_every_matmul_uses_highest_precision():
    def fit_and_score(key, log_p):
        start = dirichlet.initialise_dirichlets(key, log_p, ONES, K)
        return dirichlet.dirichlet_log_density(fit_mixture(start, log_p).params, log_p)

    program = jax.jit(fit_and_score).lower(jax.random.key(0), generate_problem(0)[1]).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) >= 4
    assert all("[HIGHEST, HIGHEST]" in line for line in products)

"""The open-set mixture's EM against its NumPyro program, SciPy and scikit-learn."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy.special import logsumexp, softmax
from scipy.stats import dirichlet, norm
from sklearn.mixture import GaussianMixture

from holistic_jax.inference.open_set import OpenSetMixture, estimate_open_set, fit_open_set
from holistic_jax.models import open_set

N, D, K = 120, 2, 3
IS_FREE = np.array([False, False, True])
WEIGHTS = np.ones(N, np.float32)
SEEDS = st.integers(0, 2**31 - 1)


def generate_problem(seed, separation=2.0):
    """Return a mixture near three clusters of unequal size, their rows, and random evidence."""
    rng, centres = np.random.default_rng(seed), separation * np.array([[1, 0], [0, 1], [-1, -1]])
    x = centres[rng.choice(K, N, p=[0.5, 0.3, 0.2])] + rng.normal(size=(N, D))
    log_weights, means = np.log(rng.dirichlet([5] * K)), rng.normal(centres)
    start = OpenSetMixture(np.float32(log_weights), np.float32(means), IS_FREE)
    return start, np.float32(x), np.float32(rng.normal(0, 2, N))


@jax.jit
@jax.value_and_grad
def compute_program_log_density(parameters, x, evidence):
    """Return the log density, and its gradient in the logits of the weights and in the means."""
    values = {"weights": jax.nn.softmax(parameters[0]), "means": parameters[1]}
    return log_density(open_set, (x, IS_FREE, evidence), {}, values)[0]


@pytest.mark.parametrize("seed", range(3))
def test_objective_and_program_match_scipy(seed):
    start, x, evidence = generate_problem(seed)
    log_joint = start.log_weights + norm.logpdf(x[:, None], start.means).sum(-1)
    log_joint += np.outer(evidence, ~IS_FREE)
    log_prior = dirichlet.logpdf([1 / K] * K, [1] * K) + norm.logpdf(start.means).sum()
    expected = logsumexp(log_joint, 1).sum() + log_prior
    assert_allclose(compute_program_log_density(start[:2], x, evidence)[0], expected, rtol=1e-5)

    constant = norm.logpdf(x).sum() + K * D * norm.logpdf(0) + np.log(2)  # Dir(w | 1) = (K − 1)!
    objective = fit_open_set(start, x, evidence, WEIGHTS, 1, 0.0).objective
    assert_allclose(N * objective + constant, expected, rtol=1e-5)
    actual = softmax(start.compute_log_joint(x, evidence), 1)
    assert_allclose(actual, softmax(log_joint, 1), atol=1e-5)


def test_program_gradient_vanishes_at_the_fixed_point_of_em():
    start, x, evidence = generate_problem(0)
    fitted = fit_open_set(start, x, evidence, WEIGHTS, 300, 0.0).params
    for mixture, is_stationary in (start, False), (fitted, True):
        for gradient in compute_program_log_density(mixture[:2], x, evidence)[1]:
            assert (np.abs(gradient).max() < 1e-2) == is_stationary
    assert fitted.is_free.tolist() == IS_FREE.tolist()


def test_em_without_evidence_matches_scikit_learn_when_the_prior_is_negligible():
    start, x, _ = generate_problem(0, separation=8.0)
    fitted = fit_open_set(start, x, 0 * WEIGHTS, 1e5 * WEIGHTS, 20, 0.0).params
    expected = GaussianMixture(K, covariance_type="spherical", means_init=start.means).fit(x)
    assert_allclose(fitted.means, expected.means_, atol=1e-3)
    assert_allclose(np.exp(fitted.log_weights), expected.weights_, atol=1e-3)


@given(SEEDS)
def test_objective_never_decreases(seed):
    start, x, evidence = generate_problem(seed)
    weights = np.float32(np.random.default_rng(seed).integers(0, 4, N))
    results = [fit_open_set(start, x, evidence, weights, count, 0.0) for count in range(1, 9)]
    objectives = np.array([result.objective for result in results])
    assert np.diff(objectives).min() > -1e-5
    assert objectives[-1] > objectives[0]


@given(SEEDS)
def test_padded_rows_and_empty_components_have_no_effect(seed):
    start, x, evidence = generate_problem(seed)
    responsibilities = softmax(start.compute_log_joint(x, evidence), 1)
    expected = fit_open_set(
        estimate_open_set(x, responsibilities, IS_FREE), x, evidence, WEIGHTS, 5, 0.0
    )
    x, evidence = np.pad(x, ((0, 8), (0, 0)), constant_values=50), np.pad(evidence, (0, 8), "edge")
    start = estimate_open_set(x, np.pad(responsibilities, ((0, 8), (0, 1))), np.r_[IS_FREE, True])
    actual = jax.device_get(fit_open_set(start, x, evidence, np.pad(WEIGHTS, (0, 8)), 5, 0.0))
    assert_allclose(actual.objective, expected.objective, atol=1e-4)
    assert_allclose(actual.params.means[:K], expected.params.means, atol=1e-4)
    assert_allclose(actual.params.log_weights, [*expected.params.log_weights, -np.inf], atol=1e-4)

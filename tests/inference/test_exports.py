"""EM, GEM and the LDA fit through `holistic_jax.inference`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from holistic_jax import inference

KEY = jax.random.key(0)
LABELS = np.arange(600) % 3 // 2  # class proportions of 2/3 and 1/3
WEIGHTS = np.ones(len(LABELS))


def assert_converged(result, params_type):
    assert isinstance(result, inference.EmResult)
    assert isinstance(result.params, params_type)
    assert result.stop_reason == inference.StopReason.CONVERGED


def test_fit_gaussians_recovers_parameters():
    means = np.array([[-2.0, 0], [2, 1]])
    x = np.random.default_rng(0).normal(means[LABELS], 0.5)
    start = inference.initialise_gaussians(KEY, x, WEIGHTS, n_components=2, floor=0.01)
    result = inference.fit_gaussians(start, x, WEIGHTS, floor=0.01, max_iter=100, tol=1e-4)
    assert_converged(result, inference.Gaussians)
    order = np.argsort(-result.params.log_weights)
    np.testing.assert_allclose(result.params.means[order], means, atol=0.1)
    np.testing.assert_allclose(result.params.variances, 0.25, atol=0.06)


def test_fit_dirichlets_recovers_parameters():
    alpha, rng = np.array([[12.0, 3, 3], [2, 4, 14]]), np.random.default_rng(0)
    log_p = np.log([rng.dirichlet(row) for row in alpha[LABELS]])
    start = inference.initialise_dirichlets(KEY, log_p, WEIGHTS, n_components=2)
    result = inference.fit_dirichlets(start, log_p, WEIGHTS, max_iter=100, tol=1e-4)
    assert_converged(result, inference.Dirichlets)
    order = np.argsort(-result.params.log_weights)
    np.testing.assert_allclose(result.params.alpha[order], alpha, rtol=0.2)


def test_fit_lda_recovers_topics():
    topics, rng = np.kron(np.eye(2), [0.5, 0.3, 0.2]), np.random.default_rng(0)
    proportions = np.array([rng.dirichlet(row) for row in np.array([[2, 0.3], [0.3, 2]])[LABELS]])
    counts = rng.multinomial(100, proportions @ topics).astype(np.float32)
    start = inference.Lda(np.ones((2, 2)), inference.initialise_topics(KEY, counts, n_topics=2))
    start = inference.fit_lda(start, counts, LABELS, max_iter=30, learn_alpha=False).params
    result = inference.fit_lda(start, counts, LABELS, max_iter=500, tol=1e-4)
    assert_converged(result, inference.Lda)
    order = result.params.alpha.argmax(1)  # the main topic of each class
    np.testing.assert_allclose(result.params.topics[order], topics, atol=0.03)


def test_run_em_fits_a_custom_model():
    """Estimate an exponential's mean from right-censored data, which has a closed form."""
    times = np.minimum(np.random.default_rng(0).exponential(2, 200), 3)
    event_count = np.sum(times < 3)

    def e_step(mean):
        expected_total = times.sum() + (len(times) - event_count) * mean
        return expected_total, -(event_count * jnp.log(mean) + times.sum() / mean) / len(times)

    result = inference.run_em(jnp.ones(()), e_step, lambda _, total: total / len(times), 100, 1e-6)
    assert_converged(result, jax.Array)
    assert result.params == pytest.approx(times.sum() / event_count, rel=1e-3)

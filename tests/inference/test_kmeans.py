"""k-means, blockwise evaluation and the EM driver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from holistic_jax.inference import dirichlet, gaussian, kmeans, lda, plsa
from holistic_jax.inference.arrays import compute_padded_size, map_blocks, pad_rows, sum_blocks
from holistic_jax.inference.em import StopReason, run_em
from holistic_jax.inference.gaussian import Gaussians
from holistic_jax.inference.semantic import log_smn

N, D, K = 600, 3, 4
SEEDS = st.integers(0, 2**31 - 1)


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def fit_clusters(x, weights, steps, seed=0):
    return kmeans.fit_kmeans(jax.random.key(seed), x, weights, K, steps)


def test_assign_clusters_matches_brute_force_and_breaks_ties_by_index():
    x, centres = sample_normal(0, N, D), sample_normal(1, K, D)
    actual = jax.jit(kmeans.assign_clusters)(np.concatenate([centres, centres]), x)
    np.testing.assert_array_equal(actual, cdist(x, centres).argmin(1))


def test_lloyd_steps_match_scikit_learn():
    x, weights = sample_normal(0, N, D), np.abs(sample_normal(1, N))
    start = np.asarray(fit_clusters(x, weights, 0).params)
    reference = KMeans(K, init=start, max_iter=5, tol=0).fit(x, sample_weight=weights)
    np.testing.assert_allclose(
        fit_clusters(x, weights, 5).params, reference.cluster_centers_, atol=1e-4
    )
    assert fit_clusters(x, weights, 6).objective == pytest.approx(
        -reference.inertia_ / weights.sum(), rel=1e-4
    )


@given(SEEDS)
def test_kmeans_recovers_separated_clusters(seed):
    true_centres = 100 * np.eye(K, D, dtype=np.float32)
    x, weights = pad_rows(np.tile(true_centres, (100, 1)) + sample_normal(seed, 400, D) / 10, N)
    result = fit_clusters(x, weights, 20, seed)
    assert cdist(true_centres, result.params).min(1).max() < 0.1


@given(SEEDS, st.integers(1, N))
def test_error_is_monotonic_and_invariant_to_padding(seed, count):
    x, weights = pad_rows(sample_normal(seed, count, D), N)
    fits = [fit_clusters(x, weights, steps, seed=seed) for steps in (1, 2, 3, 6)]
    assert np.diff([result.objective for result in fits]).min() > -1e-5
    x[count:] = 1000
    np.testing.assert_array_equal(fit_clusters(x, weights, 6, seed=seed).params, fits[-1].params)
    assert np.isfinite(fits[-1].params).all()


def test_identical_rows_give_identical_centres():
    np.testing.assert_allclose(fit_clusters(*pad_rows(np.full((50, D), 2), N), 3).params, 2)


def test_sample_rows_is_proportional_to_weights():
    indices = jax.jit(kmeans.sample_rows)(np.arange(1000) / 1000, np.array([0.0, 1, 0, 3, 0]))
    np.testing.assert_allclose(np.bincount(indices, minlength=5), [0, 250, 0, 750, 0], atol=1)


@pytest.mark.parametrize("block_size", [7, 100, 1000])
def test_sum_blocks_matches_unblocked_sum(block_size):
    x, weights = sample_normal(0, 100, D), np.abs(sample_normal(1, 100))
    total = jax.jit(lambda x, w: sum_blocks(lambda x, w: w @ x, x, w, block_size))(x, weights)
    np.testing.assert_allclose(total, weights @ x, atol=1e-4)


def test_sum_blocks_skips_trailing_padding():
    count_blocks = jax.jit(lambda w: sum_blocks(lambda x, w: jnp.ones(()), w, w, 10))
    assert count_blocks(pad_rows(np.ones(25), 100)[1]) == 3


def test_map_blocks_preserves_order_and_zeroes_invalid_rows():
    x, valid = sample_normal(0, 1100, D), sample_normal(1, 1100) > 0
    double_rows = jax.jit(lambda x, valid: map_blocks(lambda x: 2 * x, x, valid))
    np.testing.assert_array_equal(double_rows(x, None), 2 * x)
    np.testing.assert_array_equal(double_rows(x, valid), 2 * x * valid[:, None])


def test_padded_sizes_are_powers_of_two():
    assert [compute_padded_size(count, 4) for count in (1, 4, 5, 8, 9)] == [4, 4, 8, 8, 16]


def test_run_em_reports_stop_reason():
    @jax.jit
    def run_scaling_em(factor, max_iter, tol):
        return run_em(jnp.ones(()), lambda x: (x, -x), lambda x, _: x * factor, max_iter, tol)

    assert run_scaling_em(0.5, 3, 0.0) == (0.125, -0.25, 3, StopReason.ITERATION_LIMIT)
    assert run_scaling_em(1.0, 9, 0.0)[2:] == (9, StopReason.ITERATION_LIMIT)
    assert run_scaling_em(0.5, 99, 0.2)[2:] == (4, StopReason.CONVERGED)
    assert run_scaling_em(np.nan, 99, 0.0) == (1, -1, 1, StopReason.NOT_FINITE)


@pytest.mark.parametrize("field", Gaussians._fields)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_run_em_discards_non_finite_updates_except_zero_weights(field, value):
    start = Gaussians(np.log([0.5, 0.5]), np.zeros((2, 1)), np.ones((2, 1)))

    @jax.jit
    def apply_update(updated):
        return run_em(start, lambda _: (None, jnp.zeros(())), lambda *_: updated, 1, 0.0)

    updated = jax.tree.map(np.copy, start)
    getattr(updated, field)[0] = value
    is_accepted = (field, value) == ("log_weights", -np.inf)
    result = apply_update(updated)
    assert result.stop_reason == (
        StopReason.ITERATION_LIMIT if is_accepted else StopReason.NOT_FINITE
    )
    jax.tree.map(np.testing.assert_allclose, result.params, updated if is_accepted else start)


def fit_gaussian_mixture(key, x, weights):
    start = gaussian.initialise_gaussians(key, x, weights, K, 0.1)
    return gaussian.fit_gaussians(start, x, weights, 0.1, 2).params


def fit_dirichlet_mixture(key, x, weights):
    log_p = log_smn(x[:, None])
    start = dirichlet.initialise_dirichlets(key, log_p, weights, K)
    return dirichlet.fit_dirichlets(start, log_p, weights, 2).params


def fit_topic_models(key, x, weights):
    counts = jnp.round(9 * x**2) * weights[:, None]
    topics = plsa.fit_plsa(lda.initialise_topics(key, x**2, 2), counts, 2).params.topics
    start = lda.Lda(np.ones((1, 2), np.float32), topics)
    return lda.fit_lda(start, counts, np.zeros(len(x), int), 1).params


@pytest.mark.parametrize(
    "fit_model", [fit_gaussian_mixture, fit_dirichlet_mixture, fit_topic_models]
)
def test_x64_fits_match_float32_with_mixed_input_dtypes(fit_model):
    fits = []
    for enabled in (False, True):
        with jax.enable_x64(enabled):
            result = jax.jit(fit_model)(jax.random.key(0), sample_normal(0, 100, D), np.ones(100))
            fits.append(jax.device_get(result))
    for single, double in zip(*fits, strict=True):
        np.testing.assert_allclose(single, double, rtol=0.01, atol=1e-3)

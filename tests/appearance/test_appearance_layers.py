"""Each layer against an independent reference: autodiff, SciPy, scikit-learn or brute force."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax, logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize

from holistic_jax.appearance.concept_mixtures import ConceptMixtures, estimate_in_sample_bias
from holistic_jax.appearance.discriminative import FisherLayer, encode_fisher_vector
from holistic_jax.appearance.fisher import BandedFisher, compute_fisher_gradients
from holistic_jax.appearance.kernel import KernelLayer
from holistic_jax.appearance.mixture_fitting import WeightedPoints
from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.features.patches import DescriptorGroup, Patches
from holistic_jax.features.whitening import Whitening, fit_whitening
from holistic_jax.inference import ridge
from holistic_jax.inference.gaussian import Gaussians

seeds = st.integers(0, 2**32 - 1)
PADDED_LENGTH, WIDTH, CONCEPT_COUNT = 60, 5, 3
IS_ANTISYMMETRIC = np.array([False, True, False, False, True])
IDENTITY = Whitening(np.eye(WIDTH + 2, WIDTH, dtype=np.float32), np.zeros(WIDTH, np.float32))


def sample_gaussians(rng, *leading):
    shape = (*leading, 4, WIDTH)
    leaves = log_softmax(rng.normal(size=shape[:-1]), -1), rng.normal(size=shape)
    return Gaussians(*map(np.float32, (*leaves, rng.uniform(0.5, 2, shape))))


def log_density(mixture, x):
    log_weights, means, variances = mixture
    log_densities = stats.norm.logpdf(x[:, None], means, np.sqrt(variances)).sum(2)
    return logsumexp(log_densities + log_weights, 1)


def sample_image(rng, count, padded_length=PADDED_LENGTH):
    return rng.normal(size=(padded_length, WIDTH)).astype(np.float32), np.arange(
        padded_length
    ) < count


def build_patches(x, valid):
    return Patches(x, np.zeros((len(x), 2), np.float32), valid)


def build_fisher_layer(rng):
    edges = np.linspace(0, 1, 4, dtype=np.float32)
    encoders = (BandedFisher(np.arange(WIDTH), IS_ANTISYMMETRIC, sample_gaussians(rng), edges),)
    (length,) = jax.eval_shape(
        encode_fisher_vector, IDENTITY, encoders, build_patches(*sample_image(rng, 9))
    ).shape
    return FisherLayer(
        IDENTITY, encoders, rng.normal(size=(CONCEPT_COUNT, length)).astype(np.float32)
    )


def build_kernel_layer(rng):
    shapes = (7, WIDTH), (CONCEPT_COUNT, 7), CONCEPT_COUNT
    group_masks = np.eye(2, dtype=bool)[np.arange(WIDTH) % 2]
    return KernelLayer(
        IDENTITY, group_masks, *(np.float32(rng.normal(size=shape) / 2) for shape in shapes)
    )


def build_concept_mixtures(rng):
    return ConceptMixtures(IDENTITY, sample_gaussians(rng, CONCEPT_COUNT))


@jax.jit
def compute_scores(layer, x, valid):
    return layer.patch_scores(build_patches(x, valid)), layer.score_image(build_patches(x, valid))


def test_fisher_gradients_match_whitened_autodiff_gradients():
    rng = np.random.default_rng(0)
    mixture, (x, _) = sample_gaussians(rng), sample_image(rng, PADDED_LENGTH)

    def log_likelihood(means, stds):
        log_densities = jax.scipy.stats.norm.logpdf(x[:, None], means, stds).sum(2)
        return jax.nn.logsumexp(log_densities + mixture.log_weights, 1).mean()

    stds = np.sqrt(mixture.variances)
    mean_gradients, std_gradients = jax.jit(jax.grad(log_likelihood, (0, 1)))(mixture.means, stds)
    whitened = np.hstack([mean_gradients * stds, std_gradients * stds / np.sqrt(2)])

    reference = GaussianMixture(4, covariance_type="diag")
    reference.weights_, reference.means_ = np.exp(mixture.log_weights), mixture.means
    reference.precisions_cholesky_ = 1 / stds
    posterior = reference.predict_proba(x) / len(x)
    actual = jax.jit(compute_fisher_gradients)(
        mixture, posterior.sum(0), posterior.T @ np.hstack([x, x**2])
    )
    np.testing.assert_allclose(actual, whitened / np.sqrt(reference.weights_)[:, None], atol=1e-4)


def test_mirroring_negates_only_handedness_features():
    rng = np.random.default_rng(0)
    encoders, (x, valid) = build_fisher_layer(rng).encoders, sample_image(rng, 50)
    original, mirrored = (
        np.asarray(jax.jit(encode_fisher_vector)(IDENTITY, encoders, build_patches(rows, valid)))
        for rows in (x, np.where(IS_ANTISYMMETRIC, -x, x))
    )
    is_unchanged = np.isclose(original, mirrored, atol=1e-6)
    assert 0 < np.sum(~is_unchanged) < len(is_unchanged) / 10
    np.testing.assert_allclose(original[~is_unchanged], -mirrored[~is_unchanged], atol=1e-6)


@pytest.mark.parametrize(
    "build_layer", [build_fisher_layer, build_kernel_layer, build_concept_mixtures]
)
@given(seed=seeds, count=st.integers(1, PADDED_LENGTH))
def test_patch_scores_average_to_image_scores_with_any_padding(build_layer, seed, count):
    rng = np.random.default_rng(seed)
    layer, (x, valid) = build_layer(rng), sample_image(rng, count)
    A, mean = map(np.asarray, compute_scores(layer, x, valid))
    np.testing.assert_allclose(A[valid].mean(0), mean, atol=2e-3)
    assert not A[~valid].any()

    longer, longer_valid = sample_image(rng, count, 2 * PADDED_LENGTH)
    longer[:count] = x[:count]
    np.testing.assert_allclose(compute_scores(layer, longer, longer_valid)[1], mean, atol=2e-3)


def test_concept_mixtures_match_scipy():
    rng = np.random.default_rng(0)
    layer, (x, valid) = build_concept_mixtures(rng), sample_image(rng, PADDED_LENGTH)
    expected = [log_density(mixture, x) for mixture in zip(*layer.mixtures, strict=True)]
    np.testing.assert_allclose(
        compute_scores(layer, x, valid)[0], np.transpose(expected), atol=1e-4
    )


def test_whitening_gives_unit_covariance_to_principal_components():
    rng = np.random.default_rng(0)
    sample = np.float32(rng.normal(size=(2000, 9)) * [5, 4, 3, 0.1, 2, 1, 0.1, 1, 1] + 7)
    whitening = fit_whitening(
        sample,
        {DescriptorGroup.SHAPE: 4, DescriptorGroup.COLOUR: 3},
        {DescriptorGroup.SHAPE: 3, DescriptorGroup.COLOUR: 2},
    )
    x = whitening.transform_sample(sample)
    np.testing.assert_allclose(x.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(np.cov(x.T), np.eye(7), atol=0.07)
    assert np.abs(whitening.matrix[[3, 6]]).max() < 0.01
    patches = Patches(sample[:, :-2], sample[:, -2:], None)
    np.testing.assert_allclose(whitening(patches), x, atol=1e-4)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("count", "width", "max_support"), [(20, 80, 5000), (40, 12, 5000), (45, 80, 18)]
)
def test_ridge_and_its_held_out_scores_match_refitting(
    count, width, max_support, grouped, monkeypatch
):
    monkeypatch.setattr(ridge, "MAX_SUPPORT_VECTORS", max_support)
    monkeypatch.setattr(ridge, "BLOCK_SIZE", 8)
    rng = np.random.default_rng(0)
    vectors = np.float32(rng.normal(size=(count, width)) / np.sqrt(width))
    targets = np.eye(3)[rng.integers(3, size=count)]
    groups = rng.integers(count // 2, size=count) if grouped else np.arange(count)
    support_vectors, coefficients, _, held_out = ridge.fit_ridges(
        iter(vectors), targets, 0.2, lambda a, b: [a @ b.T], groups
    )[0]
    weights = coefficients @ support_vectors

    basis = np.linalg.qr(vectors[:max_support].T.astype(float)).Q  # the weights lie in its span
    x, reference = vectors @ basis, Ridge(0.2, fit_intercept=False)
    np.testing.assert_allclose(weights, reference.fit(x, targets).coef_ @ basis.T, atol=2e-3)
    for row, is_training in enumerate(groups != groups[:, None]):
        x = (
            vectors
            @ np.linalg.qr(vectors[:max_support][is_training[:max_support]].T.astype(float)).Q
        )
        expected = reference.fit(x[is_training], targets[is_training]).predict(x[[row]])[0]
        np.testing.assert_allclose(held_out[row], expected, atol=2e-3)


def test_ridge_with_rbf_link_matches_kernel_ridge():
    rng = np.random.default_rng(0)
    vectors, targets = np.float32(normalize(rng.normal(size=(30, 6)))), rng.random((30, 2))
    (fitted,) = ridge.fit_ridges(
        iter(vectors), targets, 0.1, lambda a, b: [np.exp(2 * (a @ b.T - 1))]
    )
    reference = KernelRidge(0.1, kernel="rbf", gamma=1)
    expected = cross_val_predict(reference, vectors, targets, cv=LeaveOneOut())
    np.testing.assert_allclose(fitted.held_out, expected, atol=5e-3)


def test_pooling_splits_regions_by_band_and_subtracts_in_sample_bias():
    rng = np.random.default_rng(0)
    layer, (x, valid) = build_concept_mixtures(rng), sample_image(rng, 45)
    heights = np.float32(np.arange(PADDED_LENGTH) % 45 / 45)
    patches = Patches(x, np.stack([heights, heights], 1), valid)
    pool_patches = jax.jit(SmnPooling(regions=2).pool_patches)
    A = np.asarray(compute_scores(layer, x, valid)[0])

    whole, regions, _ = pool_patches(layer, patches)
    np.testing.assert_allclose(whole, log_softmax(A[:45].mean(0)), atol=1e-4)
    bands = [A[:23].mean(0), A[23:45].mean(0)]
    np.testing.assert_allclose(regions[:, 0], log_softmax(bands, 1), atol=1e-4)
    in_sample_bias = np.float32([1, 0, -2])
    whole, _, _ = pool_patches(layer, patches, in_sample_bias)
    np.testing.assert_allclose(whole, log_softmax(A[:45].mean(0) - in_sample_bias), atol=1e-4)


def test_in_sample_bias_matches_leave_one_out_em_step():
    rng = np.random.default_rng(0)
    images = [np.float32(rng.normal(rng.normal(size=3), 1, (n, 3))) for n in (30, 50, 40, 20)]
    all_patches = np.concatenate(images)
    fitted = GaussianMixture(4, covariance_type="diag", reg_covar=0, random_state=0).fit(
        all_patches
    )
    mixture = Gaussians(
        *map(np.float32, (np.log(fitted.weights_), fitted.means_, fitted.covariances_))
    )
    start = {"weights_init": fitted.weights_, "means_init": fitted.means_}
    step = GaussianMixture(
        4, covariance_type="diag", reg_covar=0, precisions_init=fitted.precisions_, **start
    ).set_params(max_iter=1)
    with pytest.warns(ConvergenceWarning):
        expected = [
            fitted.score(x)
            - step.fit(np.concatenate(images[:index] + images[index + 1 :])).score(x)
            for index, x in enumerate(images)
        ]
    rows = WeightedPoints(all_patches, np.ones(len(all_patches), np.float32))
    np.testing.assert_allclose(
        estimate_in_sample_bias(mixture, rows, images, 1e-6), expected, rtol=0.01
    )

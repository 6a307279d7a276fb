"""The printed recipes against the papers' equations, written out with SciPy in float64."""

import jax
import numpy as np
import pytest
from msgspec import structs
from scipy import stats
from scipy.special import gammaln, log_softmax, logsumexp, softmax

from holistic_jax import ContextModel, HolisticError
from holistic_jax.features.stream import load_image

SMALL = {"size": 64, "gaussians": 16, "max_patches": 1000, "dirichlets": 3}


@pytest.fixture(scope="module")
def hcm(tiny_scenes):
    return ContextModel("hcm-printed", **SMALL, subsets=40).fit(*tiny_scenes)


def compute_patch_scores(model, image):
    """Eq. 4 on the descriptors as they are, with each Gaussian mapped back to their space."""
    extractor, layer = model.pipeline_.extractor, model.pipeline_.layers.appearance
    descriptors, _, valid = (
        np.asarray(rows)[0] for rows in extractor([load_image(extractor, image).pixels])[:3]
    )
    matrix, offset = map(np.float64, layer.whitening)
    entries, dimensions = np.nonzero(matrix)  # no rotation, and nothing is dropped
    assert sorted(entries) == sorted(dimensions) == list(range(descriptors.shape[1]))
    log_weights, means, variances = map(np.float64, layer.mixtures)
    scale = matrix[entries, dimensions]
    centres = (means - offset)[..., dimensions] / scale
    widths = np.sqrt(variances[..., dimensions]) / np.abs(scale)
    log_densities = stats.norm.logpdf(descriptors[valid][:, None, None, entries], centres, widths)
    return logsumexp(log_densities.sum(3) + log_weights, 2)


def compute_log_posterior(model, log_smn):
    """Eq. 5 to 7. SciPy's Dirichlet takes no logs, and these SMNs underflow."""
    log_weights, alpha = (np.float64(leaf[0]) for leaf in model.pipeline_.layers.context.density)
    log_densities = gammaln(alpha.sum(2)) - gammaln(alpha).sum(2) + (alpha - 1) @ log_smn
    return log_softmax(logsumexp(log_densities + log_weights, 1))


def test_hcm_printed_is_eq_10_and_then_eq_7(hcm, tiny_unseen, tmp_path):
    images, labels = tiny_unseen
    assert hcm.score(images, labels) > 0.3  # chance is 1/6
    hcm.save(tmp_path / "model")
    actual = ContextModel.load(tmp_path / "model").describe(images[::10])
    for image, log_smn, log_cmn in zip(images[::10], actual.log_smn, actual.log_cmn, strict=True):
        expected = log_softmax(compute_patch_scores(hcm, image).mean(0))
        np.testing.assert_allclose(log_smn, expected, atol=0.01)
        np.testing.assert_allclose(
            log_cmn, compute_log_posterior(hcm, expected), rtol=0.01, atol=0.02
        )


def test_qbce_printed_is_eq_3_and_bayes_rule_twice(tiny_scenes, tiny_unseen):
    model, (images, labels) = ContextModel("qbce-printed", **SMALL).fit(*tiny_scenes), tiny_unseen
    assert model.score(images, labels) > 0.3
    actual = model.describe(images[::10])
    for image, log_smn, log_cmn in zip(images[::10], actual.log_smn, actual.log_cmn, strict=True):
        expected = log_softmax(compute_patch_scores(model, image).sum(0))
        np.testing.assert_allclose(log_smn, expected, rtol=1e-3, atol=0.5)
        np.testing.assert_allclose(
            log_cmn, compute_log_posterior(model, expected), rtol=0.01, atol=0.05
        )


def test_eq_9_counts_the_classes_of_the_subsets(hcm):
    pooling = structs.replace(hcm.recipe_.pooling, cmn_from="counts")
    A = np.float32(np.random.default_rng(0).normal(size=(49, 6)) * 9)
    smns = jax.jit(pooling.pool_patch_scores)(A, np.zeros((49, 2)), np.ones(49, bool))
    counts = sum(softmax(compute_log_posterior(hcm, row)) for row in np.float64(smns.subsets[0]))
    actual = jax.jit(pooling.compute_log_cmn)(hcm.pipeline_.layers.context, smns)
    np.testing.assert_allclose(np.exp(actual), counts / 40, atol=1e-3)


def test_leave_out_false_keeps_in_sample_scores(tiny_hcm, tiny_scenes):
    in_sample_model = ContextModel(**tiny_hcm.get_params() | {"leave_out": False}).fit(*tiny_scenes)
    np.testing.assert_array_equal(
        in_sample_model.smn(tiny_scenes[0][:1]), tiny_hcm.smn(tiny_scenes[0][:1])
    )
    assert tiny_hcm.pipeline_.training_metadata.in_sample_bias.any()
    assert not in_sample_model.pipeline_.training_metadata.in_sample_bias.any()


def test_in_sample_smns_do_not_raise_the_false_positive_rate(hcm, tiny_unseen):
    assert hcm.unfamiliar(tiny_unseen[0]).mean() < 0.15


def test_unlabelled_images_require_cmn_from_subsets(tiny_scenes, tiny_unseen):
    with pytest.raises(HolisticError, match="cmn_from = subsets"):
        ContextModel("hcm-printed", **SMALL).fit(*tiny_scenes, unlabelled=tiny_unseen[0])

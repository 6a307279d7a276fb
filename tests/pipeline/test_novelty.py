"""The novelty detector behind `unfamiliar`."""

import cv2
import jax
import numpy as np
import pytest

from holistic_jax.features.patches import DescriptorGroup, Patches
from holistic_jax.features.pixel_statistics import compute_graphic_scores, sample_thumbnail
from holistic_jax.pipeline.novelty import (
    NOVELTY,
    ImageSummaries,
    fit_novelty_detector,
    summarise_descriptors,
    summarise_image,
)


def test_summary_is_mean_and_log_std_of_valid_patches():
    x, valid = np.float32(np.random.default_rng(0).normal(size=(60, 5))), np.arange(60) < 40
    expected = np.r_[x[:40].mean(0), np.log(x[:40].std(0))]
    np.testing.assert_allclose(
        jax.jit(summarise_descriptors)(Patches(x, None, valid)), expected, atol=1e-4
    )


def sample_images(count, classes, rng, scale=1):
    """Return two patches per image, log SMNs that favour its class, and the targets."""
    means = scale * rng.normal(size=(count, 1, 20))
    widths = np.exp(0.2 * scale * rng.normal(size=(count, 1, 20)))
    descriptors = np.float32(means + widths * [[1], [-1]])
    targets = np.eye(6, dtype=bool)[np.resize(classes, count)]
    log_smns = np.float32(rng.normal(size=(count, 6)) + 4 * targets)[:, None, None, :5]
    return Patches(descriptors, None, np.ones((count, 2), bool)), log_smns, targets[:, :5]


@pytest.mark.parametrize("count", [10, 30, 1000])
def test_detector_flags_few_inliers_and_most_outliers(count):
    rng = np.random.default_rng(0)
    patches, log_smns, targets = sample_images(count, range(5), rng)
    summaries = ImageSummaries(
        np.arange(count), *map(np.asarray, jax.vmap(summarise_image)(patches))
    )
    detector = fit_novelty_detector(summaries, {DescriptorGroup.SHAPE: 20}, log_smns, targets)
    inlier_rate, outlier_rate, novel_class_rate = (
        jax.vmap(detector.is_novel)(*sample_images(4000, classes, rng, scale)[:2]).mean()
        for classes, scale in ((range(5), 1), (range(5), 4), ([5], 1))
    )
    target_rate = NOVELTY.false_positive_rate
    assert 0.02 <= inlier_rate < target_rate + 2 * (target_rate / count) ** 0.5
    assert outlier_rate > 0.9
    assert novel_class_rate >= 0.6


def test_text_page_is_unfamiliar_by_its_graphic_scores(tiny_model, tiny_unseen):
    page = np.full((256, 256, 3), 255, np.uint8)
    for top in range(12, 256, 12):
        cv2.putText(page, "the quick brown fox jumps over a dog", (5, top), 0, 0.35, (0, 0, 0))
    scene = tiny_unseen[0][0]
    assert tiny_model.unfamiliar([page, scene]).tolist() == [True, False]
    thresholds = tiny_model.pipeline_.layers.novelty_detector.graphic_score_thresholds
    assert (compute_graphic_scores(sample_thumbnail(page)) > thresholds).any()
    assert (compute_graphic_scores(sample_thumbnail(scene)) < thresholds).all()

"""End-to-end handling of greyscale images and near-duplicates."""

from dataclasses import replace
from pathlib import Path

import cv2
import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm
from sklearn.base import BaseEstimator, ClassifierMixin, clone

from holistic_jax import HolisticError, load_dataset
from holistic_jax.appearance.greyscale import blend_scores
from holistic_jax.cli.demo import load_split
from holistic_jax.cli.options import LabelFileOptions
from holistic_jax.data.splits import split_per_class
from holistic_jax.errors import collect_reports
from holistic_jax.evaluation import evaluate
from holistic_jax.evaluation.compare import compare
from holistic_jax.features.patches import compile_batched
from holistic_jax.features.pixel_statistics import (
    compute_pixel_statistics,
    is_grey,
    sample_thumbnail,
)
from holistic_jax.pipeline.held_out import sample_training_images
from holistic_jax.training.training_set import build_training_set

pytestmark = pytest.mark.filterwarnings("ignore:setting .* has no effect")


def to_grey(image):
    return np.repeat(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None], 3, 2)


def recompress_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image)[1], 1)


def to_sepia(image):
    return np.uint8(cv2.equalizeHist(to_grey(image)[..., 0])[..., None] * [1, 0.85, 0.65])


def to_low_contrast_brown(image):
    return np.uint8((100 + to_grey(image) / 4) * [1, 0.85, 0.65])


def add_scanner_noise(image):
    noise = np.random.default_rng(0).normal(0, 3, image.shape)
    return np.uint8(np.clip(to_grey(image) * [1.01, 1, 0.98] + noise, 0, 255))


def add_date_stamp(image):
    return cv2.rectangle(to_grey(image), (2, 2), (8, 3), (255, 120, 0), -1)


def tint_red(image):
    return np.uint8(to_grey(image) * [1, 0.3, 0.3])


def add_red_circle(image):
    return cv2.circle(to_grey(image), (32, 32), 7, (200, 40, 40), -1)


def darken_image(image):
    return image // 8


def add_fog(image):
    return darken_image(image) + 180


GREY_TRANSFORMS = to_grey, to_sepia, add_scanner_noise, add_date_stamp
COLOUR_TRANSFORMS = (
    np.asarray,
    to_low_contrast_brown,
    tint_red,
    add_red_circle,
    darken_image,
    add_fog,
)


@pytest.mark.parametrize("transform", GREY_TRANSFORMS + COLOUR_TRANSFORMS)
def test_greyscale_detection(transform, tiny_unseen):
    results = {
        bool(jax.jit(is_grey)(sample_thumbnail(transform(image)))) for image in tiny_unseen[0][::5]
    }
    assert results == {transform in GREY_TRANSFORMS}


def test_colour_redistributes_probability_only_among_colour_classes():
    shape_scores, colour_scores = np.log(np.float32([[0.5, 0.3, 0.2], [0.01, 0.09, 0.9]]))
    odds = np.exp(blend_scores(shape_scores, colour_scores, np.float32([0, 1, 0.5])))
    colour_mass = 0.3 + 0.1
    expected = [0.5, colour_mass * 0.09 / 0.54, 0.1 + colour_mass * 0.45 / 0.54]
    np.testing.assert_allclose(odds / odds.sum(), expected, rtol=1e-5)
    np.testing.assert_allclose(
        blend_scores(shape_scores, colour_scores, np.ones(3)), colour_scores, atol=1e-6
    )


@pytest.fixture(scope="module")
def one_class_grey(tiny_scenes):
    images, labels = tiny_scenes
    pairs = zip(images, labels, strict=True)
    return [to_grey(image) if label == min(labels) else image for image, label in pairs], labels


def test_grey_images_score_as_under_a_model_without_colour(tiny_model, one_class_grey, tiny_unseen):
    model = clone(tiny_model).fit(*one_class_grey)
    colourless = clone(tiny_model).set_params(colour=False).fit(*one_class_grey)
    images = tiny_unseen[0][::4]
    grey_images = [to_grey(image) for image in images]
    np.testing.assert_allclose(model.smn(grey_images), colourless.smn(grey_images), atol=0.02)
    # For colour images, the class trained in greyscale keeps its shape-only probability.
    np.testing.assert_allclose(model.smn(images)[:, 0], colourless.smn(images)[:, 0], atol=0.02)
    assert np.abs(model.smn(images) - colourless.smn(images)).max() > 0.05
    for image in (images[0], grey_images[0]):
        odds = np.exp(model.patch_scores(image).mean(0))
        np.testing.assert_allclose(odds / odds.sum(), model.smn([image])[0], atol=1e-3)
    batch = np.stack([images[0], grey_images[0]])
    np.testing.assert_allclose(np.exp(model.scorer()(batch)), model.cmn(batch), atol=1e-3)


def test_mixtures_marginalise_colour_for_grey_images(tiny_model, tiny_scenes, tiny_unseen):
    model = clone(tiny_model).set_params(appearance="direct").fit(*tiny_scenes)
    image, layer = to_grey(tiny_unseen[0][0]), model.pipeline_.layers.appearance
    patches = model.pipeline_.extractor([image])
    x = np.asarray(layer.whitening(patches))[0, 0]
    log_weights, means, variances = layer.mixtures
    is_shape = ~layer.whitening.matrix[-50:-2].any(0)  # a descriptor ends in its colour
    densities = norm.logpdf(x, means, np.sqrt(variances))[..., is_shape].sum(2)
    patches = patches._replace(
        pixel_statistics=compute_pixel_statistics(sample_thumbnail(image)[None])
    )
    layer_scores = layer.patch_scores(jax.tree.map(lambda rows: rows[0], patches))
    np.testing.assert_allclose(layer_scores[0], logsumexp(densities + log_weights, 1), rtol=1e-3)


def test_mixtures_use_no_colour_if_a_class_has_none(tiny_model, one_class_grey):
    recipe = clone(tiny_model).set_params(appearance="direct").resolve_recipe()
    training = build_training_set(recipe.extractor, *one_class_grey)
    sample, _ = sample_training_images(training, recipe.appearance_config.max_patches, 0)
    layer = recipe.appearance_config.fit(training, sample, 0).layer
    assert not layer.whitening.matrix[-50:-2].any()


def test_kernel_ignores_greyscale_confounded_with_a_class(
    tiny_model, tiny_scenes, one_class_grey, tiny_unseen
):
    images = tiny_unseen[0][::4]

    def measure_greyscale_effect(training):
        model = clone(tiny_model).set_params(appearance="kernel").fit(*training)
        return np.abs(model.smn(images) - model.smn([to_grey(image) for image in images])).mean()

    assert measure_greyscale_effect(one_class_grey) < measure_greyscale_effect(tiny_scenes) / 2


@pytest.mark.parametrize("model", ["tiny_model", "tiny_hcm"])
def test_near_duplicates_do_not_leak_into_held_out_scores(model, tiny_scenes, request):
    """With random labels, only a near-duplicate can reveal an image's label."""
    recipe = request.getfixturevalue(model).recipe_
    images, labels = tiny_scenes[0], np.random.default_rng(0).permutation(tiny_scenes[1]).tolist()
    training = build_training_set(
        recipe.extractor, [*images, *map(recompress_jpeg, images)], 2 * labels
    )
    assert np.bincount(training.groups).tolist().count(2) == len(images)
    sample, _ = sample_training_images(training, recipe.appearance_config.max_patches, 0)

    def compute_held_out_accuracy(training):
        layer, bias, *_ = recipe.appearance_config.fit(training, sample, 0)
        scores = np.stack(
            list(training.map_patches(compile_batched(type(layer).score_image, layer), ""))
        )
        return training.targets[np.arange(144), np.argmax(scores - bias, 1)].mean()

    ungrouped_accuracy = compute_held_out_accuracy(replace(training, groups=np.arange(144)))
    assert compute_held_out_accuracy(training) < min(0.4, ungrouped_accuracy - 0.2)


def test_evaluate_excludes_near_duplicates_of_training_images(tiny_model, tiny_scenes, tiny_unseen):
    copies = [
        cv2.resize(recompress_jpeg(image), (150, 150))[4:, :-4] for image in tiny_scenes[0][::6]
    ]
    images, labels = [*copies, *tiny_unseen[0]], [*tiny_scenes[1][::6], *tiny_unseen[1]]
    with collect_reports() as reports:
        result = evaluate(tiny_model, images, labels)
    assert result.positions == list(range(12, 72))
    assert ["near-duplicate" in entry.reason for entry in reports] == [True] * 12


def test_split_counts_a_duplicate_group_as_one_image():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(12), 3))
    labels = ["ab"[group % 2] for group in groups]
    training, test = split_per_class(labels, 4, 0, groups)
    assert (len(training), len(test)) == (24, 12)
    assert not set(groups[training]) & set(groups[test])
    with pytest.raises(HolisticError, match="has 6 images"):
        split_per_class(labels, 6, 0, groups)


def test_demo_and_compare_do_not_split_duplicate_groups(tiny_scenes, tmp_path):
    for image_index, (image, label) in enumerate(zip(*tiny_scenes, strict=True)):
        (tmp_path / label).mkdir(exist_ok=True)
        for frame_index, frame in enumerate([image, image[2:, 2:], image[:-2, :-2]]):
            cv2.imwrite(str(tmp_path / label / f"{image_index}-{frame_index}.png"), frame)

    def get_group_ids(paths):
        return [Path(path).name.partition("-")[0] for path in paths]

    class GroupLookupClassifier(ClassifierMixin, BaseEstimator):
        def fit(self, paths, labels):
            self.labels_ = dict(zip(get_group_ids(paths), labels, strict=True))
            return self

        def predict(self, paths):
            return np.array(
                [self.labels_.get(group_id, "unseen") for group_id in get_group_ids(paths)]
            )

    ((training, _), (test, _)), _ = load_split(str(tmp_path), LabelFileOptions(), 0)
    assert (len(training), len(test)) == (144, 72)
    assert not set(get_group_ids(training)) & set(get_group_ids(test))
    assert compare(*load_dataset(tmp_path), GroupLookupClassifier(), splits=2).rows[0].accuracy == 0


def test_similar_frames_with_different_labels_are_not_grouped(tiny_model, tiny_scenes):
    noise = np.random.default_rng(0).integers(0, 2, (10, 64, 64, 3), np.uint8)
    frames = list(tiny_scenes[0][0] ^ noise)
    training = build_training_set(tiny_model.pipeline_.extractor, frames, ["day", "night"] * 5)
    assert training.groups.tolist() == list(range(10))
    assert len(training.perceptual_hashes) == 0
    with pytest.raises(HolisticError, match="at least two different images"):
        clone(tiny_model).fit(frames, [["day", "city"]] * 10)

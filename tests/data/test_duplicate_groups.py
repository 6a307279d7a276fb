"""Near-duplicates under the eight symmetries of a rectangle, and large duplicate groups."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn.base import clone

from holistic_jax import HolisticWarning, audit
from holistic_jax.appearance.layer import AppearanceFit
from holistic_jax.data.near_duplicates import (
    compute_perceptual_hash,
    find_duplicate_groups,
    group_near_duplicates,
)
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.errors import collect_reports
from holistic_jax.evaluation import evaluate
from holistic_jax.evaluation.labelled_images import LabelledImages, build_usable_splits
from holistic_jax.inference import ridge
from holistic_jax.pipeline import fitting
from holistic_jax.pipeline.training_metadata import average_over_duplicates

SCENES = synthetic_scenes(3, seed=0, size=(128, 192))[0]


def apply_symmetry(image, symmetry):
    """Mirror if `symmetry` is 4 to 7, then rotate by `symmetry` × 90°."""
    return np.ascontiguousarray(np.rot90(image[:, ::-1] if symmetry > 3 else image, symmetry))


def reencode_jpeg(image):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], 1)


def compute_hashes(images):
    return np.stack([compute_perceptual_hash(image) for image in images])


def augment_images(images):
    """The images, then a mirrored copy of each, then a rotated copy of each."""
    return [apply_symmetry(image, symmetry) for symmetry in (0, 4, 1) for image in images]


@pytest.mark.parametrize("symmetry", range(1, 8))
def test_transformed_resized_jpeg_is_grouped_with_its_original_only(symmetry):
    copies = [
        reencode_jpeg(cv2.resize(apply_symmetry(image, symmetry), None, fx=1.3, fy=1.3))
        for image in SCENES
    ]
    groups = group_near_duplicates(compute_hashes([*SCENES, *copies]))
    assert groups.tolist() == 2 * list(range(len(SCENES)))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), min_size=1, max_size=12))
def test_groups_depend_on_source_image_and_not_on_orientation(samples):
    groups = group_near_duplicates(compute_hashes(apply_symmetry(SCENES[i], s) for i, s in samples))
    sources = np.array(samples)[:, 0]
    np.testing.assert_array_equal(groups == groups[:, None], sources == sources[:, None])


def test_groups_are_split_by_orientation_if_labels_depend_on_it():
    images = [apply_symmetry(SCENES[0], symmetry) for symmetry in (0, 4, 2)]
    images += [*map(reencode_jpeg, images), SCENES[1], apply_symmetry(SCENES[1], 4)]
    labels = 2 * ["left", "right", "inverted"] + 2 * ["ahead"]
    groups = find_duplicate_groups(compute_hashes(images), labels).groups
    assert groups.tolist() == [0, 1, 2, 0, 1, 2, 6, 6]


def test_augmented_copies_do_not_leak_random_labels(tiny_model, tiny_scenes):
    labels = np.random.default_rng(0).permutation(tiny_scenes[1]).tolist()
    model = clone(tiny_model).fit(augment_images(tiny_scenes[0]), 3 * labels)
    assert model.held_out_accuracy_ < 0.35  # chance is 1/6


@pytest.mark.parametrize("group_size", [1, 3])
def test_group_prediction_is_the_posterior_given_all_its_images(group_size):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(2000) % 4, group_size)
    targets = np.eye(4, dtype=bool)[labels]
    log_likelihoods = targets + rng.normal(size=targets.shape)  # up to a constant per image
    training = SimpleNamespace(targets=targets, groups=np.arange(len(labels)))
    training.groups -= training.groups % group_size
    representatives = log_softmax(log_likelihoods[::group_size], 1)
    actual = average_over_duplicates(
        representatives, AppearanceFit(None, None, log_likelihoods), training
    )
    expected = log_softmax(log_likelihoods.reshape(-1, group_size, 4).sum(1), 1)
    np.testing.assert_allclose(np.exp(actual), np.exp(expected), atol=0.05 * (group_size > 1))


def test_group_averaging_lowers_held_out_loss_and_keeps_predictions(
    tiny_model, tiny_scenes, tiny_unseen, monkeypatch
):
    dataset = augment_images(tiny_scenes[0]), 3 * list(tiny_scenes[1])
    model = clone(tiny_model).fit(*dataset)
    monkeypatch.setattr(fitting, "average_over_duplicates", lambda scores, *_: scores)
    baseline = clone(tiny_model).fit(*dataset)
    held_out = [fit.pipeline_.training_metadata.held_out_predictions for fit in (model, baseline)]
    loss, baseline_loss = (-result.log_probabilities[result.targets].mean() for result in held_out)
    assert loss < baseline_loss
    assert model.held_out_accuracy_ == pytest.approx(tiny_model.held_out_accuracy_, abs=0.05)
    images = tiny_unseen[0][:6]
    np.testing.assert_array_equal(model.predict_proba(images), baseline.predict_proba(images))


def test_audit_lists_every_augmented_copy_of_a_mislabelled_image(tiny_model, tiny_scenes):
    images, labels = tiny_scenes[0], list(tiny_scenes[1])
    for index in (3, 30, 60):
        labels[index] = tiny_scenes[1][index - 24]
    issues = audit(augment_images(images), 3 * labels, **tiny_model.get_params())
    mislabelled = {issue.position for issue in issues if issue.problem == "label"}
    assert mislabelled >= {index + offset for index in (3, 30, 60) for offset in (0, 72, 144)}
    assert len(mislabelled) <= 3 * 8
    copies = {issue.position: issue.other_position for issue in issues if issue.problem == "copy"}
    assert copies == {index: index % 72 for index in range(72, 216)}


def test_evaluate_excludes_transformed_training_images(tiny_model, tiny_scenes, tiny_unseen):
    copies = [apply_symmetry(tiny_scenes[0][index], index) for index in range(1, 8)]
    with collect_reports():
        result = evaluate(
            tiny_model, [*copies, *tiny_unseen[0]], [*tiny_scenes[1][1:8], *tiny_unseen[1]]
        )
    assert result.positions == list(range(7, 67))


def test_augmented_copies_share_a_split(tiny_scenes):
    dataset = LabelledImages.from_inputs(
        augment_images(tiny_scenes[0][:24]), 3 * list(tiny_scenes[1][:24])
    )
    ((training, test),) = build_usable_splits(dataset, None, [0])[2]
    assert not set(training % 24) & set(test % 24)


def test_large_duplicate_group_is_subsampled_and_still_recognised(
    tiny_model, tiny_scenes, tiny_unseen, monkeypatch
):
    row_counts, solve = [], ridge._solve_exactly
    monkeypatch.setattr(
        ridge, "_solve_exactly", lambda *args: row_counts.append(len(args[0])) or solve(*args)
    )
    images, labels = tiny_scenes
    copies = list(images[0] ^ np.random.default_rng(0).integers(0, 2, (299, 64, 64, 3), np.uint8))
    with pytest.warns(HolisticWarning, match="44 images are not trained on.* has 300"):
        model = clone(tiny_model).fit([*images, *copies], [*labels, *299 * [labels[0]]])
    assert set(row_counts) == {71 + 256}
    assert model.score(*tiny_unseen) >= tiny_model.score(*tiny_unseen) - 0.05
    with collect_reports():
        result = evaluate(model, [*copies, *tiny_unseen[0]], [*299 * [labels[0]], *tiny_unseen[1]])
    assert result.positions == list(range(299, 359))

"""Detection of label errors and duplicates."""

import numpy as np
import pytest

from holistic_jax import HolisticError, HolisticWarning, audit
from holistic_jax.curation.auditing import compute_label_error_scores


def corrupt_labels(labels, indices):
    classes = sorted(set(labels))
    return [
        classes[classes.index(name) - 2] if index in indices else name
        for index, name in enumerate(labels)
    ]


def test_audit_finds_label_errors_and_duplicates(tiny_model, tiny_scenes):
    images, labels = map(list, tiny_scenes)
    noisy_labels = [
        *corrupt_labels(labels, {3, 30, 60}),
        labels[10],
        corrupt_labels(labels, {20})[20],
    ]
    images += [np.uint8(images[10] * 0.9), images[20].copy()]
    issues = audit(images, noisy_labels, **tiny_model.get_params())
    assert [issue.score for issue in issues] == sorted(
        [issue.score for issue in issues], reverse=True
    )

    suggestions = {issue.position: issue.suggested for issue in issues if issue.problem == "label"}
    assert suggestions.items() >= {index: labels[index] for index in (3, 30, 60)}.items()
    assert len(suggestions) <= 8
    duplicates = [issue[:6] for issue in issues if issue.problem == "copy"]
    assert duplicates == [
        ("image 73", "copy", noisy_labels[73], labels[20], 1.0, "image 20"),
        ("image 72", "copy", labels[10], None, 0.0, "image 10"),
    ]


@pytest.mark.parametrize("fixture_name", ["tiny_scenes", "tiny_unseen"])
def test_fitted_model_scores_training_and_new_images(tiny_model, fixture_name, request):
    images, labels = request.getfixturevalue(fixture_name)
    issues = audit(images, corrupt_labels(labels, {5, 50}), model=tiny_model)
    assert {5, 50} <= {issue.position for issue in issues[:3]}


def test_caption_is_scored_as_one_label(tiny_annotator, tiny_unseen, tiny_captions):
    images, labels = tiny_unseen
    captions = tiny_captions(corrupt_labels(labels, {5}))
    issues = {issue.position: issue for issue in audit(images, captions, model=tiny_annotator)}
    assert len(issues) < 5
    assert issues[5].label == "|".join(captions[5])
    assert [issues[5].suggested] == tiny_annotator.predict(images[5:6]).tolist()


def test_training_images_without_held_out_predictions_are_not_scored(tiny_hcm, tiny_scenes):
    with pytest.warns(HolisticWarning, match="72 of 72 labels could not be scored"):
        assert audit(*tiny_scenes, model=tiny_hcm) == []
    with pytest.raises(HolisticError, match="no usable labelled image"):
        audit([], [])


def test_warning_names_misspelt_label(tiny_model, tiny_unseen):
    images, labels = tiny_unseen
    with pytest.warns(HolisticWarning, match="1 of 60 labels .* 'caost' of image 59"):
        audit(images, [*labels[:-1], "caost"], model=tiny_model)


def test_label_error_score_is_relative_to_prior():
    probabilities, priors = np.array([[0.9, 0.1], [0.3, 0.7], [0.5, 0.5]]), np.array([0.9, 0.1])
    targets = np.array([[0, 1], [1, 0], [0, 0]], bool)
    np.testing.assert_allclose(
        compute_label_error_scores(np.log(probabilities), targets, priors), [0.5, 0.75, np.nan]
    )

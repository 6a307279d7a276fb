"""The rule for unlabelled samples, in every classifier."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

from holistic_jax import ContextClassifier, ContextModel, HolisticError, collect_reports
from holistic_jax.baselines import BagOfWords
from holistic_jax.estimators import context_model
from holistic_jax.estimators.context_classifier import _encode_targets

CONTAINERS = [
    list,
    np.array,
    pd.Series,
    lambda labels: np.array(labels, float),
    lambda labels: pd.Series(labels, dtype="Int64"),
    lambda labels: pd.Series(labels, dtype="category"),
]
LABELS_AND_CLASSES = [
    ([0, 1, 2, -1], [0, 1, 2]),
    ([0.0, 1.0, 2.0, -1.0], [0, 1, 2]),
    ([0, 1, 2, None], [0, 1, 2]),
    ([0, 1, 2, np.nan], [0, 1, 2]),
    (pd.Series([0, 1, 2, None], dtype="Int64"), [0, 1, 2]),
    (["a", "b", "c", -1], ["a", "b", "c"]),
    (["a", "b", "c", np.nan], ["a", "b", "c"]),
    (["a", "b", "c", ""], ["a", "b", "c"]),
    (pd.Series(["a", "b", "c", None], dtype="string"), ["a", "b", "c"]),
    (["<NA>", "None", "nan", None], ["<NA>", "None", "nan"]),
    (np.array(["a", "b", "nan"]), ["a", "b", "nan"]),
    (["-1", "0", "1"], ["-1", "0", "1"]),
    (["-1", "0", "1", None], ["-1", "0", "1"]),
    ([-1, 1], [-1, 1]),
    ([-1, 1, None], [-1, 1]),
]


@pytest.mark.parametrize(("labels", "classes"), LABELS_AND_CLASSES)
def test_both_classifiers_find_the_same_classes(labels, classes, monkeypatch):
    actual_classes, targets = _encode_targets(labels, len(labels), 3)
    assert actual_classes.tolist() == classes
    np.testing.assert_array_equal(targets, np.eye(len(labels), len(classes)))

    calls = []
    monkeypatch.setattr(context_model, "fit_pipeline", lambda *args: (calls.append(args), None))
    images = [f"{index}.png" for index in range(len(labels))]
    ContextModel().fit(images, labels)
    ((_, labelled_images, training_labels, *_, unlabelled_images),) = calls
    assert np.ravel(training_labels).tolist() == classes
    assert (labelled_images, unlabelled_images) == (images[: len(classes)], images[len(classes) :])


@pytest.mark.parametrize(
    "labels",
    [
        *(container([-1, 0, 1]) for container in CONTAINERS),
        [-1, 0],
        [-2, -1, 0, 1],
        [-1, 2, 5, 7, 9, None],
        np.array(["cat", "dog", -1]),
    ],
)
def test_an_ambiguous_minus_one_is_an_error(labels):
    with pytest.raises(HolisticError, match=r"-1 may be a class.*use None"):
        ContextClassifier().fit(np.full((len(labels), 3), 1 / 3), labels)
    for estimator in ContextModel(), BagOfWords():
        with pytest.raises(HolisticError, match=r"-1 may be a class.*use None"):
            estimator.fit(["absent.png"] * len(labels), labels)


@given(class_count=st.integers(2, 9), container=st.sampled_from(CONTAINERS))
def test_column_count_disambiguates_minus_one(class_count, container):
    labels = container(list(range(-1, class_count)))
    assert _encode_targets(labels, len(labels), class_count)[0].tolist() == list(range(class_count))
    with pytest.raises(HolisticError, match="-1 may be a class"):
        _encode_targets(labels, len(labels), class_count + 1)


def test_reports_index_arrays_as_in_x(tiny_model, tiny_scenes):
    images, labels = list(tiny_scenes[0]), list(tiny_scenes[1])
    for index in 3, 5, 20:
        labels[index] = None
    for index in 20, 30:
        images[index] = np.zeros((2, 2, 3), np.uint8)
    with collect_reports() as reports:
        clone(tiny_model).fit(images, labels, appearance=tiny_model)
    assert {report.source for report in reports} == {"image 20", "image 30"}


@pytest.mark.parametrize("marker", [-1, None])
def test_context_model_scores_only_labelled_images(tiny_model, tiny_scenes, marker):
    images = tiny_scenes[0][:3]
    correct = tiny_model.predict(images)[0]
    incorrect = tiny_model.classes_[tiny_model.cmn(images)[1].argmin()]
    assert tiny_model.score(images, [correct, incorrect, marker]) == 0.5


@pytest.mark.parametrize("marker", [-1, None])
def test_context_classifier_scores_only_labelled_rows(marker):
    rows = np.tile(0.1 + 0.7 * np.eye(3), (10, 1))
    model = ContextClassifier().fit(rows, [0, 1, 2] * 10)
    assert model.score(rows[:5], [0, 1, 0, 0, marker]) == 0.75

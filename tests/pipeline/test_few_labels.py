"""Accuracy estimates and confidence with few labels per class."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn.base import clone

from holistic_jax import ContextClassifier, ContextModel, audit
from holistic_jax.appearance.kernel import KernelLayer
from holistic_jax.appearance.layer import AppearanceFit
from holistic_jax.appearance.vector_classifier import fit_vector_classifier
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.pipeline.training_metadata import HeldOutPredictions, correct_leave_one_out_bias


@pytest.mark.parametrize("class_size", [2, 3])
def test_no_held_out_accuracy_with_very_small_classes(tiny_model, class_size):
    with pytest.warns(UserWarning, match="too few images"):
        model = clone(tiny_model).fit(*synthetic_scenes(class_size, seed=3, size=(64, 64)))
    assert np.isnan(model.held_out_accuracy_)


def test_mixtures_with_small_classes_support_audit_but_have_no_accuracy(tiny_hcm, tmp_path):
    images, labels = synthetic_scenes(5, seed=2, size=(64, 64))
    with pytest.warns(UserWarning, match="too few images"):
        model = clone(tiny_hcm).fit(images, labels)
    assert np.isnan(model.held_out_accuracy_)
    model.save(path := tmp_path / "model.holistic")
    assert np.isnan(ContextModel.load(path).held_out_accuracy_)
    wrong_labels = [next(label for label in labels if label != labels[0]), *labels[1:]]
    assert 0 in [issue.position for issue in audit(images, wrong_labels, model=path)]


@pytest.mark.parametrize("class_sizes", [[5] * 16, [3, 5, 6, 8] * 4])
def test_corrected_accuracy_matches_that_on_new_vectors(class_sizes):
    rng, y = np.random.default_rng(0), np.repeat(np.arange(16), class_sizes)
    targets, indices, accuracies = np.eye(16, dtype=bool)[y], np.arange(len(y)), []
    for _ in range(40):
        vectors = (3.6 * np.eye(16, 200)[y] + rng.normal(size=(6, len(y), 200))) / 14
        training = SimpleNamespace(targets=targets, groups=indices, representative_indices=indices)
        training.map_patches = lambda _encode, _label, order, rows=vectors[0]: iter(rows[order])
        fit = fit_vector_classifier(None, training, 0.6)
        appearance = AppearanceFit(
            KernelLayer(*[None] * 5), fit.in_sample_bias, fit.held_out_scores
        )
        corrected = correct_leave_one_out_bias(fit.held_out_scores, appearance, training)
        new_scores = vectors[1:] @ fit.support_vectors.T @ fit.weights.T + fit.offsets
        accuracies.append(
            [
                np.mean(scores.argmax(-1) == y)
                for scores in (new_scores, fit.held_out_scores, corrected)
            ]
        )
    expected, uncorrected, actual = np.mean(accuracies, 0)
    assert uncorrected < expected - 0.05
    assert actual == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("correct_count", [0, 5, 6])
def test_interval_matches_wilsons_formula(correct_count):
    targets = np.eye(2, dtype=bool)[(np.arange(6) >= correct_count).astype(int)]
    predictions = HeldOutPredictions(np.arange(6), targets, np.log([[0.9, 0.1]] * 6))
    z = norm.ppf(0.975)
    radius = z * np.sqrt(correct_count * (6 - correct_count) / 6 + z**2 / 4)
    expected = (correct_count + z**2 / 2 + np.array([-radius, radius])) / (6 + z**2)
    np.testing.assert_allclose(predictions.accuracy_interval, expected, atol=1e-9)


@pytest.mark.parametrize("labels_per_class", [1, 2])
@pytest.mark.parametrize("logit_scale", [0.3, 1, 3])
def test_confidence_matches_accuracy_with_few_labels(labels_per_class, logit_scale):
    """At `logit_scale` 1 the rows are the exact posterior of three Gaussian classes."""
    y = np.arange(3000) % 3
    evidence = 1.9 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(len(y), 3))
    rows = softmax(logit_scale * 1.9 * evidence, 1)
    labels = [label if index < 3 * labels_per_class else None for index, label in enumerate(y)]
    probabilities = ContextClassifier().fit(rows[:300], labels[:300]).predict_proba(rows[300:])
    accuracy = np.mean(probabilities.argmax(1) == y[300:])
    assert accuracy > 0.8
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.08)


@pytest.mark.parametrize("seed", range(4))
def test_one_label_per_class_keeps_accuracy_of_noisy_smns(seed):
    y = np.arange(2000) % 8
    rows = softmax(
        1.3 * (1.3 * np.eye(8)[y] + np.random.default_rng(seed).normal(size=(2000, 8))), 1
    )
    model = ContextClassifier().fit(rows[:300], [*range(8), *[None] * 292])
    assert model.score(rows[300:], y[300:]) > np.mean(rows[300:].argmax(1) == y[300:]) - 0.05


def test_one_label_per_class_detects_permuted_columns():
    y = np.arange(1000) % 3
    rows = softmax(3 * (3 * np.eye(3)[y - 1] + np.random.default_rng(0).normal(size=(1000, 3))), 1)
    model = ContextClassifier().fit(rows[:300], [*range(3), *[None] * 297])
    assert model.score(rows[300:], y[300:]) > 0.8

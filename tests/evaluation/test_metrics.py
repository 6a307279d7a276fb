import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as oracle
from sklearn.calibration import calibration_curve

from holistic_jax import HolisticError, HolisticWarning, collect_reports
from holistic_jax.evaluation import evaluate, metrics

seeds = st.integers(0, 2**31)


def generate_predictions(seed, n=60, classes=7):
    """Return probabilities, indicators and labels. The last class has no image."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes - 1, size=n)
    y_true = np.eye(classes, dtype=bool)[labels]
    return softmax(2 * y_true + 2 * rng.normal(size=y_true.shape), 1), y_true, labels


@given(seeds)
def test_classification_metrics_match_scikit_learn(seed):
    scores, y_true, labels = generate_predictions(seed)
    top = scores.argmax(1)
    assert metrics.accuracy(scores, y_true) == pytest.approx(oracle.accuracy_score(labels, top))
    recall = oracle.recall_score(labels, top, labels=np.unique(labels), average="macro")
    assert metrics.mean_class_accuracy(scores, y_true) == pytest.approx(recall)
    assert np.isnan(metrics.class_accuracies(scores, y_true)[-1])
    expected = oracle.confusion_matrix(labels, top, labels=range(7))
    np.testing.assert_array_equal(metrics.confusions(scores, y_true), expected)


@given(seeds, st.integers(1, 20))
def test_calibration_error_matches_calibration_curve(seed, bins):
    probabilities, y_true, labels = generate_predictions(seed)
    confidence = probabilities.max(1)
    accuracies, confidences = calibration_curve(
        probabilities.argmax(1) == labels, confidence, n_bins=bins, strategy="uniform"
    )
    sizes = np.histogram(confidence, bins, (0, 1))[0]
    expected = np.average(np.abs(accuracies - confidences), weights=sizes[sizes > 0])
    assert metrics.calibration_error(probabilities, y_true, bins) == pytest.approx(expected)


@given(seeds, st.integers(1, 40))
def test_annotation_metrics_match_scikit_learn_on_present_tags(seed, top):
    rng = np.random.default_rng(seed)
    y_true = rng.random((25, 30)) < np.linspace(0, 0.3, 30)
    scores = y_true + rng.normal(size=y_true.shape)
    present = y_true.any(0)
    y_pred = (-scores[:, present]).argsort(1).argsort(1) < top
    precision, recall, *_ = oracle.precision_recall_fscore_support(
        y_true[:, present], y_pred, average=None, zero_division=0
    )
    result = metrics.annotation_metrics(scores, y_true, top)
    np.testing.assert_allclose(result.word_precision[present], precision)
    np.testing.assert_allclose(result.word_recall[present], recall)
    assert np.isnan([result.word_precision[~present], result.word_recall[~present]]).all()
    p, r = precision.mean(), recall.mean()
    assert result[:4] == pytest.approx((p, r, 2 * p * r / (p + r), (recall > 0).sum()))


def test_any_label_of_multilabel_image_is_correct():
    y_true = np.array([[1, 1, 0], [1, 1, 0]], bool)
    scores = np.array([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])
    assert metrics.accuracy(scores, y_true) == 0.5
    assert metrics.confusions(scores, y_true).tolist() == [[0, 0, 1], [0, 1, 1], [0, 0, 0]]


def test_nan_row_is_incorrect():
    assert metrics.accuracy(np.full((1, 2), np.nan), np.array([[True, False]])) == 0


def test_evaluate_matches_model_predictions(tiny_model, tiny_unseen):
    images, labels = tiny_unseen
    result = evaluate(tiny_model, images, labels)
    by_smn = tiny_model.concepts_[tiny_model.smn(images).argmax(1)]
    assert result.context.accuracy == oracle.accuracy_score(labels, tiny_model.predict(images))
    assert result.appearance.accuracy == oracle.accuracy_score(labels, by_smn)
    assert result.context.annotation is None


def test_evaluate_excludes_training_unreadable_and_unknown_class_images(
    tiny_model, tiny_scenes, tiny_unseen
):
    clean_images, clean_labels = (part[10:] for part in tiny_unseen)  # no city
    excluded_images = [tiny_scenes[0][0], np.zeros((5, 5), np.uint8), tiny_unseen[0][0]]
    images, labels = excluded_images + clean_images, ["city", "city", "unknown", *clean_labels]
    with collect_reports() as reports, pytest.warns(HolisticWarning, match=r"1 \('city'\)"):
        result = evaluate(tiny_model, images, labels)
    assert {report.source for report in reports} == {"image 0", "image 1", "class 'unknown'"}
    assert result.positions == list(range(3, len(images)))
    assert list(result.left_out.values()) == [1, 1, 1]
    assert result.classes_without_images == ["city"]
    expected = tiny_model.score(clean_images, clean_labels)  # the classes are balanced
    assert result.context.mean_class_accuracy == pytest.approx(expected)


def test_evaluate_raises_when_every_image_is_excluded(tiny_model, tiny_scenes):
    with collect_reports(), pytest.raises(HolisticError, match="72 used in training"):
        evaluate(tiny_model, *tiny_scenes)
    with pytest.raises(HolisticError, match="none of these labels is a class of the model"):
        evaluate(tiny_model, ["a.jpg"], ["unknown"])

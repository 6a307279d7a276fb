"""Classification and annotation metrics. Shapes: n images, C classes or tags.

A prediction is correct if the top class is among the labels of the image. A metric of a class
without images is NaN, and is excluded from means.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from holistic_jax.pipeline.accuracy import Indicators as Indicators
from holistic_jax.pipeline.accuracy import Scores as Scores
from holistic_jax.pipeline.accuracy import class_accuracies as class_accuracies
from holistic_jax.pipeline.accuracy import divide_or_nan
from holistic_jax.pipeline.accuracy import is_right as is_right


class AnnotationMetrics(NamedTuple):
    """The result of `annotation_metrics`.

    Attributes
    ----------
    precision, recall : float
        Means over the tags that occur in `truth`.
    f1 : float
        The harmonic mean of `precision` and `recall`.
    n_plus : int
        The number of tags with nonzero recall.
    word_precision, word_recall : ndarray of shape (n_classes,)
        Per-tag values. NaN for a tag that does not occur in `truth`.
    """

    precision: float
    recall: float
    f1: float
    n_plus: int
    word_precision: Float[np.ndarray, " C"]
    word_recall: Float[np.ndarray, " C"]


def accuracy(scores: Scores, truth: Indicators) -> float:
    """Compute the fraction of images whose top class is among their labels.

    Parameters
    ----------
    scores : ndarray of shape (n_images, n_classes)
        Class scores, such as probabilities. The largest in a row is the prediction.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.

    Returns
    -------
    float
        NaN if there is no image.
    """
    return _compute_mean(is_right(scores, truth))


def mean_class_accuracy(scores: Scores, truth: Indicators) -> float:
    """Compute the balanced accuracy: the mean of `class_accuracies` over classes with images.

    Parameters
    ----------
    scores : ndarray of shape (n_images, n_classes)
        Class scores, such as probabilities. The largest in a row is the prediction.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.

    Returns
    -------
    float
    """
    return _compute_mean(class_accuracies(scores, truth)[truth.any(0)])


def calibration_error(probabilities: Scores, truth: Indicators, bins: int = 15) -> float:
    """Compute the expected calibration error of the top class.

    Parameters
    ----------
    probabilities : ndarray of shape (n_images, n_classes)
        Predicted probabilities.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.
    bins : int, default=15
        The number of equal-width confidence bins.

    Returns
    -------
    float
        The mean absolute difference of confidence and accuracy over bins, weighted by bin size.
    """
    confidence = probabilities.max(1).astype(float)
    bin_indices = np.digitize(confidence, np.linspace(0, 1, bins + 1)[1:-1], right=True)
    bin_errors = np.bincount(bin_indices, confidence - is_right(probabilities, truth))
    return float(np.abs(bin_errors).sum() / len(truth)) if len(truth) else np.nan


def confusions(scores: Scores, truth: Indicators) -> Int[np.ndarray, "C C"]:
    """Compute the confusion matrix.

    A multilabel image counts once if it is classified correctly, and otherwise once per label.

    Parameters
    ----------
    scores : ndarray of shape (n_images, n_classes)
        Class scores, such as probabilities. The largest in a row is the prediction.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.

    Returns
    -------
    int ndarray of shape (n_classes, n_classes)
        Counts by true class (rows) and predicted class (columns).
    """
    predicted, correct = scores.argmax(1), is_right(scores, truth)
    counts = np.diag(np.bincount(predicted[correct], minlength=truth.shape[1]))
    error_rows, labels = np.nonzero(truth & ~correct[:, None])
    np.add.at(counts, (labels, predicted[error_rows]), 1)
    return counts


def annotation_metrics(scores: Scores, truth: Indicators, top: int = 5) -> AnnotationMetrics:
    """Compute precision, recall, F1 and N+ by the Corel5k protocol.

    Only tags that occur in `truth` are ranked. A tag that is never predicted has precision 0.

    Parameters
    ----------
    scores : ndarray of shape (n_images, n_classes)
        Tag scores.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.
    top : int, default=5
        The number of tags predicted for each image.

    Returns
    -------
    AnnotationMetrics
    """
    present_tags = np.flatnonzero(truth.any(0))
    top_columns = present_tags[np.argsort(-scores[:, present_tags], axis=1, kind="stable")[:, :top]]
    predicted = np.zeros_like(truth)
    np.put_along_axis(predicted, top_columns, True, axis=1)
    true_positives = (predicted & truth).sum(0)
    word_recall = divide_or_nan(true_positives, truth.sum(0))
    word_precision = divide_or_nan(true_positives, np.maximum(predicted.sum(0), truth.any(0)))
    precision = _compute_mean(word_precision[present_tags])
    recall = _compute_mean(word_recall[present_tags])
    f1 = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    n_plus = int(np.count_nonzero(true_positives))
    return AnnotationMetrics(precision, recall, f1, n_plus, word_precision, word_recall)


def mean_word_f1(given: Indicators, truth: Indicators) -> float:
    """Compute the mean F1 over the tags that occur in `truth`.

    Parameters
    ----------
    given : bool ndarray of shape (n_images, n_classes)
        Predicted tags.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.

    Returns
    -------
    float
    """
    f1 = divide_or_nan(2 * (given & truth).sum(0), given.sum(0) + truth.sum(0))
    return _compute_mean(f1[truth.any(0)])


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else np.nan

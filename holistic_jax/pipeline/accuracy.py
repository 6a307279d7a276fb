"""Top-1 accuracy, shared by held-out predictions and `evaluation.metrics`, which exports it."""

import numpy as np
from jaxtyping import Bool, Float

Scores = Float[np.ndarray, "n C"]
Indicators = Bool[np.ndarray, "n C"]


def is_right(scores: Scores, truth: Indicators) -> Bool[np.ndarray, " n"]:
    """Return whether each image's top class is among its labels.

    Parameters
    ----------
    scores : ndarray of shape (n_images, n_classes)
        Class scores, such as probabilities. The largest in a row is the prediction.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.

    Returns
    -------
    bool ndarray of shape (n_images,)
        False for a row that contains NaN.
    """
    return np.asarray(truth[np.arange(len(truth)), scores.argmax(1)] & ~np.isnan(scores).any(1))


def class_accuracies(scores: Scores, truth: Indicators) -> Float[np.ndarray, " C"]:
    """Return the accuracy on the images of each class.

    Parameters
    ----------
    scores : ndarray of shape (n_images, n_classes)
        Class scores, such as probabilities. The largest in a row is the prediction.
    truth : bool ndarray of shape (n_images, n_classes)
        Label indicators. An image may have several labels.

    Returns
    -------
    ndarray of shape (n_classes,)
        NaN for a class without images.
    """
    return divide_or_nan(truth[is_right(scores, truth)].sum(0), truth.sum(0))


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide counts elementwise, with NaN where `denominator` is 0."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))

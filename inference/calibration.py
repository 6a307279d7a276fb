"""Calibrate held-out class scores by penalised softmax regression.

Three parameters are fitted: a temperature, and the dependence of a class's scale and offset on its
size. So few can be estimated from a small sample, and they also cover classes of one image.
Shapes: n images, C classes, P parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy.optimize import brentq, minimize, minimize_scalar
lazy from scipy.special import log_softmax

from holistic_jax.parallel.threads import limit_blas_threads

ClassScores = Float[np.ndarray, "n C"]
Targets = Bool[np.ndarray, "n C"]
# Logits and their vector-Jacobian product function, as `jax.vjp` returns them.
LogitsAndVjp = tuple[ClassScores, Callable[[ClassScores], np.ndarray]]
LogitModel = Callable[[np.ndarray], LogitsAndVjp]


@dataclass(frozen=True)
class CalibrationParameters:
    """Tuned constants of calibration.

    The `calibration` benchmark measures their effect; no record says which benchmark set them.
    """

    # A tag's prior is its frequency to this power. Exclusive classes are equally likely.
    tag_prior_power: float = 0.5
    # Prior precisions of the dependence of a class's log scale and offset on its log size.
    size_scale_precision: float = 25.0
    size_offset_precision: float = 4.0


CALIBRATION = CalibrationParameters()


class Calibration(NamedTuple):
    """An affine map from scores to logits.

    Attributes
    ----------
    scale, offset : ndarray of shape (C,)
        The logits are ``scale * scores + offset``.
    loss : float
        The mean penalised cross-entropy at the optimum.
    """

    scale: Float[np.ndarray, " C"]
    offset: Float[np.ndarray, " C"]
    loss: float


def fit_penalised_softmax(
    model: LogitModel,
    soft_targets: ClassScores,
    prior_mean: Sequence[float],
    prior_precision: Sequence[float],
    bounds: Sequence[tuple[float | None, float | None]],
    loss_divisor: float = 1.0,
    **options: float,
) -> tuple[Float[np.ndarray, " P"], float]:
    """Minimise a softmax cross-entropy under an independent normal prior.

    The optimiser is L-BFGS-B or, for one parameter, Brent's bounded method.

    Parameters
    ----------
    model : callable
        Maps parameters of shape (P,) to a new array of logits of shape (n, C), and to a function
        that converts a gradient with respect to the logits into one for the parameters.
    soft_targets : ndarray of shape (n, C)
        Non-negative target weights. A row's sum is its sample weight.
    prior_mean, prior_precision : sequence of P floats
        The prior. L-BFGS-B starts at its mean.
    bounds : sequence of P (lower, upper) pairs
        None means unbounded, which requires P > 1.
    loss_divisor : float, default=1.0
        Divides the loss, which sets the units of the optimiser's tolerances.
    **options
        Options of the SciPy optimiser, such as `ftol` or `xatol`.

    Returns
    -------
    theta : ndarray of shape (P,)
        The maximum a posteriori parameters.
    loss : float
        The penalised cross-entropy, divided by `loss_divisor`.
    """
    row_weights = soft_targets.sum(1, float, keepdims=True)

    def compute_loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        logits, vjp = model(theta)
        # Not `log_softmax`, which would need a second exponential for the gradient.
        logits -= logits.max(1, keepdims=True)
        residuals = np.exp(logits)
        normaliser = residuals.sum(1, keepdims=True)
        residuals *= row_weights / normaliser
        residuals -= soft_targets
        prior_gradient = (theta - prior_mean) * prior_precision
        cross_entropy = np.sum(soft_targets * (np.log(normaliser) - logits), dtype=float)
        loss = cross_entropy + prior_gradient @ (theta - prior_mean) / 2
        return loss / loss_divisor, (vjp(residuals) + prior_gradient) / loss_divisor

    with limit_blas_threads():
        if len(bounds) == 1:
            fit = minimize_scalar(
                lambda x: compute_loss(np.array([x]))[0], bounds=bounds[0], options=options
            )
        else:
            fit = minimize(compute_loss, prior_mean, jac=True, bounds=bounds, options=options)
    return np.atleast_1d(fit.x), fit.fun


def build_linear_model(features: Float[np.ndarray, "n C P"]) -> LogitModel:
    """Build the `model` of `fit_penalised_softmax` whose logits are ``features @ theta``.

    Parameters
    ----------
    features : ndarray of shape (n, C, P)
        The features of each image and class.

    Returns
    -------
    model : callable
    """
    return lambda theta: (features @ theta, lambda residuals: np.tensordot(residuals, features))


def smooth_targets(weights: ClassScores) -> ClassScores:
    """Apply Platt's label smoothing, so that separable classes get a finite scale.

    Parameters
    ----------
    weights : ndarray of shape (n, C)
        Weighted class indicators.

    Returns
    -------
    soft_targets : ndarray of shape (n, C)
        With the same row sums.
    """
    return np.asarray(weights + (weights.mean(1, keepdims=True) - weights) / (weights.sum() + 2))


def is_multilabel(targets: Targets) -> bool:
    """Return whether any image has more than one label.

    Parameters
    ----------
    targets : bool ndarray of shape (n, C)
        Class indicators.

    Returns
    -------
    is_multilabel : bool
    """
    return bool(targets.sum(1).max() > 1)


def compute_label_weights(targets: Targets) -> ClassScores:
    """Compute class-balanced label weights.

    Parameters
    ----------
    targets : bool ndarray of shape (n, C)
        Class indicators.

    Returns
    -------
    weights : ndarray of shape (n, C)
        They sum to the effective sample size. A class of one image gets 0.
    """
    sizes = targets.sum(0)
    power = CALIBRATION.tag_prior_power - 1 if is_multilabel(targets) else -1.0
    weights = targets * np.where(sizes > 1, np.maximum(sizes, 1) ** power, 0)
    return np.asarray(weights * weights.sum() / max(np.sum(weights**2), 1e-30))


def extrapolate_held_out_scores(
    scores: ClassScores, targets: Targets, sizes: Int[np.ndarray, " C"]
) -> ClassScores:
    """Extrapolate true-class scores from m − 1 training images of the class to all m.

    The centred score is scaled as a sum of m − 1 terms is to one of m: the mean grows in
    proportion, and the deviation by the square root. With m = 2, that doubles the mean.

    Parameters
    ----------
    scores : ndarray of shape (n, C)
        Centred leave-one-out scores.
    targets : bool ndarray of shape (n, C)
        The entries to extrapolate.
    sizes : int ndarray of shape (C,)
        The number m of training images in each class.

    Returns
    -------
    scores : ndarray of shape (n, C)
    """
    growth = sizes / np.maximum(sizes - 1, 1)
    mean = np.sum(scores * targets) / max(targets.sum(), 1)
    return np.where(targets, mean * growth + (scores - mean) * np.sqrt(growth), scores)


def fit_calibration(
    scores: ClassScores,
    weights: ClassScores,
    sizes: Int[np.ndarray, " C"],
    expected_scale: float = 1.0,
    scale_by_size: bool = False,
    scale_precision: float = 1.0,
) -> Calibration:
    """Fit ``softmax(scale * scores + offset)`` to weighted labels.

    Parameters
    ----------
    scores : ndarray of shape (n, C)
        Held-out scores.
    weights : ndarray of shape (n, C)
        The result of `compute_label_weights`.
    sizes : int ndarray of shape (C,)
        The number of training images in each class.
    expected_scale : float, default=1.0
        The median of the scale's log-normal prior.
    scale_by_size : bool, default=False
        Whether a class's scale depends on its size, as its offset does.
    scale_precision : float, default=1.0
        The prior precision of the log scale.

    Returns
    -------
    calibration : Calibration
    """
    scores = extrapolate_held_out_scores(scores - scores.mean(1, keepdims=True), weights > 0, sizes)
    # A class of one image has no held-out score, so it is treated like the next smallest.
    log_size = np.log(np.maximum(sizes, sizes[sizes > 1].min(initial=sizes.max())))
    log_size -= np.average(log_size, weights=sizes)
    size_effect = log_size * scale_by_size

    def compute_affine(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.exp(theta[0] - theta[1] * size_effect), theta[2] * log_size

    def compute_logits(theta: np.ndarray) -> LogitsAndVjp:
        scale, offset = compute_affine(theta)

        def compute_vjp(residuals: ClassScores) -> np.ndarray:
            by_scale = np.einsum("nc,nc->c", residuals, scores) * scale
            return np.array([by_scale.sum(), -by_scale @ size_effect, residuals.sum(0) @ log_size])

        return scores * scale + offset, compute_vjp

    log_scale = np.log(expected_scale)
    prior_mean, bounds = (log_scale, 0, 0), [(log_scale - 8, log_scale + 8), (-1, 1), (-4, 4)]
    precision = scale_precision, CALIBRATION.size_scale_precision, CALIBRATION.size_offset_precision
    targets = smooth_targets(weights)
    theta, loss = fit_penalised_softmax(
        compute_logits, targets, prior_mean, precision, bounds, targets.sum() + 1, ftol=1e-6
    )
    scale, offset = compute_affine(theta)
    return Calibration(scale.astype(np.float32), offset.astype(np.float32), loss)


def fit_logit_scale(scores: ClassScores, soft_targets: ClassScores) -> float:
    """Fit the multiplier of `scores` whose softmax best matches `soft_targets`.

    Parameters
    ----------
    scores : ndarray of shape (n, C)
        Logits.
    soft_targets : ndarray of shape (n, C)
        Target probabilities.

    Returns
    -------
    scale : float
        In [e⁻⁶, e²]. Its logarithm has a standard normal prior.
    """

    def compute_logits(theta: np.ndarray) -> LogitsAndVjp:
        scale = np.exp(theta).astype(np.float32)
        return scale * scores, lambda residuals: scale * np.vdot(residuals, scores)

    theta, _ = fit_penalised_softmax(compute_logits, soft_targets, [0], [1], [(-6, 2)], xatol=1e-3)
    return float(np.exp(theta[0]))


def fit_confidence_shrinkage(logits: ClassScores, weights: ClassScores) -> float:
    """Find the largest logit multiplier at which mean confidence does not exceed accuracy.

    With many classes the unlikely ones dominate the loss, which can leave the top class
    overconfident. One standard error of the accuracy is allowed.

    Parameters
    ----------
    logits : ndarray of shape (n, C)
        Calibrated held-out logits.
    weights : ndarray of shape (n, C)
        The result of `compute_label_weights`.

    Returns
    -------
    factor : float
        In [0.5, 1].
    """
    row_weights = weights.sum(1) + 1e-12
    total = row_weights.sum()
    accuracy = weights[np.arange(len(logits)), logits.argmax(1)].sum() / total
    limit = accuracy + np.sqrt((accuracy * (1 - accuracy) + 1 / total) / total)

    def compute_excess(factor: float) -> float:
        confidence = np.exp(log_softmax(factor * logits, -1).max(1))
        return float(np.average(confidence, weights=row_weights) - limit)

    if compute_excess(1) <= 0:
        return 1.0
    return float(brentq(compute_excess, 0.5, 1, xtol=1e-3)) if compute_excess(0.5) < 0 else 0.5


def estimate_logit_scale(scores: ClassScores) -> float:
    """Estimate the calibrating multiplier of `scores` from the overlap of classes, without labels.

    If the rows of each predicted class are a spherical Gaussian, whose mean is higher in that
    class's column, the log odds are `max_scale * scores`. That is an upper bound, since true
    classes overlap more than predicted ones. For calibrated scores it is about 1 to 2.

    Parameters
    ----------
    scores : ndarray of shape (n, C)
        Logits of unknown scale.

    Returns
    -------
    scale : float
        The number in [max_scale − 1, max_scale] that is nearest to 1.
    """
    class_count = scores.shape[1]
    centred = scores - scores.mean(1, float, keepdims=True)
    mean_maximum = centred.max(1).mean()
    separation = mean_maximum * class_count / (class_count - 1)
    variance = (np.mean(np.sum(centred**2, 1)) - separation * mean_maximum) / (class_count - 1)
    max_scale = (separation + 1e-9) / (variance + 1e-2 * separation**2 + 1e-9)
    return float(np.clip(1, max_scale - 1, max_scale))

"""Fit a calibrated ridge classifier to one vector per image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from holistic_jax.data.splits import rank_in_class
from holistic_jax.features.patches import Patches
from holistic_jax.inference.calibration import compute_label_weights, fit_calibration
from holistic_jax.inference.ridge import Kernels, RidgeResult, fit_ridges
from holistic_jax.training.training_set import TrainingSet

Penalty = Annotated[float, Meta(ge=1e-4, le=1e4)]
BatchEncoder = Callable[[Patches], Float[Array, "B F"]]


@dataclass(frozen=True)
class RidgeCalibrationParameters:
    """Tuned constants that convert ridge scores to log odds.

    The `calibration` benchmark measures their effect; no record says which benchmark set them.
    """

    prior_scale: float = 15  # the prior median of the scale from ridge scores to log odds
    scale_precision: float = 4  # the prior precision of its logarithm
    # With this many images, a class's log standard deviation is shrunk halfway to the mean.
    half_shrinkage_images: int = 50


RIDGE_CALIBRATION = RidgeCalibrationParameters()


@dataclass(frozen=True, kw_only=True)
class VectorClassifier:
    """A classifier whose scores are `weights @ link(support_vectors @ vector) + offsets`."""

    support_vectors: Float[np.ndarray, "m F"]
    weights: Float[np.ndarray, "L m"]
    offsets: Float[np.ndarray, " L"]
    in_sample_bias: Float[np.ndarray, "images L"]
    held_out_scores: Float[np.ndarray, "images L"]


def fit_vector_classifier(
    encode: BatchEncoder,
    training: TrainingSet,
    penalty: float,
    link: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> VectorClassifier:
    """Fit a kernel ridge, and calibrate it on leave-one-group-out scores."""
    return fit_vector_classifiers(encode, training, penalty, lambda a, b: [link(a @ b.T)])[0]


def fit_vector_classifiers(
    encode: BatchEncoder, training: TrainingSet, penalty: float, kernels: Kernels
) -> list[VectorClassifier]:
    """Fit one classifier for each of `kernels`, in one pass over the images."""
    # In this order, every class gets support vectors.
    order = np.argsort(rank_in_class(training.targets), kind="stable")
    vectors = training.map_patches(encode, "Learning concepts", order)
    targets, groups = training.targets[order].astype(float), training.groups[order]
    ridges = fit_ridges(vectors, targets, penalty, kernels, groups)
    return [_calibrate_ridge(ridge, np.argsort(order), training) for ridge in ridges]


def _calibrate_ridge(
    ridge: RidgeResult, row_indices: np.ndarray, training: TrainingSet
) -> VectorClassifier:
    """Calibrate `ridge`, whose scores of training image i are in row `row_indices[i]`."""
    parameters, representatives = RIDGE_CALIBRATION, training.representative_indices
    scores = ridge.scores[row_indices].astype(np.float32)
    held_out = ridge.held_out[row_indices].astype(np.float32)
    targets, count = training.targets[representatives], len(representatives)
    # Leaving an image out makes its class rarer, which matters in a small sample. Correct that.
    centred_targets = training.targets - training.targets.mean(0, dtype=np.float32)
    total = held_out.sum(1, keepdims=True) / training.targets.sum(1, np.float32, keepdims=True)
    held_out += total * centred_targets / max(count - 1, 1)

    # Ridge gives a rare or a hard class small scores, so each class's are standardised first.
    log_std = np.log(held_out.std(0) + 1e-6)
    gain = np.exp((log_std.mean() - log_std) * count / (count + parameters.half_shrinkage_images))
    label_weights, sizes = compute_label_weights(targets), targets.sum(0)
    # A majority class scores near its own mean, and a class of one image has no held-out score to
    # locate their boundary. That class must exceed its mean by up to two standard deviations.
    centre = held_out.mean(0) + (sizes == 1) * held_out.std(0) * float(2 * sizes.max() / count)
    scale, offsets, _ = fit_calibration(
        (held_out[representatives] - centre) * gain,
        label_weights,
        sizes,
        parameters.prior_scale,
        scale_by_size=True,
        scale_precision=parameters.scale_precision,
    )
    scale, offsets = scale * gain, offsets - scale * gain * centre
    return VectorClassifier(
        support_vectors=ridge.support_vectors,
        weights=ridge.weights * scale[:, None],
        offsets=offsets,
        in_sample_bias=(scores - held_out) * scale,
        held_out_scores=held_out * scale + offsets,
    )

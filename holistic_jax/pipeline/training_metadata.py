"""What a model stores about its training set: image hashes and held-out predictions.

Shapes: n images, m queried images, u unlabelled images, L concepts, C classes.
"""

import json
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8, UInt64
lazy from scipy.special import log_softmax
lazy from scipy.stats import binomtest

from holistic_jax.appearance.layer import AppearanceFit, VectorLayer
from holistic_jax.context.layer import MIN_VALIDATION_CLASS_SIZE
from holistic_jax.data.labels import Label
from holistic_jax.data.near_duplicates import (
    PERCEPTUAL_HASH_SHAPE,
    PerceptualHashes,
    match_near_duplicates,
)
from holistic_jax.inference.calibration import (
    compute_label_weights,
    extrapolate_held_out_scores,
    fit_calibration,
)
from holistic_jax.pipeline.accuracy import class_accuracies, is_right
from holistic_jax.training.training_set import TrainingSet

# In a smaller class, the held-out image is often the only one of its subtype.
MIN_CLASS_SIZE = 5


class ConceptProfiles(NamedTuple):
    """The classes that a fit discovered, and the characteristic concepts of every class."""

    discovered_sizes: dict[str, int]  # the number of images, largest first
    concepts: list[list[str]]  # of the model's classes, then of the other discovered ones

    def encode(self) -> UInt8[np.ndarray, " bytes"]:
        """Return the fields as JSON, in an array that a model file can store."""
        return np.frombuffer(json.dumps(self).encode(), np.uint8)

    def get_class_concepts(self, classes: list[Label]) -> dict[Label, list[str]]:
        """Map the model's `classes` and the discovered ones to their concepts."""
        names = dict.fromkeys([*classes, *self.discovered_sizes])
        return dict(zip(names, self.concepts, strict=False))


class TrainingMetadata(NamedTuple):
    """Identifies the training images, so that evaluation never treats them as test images."""

    pixel_hashes: UInt64[np.ndarray, " n"]  # sorted and unique
    in_sample_bias: Float[np.ndarray, "n L"]
    perceptual_hashes: PerceptualHashes | None = None  # those that can identify near-duplicates
    unlabelled_hashes: UInt64[np.ndarray, " u"] | None = None
    class_sizes: Int[np.ndarray, " C"] | None = None  # excludes the images of a reused layer
    held_out_predictions: HeldOutPredictions | None = None
    concept_profiles: UInt8[np.ndarray, " bytes"] | None = None  # from `ConceptProfiles.encode`

    @property
    def n_unlabelled(self) -> int:
        """The number of unlabelled training images."""
        return 0 if self.unlabelled_hashes is None else len(self.unlabelled_hashes)

    @property
    def profiles(self) -> ConceptProfiles:
        """The decoded `concept_profiles`, which are empty without a zero-shot appearance layer."""
        if self.concept_profiles is None:
            return ConceptProfiles({}, [])
        return msgspec.convert(json.loads(self.concept_profiles.tobytes()), ConceptProfiles)

    @classmethod
    def from_training_set(
        cls, training: TrainingSet, in_sample_bias: Float[np.ndarray, "n L"]
    ) -> TrainingMetadata:
        """Record the labelled images of `training`."""
        hashes, indices = np.unique(training.pixel_hashes, return_index=True)
        sizes = training.targets.sum(0, np.int32)
        return cls(hashes, in_sample_bias[indices], training.perceptual_hashes, class_sizes=sizes)

    def merge_base(self, base: TrainingMetadata) -> TrainingMetadata:
        """Add the images of a reused appearance layer, whose `in_sample_bias` takes precedence."""
        hashes, indices = np.unique(np.r_[base.pixel_hashes, self.pixel_hashes], return_index=True)
        return self._replace(
            pixel_hashes=hashes,
            in_sample_bias=np.concatenate([base.in_sample_bias, self.in_sample_bias])[indices],
            perceptual_hashes=_merge_hashes(base.perceptual_hashes, self.perceptual_hashes),
            unlabelled_hashes=_merge_hashes(base.unlabelled_hashes, self.unlabelled_hashes),
        )

    def is_consistent(self, n_concepts: int, n_classes: int) -> bool:
        """Return whether arrays loaded from a file have valid shapes and dtypes."""
        hashes, predictions = self.perceptual_hashes, self.held_out_predictions
        hash_layout = np.dtype(np.uint8), PERCEPTUAL_HASH_SHAPE
        return (
            self.pixel_hashes.ndim == 1
            and (self.unlabelled_hashes is None or self.unlabelled_hashes.ndim == 1)
            and self.in_sample_bias.shape == (len(self.pixel_hashes), n_concepts)
            and (hashes is None or (hashes.dtype, hashes.shape[1:]) == hash_layout)
            and (self.class_sizes is None or self.class_sizes.shape == (n_classes,))
            and (predictions is None or predictions.is_consistent(n_classes))
        )

    def contains_near_duplicates(self, hashes: PerceptualHashes) -> Bool[np.ndarray, " m"]:
        """Return whether each perceptual hash matches that of a training image."""
        stored = hashes[:0] if self.perceptual_hashes is None else self.perceptual_hashes
        return match_near_duplicates(hashes, stored)

    def get_in_sample_bias(self, hashes: UInt64[np.ndarray, " m"]) -> Float[np.ndarray, "m L"]:
        """Look up `in_sample_bias` by pixel hash. It is 0 for images outside the training set."""
        is_stored = np.isin(hashes, self.pixel_hashes)
        bias = np.zeros((len(hashes), self.in_sample_bias.shape[1]), np.float32)
        bias[is_stored] = self.in_sample_bias[np.searchsorted(self.pixel_hashes, hashes[is_stored])]
        return bias


def _merge_hashes(base: np.ndarray | None, hashes: np.ndarray | None) -> np.ndarray | None:
    if base is None:
        return hashes
    return np.unique(base if hashes is None else np.concatenate([base, hashes]), axis=0)


class HeldOutPredictions(NamedTuple):
    """The prediction for one image per duplicate group, held out of both layers."""

    pixel_hashes: UInt64[np.ndarray, " n"]
    targets: Bool[np.ndarray, "n C"]
    log_probabilities: Float[np.ndarray, "n C"]
    # Replaces `MIN_CLASS_SIZE` where `correct_leave_one_out_bias` has no correction.
    min_class_size: Int[np.ndarray, ""] | None = None

    @classmethod
    def from_scores(
        cls, training: TrainingSet, log_probabilities: np.ndarray, is_corrected: bool = True
    ) -> HeldOutPredictions | None:
        """Keep the images that share a class with another image. Return None if there are none."""
        indices = training.representative_indices
        pixel_hashes, targets = training.pixel_hashes[indices], training.targets[indices]
        if not (mask := targets[:, targets.sum(0) > 1].any(1)).any():
            return None
        log_probabilities = np.asarray(log_probabilities[mask], np.float32)
        min_class_size = None if is_corrected else np.array(MIN_VALIDATION_CLASS_SIZE)
        return cls(pixel_hashes[mask], targets[mask], log_probabilities, min_class_size)

    @property
    def is_correct(self) -> Bool[np.ndarray, " n"]:
        """Whether each image's top class is among its labels."""
        return is_right(self.log_probabilities, self.targets)

    @property
    def accuracy(self) -> float:
        """The top-1 accuracy, or NaN if most images are in classes small enough to bias it."""
        if np.median(self.targets @ self.targets.sum(0)) < (self.min_class_size or MIN_CLASS_SIZE):
            return np.nan
        return float(self.is_correct.mean())

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval of `accuracy`."""
        if np.isnan(self.accuracy):
            return np.nan, np.nan
        test = binomtest(int(self.is_correct.sum()), len(self.targets))
        low, high = test.proportion_ci(method="wilson")
        return float(low), float(high)

    @property
    def class_accuracies(self) -> Float[np.ndarray, " C"]:
        """The accuracy of each class, or NaN for a class with no prediction."""
        return class_accuracies(self.log_probabilities, self.targets)

    def is_consistent(self, n_classes: int) -> bool:
        """Return whether arrays loaded from a file have valid shapes, dtypes and values."""
        shape = *self.pixel_hashes.shape, n_classes
        return (
            self.targets.shape == self.log_probabilities.shape == shape
            and len(shape) == 2
            and self.targets.dtype == bool
            and self.targets.size > 0
            and (self.min_class_size is None or self.min_class_size.ndim == 0)
            and bool(np.all(self.log_probabilities <= 1e-3))
        )


def average_over_duplicates(
    log_probabilities: Float[np.ndarray, "n C"], appearance: AppearanceFit, training: TrainingSet
) -> Float[np.ndarray, "n C"]:
    """Shift each group's held-out `log_probabilities` from its representative to its mean score.

    The representative may be a rotated copy, which is harder to classify than the original.
    Averaging reduces variance, so the temperature is refitted. The model itself is not changed:
    it classifies single images, and stays calibrated on those.
    """
    representatives, group_index = np.unique(training.groups, return_inverse=True)
    if (scores := appearance.held_out_scores) is None or len(representatives) == len(group_index):
        return log_probabilities
    sums = np.zeros(log_probabilities.shape)
    np.add.at(sums, group_index, scores - scores[training.groups])
    averaged = log_probabilities + sums / np.bincount(group_index)[:, None]
    targets = training.targets[representatives]
    scale, original_scale = (
        fit_calibration(logits, compute_label_weights(targets), targets.sum(0)).scale
        for logits in (averaged, log_probabilities)
    )
    return np.asarray(log_softmax(averaged * scale / original_scale, -1))


def correct_leave_one_out_bias(
    log_probabilities: Float[np.ndarray, "n C"], appearance: AppearanceFit, training: TrainingSet
) -> Float[np.ndarray, "n C"]:
    """Return the representatives' held-out `log_probabilities` as new images would get them.

    A ridge score is a sum over training images. Leaving one out removes a term from its own class
    and from no other, which halves that score in a class of two. Mixtures and reused layers have
    no such correction, and other layers need none: their folds reduce every class alike.
    """
    if appearance.held_out_scores is None or not isinstance(appearance.layer, VectorLayer):
        return log_probabilities
    indices = training.representative_indices
    targets = training.targets[indices]
    sizes = targets.sum(0)
    scores = (appearance.held_out_scores - appearance.zero_shot_scores)[indices]
    scores = scores - scores.sum(1, keepdims=True) / max(np.count_nonzero(sizes), 1)
    bias = extrapolate_held_out_scores(scores, targets & (sizes > 1), sizes) - scores
    return np.asarray(log_softmax(log_probabilities + bias, -1))

"""Multilabel classification: a probability and a decision threshold for each tag.

A tag's evidence combines the score of its concept with a kernel ridge on all the concept scores.
The ridge is fitted to held-out scores, so it models which tags co-occur and which are confused. It
uses the scores before any softmax, in which one strong tag would suppress the rest. Platt scaling
converts the evidence to probabilities.
Shapes: n images, m support vectors, L concepts, T tags.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
lazy from scipy.special import expit, log_expit, logit

from holistic_jax.context.layer import cast_to_float32
from holistic_jax.data.labels import Label
from holistic_jax.data.splits import rank_in_class
from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.calibration import extrapolate_held_out_scores
from holistic_jax.inference.ridge import fit_ridges

MAX_STEPS, TOLERANCE = 30, 0.01  # of Fisher scoring


@dataclass(frozen=True)
class TaggingParameters:
    """Tuned constants of tagging, set on Corel5k, the data of the `captions` benchmark.

    The first three are also read at prediction time, so saved models depend on them.
    """

    kernel_gamma: float = 3.5  # the kernel is exp(kernel_gamma · (cosine − 1))
    negative_slope: float = 0.4  # the weight of negative z-scores, which are less informative
    # A constant feature, which gives weak and strong scores different directions.
    intercept: float = 0.6
    ridge: float = 1.0  # the penalty of the kernel ridge
    frequency_power: float = 0.35  # a concept's weight in the kernel is its frequency to this power
    # The ridge's weight rises to this maximum, and reaches half of it at this many images.
    # Validation cannot select it, since each held-out score depends on the other images' tags.
    max_ridge_weight: float = 0.5
    half_weight_images: int = 300
    prior_slope: float = 3.0  # the prior median of Platt's slope
    common_precision: float = 4.0  # the prior precision of the tags' common log slope
    slope_precision: float = 16.0  # that of each tag's log slope, around the common one
    offset_precision: float = 0.1  # that of each tag's offset, around its base log odds


TAGGING = TaggingParameters()


class ScoreNormaliser(NamedTuple):
    """Standardises concept scores, and maps them to the ridge's unit feature vectors."""

    centre: Float[np.ndarray, " L"]
    std: Float[np.ndarray, " L"]
    # 1 if only the differences between an image's scores are meaningful, as with likelihoods.
    relative: Float[np.ndarray, ""]
    frequency_weights: Float[np.ndarray, " L"]

    def __call__(self, scores: Any) -> tuple[Float[Array, "... L"], Float[Array, "... L+1"]]:
        """Return the z-scores and the feature vector."""
        z = (scores - self.relative * scores.mean(-1, keepdims=True) - self.centre) / self.std
        x = jnp.maximum(z, TAGGING.negative_slope * z) * self.frequency_weights
        x = jnp.concatenate([x, jnp.full_like(z[..., :1], TAGGING.intercept)], -1)
        return z, x / jnp.linalg.norm(x, axis=-1, keepdims=True)


class TagClassifier(NamedTuple):
    """A calibrated binary classifier of concept scores for each tag."""

    normaliser: ScoreNormaliser
    concept_indices: Int[np.ndarray, " T"]  # of the concept with the tag's name
    concept_weights: Float[np.ndarray, " T"]  # 0 if there is no such concept
    support_vectors: Float[np.ndarray, "m L+1"]
    weights: Float[np.ndarray, "T m"]
    slopes: Float[np.ndarray, " T"]
    offsets: Float[np.ndarray, " T"]
    log_thresholds: Float[np.ndarray, " T"]  # the log probability from which a tag is assigned

    def predict_log_proba(self, scores: Float[Array, " L"]) -> Float[Array, " T"]:
        """Return each tag's log probability, from one image's concept scores."""
        z, features = self.normaliser(scores)
        kernel = jnp.exp(TAGGING.kernel_gamma * (matmul(self.support_vectors, features) - 1))
        evidence = self.concept_weights * z[self.concept_indices] + matmul(self.weights, kernel)
        return jax.nn.log_sigmoid(self.slopes * jnp.arcsinh(evidence / 2) + self.offsets)


def fit_tag_classifier(
    scores: Float[np.ndarray, "n L"],
    targets: Bool[np.ndarray, "n T"],
    concepts: Sequence[Label],
    tags: Sequence[Label],
    relative: bool,
) -> tuple[TagClassifier, Float[np.ndarray, "n T"]]:
    """Fit to the held-out scores of distinct images. Also return their log probabilities."""
    order = np.argsort(rank_in_class(targets), kind="stable")  # every tag gets support vectors
    scores, targets, sizes = scores[order], targets[order], targets.sum(0)
    index_by_name = {str(name): index for index, name in enumerate(concepts)}
    indices = np.array([index_by_name.get(str(tag), -1) for tag in tags], np.int32)
    has_concept = indices >= 0
    frequencies = np.full(len(concepts), sizes.mean())
    frequencies[indices[has_concept]] = sizes[has_concept]
    normaliser = _fit_normaliser(scores, frequencies**TAGGING.frequency_power, relative)
    z, features = map(np.asarray, jax.jit(ScoreNormaliser.__call__)(normaliser, scores))

    rows, centred = iter(features), targets - targets.mean(0)
    (ridge,) = fit_ridges(rows, centred, TAGGING.ridge, lambda a, b: [_compute_kernel(a @ b.T)])
    ridge_weight = TAGGING.max_ridge_weight * len(z) / (len(z) + TAGGING.half_weight_images)
    concept_weights = has_concept * (1 - ridge_weight)
    gain = (1 - concept_weights) / (ridge.held_out.std(0) + 1e-4)
    held_out = concept_weights * z[:, indices] + gain * ridge.held_out
    evidence = extrapolate_held_out_scores(held_out, targets & (sizes > 1), sizes)

    compressed = np.arcsinh(evidence / 2, dtype=np.float32)  # log odds are sublinear in evidence
    slopes, offsets = fit_platt_scaling(compressed, targets)
    log_thresholds = np.log(select_tag_thresholds(expit(slopes * compressed + offsets)))
    vectors, weights = ridge.support_vectors, gain[:, None] * ridge.weights
    arrays = cast_to_float32(concept_weights, vectors, weights, slopes, offsets, log_thresholds)
    log_probabilities = log_expit(slopes * np.arcsinh(held_out / 2) + offsets)
    return TagClassifier(normaliser, indices, *arrays), log_probabilities[np.argsort(order)]


def _fit_normaliser(scores: np.ndarray, weights: np.ndarray, relative: bool) -> ScoreNormaliser:
    scores = scores - relative * scores.mean(1, keepdims=True)
    centre, std, weights = scores.mean(0), scores.std(0) + 1e-4, weights / np.linalg.norm(weights)
    return ScoreNormaliser(*cast_to_float32(centre, std, relative, weights))


def _compute_kernel(cosines: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(TAGGING.kernel_gamma * (cosines - 1)))


def fit_platt_scaling(
    scores: Float[np.ndarray, "n T"], targets: Bool[np.ndarray, "n T"]
) -> tuple[Float[np.ndarray, " T"], Float[np.ndarray, " T"]]:
    """Fit Platt's slope and offset for each tag, by Fisher scoring.

    Slopes are positive and shrunk towards a common one, which dominates for a rare tag.
    """
    base_odds = logit((targets.sum(0) + 0.5) / (len(targets) + 1))
    prior_log_slope = np.log(TAGGING.prior_slope)
    offsets, log_slopes = base_odds, np.full(len(base_odds), prior_log_slope)
    for _ in range(MAX_STEPS):
        x = scores * np.exp(log_slopes, dtype=np.float32)
        p = expit(x + offsets.astype(np.float32))
        error, weight = p - targets, p * (1 - p)
        # Derivatives with respect to the offset, then to the log slope with the offset eliminated.
        gradient = error.sum(0) + TAGGING.offset_precision * (offsets - base_odds)
        curvature = weight.sum(0) + TAGGING.offset_precision
        coupling = np.sum(weight * x, 0) / curvature
        information = np.sum(weight * x**2, 0) - coupling**2 * curvature
        # The precision-weighted estimate of each log slope.
        estimate = log_slopes * information - (np.sum(error * x, 0) - coupling * gradient)

        shrinkage = TAGGING.slope_precision / (information + TAGGING.slope_precision)
        common = shrinkage @ estimate + TAGGING.common_precision * prior_log_slope
        common /= shrinkage @ information + TAGGING.common_precision
        optimum = shrinkage * (common + estimate / TAGGING.slope_precision)
        slope_step = np.clip(optimum - log_slopes, -0.5, 0.5)
        offset_step = np.clip(-gradient / curvature - coupling * slope_step, -2, 2)
        log_slopes, offsets = log_slopes + slope_step, offsets + offset_step
        if np.abs([slope_step, offset_step]).max() < TOLERANCE:
            break
    return np.exp(log_slopes), offsets


def select_tag_thresholds(probabilities: Float[np.ndarray, "n T"]) -> Float[np.ndarray, " T"]:
    """Return half of each tag's maximum expected F1, which is the threshold that attains it.

    See Lipton, Elkan and Narayanaswamy (2014). A rare tag's empirical F1 would be too noisy.
    """
    true_positives = np.cumsum(-np.sort(-probabilities, 0), 0, float)
    predicted_counts = np.arange(1, len(true_positives) + 1)[:, None]
    return np.asarray(np.max(true_positives / (predicted_counts + true_positives[-1]), 0))

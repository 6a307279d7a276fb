"""Detection of images that belong to no class. Probabilities cannot show this: they sum to 1.

The score combines the projection of an image's log SMN on the nearest class prototype with the
Mahalanobis distance of its summary: the mean and log standard deviation of its descriptors.
Colour is excluded, so that greyscale images are not outliers. A non-photographic image can
resemble a class, so it is flagged regardless of its SMN.
Shapes: n images, m summarised images, R regions, S subsets, L concepts, C classes, M entries of a
summary, W entries of its projection.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from holistic_jax.features.patches import DescriptorGroup, Patches
from holistic_jax.inference.arrays import matmul


@dataclass(frozen=True)
class NoveltyParameters:
    """Tuned constants of novelty detection, chosen on the data of the `trust` benchmark."""

    false_positive_rate: float = 0.045  # the fraction of held-out training images that is flagged
    distance_weight: float = 0.4  # relative to the prototype score, both standardised
    shrinkage: float = 0.1  # added to the correlation matrix's diagonal
    outlier_rate: float = 0.01  # the upper quantile to which the two margins below are applied
    graphic_score_margin: float = 0.25  # added to that quantile of each graphic score
    coarse_margin: float = 3.0  # multiplies that quantile of the squared coarse distance
    min_graphic_scores: tuple[float, ...] = 1.6, 2.6, 2.2  # photographs rarely score higher
    min_unlabelled_images: int = 50  # required for a detector if a class has no labelled image


NOVELTY = NoveltyParameters()


class NoveltyDetector(NamedTuple):
    """Thresholds on an image's descriptor summary, SMN and graphic scores."""

    centre: Float[Array | np.ndarray, " M"]
    # Whitening maps of a summary's entries, and of their average in each descriptor group. The
    # latter detects noise and text, where no single entry is extreme. Inliers are in the unit ball.
    fine: Float[Array | np.ndarray, "M entries"]
    coarse: Float[Array | np.ndarray, "M averages"]
    # A log SMN's maximum affine score is the log of the fine ball's squared radius.
    prototypes: Float[Array | np.ndarray, "L C"] | None = None
    offsets: Float[Array | np.ndarray, " C"] | None = None
    graphic_score_thresholds: Float[Array | np.ndarray, " 3"] | None = None
    median_logit_margin: Float[Array | np.ndarray, ""] | None = None  # of held-out images

    def is_novel(self, patches: Patches, log_smns: Float[Array, "R S L"]) -> Bool[Array, ""]:
        """Return whether one image exceeds any threshold."""
        centred = summarise_descriptors(patches) - self.centre
        fine, coarse = (jnp.sum(matmul(centred, basis) ** 2) for basis in (self.fine, self.coarse))
        if self.prototypes is not None and self.offsets is not None:
            fine *= jnp.exp(-jnp.max(matmul(log_smns.mean((0, 1)), self.prototypes) + self.offsets))
        is_outlier = jnp.maximum(fine, coarse) > 1
        if self.graphic_score_thresholds is None:
            return is_outlier
        return is_outlier | jnp.any(patches.graphic_scores > self.graphic_score_thresholds)


class ImageSummaries(NamedTuple):
    """The novelty detector's inputs other than SMNs, for a sample of the training images."""

    smn_indices: Int[np.ndarray, " m"]
    descriptors: Float[np.ndarray, "m M"]  # from `summarise_descriptors`
    graphic_scores: Float[np.ndarray, "m 3"]


def summarise_descriptors(patches: Patches) -> Float[Array, " M"]:
    """Concatenate the mean and the log standard deviation of one image's descriptors."""
    mean = patches.mean_descriptor
    variance = matmul(patches.pooling_weights, (patches.descriptors - mean) ** 2)
    return jnp.concatenate([mean, jnp.log(variance + 1e-5) / 2])


def compute_logit_margin(log_smns: Float[np.ndarray, "n L"]) -> Float[np.ndarray, " n"]:
    """Return each row's maximum minus its mean, which is small if no concept matches."""
    return np.asarray(log_smns.max(1) - log_smns.mean(1))


def summarise_image(patches: Patches) -> tuple[Float[Array, " M"], Float[Array, " 3"]]:
    """Return one image's `descriptors` and `graphic_scores` for `ImageSummaries`."""
    return summarise_descriptors(patches), patches.graphic_scores


def fit_novelty_detector(
    summaries: ImageSummaries,
    group_widths: Mapping[DescriptorGroup, int],
    log_smns: Float[np.ndarray, "n R S L"],
    responsibilities: Bool[np.ndarray, "n C"] | Float[np.ndarray, "n C"],
    is_held_out: bool = True,
) -> NoveltyDetector:
    """Fit to each image's SMNs and class `responsibilities`, ignoring images in no class.

    In-sample SMNs are more confident than new ones, so they get no weight unless `is_held_out`.
    """
    indices, descriptors, graphic_scores = summaries
    groups = np.repeat(np.array(list(group_widths)), list(group_widths.values()))
    masks = np.array([groups == name for name in group_widths if name != DescriptorGroup.COLOUR]).T
    fine, distances = _fit_gaussian(descriptors, np.eye(len(groups))[:, masks.any(1)])
    coarse, coarse_distances = _fit_gaussian(descriptors, masks / masks.sum(0))
    mean_log_smns = log_smns.mean((1, 2))
    prototypes, offsets, scores = _fit_prototypes(mean_log_smns, responsibilities, indices)

    distance_std, score_std = distances.std() + 1e-3, scores.std() + 1e-3
    gain = is_held_out * distance_std / (NOVELTY.distance_weight * score_std)
    fine_threshold = _estimate_threshold(distances - gain * scores, NOVELTY.false_positive_rate)
    coarse_quantile = _estimate_threshold(coarse_distances, NOVELTY.outlier_rate)
    graphic_quantiles = np.quantile(graphic_scores, 1 - NOVELTY.outlier_rate, 0)
    arrays = (
        descriptors.mean(0, dtype=float),
        fine,
        coarse / np.exp((coarse_quantile + np.log(NOVELTY.coarse_margin)) / 2),
        gain * prototypes,
        gain * offsets + fine_threshold,
        np.maximum(graphic_quantiles + NOVELTY.graphic_score_margin, NOVELTY.min_graphic_scores),
        np.median(compute_logit_margin(mean_log_smns)) + 1e-3,
    )
    return NoveltyDetector._make(np.asarray(array, np.float32) for array in arrays)


def _estimate_threshold(scores: Float[np.ndarray, " m"], rate: float) -> float:
    """Return the upper `rate` quantile, plus a margin as small samples underestimate the tail."""
    return float(np.quantile(scores, 1 - rate) + scores.std() * 8 / len(scores))


def _fit_gaussian(
    summaries: Float[np.ndarray, "m M"], projection: Float[np.ndarray, "M/2 W/2"]
) -> tuple[Float[np.ndarray, "M W"], Float[np.ndarray, " m"]]:
    """Return the projected summaries' whitening map and leave-one-out log squared distances."""
    projection = np.kron(np.eye(2), projection)  # of the means and of the log standard deviations
    rows = summaries @ projection
    count, width = rows.shape
    std = rows.std(0) + 1e-3
    z = (rows - rows.mean(0)) / std
    scatter = z.T @ z + (NOVELTY.shrinkage * count + 0.1 * width) * np.eye(width)
    whitening = np.linalg.inv(np.linalg.cholesky(scatter)).T
    inflation = count / (count - 1)
    leverage = inflation * np.sum((z @ whitening) ** 2, 1)
    distances = inflation * leverage / (1 - leverage)  # by Sherman-Morrison
    return projection @ (whitening / std[:, None]), np.log(distances + 1e-9)


def _fit_prototypes(
    log_smns: Float[np.ndarray, "n L"], responsibilities: np.ndarray, indices: Int[np.ndarray, " m"]
) -> tuple[Float[np.ndarray, "L C"], Float[np.ndarray, " C"], Float[np.ndarray, " m"]]:
    """Fit an affine score for each class that is 0 at the overall mean and 1 at the class mean.

    Also return the maximum leave-one-out score of each row in `indices`.
    """
    x = log_smns - log_smns.mean(1, float, keepdims=True)
    centre = np.average(x, 0, responsibilities.sum(1))
    x -= centre
    totals, counts = x.T @ responsibilities, responsibilities.sum(0, float)
    squared_norms = np.sum(totals**2, 0)
    prototypes = totals * counts / (squared_norms + 1e-6)

    x, weights = x[indices], responsibilities[indices]
    products, squares = x @ totals, np.sum(x**2, 1, keepdims=True)
    squared_norms = squared_norms - weights * (2 * products - weights * squares)
    scores = (products - weights * squares) * (counts - weights) / (squared_norms + 1e-6)
    return prototypes, -centre @ prototypes, scores.max(1)

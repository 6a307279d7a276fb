"""An appearance layer for pretrained descriptors: an RBF kernel on an image's mean descriptor.

Such descriptors need no mixture, and their mean is short enough for the model to store one per
training image. Shapes: N patches, D dimensions, G descriptor groups, m support vectors.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from holistic_jax.appearance.greyscale import GREYSCALE, compute_colour_weights
from holistic_jax.appearance.layer import AppearanceConfig, AppearanceFit, linearise_scores
from holistic_jax.appearance.vector_classifier import Penalty, fit_vector_classifier
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.features.stream import load_image, map_patches
from holistic_jax.features.whitening import Whitening
from holistic_jax.inference.arrays import matmul
from holistic_jax.training.training_set import PatchSample, TrainingSet


@dataclass(frozen=True)
class KernelParameters:
    """Tuned constants of the kernel layer. They are read at prediction time.

    The `pretrained` benchmark measures their effect; no record says which benchmark set them.
    """

    gamma: float = 2.0  # the kernel is exp(gamma · (cosine − 1))


KERNEL = KernelParameters()


class KernelLayer(NamedTuple):
    """A kernel classifier of centred, normalised mean descriptors."""

    whitening: Whitening  # only centres, since whitening needs more images than dimensions
    group_masks: Bool[np.ndarray, "D G"]  # the descriptor group of each dimension
    support_vectors: Float[Array | np.ndarray, "m D"]
    weights: Float[Array | np.ndarray, "L m"]
    offsets: Float[Array | np.ndarray, " L"]

    def score_image(self, patches: Patches) -> Float[Array, " L"]:
        """Score the mean descriptor."""
        return self._score_mean(_centre_mean(self.whitening, patches))

    def patch_scores(self, patches: Patches) -> Float[Array, "N L"]:
        """Score each patch by the tangent of the scores at the mean descriptor."""
        return linearise_scores(self._score_mean, self.whitening(patches), patches)

    def encode_image(self, patches: Patches) -> Float[Array, " D"]:
        """Return the centred, normalised mean descriptor."""
        return _encode_image(self.whitening, self.group_masks, patches)

    def embed_image(self, patches: Patches) -> Float[Array, " D"]:
        """Return the result of `encode_image`, which is already short."""
        return self.encode_image(patches)

    def compute_kernel(self, vectors: Float[np.ndarray, "m D"]) -> Float[np.ndarray, "m m"]:
        """Compute the RBF kernel of unit vectors."""
        return _apply_rbf(vectors @ vectors.T)

    def add_support_vectors(self, vectors: np.ndarray, weights: np.ndarray) -> KernelLayer:
        """Append `vectors` and their `weights`."""
        vectors = np.vstack([self.support_vectors, vectors])
        return self._replace(support_vectors=vectors, weights=np.hstack([self.weights, weights]))

    def _score_mean(self, mean: Float[Array, " D"]) -> Float[Array, " L"]:
        cosines = matmul(self.support_vectors, _normalise_groups(self.group_masks, mean))
        return matmul(self.weights, jnp.exp(KERNEL.gamma * (cosines - 1))) + self.offsets


def _apply_rbf(cosines: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(KERNEL.gamma * (cosines - 1)))


def _normalise_groups(masks: Bool[np.ndarray, "D G"], mean: Array) -> Float[Array, " D"]:
    """Scale `mean` to a unit vector in which every descriptor group has the same norm."""
    return mean * jax.lax.rsqrt(masks.shape[1] * matmul(masks, matmul(mean**2, masks)) + 1e-12)


def _encode_image(centring: Whitening, masks: np.ndarray, patches: Patches) -> Float[Array, " D"]:
    return _normalise_groups(masks, _centre_mean(centring, patches))


def _centre_mean(centring: Whitening, patches: Patches) -> Float[Array, " D"]:
    """Centre the mean patch, which equals the mean of the centred patches."""
    position = matmul(patches.pooling_weights, patches.positions)
    return centring(patches._replace(descriptors=patches.mean_descriptor, positions=position))


get_mean_descriptor = attrgetter("mean_descriptor")  # one object, so that it is compiled once


def _estimate_greyscale_directions(training: TrainingSet) -> Float[np.ndarray, "directions D"]:
    """Return the principal directions in which greyscale conversion moves a mean descriptor."""
    extractor, get_means = training.extractor, compile_batched(get_mean_descriptor)
    indices = np.flatnonzero(~training.is_grey)[: GREYSCALE.converted_images]
    means = list(training.map_patches(get_means, "Sampling", indices))
    images = (load_image(extractor, training.images[index]).pixels for index in indices)
    copies = [cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in images if pixels is not None]
    rows = map_patches(get_means, extractor, copies, "Sampling", raise_on_unreadable=True)
    directions = np.linalg.svd(np.subtract([row for _, row in rows], means), full_matrices=False).Vh
    return directions[: -(-len(indices) // GREYSCALE.images_per_direction)]


class KernelConfig(AppearanceConfig, frozen=True, tag="kernel"):
    """Kernel ridge regression on mean descriptors."""

    ridge: Penalty = 0.2

    layer = KernelLayer
    uses_mean_descriptor_only = True

    def fit(self, training: TrainingSet, sample: PatchSample, seed: int) -> AppearanceFit:
        """Fit the centring and the classifier."""
        widths = list(training.extractor.group_widths.values())
        masks = np.repeat(np.eye(len(widths), dtype=bool), widths, 0)
        matrix = np.eye(len(masks) + 2, len(masks), dtype=np.float32)
        # If the absence of colour could predict a class, project it out.
        if not training.is_grey.all() and compute_colour_weights(training).min() < 1:
            directions = _estimate_greyscale_directions(training)
            matrix[:-2] -= directions.T @ directions
        centring = Whitening(matrix, -sample.mean(0, dtype=float).astype(np.float32) @ matrix)
        encode = compile_batched(_encode_image, centring, masks)
        fit = fit_vector_classifier(encode, training, self.ridge, link=_apply_rbf)
        layer = KernelLayer(centring, masks, fit.support_vectors, fit.weights, fit.offsets)
        return AppearanceFit(layer, fit.in_sample_bias, fit.held_out_scores)

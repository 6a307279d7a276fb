"""Self-training of a `VectorLayer` on the pseudo-labels of `context.semi_supervised`.

A kernel ridge regression adds to the layer's scores. Each image is scored only by the others'
pseudo-labels, so that none confirms itself. Shapes: m images, F features, L concepts.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Float
lazy from scipy.linalg import inv

from holistic_jax.appearance.layer import AppearanceFit, VectorLayer
from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.context.layer import LogSmns
from holistic_jax.context.semi_supervised import SEMI_SUPERVISED, PseudoLabelTargets
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.training.training_set import TrainingSet

MAX_RIDGE_IMAGES = 4000  # with more than half as many labels, self-training gains nothing


@dataclass(frozen=True)
class RidgeSelfTrainer:
    """A `SelfTrainer` that fits a kernel ridge to the pseudo-label targets."""

    layer: VectorLayer
    pooling: SmnPooling
    ridge: float
    vectors: Float[np.ndarray, "m F"]
    scores: Float[np.ndarray, "m L"]  # before self-training; those of labelled images are held out
    remaining_images: TrainingSet | None = None

    @cached_property
    def _inverse_gram(self) -> Float[np.ndarray, "m m"]:
        gram = self.layer.compute_kernel(self.vectors).astype(float)
        gram[np.diag_indices_from(gram)] += SEMI_SUPERVISED.ridge_multiplier * self.ridge
        return np.asarray(inv(gram, overwrite_a=True, assume_a="pos"), np.float32)

    def _predict_leave_one_out(self, targets: PseudoLabelTargets) -> Float[np.ndarray, "m L"]:
        inverse = self._inverse_gram
        return np.asarray(targets - inverse @ targets / np.diag(inverse)[:, None])

    def compute_held_out_smns(self, targets: PseudoLabelTargets) -> LogSmns:
        """Compute each row's SMNs after training on the other rows' `targets`."""
        scores = self.scores + self._predict_leave_one_out(targets)
        return np.asarray(jax.jit(SmnPooling.pool_image_scores)(self.pooling, scores).subsets)

    def build_updated_layer(self, targets: PseudoLabelTargets) -> VectorLayer:
        """Fit the leave-one-out predictions, so that training images get no extra confidence."""
        weights = self._inverse_gram @ self._predict_leave_one_out(targets)
        return self.layer.add_support_vectors(self.vectors, weights.T)

    def compute_remaining_smns(self, targets: PseudoLabelTargets) -> list[np.ndarray]:
        """Compute the log SMNs of `remaining_images` under the updated layer."""
        if self.remaining_images is None or not self.remaining_images.images:
            return []
        layer = self.build_updated_layer(targets)
        pool = compile_batched(SmnPooling.pool_patches, self.pooling, layer)
        return [smns.subsets for smns in self.remaining_images.map_patches(pool, "Describing")]


def build_self_trainer(
    appearance: AppearanceFit,
    pooling: SmnPooling,
    ridge: float,
    labelled: TrainingSet,
    unlabelled: TrainingSet,
) -> RidgeSelfTrainer | None:
    """Build a trainer whose rows are the labelled representatives, then unlabelled images.

    Return None if self-training does not apply.
    """
    layer, representatives = appearance.layer, labelled.representative_indices
    n_labelled = len(representatives)
    if appearance.held_out_scores is None or pooling.needs_patch_scores or not unlabelled.images:
        return None
    if not isinstance(layer, VectorLayer) or 2 * n_labelled > MAX_RIDGE_IMAGES:
        return None
    first, rest = np.split(np.arange(len(unlabelled.images)), [MAX_RIDGE_IMAGES - n_labelled])
    encode = compile_batched(_encode_and_score, layer)
    rows = list(labelled.map_patches(encode, "Describing", representatives))
    rows += unlabelled.map_patches(encode, "Describing", first)
    vectors, scores = map(list, zip(*rows, strict=True))
    scores[:n_labelled] = appearance.held_out_scores[representatives]
    remaining = unlabelled.select_images(rest)
    return RidgeSelfTrainer(layer, pooling, ridge, np.stack(vectors), np.stack(scores), remaining)


def _encode_and_score(layer: VectorLayer, patches: Patches) -> tuple[jax.Array, jax.Array]:
    return layer.encode_image(patches), layer.score_image(patches)

"""Concept scores from class names, by a text encoder, combined with any labelled images.

Shapes: n images, N patches, D dimensions, L concepts, T concepts with images, m support vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from holistic_jax.appearance.kernel import KernelConfig, KernelLayer
from holistic_jax.appearance.layer import AppearanceFit, linearise_scores
from holistic_jax.data.class_names import normalise_to_text
from holistic_jax.data.labels import Label
from holistic_jax.features.patches import FeatureExtractor, Patches, compile_batched
from holistic_jax.features.whitening import Whitening
from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.calibration import (
    build_linear_model,
    extrapolate_held_out_scores,
    fit_penalised_softmax,
    smooth_targets,
)
from holistic_jax.training.training_set import PatchSample, TrainingSet

PROMPTS = "a photo of a {}.", "this is a photo of {}.", "{}"


@dataclass(frozen=True)
class ZeroShotParameters:
    """Tuned constants that combine text scores with a supervised classifier.

    They were chosen on other draws of the data of the `names` benchmark.
    """

    # The normal prior of three weights: of the classifier's scores, of the centred text scores,
    # and of the mean text scores, which may be a bias or a true class imbalance.
    prior_mean: tuple[float, ...] = 0.6, 0.5, 0.0
    prior_precision: tuple[float, ...] = 16.0, 4.0, 4.0
    # The maximum fraction of labelled images that may be assigned to classes without images.
    false_positive_rate: float = 0.05


ZERO_SHOT = ZeroShotParameters()


class SupervisedHead(NamedTuple):
    """A classifier of the concepts that have labelled images."""

    concepts: Int[np.ndarray, " T"]
    classifier: KernelLayer
    text_score_weight: Float[Array | np.ndarray, ""]  # relative to the classifier's scores
    zero_shot_penalty: Float[Array | np.ndarray, ""]  # subtracted from the other concepts' scores

    def combine_scores(self, text_scores: Array, image_scores: Array) -> Float[Array, " L"]:
        """Text scores set the total probability of `concepts`; both scores distribute it."""
        text = text_scores[self.concepts]
        combined = image_scores + self.text_score_weight * text
        shift = jax.nn.logsumexp(combined) - jax.nn.logsumexp(text) - self.zero_shot_penalty
        return (text_scores + shift).at[self.concepts].set(combined)


class ZeroShotLayer(NamedTuple):
    """Scores an image by the dot product of its mean descriptor with each name's embedding."""

    whitening: Whitening  # the identity
    name_embeddings: Float[Array | np.ndarray, "L D"]
    supervised_head: SupervisedHead | None = None
    pseudo_label_head: KernelLayer | None = None  # the result of self-training

    def encode_image(self, patches: Patches) -> Float[Array, " D"]:
        """Return the mean descriptor."""
        return patches.mean_descriptor

    def embed_image(self, patches: Patches) -> Float[Array, " D"]:
        """Return the mean descriptor uncentred, so that it is comparable with text embeddings."""
        return patches.mean_descriptor

    def compute_kernel(self, vectors: Float[np.ndarray, "m D"]) -> Float[np.ndarray, "m m"]:
        """Compute the RBF kernel of `vectors`, centred and normalised."""
        head = self._build_head(vectors, np.zeros((0, len(vectors)), np.float32))
        return head.compute_kernel(np.asarray(head.support_vectors))

    def add_support_vectors(self, vectors: np.ndarray, weights: np.ndarray) -> ZeroShotLayer:
        """Set `pseudo_label_head` to a kernel layer of `vectors` and `weights`."""
        return self._replace(pseudo_label_head=self._build_head(vectors, weights))

    def _build_head(self, vectors: Float[np.ndarray, "m D"], weights: np.ndarray) -> KernelLayer:
        centre = vectors.sum(0) / np.float32(len(vectors) + 1)  # so that one vector stays nonzero
        directions = (vectors - centre) / np.linalg.norm(vectors - centre, axis=1, keepdims=True)
        masks, offsets = np.ones((len(centre), 1), bool), np.zeros(len(weights), np.float32)
        centring = self.whitening._replace(offset=-centre)
        return KernelLayer(centring, masks, directions, weights, offsets)

    def score_image(self, patches: Patches) -> Float[Array, " L"]:
        """Combine the text scores with those of both heads."""
        scores = matmul(self.name_embeddings, patches.mean_descriptor)
        if (head := self.supervised_head) is not None:
            scores = head.combine_scores(scores, head.classifier.score_image(patches))
        if self.pseudo_label_head is not None:
            scores += self.pseudo_label_head.score_image(patches)
        return scores

    def patch_scores(self, patches: Patches) -> Float[Array, "N L"]:
        """Score each patch by the tangent of the scores at the mean descriptor."""

        def score_mean(mean: Float[Array, " D"]) -> Float[Array, " L"]:
            patch = Patches(mean[None], np.zeros((1, 2), np.float32), np.ones(1, bool))
            return self.score_image(patch)

        return linearise_scores(score_mean, patches.descriptors, patches)


def embed_names(extractor: FeatureExtractor, names: Sequence[Label]) -> Float[np.ndarray, "L D"]:
    """Return the mean embedding of each name's prompts, scaled so that dot products are logits."""
    texts = [prompt.format(normalise_to_text(name)) for name in names for prompt in PROMPTS]
    vectors = extractor.embed_text(texts)
    means = vectors.reshape(len(names), len(PROMPTS), -1).mean(1)
    return np.asarray(means * np.linalg.norm(vectors[0]) / np.linalg.norm(means, axis=1)[:, None])


class ZeroShotConfig(KernelConfig, frozen=True, tag="names"):
    """Text scores for every class, and kernel ridge regression for those with images."""

    vocabulary: str | tuple[str, ...] = ""  # general concepts: a file, a list, or the built-in ones

    layer = ZeroShotLayer  # type: ignore[assignment]
    supports_zero_shot = True

    def fit(self, training: TrainingSet, sample: PatchSample, seed: int) -> AppearanceFit:
        """Embed the class names, and fit a supervised head to any labelled images."""
        embeddings = embed_names(training.extractor, training.classes)
        width = embeddings.shape[1]
        identity = np.eye(width + 2, width, dtype=np.float32)
        layer = ZeroShotLayer(Whitening(identity, np.zeros(width, np.float32)), embeddings)
        if not training.images:
            empty = np.zeros((0, len(embeddings)), np.float32)
            return AppearanceFit(layer, empty, empty)

        concepts = np.flatnonzero(training.targets.any(0)).astype(np.int32)
        classes, targets = [training.classes[i] for i in concepts], training.targets[:, concepts]
        supervised = super().fit(replace(training, classes=classes, targets=targets), sample, seed)
        kernel, held_out = supervised.layer, supervised.held_out_scores
        assert isinstance(kernel, KernelLayer)
        assert held_out is not None
        score_text = compile_batched(ZeroShotLayer.score_image, layer)
        text_scores: Any = np.stack(list(training.map_patches(score_text, "Describing")))

        gain, text_weight, offsets = _fit_ensemble(held_out, text_scores[:, concepts], targets)
        kernel = kernel._replace(weights=gain * kernel.weights)
        kernel = kernel._replace(offsets=gain * kernel.offsets + offsets)
        penalty = _estimate_zero_shot_penalty(text_scores, concepts)
        head = SupervisedHead(concepts, kernel, np.asarray(text_weight), penalty)
        combine_scores = jax.vmap(head.combine_scores)
        held_out, in_sample = (
            np.asarray(combine_scores(text_scores, gain * scores + offsets))
            for scores in (held_out, held_out + supervised.in_sample_bias)
        )
        zero_shot = held_out.copy()
        zero_shot[:, concepts] = text_weight * text_scores[:, concepts] + offsets
        layer = layer._replace(supervised_head=head)
        return AppearanceFit(layer, in_sample - held_out, held_out, zero_shot_scores=zero_shot)


def _fit_ensemble(
    held_out: Float[np.ndarray, "n T"], text_scores: Float[np.ndarray, "n T"], targets: np.ndarray
) -> tuple[np.float32, np.float32, Float[np.ndarray, " T"]]:
    """Fit the weight of the classifier's `held_out` scores, that of `text_scores`, and offsets.

    Uninformative names, such as `class_07`, get no weight.
    """
    sizes = targets.sum(0)
    weights = targets * (sizes.mean() / sizes)  # class-balanced
    means = np.average(text_scores, 0, weights.sum(1))
    scores = extrapolate_held_out_scores(held_out - held_out.mean(1, keepdims=True), targets, sizes)
    scores[targets[:, sizes == 1].any(1)] = 0  # a class's only image has no held-out score
    features = np.stack(np.broadcast_arrays(scores, text_scores - means, means), -1)
    model, soft_targets = build_linear_model(features), smooth_targets(weights)
    (gain, text_weight, mean_weight), _ = fit_penalised_softmax(
        model, soft_targets, ZERO_SHOT.prior_mean, ZERO_SHOT.prior_precision, [(0, None)] * 3
    )
    offsets = np.asarray((mean_weight - text_weight) * means, np.float32)
    return np.float32(float(gain)), np.float32(float(text_weight)), offsets


def _estimate_zero_shot_penalty(text_scores: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    """Return the penalty that limits the labelled images assigned to classes without images."""
    best_other = np.delete(text_scores, concepts, 1).max(1, initial=text_scores.min())
    margins = best_other - text_scores[:, concepts].max(1)
    return np.asarray(max(np.quantile(margins, 1 - ZERO_SHOT.false_positive_rate), 0), np.float32)

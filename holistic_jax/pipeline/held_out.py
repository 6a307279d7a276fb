"""Passes over the training set: patch sampling, and held-out appearance scores.

Shapes: n duplicate groups, R regions, S subsets, L concepts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from jaxtyping import Float

from holistic_jax.appearance.layer import AppearanceFit
from holistic_jax.appearance.pooling import PooledSmns, SmnPooling
from holistic_jax.data.labels import Label
from holistic_jax.data.splits import rank_in_class
from holistic_jax.features.patches import compile_batched
from holistic_jax.inference.compilation import compile_function
from holistic_jax.pipeline.novelty import ImageSummaries, summarise_image
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.pytrees import stack_trees
from holistic_jax.recipes import Recipe
from holistic_jax.training.training_set import PatchSample, TrainingSet, sample_image_patches

MAX_SMN_VALUES = 2**27  # in all training subsets together: 512 MiB

_pool_image_scores = compile_function(SmnPooling.pool_image_scores, optimization_level=0)


@dataclass(frozen=True)
class SamplingParameters:
    """How many images the patch sample is drawn from. No benchmark is recorded as setting these."""

    patches_per_image: int = 80  # the image count is `n_patches` divided by this
    min_images: int = 300  # the lower bound on the image count
    max_images: int = 750  # its upper bound


SAMPLING = SamplingParameters()


class ScoringMethod(Enum):
    """How the appearance scores of the training images were obtained."""

    IN_SAMPLE = auto()  # the layer was fitted to these images, and cannot exclude them
    BIAS_CORRECTED = auto()  # by subtracting `AppearanceFit.in_sample_bias`
    CALIBRATED = auto()  # from `AppearanceFit.held_out_scores`, which the fit has calibrated


@dataclass(frozen=True, kw_only=True)
class HeldOutScores:
    """A fitted appearance layer, and its SMNs of one training image per duplicate group."""

    appearance: AppearanceFit
    concepts: list[Label]
    log_smns: Float[np.ndarray, "n R S L"]
    method: ScoringMethod = ScoringMethod.BIAS_CORRECTED
    summaries: ImageSummaries | None = None  # without them, no novelty detector is fitted


def score_training_set(
    recipe: Recipe,
    training: TrainingSet,
    appearance: AppearanceFit,
    summaries: ImageSummaries | None,
    base: Pipeline | None,
) -> HeldOutScores:
    """Score the representative images by `appearance`, which may be the reused layer of `base`."""
    is_training_data = (
        base is None or np.isin(training.pixel_hashes, base.training_metadata.pixel_hashes).any()
    )
    if is_training_data and not recipe.appearance_config.can_hold_out(training):
        method = ScoringMethod.IN_SAMPLE
    elif appearance.held_out_scores is None or recipe.pooling.needs_patch_scores:
        method = ScoringMethod.BIAS_CORRECTED
    else:
        method = ScoringMethod.CALIBRATED
    log_smns = compute_held_out_smns(recipe.pooling, appearance, training)
    return HeldOutScores(
        appearance=appearance,
        concepts=base.concepts if base else training.classes,
        log_smns=log_smns[training.representative_indices],
        method=method,
        summaries=summaries,
    )


def sample_training_images(
    training: TrainingSet, n_patches: int, seed: int
) -> tuple[PatchSample, ImageSummaries | None]:
    """Sample patches from representative images of every class, and summarise those images."""
    if not training.images:
        return np.zeros((0, sum(training.extractor.group_widths.values()) + 2), np.float32), None
    candidates = training.representative_indices
    # An expensive extractor keeps the order, so that the next pass finds whole batches cached.
    if not training.extractor.is_expensive:
        candidates = np.random.default_rng([seed, 0]).permutation(candidates)
    order = np.argsort(rank_in_class(training.targets[candidates]), kind="stable")
    n_images = max(n_patches // SAMPLING.patches_per_image, SAMPLING.min_images)
    indices = candidates[order[: min(n_images, SAMPLING.max_images)]]
    count, summarise_batch = max(1, n_patches // len(indices)), compile_batched(summarise_image)
    rows = training.map_patches(
        lambda batch: (batch, summarise_batch(batch)),
        "Sampling",
        indices,
        postprocess=lambda index, row: (sample_image_patches(count, seed, index, row[0]), row[1]),
    )
    samples, summaries = zip(*rows, strict=True)
    smn_indices = np.searchsorted(training.representative_indices, indices)
    return np.concatenate(samples)[:n_patches], ImageSummaries(smn_indices, *stack_trees(summaries))


def compute_held_out_smns(
    pooling: SmnPooling, appearance: AppearanceFit, training: TrainingSet
) -> Float[np.ndarray, "images R S L"]:
    """Return the log SMNs of every training image, without their in-sample bias."""
    if appearance.held_out_scores is not None and not pooling.needs_patch_scores:
        return np.asarray(_pool_image_scores(pooling, appearance.held_out_scores).subsets)
    smns = _iter_pooled_smns(pooling, appearance, training)
    return gather_subsets(pooling, smns, *appearance.in_sample_bias.shape)


def compute_image_scores(
    pooling: SmnPooling, training: TrainingSet, scores: HeldOutScores
) -> Float[np.ndarray, "n L"]:
    """Return the `PooledSmns.scores` that correspond to `scores.log_smns`."""
    if pooling.needs_patch_scores:
        return np.asarray(scores.log_smns.mean((1, 2)))
    if (image_scores := scores.appearance.held_out_scores) is None:
        rows = _iter_pooled_smns(pooling, scores.appearance, training)
        image_scores = np.stack([smns.scores for smns in rows])
    return np.asarray(image_scores[training.representative_indices])


def gather_subsets(
    pooling: SmnPooling, rows: Iterable[PooledSmns], n_images: int, n_concepts: int
) -> Float[np.ndarray, "images R S L"]:
    """Stack as many subsets of each image as `MAX_SMN_VALUES` allows."""
    capacity = MAX_SMN_VALUES // max(1, n_images * pooling.regions * n_concepts)
    n_subsets = max(1, min(pooling.subsets, capacity))
    row_dtype = np.dtype((np.float32, (pooling.regions, n_subsets, n_concepts)))
    return np.fromiter((smns.subsets[:, :n_subsets] for smns in rows), row_dtype, n_images)


def _iter_pooled_smns(
    pooling: SmnPooling, appearance: AppearanceFit, training: TrainingSet
) -> Iterator[PooledSmns]:
    pool = compile_batched(SmnPooling.pool_patches, pooling, appearance.layer)
    return training.map_patches(pool, "Describing", per_image_arguments=appearance.in_sample_bias)

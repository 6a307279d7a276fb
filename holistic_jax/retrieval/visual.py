"""Query by visual example (QBCE Eq. 1–2), which models each image by its own Gaussian mixture.

Shapes: q queries, n images, P patches of a query, K components, D descriptor dimensions.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from sqlite3 import Connection

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from holistic_jax.appearance.concept_mixtures import fit_image_mixture
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.features.whitening import Whitening
from holistic_jax.images.reading import ImageSource
from holistic_jax.inference.arrays import matmul, pad_rows
from holistic_jax.inference.gaussian import Gaussians, compute_linear_form, compute_moments
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.retrieval.index_file import from_blobs, iter_pages

COMPONENT_COUNT = 8
MAX_QUERY_PATCHES = 512  # a query evaluates this many densities per image
_BLOCK_SIZE = 128  # images per call of `_score_block`

# Each row is the log weight, the means and the variances of one component.
Mixture = Float[np.ndarray, "K 1+2*D"]
# Whitened patches of a query, and their weights in the mean (0 for padding).
PatchSample = tuple[Float[Array, "P D"], Float[Array, " P"]]


def visual_similarities(
    pipeline: Pipeline, queries: Iterable[ImageSource], database: Iterable[ImageSource]
) -> Float[np.ndarray, "q n"]:
    """Compute the mean log likelihood of each query's patches under each image's mixture.

    Each mixture has 8 Gaussians, and each query contributes at most 512 patches.

    Parameters
    ----------
    pipeline : Pipeline
        The `pipeline_` of a fitted `ContextModel`.
    queries, database : iterable of path, bytes, file object, PIL image or ndarray
        The query images, and the images to search.

    Returns
    -------
    scores : ndarray of shape (n_queries, n_images)
        Higher is more similar. The row or column of an unusable image is NaN.
    """
    extractor = pipeline.extractor
    pairs = list(map_patches(build_mixture_function(pipeline), extractor, database, "Images"))
    is_usable = np.array([mixture is not None for _, mixture in pairs], bool)
    mixtures = [mixture for _, mixture in pairs if mixture is not None]
    rows = []
    for _, sample in map_patches(build_sampling_function(pipeline), extractor, queries, "Queries"):
        rows.append(row := np.full(len(is_usable), np.nan, np.float32))
        if sample is not None:
            row[is_usable] = _score_mixtures(sample, mixtures)
    return np.array(rows, np.float32).reshape(len(rows), len(is_usable))


def score_stored_mixtures(
    db: Connection, pipeline: Pipeline, samples: Sequence[PatchSample]
) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Return the content ids of an index's mixtures, and their mean score over `samples`.

    Mixtures are large, and slower to score than to read, so they are streamed and not cached.
    """
    width = 1 + 2 * len(pipeline.layers.appearance.whitening.offset)
    content_ids, scores = [], [np.empty(0, np.float32)]
    for page in iter_pages(db, "mixtures", "mixture"):
        mixtures = from_blobs([blob for _, blob in page], COMPONENT_COUNT, width)
        content_ids += [content_id for content_id, _ in page]
        scores.append(np.mean([_score_mixtures(sample, mixtures) for sample in samples], 0))
    return np.array(content_ids, np.int64), np.concatenate(scores)


def build_mixture_function(pipeline: Pipeline) -> Callable[[Patches], Float[Array, "B K 1+2*D"]]:
    """Return a function that fits a mixture to each image of a batch."""
    whitening = pipeline.layers.appearance.whitening
    return compile_batched(_fit_mixture, whitening, pipeline.recipe.variance_floor)


def build_sampling_function(pipeline: Pipeline) -> Callable[[Patches], PatchSample]:
    """Return a function that samples the patches of each query image of a batch."""
    return compile_batched(_sample_patches, pipeline.layers.appearance.whitening)


def _fit_mixture(whitening: Whitening, floor: float, patches: Patches) -> Float[Array, "K 1+2*D"]:
    log_weights, means, variances = fit_image_mixture(whitening, COMPONENT_COUNT, floor, patches)
    return jnp.concatenate([log_weights[:, None], means, variances], 1)


def _sample_patches(whitening: Whitening, patches: Patches) -> PatchSample:
    # The golden-ratio sequence has low discrepancy, and does not alias with the patch grid.
    priority = jnp.arange(len(patches.valid), dtype=np.float32) * 0.618034 % 1
    rows = jnp.argsort(jnp.where(patches.valid, priority, 1))[:MAX_QUERY_PATCHES]
    sample = Patches(patches.descriptors[rows], patches.positions[rows], patches.valid[rows])
    return whitening(sample), sample.pooling_weights


def _score_mixtures(sample: PatchSample, mixtures: Iterable[Mixture]) -> Float[np.ndarray, " n"]:
    """Return the mean log likelihood of `sample` under each of `mixtures`."""
    scores = [np.empty(0, np.float32)]
    for block in batched(mixtures, _BLOCK_SIZE):
        padded, _ = pad_rows(np.stack(block), _BLOCK_SIZE)
        scores.append(np.asarray(_score_block(sample, padded))[: len(block)])
    return np.concatenate(scores)


@jax.jit
def _score_block(sample: PatchSample, block: Float[Array, "n K 1+2*D"]) -> Float[Array, " n"]:
    x, weights = sample
    rows = block.reshape(-1, block.shape[-1])  # score all n × K components in one matrix product
    components = Gaussians(rows[:, 0], *jnp.split(rows[:, 1:], 2, axis=1))
    slopes, offsets = compute_linear_form(components)
    log_joint = matmul(slopes.T, compute_moments(x).T) + (offsets + components.log_weights)[:, None]
    return matmul(jax.nn.logsumexp(log_joint.reshape(*block.shape[:2], -1), axis=1), weights)

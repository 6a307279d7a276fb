"""Statistics that do not depend on the extractor: whether an image is grey, or non-photographic."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.compilation import compile_function

THUMBNAIL_SIZE = 128

Thumbnail = UInt8[Array | np.ndarray, "*B THUMBNAIL_SIZE THUMBNAIL_SIZE 3"]


@dataclass(frozen=True)
class GreyParameters:
    """Thresholds of `is_grey`, in 8-bit levels.

    `chroma_fraction` and `chroma_limit_range` raised the accuracy on 420 hazy aerial images from
    69% to 80%. Without `min_sepia_contrast`, a sixth of Aerial's fields were detected as sepia.
    No benchmark is recorded as having set the others.
    """

    block_size: int = 4  # pixels are averaged over blocks of this side, to suppress scanner noise
    # The chroma limit of a grey scan, as a fraction of the luma's standard deviation: fog and
    # darkness reduce both.
    chroma_fraction: float = 0.25
    chroma_limit_range: tuple[int, int] = (2, 6)  # that limit is clipped to this range
    max_coloured_fraction: float = 0.02  # of blocks that may exceed the limit, as in a date stamp
    sepia_chroma_range: tuple[int, int] = (10, 35)  # of the mean chroma's magnitude
    sepia_hue_range: tuple[int, int] = (130, 160)  # of its angle, in degrees from Cb towards Cr
    luma_bin_count: int = 16  # a sepia print has nearly constant chroma in each bin
    min_sepia_contrast: int = 30  # a brown image with a lower luma deviation may be soil or wood


PARAMETERS = GreyParameters()


class PixelStatistics(NamedTuple):
    """The results of `is_grey` and `compute_graphic_scores` for an image or a batch."""

    is_grey: Bool[Array | np.ndarray, "*B"]
    graphic_scores: Float[Array | np.ndarray, "*B 3"]


def _compute_statistics(batch: Thumbnail) -> PixelStatistics:
    return PixelStatistics(jax.vmap(is_grey)(batch), jax.vmap(compute_graphic_scores)(batch))


_compute_unoptimised = compile_function(_compute_statistics, optimization_level=0)
_compute_optimised = compile_function(_compute_statistics)


def compute_pixel_statistics(thumbnails: Thumbnail) -> PixelStatistics:
    """Return a batch's statistics. A batch of one implies a job too short for optimised code."""
    compute = _compute_unoptimised if len(thumbnails) == 1 else _compute_optimised
    return cast(PixelStatistics, compute(thumbnails))


def sample_thumbnail(pixels: UInt8[Array | np.ndarray, "*B H W 3"]) -> Thumbnail:
    """Return evenly spaced pixels without averaging, which would blur sharp edges."""
    indices = np.arange(THUMBNAIL_SIZE)
    rows, columns = (indices * side // THUMBNAIL_SIZE for side in pixels.shape[-3:-1])
    return pixels.take(rows, -3).take(columns, -2)


def to_ycbcr(rgb: UInt8[Array | np.ndarray, "H W 3"]) -> tuple[Array, Array, Array]:
    """Return JPEG's Y, Cb and Cr planes. The chroma of a grey pixel is exactly 0."""
    red, green, blue = (jnp.asarray(rgb[..., channel], jnp.float32) for channel in range(3))
    luma = green + 0.299 * (red - green) + 0.114 * (blue - green)
    return luma, 0.564 * (blue - luma), 0.713 * (red - luma)


def is_grey(thumbnail: Thumbnail) -> Bool[Array, ""]:
    """Return whether the image is monochrome: nearly without chroma, or sepia-toned."""
    planes = to_ycbcr(thumbnail)
    luma, cb, cr = (_average_blocks(plane, PARAMETERS.block_size).ravel() for plane in planes)
    chroma = jax.lax.complex(cb, cr)
    limit = jnp.clip(PARAMETERS.chroma_fraction * luma.std(), *PARAMETERS.chroma_limit_range)
    is_neutral = jnp.mean(jnp.abs(chroma) > limit) < PARAMETERS.max_coloured_fraction

    # In a toned print, chroma is a function of luma.
    magnitude, hue = jnp.abs(chroma.mean()), jnp.angle(chroma.mean(), deg=True)
    n_bins = PARAMETERS.luma_bin_count
    bins = (luma * n_bins / 256).astype(np.int32)
    totals, counts = (jax.ops.segment_sum(x, bins, n_bins) for x in (chroma, jnp.ones_like(luma)))
    is_sepia = jnp.mean(jnp.abs(chroma - totals[bins] / counts[bins]) > magnitude / 4) < 0.1
    is_sepia &= _is_within(magnitude, PARAMETERS.sepia_chroma_range)
    is_sepia &= _is_within(hue, PARAMETERS.sepia_hue_range)
    return is_neutral | (is_sepia & (luma.std() > PARAMETERS.min_sepia_contrast))


def compute_graphic_scores(thumbnail: Thumbnail) -> Float[Array, " 3"]:
    """Return log ratios that are low for photographs, and high for text, charts or noise.

    They compare the luma's standard deviation with its perplexity, the gradient's root mean
    square with its geometric mean, and fine contrast with coarse contrast.
    """
    luma = to_ycbcr(thumbnail)[0]
    histogram = jnp.bincount(luma.astype(np.int32).ravel() // 4, length=64) / np.float32(luma.size)
    entropy = -jnp.sum(histogram * jnp.log(histogram + 1e-9))
    gradient = jnp.abs(jnp.diff(luma, axis=0))[:, 1:] + jnp.abs(jnp.diff(luma, axis=1))[1:] + 0.5
    fine = jnp.log(jnp.mean(gradient**2)) / 2
    coarse = jnp.log1p(_average_blocks(luma, 8).std())
    scores = jnp.log1p(luma.std()) - entropy, fine - jnp.log(gradient).mean(), fine - coarse
    return jnp.stack(scores)


def _average_blocks(plane: Array, block_size: int) -> Array:
    """Average-pool a thumbnail's plane by matrix products, which XLA runs fastest."""
    identity = np.eye(THUMBNAIL_SIZE // block_size, dtype=np.float32)
    pooling = np.repeat(identity, block_size, 0) / block_size
    return matmul(pooling.T, matmul(plane, pooling))


def _is_within(value: Array, limits: tuple[int, int]) -> Array:
    return (limits[0] < value) & (value < limits[1])

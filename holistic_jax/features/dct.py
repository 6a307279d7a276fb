"""DCT features: the orthonormal cosine transform of 8 × 8 blocks, in YCbCr."""

from dataclasses import dataclass
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from msgspec import Meta

from holistic_jax.features.grid import MARGIN, GridExtractor, Lattice, Layout, gather_windows
from holistic_jax.features.patches import DescriptorGroup
from holistic_jax.features.pixel_statistics import to_ycbcr
from holistic_jax.inference.arrays import matmul, safe_sqrt

BLOCK_SIZE = 8


@dataclass(frozen=True)
class DctParameters:
    """Tuned constants of `BlockDct`. No benchmark is recorded as having set them."""

    # The offset in pixels from JPEG's block grid, whose quantisation would collapse Gaussians.
    grid_offset: int = 4
    luma_noise: float = 1.0  # in grey levels; weaker luma patterns are not amplified
    chroma_noise: float = 0.3  # the same floor for chroma contrast


PARAMETERS = DctParameters()


class BlockDct(GridExtractor, frozen=True, tag="dct"):
    """Describes each block by its first `coefficients` in zig-zag order, channels interleaved."""

    coefficients: Annotated[int, Meta(ge=6, le=192)] = 129

    @property
    def group_widths(self) -> dict[DescriptorGroup, int]:
        """The width of each descriptor group, in order."""
        n_luma = min(-(-self.coefficients // self.channel_count), BLOCK_SIZE**2)
        if self.descriptor == "plain":
            widths, n_colour = {DescriptorGroup.SHAPE: n_luma}, self.coefficients - n_luma
        else:
            widths, n_colour = {DescriptorGroup.SHAPE: n_luma - 1, DescriptorGroup.CONTRAST: 2}, 3
        return widths | ({DescriptorGroup.COLOUR: n_colour} if self.colour else {})

    @property
    def lattices(self) -> tuple[Lattice, ...]:
        """One lattice, whose cells are pixels."""
        return (Lattice(1, BLOCK_SIZE, self.step, PARAMETERS.grid_offset),)

    def compute_coefficients(
        self, canvas: UInt8[Array, "H W 3"], cells: Int[Array | np.ndarray, "N 64"]
    ) -> Float[Array, "N C"]:
        """Return the DCT coefficients of each block."""
        planes = to_ycbcr(canvas[MARGIN:-MARGIN, MARGIN:-MARGIN])[: self.channel_count]
        basis = np.kron(_build_zigzag_basis(), np.eye(self.channel_count))[: self.coefficients]
        return matmul(gather_windows([jnp.stack(planes, -1)], cells), basis.T.astype(np.float32))

    def compute_descriptors(
        self, canvas: UInt8[Array, "H W 3"], layout: Layout
    ) -> Float[Array, "N D"]:
        """Return the coefficients with luma first or, if "rooted", their normalised magnitudes.

        "rooted" drops signs, which encode where an edge lies in the block, and appends the luma's
        mean and contrast, then the chroma's.
        """
        coefficients = self.compute_coefficients(canvas, layout.cells)
        n_channels = self.channel_count
        is_chroma = np.arange(coefficients.shape[1]) % n_channels > 0
        if self.descriptor == "plain":
            return coefficients[:, np.argsort(is_chroma, kind="stable")]
        mean, ac = coefficients[:, :n_channels] / BLOCK_SIZE, coefficients[:, n_channels:]
        luma = ac[:, ~is_chroma[n_channels:]]
        contrast = _compute_contrast(luma, PARAMETERS.luma_noise)
        groups = [safe_sqrt(jnp.abs(luma) / contrast), mean[:, :1] / 32, jnp.log(contrast)]
        if self.colour:
            contrast = _compute_contrast(ac[:, is_chroma[n_channels:]], PARAMETERS.chroma_noise)
            groups += [jnp.arcsinh(mean[:, 1:] / 5), jnp.log(contrast)]
        return jnp.concatenate(groups, 1)


def _compute_contrast(ac: Float[Array, "N C"], noise: float) -> Float[Array, "N 1"]:
    """Return the root mean square of the AC coefficients, with a floor of `noise`."""
    return jnp.sqrt(jnp.mean(ac**2, 1, keepdims=True) + noise**2)


def _build_zigzag_basis() -> Float[np.ndarray, "64 64"]:
    """Return the two-dimensional DCT-II basis as rows, in JPEG's zig-zag order."""
    frequency, pixel = np.ogrid[:BLOCK_SIZE, :BLOCK_SIZE]
    cosines = np.cos(np.pi * (2 * pixel + 1) * frequency / (2 * BLOCK_SIZE))
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    u, v = np.divmod(np.arange(BLOCK_SIZE**2), BLOCK_SIZE)
    order = np.lexsort((np.where((u + v) % 2, u, v), u + v))
    return np.asarray(np.kron(cosines, cosines)[order])

"""SIFT-GRID: upright SIFT descriptors on a dense grid, at one or several patch sizes.

A descriptor is 4 × 4 cells of 8 orientations, in OpenCV's order, without its Gaussian window.
Neighbouring patches then share cells, and each cell is pooled once.
"""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from msgspec import Meta

from holistic_jax.errors import HolisticError
from holistic_jax.features.grid import MARGIN, GridExtractor, Lattice, Layout, Step, gather_windows
from holistic_jax.features.patches import DescriptorGroup
from holistic_jax.features.pixel_statistics import to_ycbcr
from holistic_jax.inference.arrays import safe_sqrt
from holistic_jax.inference.compilation import materialise_array

N_ORIENTATIONS = 8
N_CELLS = 4  # along each side of a patch

PatchSize = Annotated[int, Meta(ge=8, le=64, multiple_of=4)]


@dataclass(frozen=True)
class SiftParameters:
    """Tuned constants of the SIFT descriptors. No benchmark is recorded as having set them."""

    blur_sigma: float = 0.8  # of the Gaussian applied before differentiation, in pixels
    noise_floor: float = 0.1  # in grey levels per pixel; much weaker gradients are not normalised
    # Factors for Y, Cb and Cr. Chroma has less variance, so PCA would otherwise discard it.
    colour_gains: tuple[int, int, int] = (1, 3, 3)

    @property
    def gradient_radius(self) -> int:
        """The radius in pixels of the blur and the central difference together."""
        return math.ceil(2.5 * self.blur_sigma) + 1


PARAMETERS = SiftParameters()


class DenseSift(GridExtractor, frozen=True, tag="sift"):
    """Describes each patch by its SIFT histograms and, if `colour`, its cells' mean colours."""

    patch_sizes: Annotated[tuple[PatchSize, ...], Meta(min_length=1, max_length=8)] = 12, 16, 24, 32
    step: Step = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.patch_sizes) > self.size:
            raise HolisticError(f"all patch_sizes={self.patch_sizes} exceed size={self.size}")

    @property
    def group_widths(self) -> dict[DescriptorGroup, int]:
        """The width of each descriptor group, in order."""
        widths = {DescriptorGroup.SHAPE: N_CELLS**2 * N_ORIENTATIONS}
        widths |= {DescriptorGroup.CONTRAST: 1} if self.descriptor == "rooted" else {}
        return widths | ({DescriptorGroup.COLOUR: N_CELLS**2 * 3} if self.colour else {})

    @property
    def lattices(self) -> tuple[Lattice, ...]:
        """One lattice for each patch size, with `step` rounded to whole cells."""
        cells = (size // N_CELLS for size in self.patch_sizes)
        return tuple(Lattice(cell, N_CELLS, max(1, round(self.step / cell))) for cell in cells)

    def mirror_sample(self, sample: Float[np.ndarray, "N D+2"]) -> Float[np.ndarray, "N D+2"]:
        """Return the descriptors and positions after a horizontal flip, by permuting dimensions."""
        widths = {DescriptorGroup.SHAPE: 0, DescriptorGroup.CONTRAST: 0} | self.group_widths
        boundaries = np.cumsum(list(widths.values()))
        shape, contrast, *colour, position = np.split(sample, boundaries, axis=1)
        orientations = (N_ORIENTATIONS // 2 - np.arange(N_ORIENTATIONS)) % N_ORIENTATIONS
        shape = shape.reshape(-1, N_CELLS, N_CELLS, N_ORIENTATIONS)[:, :, ::-1, orientations]
        colour = [cells.reshape(-1, N_CELLS, N_CELLS, 3)[:, :, ::-1] for cells in colour]
        groups = shape, contrast, *colour, position[:, 0], 1 - position[:, 1]
        return np.concatenate([group.reshape(len(sample), -1) for group in groups], 1)

    def compute_descriptors(
        self, canvas: UInt8[Array, "H W 3"], layout: Layout
    ) -> Float[Array, "N D"]:
        """Return the descriptor of each window in `layout`."""
        pyramid = {1: materialise_array(jnp.stack(to_ycbcr(canvas)[: self.channel_count], 1))}
        colour_gains = np.array(PARAMETERS.colour_gains, np.float32) / 255
        gradients, histograms, colours = {}, [], []
        for lattice in self.lattices:
            # Large patches use an image downsampled by `factor`, which keeps their cells small.
            factor = 1
            while lattice.cell % (2 * factor) == 0 and 2 * factor <= min(lattice.cell // 3, 4):
                factor *= 2
                if factor not in pyramid:
                    pyramid[factor] = materialise_array(_halve_planes(pyramid[factor // 2]))
            cell, margin = lattice.cell // factor, MARGIN // factor
            if factor not in gradients:
                scaled_layout = layout._replace(size=layout.size // factor)
                gradients[factor] = _compute_gradients(pyramid[factor][:, 0], margin, scaled_layout)
            votes = _bin_orientations(*gradients[factor])
            histograms.append(_pool_cells(votes, cell, margin - PARAMETERS.gradient_radius))
            if self.colour:
                colours.append(_pool_cells(pyramid[factor], cell, margin) * colour_gains)
        normalise = normalise_root_sift if self.descriptor == "rooted" else normalise_lowe_sift
        descriptors = normalise(gather_windows(histograms, layout.cells))
        if self.colour:
            return jnp.concatenate([descriptors, gather_windows(colours, layout.cells)], 1)
        return descriptors


def normalise_root_sift(histograms: Float[Array, "N 128"]) -> Float[Array, "N 129"]:
    """Return the square root of each L1-normalised histogram, then its log mean gradient."""
    energy = histograms.sum(1, keepdims=True) / N_CELLS**2 + PARAMETERS.noise_floor
    return jnp.concatenate([safe_sqrt(histograms / (N_CELLS**2 * energy)), jnp.log(energy)], 1)


def normalise_lowe_sift(histograms: Float[Array, "N 128"]) -> Float[Array, "N 128"]:
    """Apply Lowe's Gaussian window at the cell centres, then normalise, clip and renormalise."""

    def normalise_rows(rows: Array) -> Array:
        return rows / jnp.maximum(safe_sqrt(jnp.sum(rows**2, 1, keepdims=True)), 1e-4)

    window = np.exp(-0.5 * ((np.arange(N_CELLS, dtype=np.float32) - 1.5) / (N_CELLS / 2)) ** 2)
    weighted = histograms * np.outer(window, window).repeat(N_ORIENTATIONS)
    return normalise_rows(jnp.minimum(normalise_rows(weighted), 0.2))


def _halve_planes(planes: Float[Array, "H C W"]) -> Float[Array, "H/2 C W/2"]:
    rows = planes[:-1:2] + planes[1::2]
    return (rows[..., :-1:2] + rows[..., 1::2]) / 4


def _compute_gradients(
    grey: Float[Array, "H W"], margin: int, layout: Layout
) -> tuple[Float[Array, "h w"], Float[Array, "h w"]]:
    """Return the orientation, in octants, and the magnitude, which is zero outside the image.

    Their margin is `gradient_radius` pixels narrower than `margin`.
    """
    radius = PARAMETERS.gradient_radius
    kernel = np.exp(-0.5 * (np.arange(1 - radius, radius) / PARAMETERS.blur_sigma) ** 2)
    taps = list(enumerate((kernel / kernel.sum()).tolist()))
    height, width = (side + 1 - len(kernel) for side in grey.shape)
    blurred = materialise_array(reduce(add, (w * grey[i : i + height] for i, w in taps)))
    blurred = materialise_array(reduce(add, (w * blurred[:, i : i + width] for i, w in taps)))
    horizontal = blurred[1:-1, 2:] - blurred[1:-1, :-2]
    vertical = blurred[2:, 1:-1] - blurred[:-2, 1:-1]
    dx = jnp.where(layout.is_transposed, vertical, horizontal)
    dy = -jnp.where(layout.is_transposed, horizontal, vertical)
    row, column = (jnp.arange(side) + radius - margin for side in dx.shape)
    is_inside = ((row >= 0) & (row < layout.size[0]))[:, None] & (column >= 0)
    is_inside &= column < layout.size[1]
    angle = materialise_array(_approximate_angle(dx, dy))
    return angle, materialise_array(jnp.where(is_inside, safe_sqrt(dx * dx + dy * dy) / 2, 0))


def _approximate_angle(dx: Array, dy: Array) -> Array:
    """Return atan2(dy, dx) in octants, from 0 to 8, within 0.1° and ten times as fast."""
    x, y = jnp.abs(dx), jnp.abs(dy)
    ratio = jnp.minimum(x, y) / (jnp.maximum(x, y) + 1e-12)
    angle = ratio * (1 + (1 - ratio) * (0.3116 + 0.0844 * ratio))
    angle = jnp.where(y > x, 2 - angle, angle)
    angle = jnp.where(dx < 0, 4 - angle, angle)
    return jnp.where(dy < 0, 8 - angle, angle)


def _bin_orientations(angle: Array, magnitude: Array) -> Float[Array, "H 8 W"]:
    """Split each gradient's magnitude linearly between its two nearest orientation bins."""
    distance = jnp.abs(angle[:, None] - jnp.arange(N_ORIENTATIONS, dtype=angle.dtype)[:, None])
    return magnitude[:, None] * jnp.maximum(0, 1 - jnp.minimum(distance, N_ORIENTATIONS - distance))


def _pool_cells(planes: Float[Array, "H C W"], cell: int, margin: int) -> Float[Array, "h w C"]:
    """Return triangle-weighted means around the cell centres: SIFT's bilinear spatial binning."""

    def pool_first_axis(values: Array) -> Array:
        centre, length = margin + cell // 2, (len(values) - 2 * margin) // cell * cell
        taps = {centre + tap: (1 - abs(tap) / cell) / cell for tap in range(1 - cell, cell)}
        return reduce(add, (w * values[i : i + length : cell] for i, w in taps.items()))

    rows = materialise_array(pool_first_axis(planes))
    return pool_first_axis(rows.transpose(2, 0, 1)).swapaxes(0, 1)

"""Patches on a regular grid, with one compilation for images of any size.

Every image is padded to the same landscape canvas; a portrait image is transposed first. The
windows inside the image are computed on the host, and passed to the compiled code as indices.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Annotated, Literal, NamedTuple, Self

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8
from msgspec import Meta, structs

from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import MAX_SIDE_RATIO, AreaSize, Patches, SizedExtractor
from holistic_jax.images.reading import MIN_SIDE
from holistic_jax.inference.compilation import compile_function, materialise_array
from holistic_jax.pytrees import stack_trees

MAX_PATCHES = 50_000
MARGIN = 20  # replicated pixels around every canvas, so that filters need no boundary handling

Step = Annotated[int, Meta(ge=2, le=64)]
type Shape = tuple[int, ...]


class Lattice(NamedTuple):
    """Square windows of `window` cells, every `stride` cells, on a map of `cell`-pixel cells."""

    cell: int
    window: int
    stride: int
    offset: int = 0  # of the first window, in cells


class Layout(NamedTuple):
    """The placement of one image and its windows on the canvas."""

    size: Int[Array | np.ndarray, " 2"]  # height and width on the canvas, without `MARGIN`
    is_transposed: Bool[Array | np.ndarray, ""]
    # Each window's cells in the image's row-major order, as indices into the concatenated maps.
    cells: Int[Array | np.ndarray, "N window*window"]


class GridExtractor(SizedExtractor, frozen=True):
    """An extractor whose patches lie on regular lattices, about `step` pixels apart."""

    step: Step = 6
    colour: bool = True
    descriptor: Literal["rooted", "plain"] = "rooted"  # the papers use "plain"

    def __post_init__(self) -> None:
        if len(self.lattices) * (self.size / self.step) ** 2 > MAX_PATCHES:
            raise HolisticError(f"an image would have over {MAX_PATCHES:,} patches; increase step")

    @property
    def lattices(self) -> tuple[Lattice, ...]:
        """One lattice for each patch size."""
        raise NotImplementedError

    def compute_descriptors(
        self, canvas: UInt8[Array, "H W 3"], layout: Layout
    ) -> Float[Array, "N D"]:
        """Return the descriptor of each window in `layout`."""
        raise NotImplementedError

    @property
    def channel_count(self) -> int:
        """The number of YCbCr channels in use."""
        return 3 if self.colour else 1

    @property
    def working_size(self) -> AreaSize:
        """An area-based size at which at least one window fits."""
        min_side = min(cell * (window + offset) for cell, window, _, offset in self.lattices)
        return AreaSize(self.size, self.enlarge, max(MIN_SIDE, min_side))

    def drop_colour(self) -> Self:
        """Return a copy with colour=False."""
        return structs.replace(self, colour=False)

    @property
    def canvas_size(self) -> tuple[int, int]:
        """The canvas's height and width, without `MARGIN`."""
        return self.size, math.ceil(self.size * MAX_SIDE_RATIO)

    def __call__(self, images: Sequence[np.ndarray]) -> Patches:
        """Return the patches of images of any sizes, which are padded on the host."""
        canvases = np.empty((len(images), *np.add(self.canvas_size, 2 * MARGIN), 3), np.uint8)
        for image, canvas in zip(images, canvases, strict=True):
            landscape = cv2.transpose(image) if _is_portrait(image.shape) else image
            (top, bottom), (left, right) = self._compute_padding(landscape.shape)
            cv2.copyMakeBorder(landscape, top, bottom, left, right, cv2.BORDER_REPLICATE, canvas)
        return self._extract_patches(canvases, [image.shape[:2] for image in images])

    def extract_batch(self, pixels: UInt8[Array, "B H W 3"]) -> Patches:
        """Return the patches of a batch. JAX can trace this method."""
        landscape = pixels.swapaxes(1, 2) if _is_portrait(pixels.shape[1:]) else pixels
        rows, columns = self._compute_padding(landscape.shape[1:])
        canvases = jnp.pad(landscape, [(0, 0), rows, columns, (0, 0)], mode="edge")
        return self._extract_patches(canvases, [pixels.shape[1:3]] * len(pixels))

    def _compute_padding(self, shape: Shape) -> list[tuple[int, int]]:
        return [(MARGIN, MARGIN + self.canvas_size[axis] - shape[axis]) for axis in (0, 1)]

    def _extract_patches(self, canvases: Array | np.ndarray, sizes: list[Shape]) -> Patches:
        layouts, positions, valid = stack_trees(_locate_windows(self, size) for size in sizes)
        return Patches(_compute_batch_descriptors(self, canvases, layouts), positions, valid)


def _is_portrait(shape: Shape) -> bool:
    return shape[0] > shape[1]


@partial(compile_function, static_argnums=0)
def _compute_batch_descriptors(extractor: GridExtractor, canvases: Array, layouts: Layout) -> Array:
    return jax.vmap(extractor.compute_descriptors)(canvases, layouts)


@lru_cache(maxsize=128)
def _locate_windows(extractor: GridExtractor, size: Shape) -> tuple[Layout, np.ndarray, np.ndarray]:
    """Return the `Layout` of an image of `size`, and its windows' positions and validity mask."""
    cells, centres, map_start, capacity = [], [], 0, 0
    for cell, window, stride, offset in extractor.lattices:
        height, width = (side // cell for side in extractor.canvas_size)
        axis_strides = (1, width) if _is_portrait(size) else (width, 1)  # in the flattened map
        rows, columns = (np.arange(offset, side // cell - window + 1, stride) for side in size)
        corners = np.stack(np.meshgrid(rows, columns, indexing="ij"), -1).reshape(-1, 2)
        cell_offsets = np.indices((window, window)).reshape(2, -1).T
        cells.append(map_start + (corners @ axis_strides)[:, None] + cell_offsets @ axis_strides)
        centres.append((corners + window / 2) * cell / size)
        map_start += height * width
        # Of all images with the working area, the square has the most windows.
        capacity += math.ceil(max(0, (extractor.size / cell - window) / stride + 1) ** 2)
    order = np.argsort(np.concatenate(centres)[:capacity, 0], kind="stable")
    padding = ((0, capacity - len(order)), (0, 0))
    padded_cells = np.pad(np.concatenate(cells)[order], padding).astype(np.int32)
    positions = np.pad(np.concatenate(centres)[order], padding).astype(np.float32)
    layout = Layout(np.sort(size).astype(np.int32), np.array(_is_portrait(size)), padded_cells)
    return layout, positions, np.arange(capacity) < len(order)


def gather_windows(
    maps: Sequence[Float[Array, "_H _W C"]], cells: Int[Array | np.ndarray, "N R"]
) -> Float[Array, "N R*C"]:
    """Return the concatenated values of each window's cells."""
    rows = [values.reshape(-1, values.shape[2]) for values in maps]
    flat = materialise_array(jnp.concatenate(rows))
    gathered: Array = flat.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return gathered.reshape(len(cells), -1)

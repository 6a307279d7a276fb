"""One affine map, shared by all concepts, that centres, decorrelates and reduces descriptors."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from holistic_jax.features.patches import DescriptorGroup, Patches
from holistic_jax.inference.arrays import matmul

MIN_VARIANCE_RATIO = 1e-4  # a floor relative to the group's largest, so that noise is not amplified

type GroupWidths = Mapping[DescriptorGroup, int]


class Whitening(NamedTuple):
    """An affine map of a descriptor concatenated with its position."""

    matrix: Float[Array | np.ndarray, "D+2 d"]
    offset: Float[Array | np.ndarray, " d"]

    def __call__(self, patches: Patches) -> Float[Array, "... N d"]:
        """Return the whitened patches."""
        descriptor_term = matmul(patches.descriptors, self.matrix[:-2])
        position_term = jnp.sum(patches.positions[..., None] * self.matrix[-2:], -2)
        return descriptor_term + position_term + self.offset

    def transform_sample(self, sample: Float[np.ndarray, "N D+2"]) -> Float[np.ndarray, "N d"]:
        """Return the whitened rows of `sample`, computed in NumPy."""
        return np.asarray(sample @ np.asarray(self.matrix) + np.asarray(self.offset))


def fit_whitening(
    sample: Float[np.ndarray, "N D+2"],
    group_widths: GroupWidths,
    max_widths: GroupWidths,
    rotate: bool = True,
) -> Whitening:
    """Fit a whitened PCA to each group, with at most `max_widths[group]` components if listed.

    With rotate=False, each dimension is only centred and scaled.
    """
    mean = sample.mean(0, dtype=np.float64).astype(np.float32)
    centred = sample - mean
    covariance = (centred.T @ centred).astype(np.float64) / len(sample)
    columns, start = [], 0
    for group, width in {**group_widths, DescriptorGroup.POSITION: 2}.items():
        dimensions = slice(start, start := start + width)
        block = covariance[dimensions, dimensions]
        variances, directions = np.linalg.eigh(block if rotate else np.diag(block.diagonal()))
        variances = np.maximum(variances, MIN_VARIANCE_RATIO * variances[-1] + 1e-8)
        components = np.zeros((len(mean), width), np.float32)
        components[dimensions] = (directions / np.sqrt(variances))[:, ::-1]
        columns.append(components[:, : max_widths.get(group, width)])
    matrix = np.concatenate(columns, 1)
    return Whitening(matrix, -mean @ matrix)


def get_dimension_groups(group_widths: GroupWidths, max_widths: GroupWidths) -> np.ndarray:
    """Return the `DescriptorGroup` of each whitened dimension."""
    widths = {**group_widths, DescriptorGroup.POSITION: 2}
    counts = [min(max_widths.get(group, width), width) for group, width in widths.items()]
    return np.repeat(np.array(list(widths)), counts)

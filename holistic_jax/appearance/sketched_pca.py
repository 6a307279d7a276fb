"""Dimensionality reduction that approximately preserves cosines.

A basis of the long vectors would be many times the size of the model. So they are first folded with
random signs (a count sketch; Charikar et al., 2002), and PCA is applied to the sketches.
Shapes: n images, F features, M entries of a sketch, k components.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8
lazy from scipy.linalg import eigh

from holistic_jax.inference.arrays import matmul

COMPONENTS, MAX_IMAGES = 128, 1200
RESIDUAL_WIDTH, MAX_FOLDS = 640, 24  # a sketch has up to MAX_FOLDS × RESIDUAL_WIDTH entries


@dataclass(frozen=True)
class SketchParameters:
    """Tuned constants of the embedding. They are read at prediction time.

    The `new_classes` benchmark measures their effect; no record says which benchmark set them.
    """

    # The weight of the shorter sketch, which retains directions that the training images lack.
    residual_weight: float = 0.35


SKETCH = SketchParameters()


class SketchedPca(NamedTuple):
    """The principal components of a count sketch, followed by a shorter sketch."""

    signs: Int8[Array | np.ndarray, "folds M"]
    centre: Float[Array | np.ndarray, " M"]
    basis: Int8[Array | np.ndarray, "k M"]  # principal directions, each in units of its step
    steps: Float[Array | np.ndarray, " k"]

    def __call__(self, vector: Float[Array, " F"]) -> Float[Array, " d"]:
        """Project one vector."""
        sketch = _compute_sketch(vector, self.signs) - self.centre
        principal = matmul(self.basis.astype(np.float32), sketch) * self.steps
        residual = sketch.reshape(-1, RESIDUAL_WIDTH).sum(0)
        return jnp.concatenate([principal, SKETCH.residual_weight * residual])


def _compute_sketch(vector: Any, signs: Array | np.ndarray) -> Any:
    """Compute the count sketch of a NumPy or JAX `vector`."""
    padded = vector.__array_namespace__().pad(vector, (0, signs.size - len(vector)))
    return (padded.reshape(signs.shape) * signs).sum(0)


def fit_sketched_pca(vectors: Float[np.ndarray, "n F"], seed: int) -> SketchedPca:
    """Fit to the first `MAX_IMAGES` vectors. Components beyond their rank are 0."""
    vectors, length = vectors[:MAX_IMAGES], vectors.shape[1]
    width = RESIDUAL_WIDTH * min(MAX_FOLDS, -(-length // RESIDUAL_WIDTH))
    shape = -(-length // width), width
    signs = 2 * np.random.default_rng([seed, 2]).integers(0, 2, shape, np.int8) - 1
    sketches = np.stack([_compute_sketch(vector, signs) for vector in vectors])
    sketches -= (centre := sketches.mean(0))

    index_range = max(0, len(vectors) - COMPONENTS), len(vectors) - 1
    variances, eigenvectors = eigh(sketches @ sketches.T, subset_by_index=index_range)
    retained = np.flatnonzero(variances > 1e-4)[::-1]
    basis = np.zeros((COMPONENTS, width), np.float32)
    basis[: len(retained)] = (eigenvectors[:, retained] / np.sqrt(variances[retained])).T @ sketches
    return SketchedPca(signs, centre, *quantise_int8(basis))


def quantise_int8(rows: Float[np.ndarray, "*n d"]) -> tuple[Int8[np.ndarray, "*n d"], np.ndarray]:
    """Quantise each row with its own step size. Return the integers and the steps."""
    steps = np.abs(rows).max(-1) / 127 + np.float32(1e-20)
    return np.rint(rows / steps[..., None]).astype(np.int8), steps

"""Transfer of rows from the host to JAX, in chunks of a few shapes. Shapes: N rows, D columns."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import DTypeLike

from holistic_jax.inference.arrays import compute_padded_size, get_block_size, pad_rows
from holistic_jax.parallel.threads import map_in_threads

CHUNK_BLOCKS = 8  # blocks that the host prepares at a time

Matrix = Float[np.ndarray, "N D"]
Prepare = Callable[[Matrix], Matrix]


def iter_chunks(count: int) -> Iterator[slice]:
    """Yield slices of only two lengths that cover `count` rows. The last may extend past them."""
    block_size, chunk_size = get_block_size(), CHUNK_BLOCKS * get_block_size()
    boundary = count - count % chunk_size
    yield from (slice(start, start + chunk_size) for start in range(0, boundary, chunk_size))
    yield from (slice(start, start + block_size) for start in range(boundary, count, block_size))


def prepare_padded_rows(
    x: Matrix, weights: np.ndarray, prepare: Prepare, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Return the prepared rows and their weights, padded to a power of two with zero weights."""
    size = compute_padded_size(len(x), CHUNK_BLOCKS * get_block_size())
    rows = np.zeros((size, x.shape[1]), dtype)
    for chunk in iter_chunks(len(x)):
        rows[: len(x)][chunk] = prepare(x[chunk])
    return jax.device_put(rows), jax.device_put(pad_rows(weights, size)[0])


def map_rows(function: Callable[[Matrix], Array], x: Matrix, prepare: Prepare) -> np.ndarray:
    """Compute `function(prepare(x))` with x64 enabled, on cache-sized chunks in parallel."""

    def process_chunk(chunk: slice) -> np.ndarray:
        rows = prepare(x[chunk])
        if chunk.stop > len(x):
            rows = np.pad(rows, ((0, chunk.stop - len(x)), (0, 0)))
        with jax.enable_x64(True):  # each thread has its own setting
            return np.asarray(function(rows))

    return np.concatenate(list(map_in_threads(process_chunk, iter_chunks(len(x)))))[: len(x)]

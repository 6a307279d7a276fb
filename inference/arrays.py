"""Shared array functions: full-precision products, padding and blockwise evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """Compute `a @ b` in full precision. By default, GPUs round the factors to ten bits.

    Parameters
    ----------
    a : array-like of shape (..., N, M)
        Left factor.
    b : array-like of shape (..., M, P)
        Right factor. As in `jnp.matmul`, either may be a vector.

    Returns
    -------
    product : array of shape (..., N, P)
    """
    return jnp.matmul(a, b, precision="highest")


@jax.custom_jvp
def safe_sqrt(x: Array) -> Array:
    """Compute √x, with derivative 0 at 0, where an infinite one would make gradients NaN.

    Parameters
    ----------
    x : array
        Non-negative values, of any shape.

    Returns
    -------
    root : array
    """
    return jnp.sqrt(x)


safe_sqrt.defjvps(lambda dx, y, x: dx * jnp.where(x > 0, 0.5 / y, 0))


def replace_jvp[Tree](
    reference: Callable[..., Tree], fast: Callable[..., Tree]
) -> Callable[..., Tree]:
    """Combine the values of one function with the derivatives of an equivalent one.

    Neither function may close over tracers.

    Parameters
    ----------
    reference : callable
        The implementation to differentiate.
    fast : callable
        The implementation to evaluate.

    Returns
    -------
    function : callable
    """
    function = jax.custom_jvp(fast)
    function.defjvp(partial(jax.jvp, reference))
    return function


def is_cpu_backend() -> bool:
    """Return whether JAX's default backend is the CPU.

    Returns
    -------
    is_cpu : bool
    """
    return jax.default_backend() == "cpu"


def get_block_size() -> int:
    """Return the number of rows per block for the default backend.

    Returns
    -------
    block_size : int
        512 on a CPU, so that a block fits in cache; 16,384 on an accelerator, to saturate it.
    """
    return 512 if is_cpu_backend() else 16384


def compute_padded_size(row_count: int, min_size: int = 1) -> int:
    """Round a row count up to a power of two, to limit the number of compiled shapes.

    Parameters
    ----------
    row_count : int
        Number of rows to hold.
    min_size : int, default=1
        Lower bound of the result.

    Returns
    -------
    size : int
    """
    return max(min_size, 1 << (row_count - 1).bit_length())


def pad_rows(rows: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Append rows of zeros.

    Parameters
    ----------
    rows : ndarray of shape (N, ...)
        The rows to pad.
    size : int
        Number of rows in the result, at least N.

    Returns
    -------
    padded : float32 ndarray of shape (size, ...)
    weights : float32 ndarray of shape (size,)
        1 for a row, 0 for padding.
    """
    padded = np.zeros((size, *rows.shape[1:]), np.float32)
    padded[: len(rows)] = rows
    return padded, (np.arange(size) < len(rows)).astype(np.float32)


def log_sum_exp(scores: Float[Array, "... K"]) -> Float[Array, "..."]:
    """Compute logsumexp over the last axis, skipping the checks for infinite values.

    Parameters
    ----------
    scores : array of shape (..., K)
        The maximum of each row must be finite.

    Returns
    -------
    log_sum : array of shape (...,)
    """
    maximum = jax.lax.stop_gradient(scores.max(-1))
    return jnp.log(jnp.exp(scores - maximum[..., None]).sum(-1)) + maximum


def sum_blocks[Tree](
    compute_statistics: Callable[[Any, Float[Array, " B"]], Tree],
    rows: Any,
    weights: Float[Array, " N"],
    block_size: int | None = None,
) -> Tree:
    """Sum statistics over blocks of rows, in memory proportional to the block size.

    Blocks after the last row of positive weight are skipped.

    Parameters
    ----------
    compute_statistics : callable
        Maps a block of `rows` and its weights to a pytree of additive statistics.
    rows : array of shape (N, ...), or a tuple of them
        The rows to split into blocks.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    block_size : int, default=None
        Rows per block. None uses `get_block_size()`.

    Returns
    -------
    sums : pytree
        The structure that `compute_statistics` returns.
    """
    row_count = len(weights)
    size = min(block_size or get_block_size(), row_count)

    def process_block(index: Array | int) -> Tree:
        # The last block is shifted to stay in bounds; rows in the overlap get weight 0.
        start = jnp.minimum(index * size, row_count - size)
        block, block_weights = jax.tree.map(
            lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), (rows, weights)
        )
        is_new = start + jnp.arange(size) >= index * size
        return compute_statistics(block, jnp.where(is_new, block_weights, 0))

    def add_block(index: Array, sums: Tree) -> Any:
        return jax.tree.map(jnp.add, sums, process_block(index))

    used_count = jnp.max(jnp.where(weights > 0, jnp.arange(1, row_count + 1), 0))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(process_block, 0))
    sums: Tree = jax.lax.fori_loop(0, -(-used_count // size), add_block, zeros)
    return sums


def map_blocks(
    function: Callable[[Array], Array],
    rows: Float[Array, "N ..."],
    valid: Bool[Array, " N"] | None = None,
) -> Array:
    """Apply a row-wise function block by block, to bound its temporary memory.

    Parameters
    ----------
    function : callable
        Maps a block of rows to an array with one row for each.
    rows : array of shape (N, ...)
        The rows to split into blocks.
    valid : bool array of shape (N,), default=None
        Mask of the rows to evaluate. The others give zeros. None evaluates all.

    Returns
    -------
    outputs : array of shape (N, ...)
    """
    row_count = len(rows)
    # Masked rows use smaller blocks, because a small image has few valid patches.
    size = min(get_block_size() // (1 if valid is None else 4), row_count)
    order = None if valid is None else jnp.argsort(~valid)

    def write_block(index: Array, out: Array) -> Array:
        start = jnp.minimum(index * size, row_count - size)
        if order is None:
            block = function(jax.lax.dynamic_slice_in_dim(rows, start, size))
            return jax.lax.dynamic_update_slice_in_dim(out, block, start, 0)
        indices = jax.lax.dynamic_slice_in_dim(order, start, size)
        return out.at[indices].set(function(rows[indices]), unique_indices=True)

    template = jax.eval_shape(function, rows[:size])
    valid_count = row_count if valid is None else valid.sum()
    empty = jnp.zeros((row_count, *template.shape[1:]), template.dtype)
    out: Array = jax.lax.fori_loop(0, -(-valid_count // size), write_block, empty)
    return out if valid is None else jnp.where(valid.reshape(-1, *[1] * (out.ndim - 1)), out, 0)

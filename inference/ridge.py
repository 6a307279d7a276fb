"""Kernel ridge regression on long vectors, with closed-form leave-one-group-out scores.

The solution is exact for up to `MAX_SUPPORT_VECTORS` images. Above that it is the Nyström
approximation, and only the support vectors stay in memory.

Shapes: n images, m support vectors, F features, L concepts, g images in a group.
"""

from collections.abc import Callable, Iterator
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular

MAX_SUPPORT_VECTORS = 5000
BLOCK_SIZE = 1024
JITTER = 1e-3  # added to the kernel's diagonal, because near-duplicate vectors make it singular

# Maps (vectors, support_vectors) to one matrix for each kernel.
Kernels = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
Groups = list[Int[np.ndarray, " _g"]]  # the row indices of each group


class RidgeResult(NamedTuple):
    """A fitted kernel ridge regression.

    Attributes
    ----------
    support_vectors : ndarray of shape (m, F)
        The first m training vectors.
    weights : ndarray of shape (L, m)
        Coefficients of the kernel between a vector and each support vector.
    scores : ndarray of shape (n, L)
        In-sample predictions.
    held_out : ndarray of shape (n, L)
        Each image's predictions from a fit without its group.
    """

    support_vectors: Float[np.ndarray, "m F"]
    weights: Float[np.ndarray, "L m"]
    scores: Float[np.ndarray, "n L"]
    held_out: Float[np.ndarray, "n L"]


def fit_ridges(
    vectors: Iterator[Float[np.ndarray, " F"]],
    targets: Float[np.ndarray, "n L"],
    penalty: float,
    kernels: Kernels,
    groups: Int[np.ndarray, " n"] | None = None,
) -> list[RidgeResult]:
    """Minimise ‖targets − f(vectors)‖² + penalty·‖f‖² for each kernel, in one pass.

    Parameters
    ----------
    vectors : iterator of ndarray of shape (F,)
        The n feature vectors. The first m become the support vectors.
    targets : ndarray of shape (n, L)
        Regression targets.
    penalty : float
        The L2 regularisation strength.
    kernels : callable
        Maps b vectors and the m support vectors to a list of (b, m) kernel matrices.
    groups : int ndarray of shape (n,), default=None
        Each image's group ID. A group is left out together. None leaves out single images.

    Returns
    -------
    results : list of RidgeResult
    """
    n_support = min(MAX_SUPPORT_VECTORS, len(targets))
    first = next(vectors)
    row_dtype = np.dtype((np.float32, len(first)))
    support_vectors: np.ndarray = np.fromiter(chain([first], vectors), row_dtype, n_support)
    grams = kernels(support_vectors, support_vectors)
    matrices = np.empty((len(grams), len(targets), n_support), np.float32)
    matrices[:, :n_support] = grams
    del grams
    for index, block in enumerate(batched(vectors, BLOCK_SIZE)):
        start = n_support + index * BLOCK_SIZE
        matrices[:, start : start + BLOCK_SIZE] = kernels(np.stack(block), support_vectors)
    groups = np.arange(len(targets)) if groups is None else groups
    order = np.argsort(groups, kind="stable")
    group_rows = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    solve = _solve_exactly if n_support == len(targets) else _solve_nystroem
    return [solve(support_vectors, kernel, targets, penalty, group_rows) for kernel in matrices]


def _solve_exactly(
    support_vectors: Float[np.ndarray, "n F"],
    kernel: Float[np.ndarray, "n n"],
    targets: Float[np.ndarray, "n L"],
    penalty: float,
    group_rows: Groups,
) -> RidgeResult:
    """Solve with A = (kernel + penalty·I)⁻¹. Group g's residual is A[g, g]⁻¹·(A·targets)[g]."""
    factor = cholesky(kernel + penalty * np.eye(len(kernel)), lower=True, overwrite_a=True)
    # A = inverse_factorᵀ·inverse_factor
    inverse_factor, _ = lapack.dtrtri(factor, lower=True, overwrite_c=True)
    coefficients = inverse_factor.T @ (inverse_factor @ targets)
    held_out = targets.astype(float)
    for rows in group_rows:
        block = inverse_factor[:, rows].T @ inverse_factor[:, rows]
        held_out[rows] -= np.linalg.solve(block, coefficients[rows])
    scores = targets - penalty * coefficients
    return RidgeResult(support_vectors, coefficients.T.astype(np.float32), scores, held_out)


def _solve_nystroem(
    support_vectors: Float[np.ndarray, "m F"],
    kernel: Float[np.ndarray, "n m"],
    targets: Float[np.ndarray, "n L"],
    penalty: float,
    group_rows: Groups,
) -> RidgeResult:
    """Solve the normal equations of the Nyström approximation, accumulated in blocks."""
    n_support = len(support_vectors)
    system = penalty * (kernel[:n_support] + JITTER * np.eye(n_support))
    moment = np.zeros((n_support, targets.shape[1]))
    blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, len(targets), BLOCK_SIZE)]
    for block in blocks:
        rows = kernel[block].astype(float)
        system += rows.T @ rows
        moment += rows.T @ targets[block]
    factor = cholesky(system, lower=True, overwrite_a=True)
    coefficients = cho_solve((factor, True), moment)
    scores = np.concatenate([kernel[block] @ coefficients for block in blocks])
    errors = _compute_held_out_errors(factor, kernel, coefficients, scores - targets, group_rows)
    return RidgeResult(support_vectors, coefficients.T.astype(np.float32), scores, targets + errors)


def _compute_held_out_errors(
    factor: Float[np.ndarray, "m m"],
    kernel: Float[np.ndarray, "n m"],
    coefficients: Float[np.ndarray, "m L"],
    errors: Float[np.ndarray, "n L"],
    group_rows: Groups,
) -> Float[np.ndarray, "n L"]:
    """Remove each group's rows from the system with Cholesky `factor`, by Woodbury's identity.

    The coefficients of the group's own support vectors are also constrained to 0. Otherwise they
    would fit the group far better than any support vector fits a new image.
    """
    n_images, n_support = kernel.shape
    held_out = np.empty_like(errors)
    for batch in batched(iter(group_rows), max(1, BLOCK_SIZE * len(group_rows) // n_images)):
        support_rows = [rows[rows < n_support] for rows in batch]
        updates = [
            np.concatenate([kernel[rows], support[:, None] == np.arange(n_support)], dtype=float)
            for rows, support in zip(batch, support_rows, strict=True)
        ]
        whitened = solve_triangular(factor, np.concatenate(updates).T, lower=True, overwrite_b=True)
        blocks = np.split(whitened, np.cumsum([len(update) for update in updates])[:-1], 1)
        for rows, support, block in zip(batch, support_rows, blocks, strict=True):
            capacitance = np.diag(np.arange(block.shape[1]) < len(rows)) - block.T @ block
            residuals = np.concatenate([errors[rows], coefficients[support]])
            held_out[rows] = np.linalg.solve(capacitance, residuals)[: len(rows)]
    return held_out

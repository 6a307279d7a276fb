"""Retrieval metrics. Shapes: q queries, n database images, C classes."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from holistic_jax.errors import HolisticError

RECALL_STEPS = 20


def mean_average_precision(
    similarity: Float[np.ndarray, "q n"], relevant: Bool[np.ndarray, "q n"]
) -> tuple[float, int]:
    """Compute the uninterpolated mean average precision (MAP).

    The average precision of a query is the mean precision at the ranks of its relevant images.

    Parameters
    ----------
    similarity : ndarray of shape (n_queries, n_database)
        Higher ranks first, and NaN ranks last. Ties are broken by a fixed random permutation.
    relevant : bool ndarray of shape (n_queries, n_database)
        Whether each database image is relevant to each query.

    Returns
    -------
    map : float
        NaN if every query is excluded.
    excluded_count : int
        The number of queries excluded for having no relevant image.
    """
    averages = [precisions.mean() for precisions in _iter_precisions(similarity, relevant)]
    return float(np.mean(averages)) if averages else np.nan, len(similarity) - len(averages)


def precision_recall(
    similarity: Float[np.ndarray, "q n"], relevant: Bool[np.ndarray, "q n"]
) -> tuple[Float[np.ndarray, " k"], Float[np.ndarray, " k"]]:
    """Compute the mean interpolated precision-recall curve.

    Parameters
    ----------
    similarity : ndarray of shape (n_queries, n_database)
        Higher ranks first, and NaN ranks last. Ties are broken by a fixed random permutation.
    relevant : bool ndarray of shape (n_queries, n_database)
        Whether each database image is relevant to each query.

    Returns
    -------
    recall : ndarray of shape (21,)
        Evenly spaced from 0 to 1.
    precision : ndarray of shape (21,)
        The mean over queries of the maximum precision at that recall or higher.
    """
    steps = np.arange(RECALL_STEPS + 1)
    curves = []
    for precisions in _iter_precisions(similarity, relevant):
        interpolated = np.maximum.accumulate(precisions[::-1])[::-1]
        hit_counts = np.ceil(steps * len(precisions) / RECALL_STEPS).astype(int)
        curves.append(interpolated[np.maximum(hit_counts, 1) - 1])
    return steps / RECALL_STEPS, np.mean(curves, 0) if curves else np.full(len(steps), np.nan)


def classify_then_return(
    query_log_cmn: Float[np.ndarray, "q C"], database_class: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "q n"]:
    """Compute similarities that rank whole classes, in order of probability for the query.

    Parameters
    ----------
    query_log_cmn : ndarray of shape (n_queries, n_classes)
        The log contextual multinomial of each query.
    database_class : int ndarray of shape (n_database,)
        The true or predicted class index of each database image.

    Returns
    -------
    ndarray of shape (n_queries, n_database)
    """
    return np.asarray(query_log_cmn)[:, database_class]


def _iter_precisions(
    similarity: Float[np.ndarray, "q n"], relevant: Bool[np.ndarray, "q n"]
) -> Iterator[np.ndarray]:
    """Yield, for each query with relevant images, the precision at the rank of each of them."""
    similarity, relevant = np.asarray(similarity), np.asarray(relevant, bool)
    if similarity.ndim != 2 or similarity.shape != relevant.shape:
        raise HolisticError(
            f"similarity has the shape {similarity.shape} and relevant {relevant.shape}; "
            "both need a row for each query and a column for each database image"
        )
    # Databases are often ordered by class, so break ties at random.
    permutation = np.random.default_rng(0).permutation(similarity.shape[1])
    for scores, is_relevant in zip(similarity, relevant, strict=True):
        order = permutation[np.argsort(-scores[permutation].astype(float), kind="stable")]
        if len(ranks := np.flatnonzero(is_relevant[order]) + 1):
            yield np.arange(1, len(ranks) + 1) / ranks

"""Similarities between multinomials, as embeddings, so that a query is one matrix product.

- "kl", the papers' measure: −KL(query ‖ image) = Σ q log p − Σ q log q.
- "overlap": Σ q p, the probability that both images have the same concept, plus `COSINE_WEIGHT`
  times the cosine of their centred log probabilities, which separates images of novel classes.

Shapes: q queries, n images, L concepts, d embedding dimensions.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from jaxtyping import Float

from holistic_jax.errors import HolisticError

Similarity = Literal["kl", "overlap"]

COSINE_WEIGHT = 0.5  # a larger weight helps on novel classes, and hurts on the training classes

# Products of smaller numbers are subnormal in float32, which slows a matrix product severalfold.
_EPSILON = 1e-18
_LOG_ZERO = -1e9


def similarities(
    query_logs: Float[np.ndarray, "q L"], database_logs: Float[np.ndarray, "n L"], kind: Similarity
) -> Float[np.ndarray, "q n"]:
    """Compute the similarity of each query multinomial q to each database multinomial p.

    Parameters
    ----------
    query_logs : ndarray of shape (n_queries, n_concepts)
        The log SMNs or log CMNs of the queries.
    database_logs : ndarray of shape (n_images, n_concepts)
        Those of the images to search.
    kind : {"kl", "overlap"}
        "kl" is −KL(q ‖ p). "overlap" is Σ q p plus half the cosine of centred log q and log p.

    Returns
    -------
    scores : ndarray of shape (n_queries, n_images)
        Higher is more similar.
    """
    queries, offsets = embed_queries(query_logs, kind)
    return np.asarray(queries @ embed_multinomials(database_logs, kind).T + offsets[:, None])


def embed_multinomials(
    log_probs: Float[np.ndarray, "n L"], metric: Similarity
) -> Float[np.ndarray, "n d"]:
    """Return the database vectors whose products with `embed_queries` are similarities."""
    log_probs = np.asarray(log_probs, np.float32).clip(_LOG_ZERO, -_EPSILON)
    if metric == "kl":
        return log_probs
    if metric != "overlap":
        raise HolisticError(f"the similarity must be 'kl' or 'overlap', not {metric!r}")
    centred = log_probs - log_probs.mean(1, keepdims=True)
    # The floor prevents the rounding noise of a uniform row from being scaled to unit norm.
    norms = np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-3)
    directions: np.ndarray = centred * (COSINE_WEIGHT**0.5 / norms)
    return np.concatenate([_to_probabilities(log_probs), directions], 1)


def embed_queries(
    log_probs: Float[np.ndarray, "q L"], metric: Similarity
) -> tuple[Float[np.ndarray, "q d"], Float[np.ndarray, " q"]]:
    """Return the query vectors, and the constant to add to each query's products."""
    embedded = embed_multinomials(log_probs, metric)
    if metric == "overlap":
        return embedded, np.zeros(len(embedded), np.float32)
    probabilities = _to_probabilities(embedded)
    return probabilities, -(probabilities * embedded).sum(1)


def refine_top_log_probability(log_probs: Float[np.ndarray, " L"]) -> Float[np.ndarray, " L"]:
    """Return a copy whose largest entry is recomputed as log(1 − the other probabilities).

    In float32 that entry rounds to 0 for every confident prediction, so all of those would tie.
    """
    log_probs, top_index = log_probs.copy(), log_probs.argmax()
    remaining_mass = np.exp(np.delete(log_probs, top_index), dtype=float).sum()
    if remaining_mass < 0.5:
        log_probs[top_index] = np.log1p(-remaining_mass)
    return log_probs


def iter_ranked_indices(scores: Float[np.ndarray, " n"], k: int) -> Iterator[int]:
    """Yield all indices by descending score, stably. Sort lazily, starting with the top `k`."""
    start = 0
    while start < len(scores):
        k = min(k, len(scores))
        kth_score = np.partition(scores, -k)[-k]
        candidates = np.flatnonzero(~(scores < kth_score))
        yield from candidates[np.argsort(-scores[candidates], kind="stable")[start:k]].tolist()
        start, k = k, 4 * k


def _to_probabilities(log_probs: Float[np.ndarray, "n L"]) -> Float[np.ndarray, "n L"]:
    return np.asarray(np.exp(np.where(log_probs < np.log(_EPSILON), -np.inf, log_probs)))

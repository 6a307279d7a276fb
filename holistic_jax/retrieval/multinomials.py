"""Hold the SMNs, CMNs or tag probabilities of an index in memory, and score them for a query.

Shapes: n images, q examples, L concepts, d embedding dimensions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from sqlite3 import Connection
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from holistic_jax.pipeline.novelty import compute_logit_margin
from holistic_jax.pipeline.pipeline import Description, Pipeline, Prediction
from holistic_jax.retrieval import similarity
from holistic_jax.retrieval.embeddings import SEARCH_PARAMETERS, EmbeddingTable, quantise_embeddings
from holistic_jax.retrieval.index_file import PAGE_ROWS, from_blobs, iter_pages
from holistic_jax.retrieval.similarity import COSINE_WEIGHT, Similarity, embed_multinomials

LOG_TOLERANCE = 1e-4  # rounding error between two computations of one image's log probabilities


@dataclass(frozen=True)
class Multinomials:
    """Log probabilities with images on the last axis, which speeds up products when L is small.

    The images are ordered by content id, so ties do not depend on their paths.
    """

    content_ids: Int[np.ndarray, " n"]
    log_probs: Float[np.ndarray, "L n"]
    metric: Similarity
    embeddings: EmbeddingTable | None = None

    @classmethod
    def load(
        cls, db: Connection, column: str, width: int, pipeline: Pipeline, with_embeddings: bool
    ) -> Self:
        """Read a `column` of `descriptions` that has `width` values per image."""
        id_blocks, blocks = [np.empty(0, np.int64)], [np.empty((width, 0), np.float32)]
        margins, buffer, dimension = [np.empty(0, np.float32)], bytearray(), 0
        for page in iter_pages(db, "descriptions", column + ", log_smn, vector" * with_embeddings):
            ids, blobs, *embedding_columns = zip(*page, strict=True)
            id_blocks.append(np.array(ids, np.int64))
            blocks.append(from_blobs(blobs, width).T.copy())
            if with_embeddings:
                smn_blobs, vector_blobs = embedding_columns
                margins.append(compute_logit_margin(from_blobs(smn_blobs, len(pipeline.concepts))))
                dimension = dimension or len(vector_blobs[0] or b"")
                buffer += from_blobs(vector_blobs, dimension, dtype="u1").data  # grows in place
        content_ids, embeddings = np.concatenate(id_blocks), None
        if with_embeddings:
            vectors = np.frombuffer(buffer, np.uint8).reshape(len(content_ids), dimension)
            detector = pipeline.layers.novelty_detector
            embeddings = EmbeddingTable.from_embeddings(vectors, np.concatenate(margins), detector)
        return cls(content_ids, np.concatenate(blocks, 1), pipeline.recipe.similarity, embeddings)

    def score_by_example(
        self, log_probs: Float[np.ndarray, "q L"], vectors: Float[np.ndarray, "q d"] | None = None
    ) -> Float[np.ndarray, " n"]:
        """Return each image's similarity to the examples, also by their `vectors` if not None."""
        if vectors is None or self.embeddings is None:
            return np.asarray(sum(map(self._score_multinomial, log_probs)) / len(log_probs))
        query = embed_multinomials(log_probs, "overlap").mean(0)
        query[len(self.log_probs) :] *= SEARCH_PARAMETERS.cosine_weight / COSINE_WEIGHT
        agreement = query / (1 + SEARCH_PARAMETERS.cosine_weight) @ self._embedded
        return self.embeddings.score_by_example(vectors.mean(0), agreement)

    def score_by_concepts(self, concepts: Sequence[int]) -> Float[np.ndarray, " n"]:
        """Return each image's mean log probability of `concepts`."""
        return np.asarray(self.log_probs[concepts].mean(0))

    def match_concepts(
        self, concepts: Sequence[int], log_thresholds: Float[np.ndarray, " L"] | None = None
    ) -> Bool[np.ndarray, " n"]:
        """Return the mask of the images that match all `concepts`. Tags pass `log_thresholds`."""
        floor = self._log_thresholds if log_thresholds is None else log_thresholds[concepts, None]
        return np.asarray((self.log_probs[concepts] >= floor).all(0))

    def _score_multinomial(self, log_probs: Float[np.ndarray, " L"]) -> Float[np.ndarray, " n"]:
        refined = similarity.refine_top_log_probability(log_probs)
        (query,), (offset,) = similarity.embed_queries(refined[None], self.metric)
        scores: np.ndarray = query @ self._embedded
        if self.metric == "overlap":
            # Σ q p assumes independent images, so give copies of the query the maximum score.
            scores[self._find_duplicates(log_probs)] = 1 + COSINE_WEIGHT
        else:
            scores += offset
        return scores

    def _find_duplicates(self, log_probs: Float[np.ndarray, " L"]) -> Int[np.ndarray, " matches"]:
        """Return the indices of the images with these `log_probs`, prefiltered by one concept."""
        low, high = log_probs[:, None] - LOG_TOLERANCE, log_probs[:, None] + LOG_TOLERANCE
        median = np.argsort(log_probs)[len(log_probs) // 2 - 1]
        row = self.log_probs[median]
        candidates = np.flatnonzero((row >= low[median]) & (row <= high[median]))
        columns = self.log_probs[:, candidates]
        return np.compress(((columns >= low) & (columns <= high)).all(0), candidates)

    @cached_property
    def _log_thresholds(self) -> Float[np.ndarray, " n"]:
        log_chance = np.float32(-np.log(len(self.log_probs)))
        log_ratio = np.float32(np.log(SEARCH_PARAMETERS.min_concept_ratio))
        return np.asarray(np.maximum(self.log_probs.max(0) + log_ratio, log_chance))

    @cached_property
    def _embedded(self) -> Float[np.ndarray, "_ n"]:
        width = embed_multinomials(self.log_probs[:, :0].T, self.metric).shape[1]
        embedded = np.empty((width, len(self.content_ids)), np.float32)
        for start in range(0, len(self.content_ids), PAGE_ROWS):
            block = slice(start, start + PAGE_ROWS)
            embedded[:, block] = embed_multinomials(self.log_probs[:, block].T, self.metric).T
        return embedded


def search_scores(
    pipeline: Pipeline,
    queries: tuple[Prediction | Description, Float[np.ndarray, "q d"]],
    database: tuple[Prediction | Description, Float[np.ndarray, "n d"]],
) -> Float[np.ndarray, "q n"]:
    """Compute the scores of `Index.search` in the context space, without building an index.

    Parameters
    ----------
    pipeline : Pipeline
        The `pipeline_` of a fitted `ContextModel`.
    queries : tuple of (Description, ndarray of shape (n_queries, n_dimensions))
        The outputs of `describe` and `transform` for the query images.
    database : tuple of (Description, ndarray of shape (n_images, n_dimensions))
        The same outputs for the images to search.

    Returns
    -------
    scores : ndarray of shape (n_queries, n_images)
        Higher is more similar. Scores are comparable only within one query.
    """
    (query_prediction, query_vectors), (prediction, vectors) = queries, database
    search, embeddings = pipeline.recipe.search, None
    if search.uses_embeddings:
        margins = compute_logit_margin(prediction.log_smn)
        detector = pipeline.layers.novelty_detector
        embeddings = EmbeddingTable.from_embeddings(quantise_embeddings(vectors), margins, detector)
    ids = np.arange(len(vectors))
    table = Multinomials(ids, prediction.log_cmn.T, search.similarity, embeddings)
    examples = zip(query_prediction.log_cmn[:, None], query_vectors[:, None], strict=True)
    return np.stack([table.score_by_example(log_cmn, vector) for log_cmn, vector in examples])

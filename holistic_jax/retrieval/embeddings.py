"""Rank images by a blend of embedding similarity and class agreement.

CMNs retrieve the training classes far better than embeddings do, and novel classes far worse. The
query's nearest neighbours by embedding set the blend: images of a training class have a large
logit margin. Shapes: n images, q examples, d embedding dimensions.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from holistic_jax.appearance.sketched_pca import quantise_int8
from holistic_jax.pipeline.novelty import NoveltyDetector
from holistic_jax.retrieval.similarity import iter_ranked_indices

ZERO_POINT = 128  # the byte that represents 0 in a quantised embedding


@dataclass(frozen=True)
class SearchParameters:
    """Tuned constants of search by example and by text.

    The benchmark `new_classes` measures those of search by example, which were chosen on its two
    collections. No benchmark set the last three.
    """

    neighbour_count: int = 20  # neighbours that expand a query and estimate its typicality
    shortlist_size: int = 10_000  # images that are rescored with the expanded query
    duplicate_threshold: float = 0.98  # similarity above which an image is no neighbour, but a copy
    near_duplicate_threshold: float = 0.8  # similarity above which an image is always promoted
    max_class_weight: int = 50  # weight of class agreement at typicality 1
    typicality_exponent: int = 8  # the class weight is proportional to typicality to this power
    cosine_weight: float = 0.2  # weight of the cosine of centred log CMNs, relative to Σ q p
    max_class_penalty: float = 1.0  # weighted loss of agreement below which a neighbour is promoted
    default_typicality: float = 0.6  # without training images; gives a class weight near 1
    min_text_cosine: float = 0.085  # cosine at which an image matches an excluded text
    min_concept_ratio: float = 0.25  # probability, relative to the top concept's, that is a match


SEARCH_PARAMETERS = SearchParameters()


@dataclass(frozen=True)
class EmbeddingTable:
    """The quantised embeddings of the indexed images."""

    vectors: UInt8[np.ndarray, "n d"]
    typicality: Float[np.ndarray, " n"]  # logit margin over the held-out training images' median

    @classmethod
    def from_embeddings(
        cls, vectors: np.ndarray, logit_margins: np.ndarray, detector: NoveltyDetector | None
    ) -> Self:
        """Build a table from quantised `vectors` (n, d) and the `logit_margins` (n,) of SMNs."""
        if detector is None or detector.median_logit_margin is None:
            default = SEARCH_PARAMETERS.default_typicality
            return cls(vectors, np.full(len(vectors), default, np.float32))
        return cls(vectors, logit_margins / np.asarray(detector.median_logit_margin))

    def compute_cosines(
        self, query: Float[np.ndarray, " d"], rows: np.ndarray | slice = np.s_[:]
    ) -> Float[np.ndarray, " rows"]:
        """Return the cosine of `query` with each of `rows`, by 2 a·b = |a|² + |b|² − |a − b|²."""
        point, squared_norms = quantise_embeddings(query), self._squared_norms[rows]
        query_squared_norm = int(np.sum((point.astype(int) - ZERO_POINT) ** 2))
        squared_distances = _compute_squared_distances(self.vectors[rows], point)
        numerators = squared_norms + query_squared_norm - squared_distances
        denominators = np.sqrt(squared_norms.astype(np.float32) * (4 * query_squared_norm) + 1e-9)
        return np.asarray(numerators.astype(np.float32) / denominators)

    def match_text(self, text: Float[np.ndarray, " d"]) -> np.ndarray:
        """Return the mask of the images that match the `text` embedding."""
        return self.compute_cosines(text) >= SEARCH_PARAMETERS.min_text_cosine

    def score_by_text(
        self, text: Float[np.ndarray, " d"], examples: Float[np.ndarray, "q d"]
    ) -> Float[np.ndarray, " n"]:
        """Return each image's cosine with `text`; with `examples`, the mean of two z-scores."""
        if not len(scores := self.compute_cosines(text)) or not len(examples):
            return scores
        cosines = np.stack([scores, self.compute_cosines(examples.mean(0))], 1)
        return np.asarray(((cosines - cosines.mean(0)) / (cosines.std(0) + 1e-6)).mean(1))

    def score_by_example(
        self, query: Float[np.ndarray, " d"], agreement: Float[np.ndarray, " n"]
    ) -> Float[np.ndarray, " n"]:
        """Return each image's score: at most 1, or at most 2 for promoted neighbours of `query`.

        `agreement`, at most 1, measures how well each image's CMN matches the query's.
        """
        params = SEARCH_PARAMETERS
        if not len(cosines := self.compute_cosines(query)):
            return cosines
        # Rescale so that the mean similarity is 0, however homogeneous the collection is.
        mean_cosine = np.float32(cosines.sum() / (len(cosines) + 1))
        similarity = (cosines - mean_cosine) / (1 - mean_cosine)
        ranking = iter_ranked_indices(similarity, params.shortlist_size)
        shortlist = np.fromiter(islice(ranking, params.shortlist_size), int)
        duplicate_count = np.count_nonzero(similarity[shortlist] > params.duplicate_threshold)
        nearest = shortlist[: duplicate_count + params.neighbour_count]
        nearest_similarity, neighbours = similarity[nearest], nearest[duplicate_count:]
        votes = similarity[neighbours].clip(0) ** 2

        # Query expansion: also compare with the weighted centroid of the query and its neighbours.
        centroid = normalise_vectors(query) + votes @ self.dequantise_rows(neighbours)
        expanded = (self.compute_cosines(centroid, shortlist) - mean_cosine) / (1 - mean_cosine)
        similarity[shortlist] = np.maximum(similarity[shortlist], expanded)

        typicality = min(votes**2 @ self.typicality[neighbours] / (np.sum(votes**2) + 1e-9), 1)
        class_weight = np.float32(params.max_class_weight * typicality**params.typicality_exponent)
        scores: np.ndarray = (similarity + class_weight * agreement) / (1 + class_weight)
        # Without promotion, a rare novel class would rank below the training class it resembles.
        class_penalties = class_weight * (agreement.max() - agreement[nearest])
        is_promoted = (class_penalties < params.max_class_penalty) & (nearest_similarity > 0)
        is_promoted |= nearest_similarity > params.near_duplicate_threshold
        scores[nearest[is_promoted]] = 1 + nearest_similarity[is_promoted]
        return scores

    def dequantise_rows(self, rows: np.ndarray | slice) -> Float[np.ndarray, "rows d"]:
        """Return the unit embeddings of `rows`."""
        return normalise_vectors(self.vectors[rows].astype(np.float32) - ZERO_POINT)

    @cached_property
    def _squared_norms(self) -> Int[np.ndarray, " n"]:
        origin = np.full(self.vectors.shape[1], ZERO_POINT, np.uint8)
        return _compute_squared_distances(self.vectors, origin)


def quantise_embeddings(vectors: Float[np.ndarray, "*n d"]) -> UInt8[np.ndarray, "*n d"]:
    """Quantise the directions of `vectors` to one byte per dimension."""
    return np.asarray(quantise_int8(vectors)[0].astype(np.int16) + ZERO_POINT, np.uint8)


def normalise_vectors(vectors: Float[np.ndarray, "*n d"]) -> Float[np.ndarray, "*n d"]:
    """Scale `vectors` to unit L2 norm."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / (norms + 1e-12), np.float32)


def _compute_squared_distances(rows: np.ndarray, point: np.ndarray) -> Int[np.ndarray, " n"]:
    """Use OpenCV, which works on uint8 directly and on all cores. NumPy would upcast first."""
    if not len(rows):
        return np.zeros(0, np.int32)
    distances, _ = cv2.batchDistance(rows, point[None], cv2.CV_32S, normType=cv2.NORM_L2SQR, K=1)
    return np.asarray(distances[:, 0])

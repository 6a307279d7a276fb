"""Detection of images that belong to no class, by general concepts and the open-set mixture.

An image's evidence is its best score under a class or a concept that implies one, less a threshold
and part of its best concept's logit. In a collection, each small cluster is fixed to the classes if
its mean evidence is positive, and is otherwise free.
Shapes: n images, D dimensions, V concepts, C classes, K components.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from holistic_jax.context.discovery import (
    MIN_IMAGES,
    ClusterSpace,
    ConceptEmbeddings,
    Embeddings,
    merge_clusters,
    refine_clusters,
)
from holistic_jax.context.layer import cast_to_float32
from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.open_set import OpenSetMixture


@dataclass(frozen=True)
class OpenSetParameters:
    """Tuned constants, in logits, chosen on the collections of the `open_world` benchmark.

    A class's threshold is the typical score of its images, less a margin.
    """

    competition: float = 0.3  # the weight of the best concept's logit
    centroid_weight: float = 13.0  # of the cosine with the mean of a class's labelled images
    # Without labels, the typical score is `name_score`, plus `specificity` times the name's excess
    # distance from the mean concept. In a collection, its best cluster has `collection_weight`.
    name_score: float = -1.75
    specificity: float = 0.1
    collection_weight: float = 0.7
    implied_score: float = -1.15  # the typical score of a concept that implies a class
    image_margin: float = 3.9
    # The margin of a cluster's mean is `cluster_margin` + `score_noise` / √size.
    cluster_margin: float = 0.65
    score_noise: float = 4.0
    mixture_margin: float = 1.6  # of the evidence that the mixture combines with its densities
    # The margins of labelled classes grow until they reject at most these fractions of the labels.
    image_rejection_rate: float = 0.05
    cluster_rejection_rate: float = 0.12
    component_similarity: float = 0.16  # clusters that are at least this similar are one component


OPEN_SET = OpenSetParameters()


class OpenSetDetector(NamedTuple):
    """The evidence for the classes, and the mixture if there was an unlabelled collection."""

    directions: Float[Array | np.ndarray, "C D"]
    thresholds: Float[Array | np.ndarray, " C+1"]  # the last is that of the implying concepts
    is_implying: Bool[Array | np.ndarray, " V"]
    competition: Float[Array | np.ndarray, ""]
    space: ClusterSpace | None = None
    mixture: OpenSetMixture | None = None

    def compute_scores(self, x: Array | np.ndarray, concepts: ConceptEmbeddings) -> Array:
        """Return the scores, of shape (..., C + 1), that `thresholds` apply to."""
        logits = matmul(x, concepts.T)
        implying = jnp.where(self.is_implying, logits, -1e3).max(-1, keepdims=True)
        scores = jnp.concatenate([matmul(x, self.directions.T), implying], -1)
        return scores - self.competition * logits.max(-1, keepdims=True)

    def is_novel(self, x: Array | np.ndarray, concepts: ConceptEmbeddings) -> Bool[Array, "..."]:
        """Return whether embeddings of shape (..., D) probably belong to no class."""
        evidence = jnp.max(self.compute_scores(x, concepts) - self.thresholds, -1)
        if self.space is None or self.mixture is None:
            return evidence < 0
        log_joint = self.mixture.compute_log_joint(self.space.project(x, concepts), evidence)
        return jnp.sum(jax.nn.softmax(log_joint) * self.mixture.is_free, -1) > 0.5


def fit_open_set_detector(
    x: Embeddings,
    targets: Bool[np.ndarray, "n C"],
    names: Float[np.ndarray, "C D"],
    concepts: ConceptEmbeddings,
    is_implying: Bool[np.ndarray, " V"],
    logit_bias: float,
) -> OpenSetDetector:
    """Fit to the class `names` and any embeddings `x`, of which unlabelled ones have no target.

    `logit_bias` makes the logits of different text encoders comparable.
    """
    parameters, is_labelled = OPEN_SET, targets.any(1)
    centroids, corrections = _fit_centroids(x, targets)
    directions, competition = cast_to_float32(names + centroids, parameters.competition)
    detector = OpenSetDetector(directions, np.zeros(0), is_implying, competition)
    scores = np.array(_compute_scores(detector, x, concepts))
    scores[:, :-1] += corrections

    centre, offset = concepts.mean(0), (parameters.competition - 1) * logit_bias
    distances = [np.linalg.norm(vectors - centre, axis=1) for vectors in (names, concepts)]
    excess = parameters.specificity * (distances[0] - distances[1].mean())
    typical = offset + np.r_[parameters.name_score + excess, parameters.implied_score]
    labelled = np.flatnonzero(targets.any(0))
    if np.sum(~is_labelled) < MIN_IMAGES:
        margin, rate = parameters.image_margin, parameters.image_rejection_rate
        typical[labelled] = _estimate_typical_scores(scores, targets, margin, rate)
        return detector._replace(thresholds=np.asarray(typical - margin, np.float32))

    space = ClusterSpace.fit(x, concepts)
    points = np.asarray(space.project(x, concepts))
    labels = merge_clusters(points, x @ concepts.T, parameters.component_similarity)
    _, members = refine_clusters(points, np.eye(labels.max() + 1)[labels])
    members = members[:, members.sum(0) > 0.5]
    sizes = members.sum(0)[:, None]
    means, errors = members.T @ scores / sizes, parameters.score_noise / np.sqrt(sizes)
    typical[:-1] += parameters.collection_weight * (np.max(means - errors, 0) - typical)[:-1]
    margins, rate = parameters.cluster_margin + errors, parameters.cluster_rejection_rate
    typical[labelled] = _estimate_typical_scores(members @ means, targets, members @ margins, rate)
    is_free = np.max(means - typical + margins, 1) < 0
    thresholds = np.asarray(typical - parameters.mixture_margin, np.float32)
    mixture, _ = refine_clusters(points, members, is_free, np.max(scores - thresholds, 1))
    # Two broad components judge an image that is far from every cluster by `image_margin`.
    log_weights = np.r_[mixture.log_weights, 0, parameters.mixture_margin - parameters.image_margin]
    arrays = cast_to_float32(log_weights, np.pad(mixture.means, ((0, 2), (0, 0))))
    mixture = OpenSetMixture(arrays[0], arrays[1], np.r_[is_free, False, True])
    return detector._replace(thresholds=thresholds, space=space, mixture=mixture)


def _estimate_typical_scores(
    scores: np.ndarray, targets: np.ndarray, margins: np.ndarray | float, rate: float
) -> np.ndarray:
    """Return each labelled class's mean score, lowered until `margins` reject `rate` at most."""
    if not len(labelled := np.flatnonzero(targets.any(0))):
        return np.zeros(0)
    means = np.average(scores[:, labelled], 0, targets[:, labelled])
    excess = np.max(scores[:, labelled] - means + margins, 1)[targets.any(1)]
    return np.asarray(means + min(np.quantile(excess, rate), 0))


_compute_scores = jax.jit(OpenSetDetector.compute_scores)


def _fit_centroids(x: Embeddings, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the direction of each class's mean, and the (n, C) changes that hold each row out."""
    centred = x - x.sum(0) / max(len(x), 1)
    squares = np.sum(centred**2, 1, keepdims=True)
    weight = OPEN_SET.centroid_weight / np.sqrt(squares.sum() / max(len(x), 1) + 1e-6)
    totals = targets.T.astype(np.float32) @ centred
    products, norms = centred @ totals.T, np.sum(totals**2, 1) + 1e-6
    held_out_norms = np.maximum(norms - targets * (2 * products - squares), 1e-4)
    held_out = (products - targets * squares) / np.sqrt(held_out_norms)
    in_sample = products / np.sqrt(norms)
    return weight * totals / np.sqrt(norms)[:, None], weight * (held_out - in_sample)

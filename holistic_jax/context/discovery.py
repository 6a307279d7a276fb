"""Discovery of the classes of an unlabelled collection, by its embeddings and general concepts.

Many small clusters are nearly pure. Two of them merge if they share many neighbours and one concept
describes both, and the open-set mixture then refines the borders.
Shapes: n images, D dimensions, d principal components, V concepts, K clusters.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
lazy from scipy.cluster.hierarchy import fcluster, ward
lazy from scipy.linalg import eigh
lazy from scipy.optimize import linear_sum_assignment

from holistic_jax.inference.arrays import compute_padded_size, matmul, pad_rows
from holistic_jax.inference.compilation import compile_function
from holistic_jax.inference.open_set import OpenSetMixture, estimate_open_set, fit_open_set

MAX_CLUSTERS = 400
MIN_IMAGES = 20
Embeddings = Float[np.ndarray, "n D"]
ConceptEmbeddings = Float[Array | np.ndarray, "V D"]


@dataclass(frozen=True)
class DiscoveryParameters:
    """Tuned constants, chosen on the N15, Aerial and Pets of the `open_world` benchmark."""

    temperature: float = 2.0  # of the concept probabilities that weight the concept view
    view_weights: tuple[float, float] = 0.65, 0.35  # the variance of the image and concept views
    dimensions: int = 96
    precision: float = 30.0  # of the mixture's Gaussians, for views of unit total variance
    iterations: int = 5  # of EM
    initial_size: int = 4  # the mean size of the initial clusters
    neighbour_count: int = 10
    # Two clusters' similarity is (connectivity + `connectivity_floor`) · exp(−`naming_weight` ·
    # naming loss). The loss is the mean logit that the smaller one loses if they share a concept.
    connectivity_floor: float = 0.01
    naming_weight: float = 0.2
    class_similarity: float = 0.1  # clusters that are at least this similar are one class
    min_class_size: int = 3
    # A concept is characteristic by its mean logit in a class, less this much of that in all.
    contrast: float = 0.5


DISCOVERY = DiscoveryParameters()


class ClusterSpace(NamedTuple):
    """The principal components of two views: an embedding, and its expected concept embedding."""

    temperature: Float[Array | np.ndarray, ""]
    centres: Float[Array | np.ndarray, "2 D"]
    projection: Float[Array | np.ndarray, "2*D d"]

    @classmethod
    def fit(cls, x: Embeddings, concepts: ConceptEmbeddings) -> Self:
        """Scale the components so that a cluster has about unit variance."""
        temperature = np.asarray(DISCOVERY.temperature, np.float32)
        views = np.asarray(_compute_views(x, concepts, temperature))
        scales = np.sqrt(np.repeat(DISCOVERY.view_weights, x.shape[1]), dtype=np.float32)
        rows = scales * np.asarray(_normalise_views(views, views.mean(0)))
        top = max(len(scales) - DISCOVERY.dimensions, 0), len(scales) - 1
        projection = scales[:, None] * eigh(rows.T @ rows, subset_by_index=top)[1]
        return cls(temperature, views.mean(0), DISCOVERY.precision**0.5 * projection)

    def project(self, x: Array | np.ndarray, concepts: ConceptEmbeddings) -> Float[Array, "... d"]:
        """Map embeddings of shape (..., D) into the space."""
        views = _compute_views(x, concepts, self.temperature)
        return matmul(_normalise_views(views, self.centres), self.projection)


@compile_function
def _compute_views(x: Array, concepts: Array, temperature: Array) -> Float[Array, "... 2 D"]:
    probabilities = jax.nn.softmax(matmul(x, concepts.T) / temperature)
    return jnp.stack([x, matmul(probabilities, concepts)], -2)


@compile_function
def _normalise_views(views: Array, centres: Array) -> Float[Array, "... 2*D"]:
    centred = views - centres
    centred *= jax.lax.rsqrt(jnp.sum(centred**2, -1, keepdims=True) + 1e-12)
    return centred.reshape(*views.shape[:-2], -1)


def merge_clusters(
    points: Float[np.ndarray, "n d"],
    logits: Float[np.ndarray, "n V"],
    min_similarity: float,
    max_count: int = MAX_CLUSTERS,
) -> Int[np.ndarray, " n"]:
    """Merge small clusters until none are `min_similarity` alike and at most `max_count` remain."""
    count = min(len(points) // DISCOVERY.initial_size, MAX_CLUSTERS)
    count = max(count, max_count) if np.isinf(min_similarity) else count
    labels = fcluster(ward(points), count, "maxclust") - 1
    members = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    similarities = points @ points.T / np.linalg.norm(points, axis=1).clip(1e-9)
    np.fill_diagonal(similarities, -np.inf)
    k = min(DISCOVERY.neighbour_count, len(points) // 4)
    edges = members.T @ members[np.argpartition(-similarities, k)[:, :k]].sum(1)
    edges += edges.T
    sizes, totals = members.sum(0), members.T @ (logits - DISCOVERY.contrast * logits.mean(0))

    def compute_similarities(a: int) -> Float[np.ndarray, " K"]:
        volumes = edges.sum(1)
        connectivity = edges[a] / np.minimum(volumes[a], volumes)
        losses = totals[a].max() + totals.max(1) - (totals[a] + totals).max(1)
        agreement = np.exp(-DISCOVERY.naming_weight * losses / np.minimum(sizes[a], sizes))
        similarity: np.ndarray = (connectivity + DISCOVERY.connectivity_floor) * agreement
        similarity[a] = -1
        return similarity

    table = np.stack([compute_similarities(a) for a in range(len(sizes))])
    while table.max() >= min_similarity or len(table) > max_count:
        a, b = sorted(np.unravel_index(table.argmax(), table.shape))
        merge = np.delete(np.eye(len(table), dtype=np.float32), b, 0)
        merge[a, b] = 1
        labels, sizes, totals = merge.argmax(0)[labels], merge @ sizes, merge @ totals
        edges, table = merge @ edges @ merge.T, np.delete(np.delete(table, b, 0), b, 1)
        table[a] = table[:, a] = compute_similarities(int(a))
    return np.asarray(labels)


def refine_clusters(
    points: Float[np.ndarray, "n d"],
    responsibilities: Float[np.ndarray, "n K"],
    is_free: np.ndarray | bool = True,
    evidence: np.ndarray | float = 0.0,
) -> tuple[OpenSetMixture, Float[np.ndarray, "n K"]]:
    """Fit the open-set mixture from `responsibilities`, and return it with the new ones."""
    n, count = responsibilities.shape
    size, capacity = compute_padded_size(n, 64), compute_padded_size(count, 16)
    (x, weights), evidence = pad_rows(points, size), pad_rows(np.resize(evidence, n), size)[0]
    padded = np.pad(
        np.asarray(responsibilities, np.float32), ((0, size - n), (0, capacity - count))
    )
    start = estimate_open_set(x, padded, np.resize(is_free, capacity))
    mixture = fit_open_set(start, x, evidence, weights, DISCOVERY.iterations).params
    updated = np.asarray(_compute_responsibilities(mixture, x, evidence))[:n, :count]
    return OpenSetMixture._make(np.asarray(array)[:count] for array in mixture), updated


@compile_function
def _compute_responsibilities(mixture: OpenSetMixture, x: Array, evidence: Array) -> Array:
    return jax.nn.softmax(mixture.compute_log_joint(x, evidence))


def discover_classes(
    x: Embeddings, concepts: ConceptEmbeddings, n_classes: int = 0, max_count: int = MAX_CLUSTERS
) -> Bool[np.ndarray, "n K"]:
    """Return each image's class. With `n_classes` = 0, find their count, up to `max_count`."""
    points = np.asarray(ClusterSpace.fit(x, concepts).project(x, concepts))
    similarity = np.inf if n_classes else DISCOVERY.class_similarity
    labels = merge_clusters(points, np.asarray(x @ concepts.T), similarity, n_classes or max_count)
    sizes = np.bincount(labels)
    is_retained = sizes >= (0 if n_classes else DISCOVERY.min_class_size)
    refined = refine_clusters(points, np.eye(len(sizes))[labels][:, is_retained])[1].argmax(1)
    labels = refined if len(np.unique(refined)) >= n_classes else labels
    return np.asarray(labels[:, None] == np.unique(labels))


def rank_concepts(
    x: Embeddings, concepts: ConceptEmbeddings, members: np.ndarray
) -> Float[np.ndarray, "K V"]:
    """Score how characteristic each concept is of each column of `members`, of shape (n, K)."""
    weights = members / members.sum(0) - DISCOVERY.contrast / max(len(x), 1)
    return np.asarray(weights.T @ x @ concepts.T)


def select_names(scores: Float[np.ndarray, "K V"], sizes: np.ndarray) -> Int[np.ndarray, " K"]:
    """Return a distinct concept for each of K ≤ V classes, with the highest total score."""
    return np.asarray(linear_sum_assignment(sizes[:, None] * scores, maximize=True)[1])

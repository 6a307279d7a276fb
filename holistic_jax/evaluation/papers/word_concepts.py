"""An appearance layer of visual words, in place of the paper's Gaussian mixtures.

A concept is the word histogram of its images, like a topic of topic-supervised LDA.
Shapes: N patches, V words, L concepts.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from holistic_jax.appearance.layer import AppearanceFit
from holistic_jax.baselines import VisualWords
from holistic_jax.baselines.base import encode_training_set
from holistic_jax.features.patches import Patches
from holistic_jax.features.whitening import Whitening
from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.kmeans import assign_clusters
from holistic_jax.inference.lda import normalise_topics
from holistic_jax.training.training_set import TrainingSet


class WordConcepts(NamedTuple):
    """A visual vocabulary, and each concept's log distribution over it."""

    whitening: Whitening
    vocabulary: Float[np.ndarray, "V d"]
    log_topics: Float[np.ndarray, "V L"]

    def patch_scores(self, patches: Patches) -> Float[Array, "N L"]:
        """Return the log probability of each patch's word under each concept, and 0 for padding."""
        words = assign_clusters(jnp.asarray(self.vocabulary), self.whitening(patches))
        return jnp.where(patches.valid[:, None], jnp.take(self.log_topics, words, 0), 0)

    def score_image(self, patches: Patches) -> Float[Array, " L"]:
        """Return the mean of `patch_scores` over the valid patches."""
        return matmul(patches.pooling_weights, self.patch_scores(patches))


def fit_word_concepts(words: VisualWords, training: TrainingSet) -> AppearanceFit:
    """Fit the vocabulary of `words`, and one word histogram for each class."""
    counts = encode_training_set(training, words.fit_training_set(training).encoder_)
    log_topics = _compute_log_topics(training.targets.T @ counts).T
    layer = WordConcepts(words.whitening_, words.vocabulary_, log_topics)
    return AppearanceFit(layer, estimate_word_bias(counts, training.targets))


def estimate_word_bias(
    counts: Float[np.ndarray, "images V"], targets: Bool[np.ndarray, "images L"]
) -> Float[np.ndarray, "images L"]:
    """Return the drop in each image's mean scores when its words are left out of the histograms."""
    images, concepts = np.nonzero(targets)
    image_counts, concept_counts = counts[images], (targets.T @ counts)[concepts]
    bias = np.zeros(targets.shape, np.float32)
    drops = _compute_log_topics(concept_counts) - _compute_log_topics(concept_counts - image_counts)
    bias[targets] = np.average(drops, 1, image_counts)
    return bias


def _compute_log_topics(histograms: Float[np.ndarray, "L V"]) -> Float[np.ndarray, "L V"]:
    return np.asarray(np.log(normalise_topics(jnp.asarray(histograms))))

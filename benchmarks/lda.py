"""An iteration of LDA beside scikit-learn's batch `LatentDirichletAllocation`, on the same counts.

Both run the same number of iterations with a fixed prior. One formula then scores both sets of
topics: the images' ELBO given the topics, on the training images and on held-out ones. It leaves
out scikit-learn's term for a posterior over the topics, which Fig. 8c does not have.
"""

# mypy: allow-untyped-calls

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.decomposition import LatentDirichletAllocation

from benchmarks.table import Row, format_score, format_speedup
from benchmarks.timing import measure_min_seconds
from holistic_jax.inference.lda import (
    LDA_PARAMETERS,
    Lda,
    class_posteriors,
    fit_lda,
    initialise_topics,
)

# The size of N15's training set.
IMAGES, WORDS, TOPICS, PATCHES = 1500, 400, 40, 960
ALPHA = 1.0
ITERATIONS = 30


def generate_counts() -> np.ndarray:
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(WORDS, 0.1), TOPICS)
    proportions = rng.dirichlet(np.full(TOPICS, 0.2), 2 * IMAGES)
    return rng.multinomial(PATCHES, proportions @ topics).astype(np.float32)


def fit_ours(counts: np.ndarray, iterations: int) -> Lda:
    alpha = np.full((1, TOPICS), ALPHA, np.float32)
    start = Lda(jax.device_put(alpha), initialise_topics(jax.random.key(0), counts, TOPICS))
    fit = fit_lda(start, counts, np.zeros(len(counts), int), iterations, learn_alpha=False)
    model: Lda = jax.block_until_ready(fit.params)
    return model


def build_peer(iterations: int) -> Any:
    return LatentDirichletAllocation(
        TOPICS,
        doc_topic_prior=ALPHA,
        topic_word_prior=LDA_PARAMETERS.pseudo_count,
        learning_method="batch",
        max_iter=iterations,
        n_jobs=-1,
        random_state=0,
    )


def compute_elbo(topics: np.ndarray, counts: np.ndarray) -> float:
    """The ELBO for a word."""
    _, elbo = class_posteriors(np.full((1, TOPICS), ALPHA), topics[None], counts)
    return float(np.sum(np.asarray(elbo, float)) / counts.sum())


def measure_rows() -> Iterator[Row]:
    counts, held_out = np.split(generate_counts(), 2)
    x, peer, models = counts.astype(float), build_peer(ITERATIONS), []
    fit_ours(counts, 1)  # compiles
    build_peer(1).fit(x[:50])  # starts its workers
    seconds, peer_seconds = measure_min_seconds(
        lambda: models.append(fit_ours(counts, ITERATIONS)), lambda: peer.fit(x), rounds=1
    )
    description = f"An iteration, {IMAGES:,} images and {TOPICS} topics, against scikit-learn"
    # The peer ends with one more E step.
    yield format_speedup(description, seconds / ITERATIONS, peer_seconds / (ITERATIONS + 1), "10×")
    topics = np.asarray(models[0].topics)
    peer_topics = peer.components_ / peer.components_.sum(1, keepdims=True)
    for name, part in {"training": counts, "held-out": held_out}.items():
        bounds = compute_elbo(topics, part), compute_elbo(peer_topics, part)
        yield format_score(f"Bound for a word of the {name} images", *bounds, "no worse", 4)

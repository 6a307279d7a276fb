"""Probabilistic latent semantic analysis: p(word | image) = Σ_k θ_k · topics[k, word].

Shapes: N images, V visual words, K topics.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from holistic_jax.inference import lda
from holistic_jax.inference.arrays import map_blocks, matmul
from holistic_jax.inference.em import EmResult, run_em
from holistic_jax.inference.semantic import TINY


class Plsa(NamedTuple):
    """The parameters of pLSA.

    Attributes
    ----------
    proportions : array of shape (N, K)
        θ, each training image's distribution over the topics.
    topics : array of shape (K, V)
        Each topic's distribution over the words.
    """

    proportions: Float[Array, "N K"]
    topics: Float[Array, "K V"]


def _initialise_proportions(topics: Array, counts: Array) -> Float[Array, "N K"]:
    """Return a uniform θ for each image."""
    return jnp.full((len(counts), len(topics)), 1 / len(topics), topics.dtype)


def _update_proportions(model: Plsa, counts: Float[Array, "N V"]) -> Float[Array, "N K"]:
    """Apply θ ← θ · ((X / (θ @ B)) @ Bᵀ) and normalise. An empty image stays uniform."""
    ratio = counts / jnp.maximum(matmul(*model), TINY)
    mass = jnp.maximum(model.proportions * matmul(ratio, model.topics.T), 1e-20)
    return (mass / mass.sum(1, keepdims=True)).astype(model.proportions.dtype)


@jax.jit
def fit_plsa(
    topics: Float[Array, "K V"], counts: Float[Array, "N V"], max_iter: int, tol: float = 0.0
) -> EmResult[Plsa]:
    """Fit pLSA by EM, from uniform proportions.

    Parameters
    ----------
    topics : array of shape (K, V)
        Initial topics, such as those of `lda.initialise_topics`.
    counts : array of shape (N, V)
        Word counts of each image. A row of zeros is padding.
    max_iter : int
        Maximum number of iterations.
    tol : float, default=0.0
        Stop when the objective changes by less than this. 0 disables early stopping.

    Returns
    -------
    result : EmResult[Plsa]
        `objective` is (log likelihood + η Σ log topics) divided by the number of words.
    """

    def e_step(model: Plsa) -> tuple[Array, Array]:
        likelihood = jnp.sum(counts * jnp.log(jnp.maximum(matmul(*model), TINY)))
        log_prior = lda.LDA_PARAMETERS.pseudo_count * jnp.log(model.topics).sum()
        objective = (likelihood + log_prior) / counts.sum()
        return lda.compute_expected_word_counts(model.topics, model.proportions, counts), objective

    def m_step(model: Plsa, word_counts: Array) -> Plsa:
        return Plsa(_update_proportions(model, counts), lda.normalise_topics(word_counts))

    start = Plsa(_initialise_proportions(topics, counts), topics)
    return run_em(start, e_step, m_step, max_iter, tol)


@jax.jit
def fold_in(
    topics: Float[Array, "K V"], counts: Float[Array, "N V"], steps: int = 50
) -> Float[Array, "N K"]:
    """Estimate the topic proportions of new images, with the topics fixed.

    Parameters
    ----------
    topics : array of shape (K, V)
        Each topic's distribution over the words.
    counts : array of shape (N, V)
        Word counts of each image. A row of zeros is padding.
    steps : int, default=50
        Number of EM iterations. It is fixed, so that a result does not depend on the batch.

    Returns
    -------
    proportions : array of shape (N, K)
    """

    def process_block(counts: Array) -> Array:
        def apply_step(_: int, proportions: Array) -> Array:
            return _update_proportions(Plsa(proportions, topics), counts)

        start = _initialise_proportions(topics, counts)
        proportions: Array = jax.lax.fori_loop(0, steps, apply_step, start)
        return proportions

    return map_blocks(process_block, counts)

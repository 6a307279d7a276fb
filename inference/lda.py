"""LDA with a class variable (HCM Fig. 8c), fitted by variational EM.

π ~ Dir(α_y), z_n ~ π and word_n ~ topics[z_n]. Given the topics, an image is Fig. 8b with topics
for concepts, so the E step is `variational_posterior` with the word counts as weights.

Shapes: N images, V visual words, K topics, C classes.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from holistic_jax.inference.arrays import map_blocks, matmul
from holistic_jax.inference.dirichlet import compute_expected_log, run_newton_steps
from holistic_jax.inference.em import EmResult, run_em
from holistic_jax.inference.semantic import TINY, VariationalPosterior, variational_posterior


@dataclass(frozen=True)
class LdaParameters:
    """The constants of LDA. No benchmark tuned them.

    Attributes
    ----------
    pseudo_count : float, default=0.01
        η, added to every word of every topic, so that no word has probability 0. pLSA shares it.
    tolerance : float, default=1e-5
        An image's E step stops when γ changes by at most this much per word.
    max_steps : int, default=100
        The default iteration limit of an image's E step.
    """

    pseudo_count: float = 0.01
    tolerance: float = 1e-5
    max_steps: int = 100


LDA_PARAMETERS = LdaParameters()


class Lda(NamedTuple):
    """The parameters of LDA with a class variable.

    Attributes
    ----------
    alpha : array of shape (C, K)
        Each class's Dirichlet prior over the topics.
    topics : array of shape (K, V)
        Each topic's distribution over the words.
    """

    alpha: Float[Array, "C K"]
    topics: Float[Array, "K V"]


def normalise_topics(word_counts: Float[Array, "K V"]) -> Float[Array, "K V"]:
    """Add the pseudo-count to word counts, and normalise each topic.

    Parameters
    ----------
    word_counts : array of shape (K, V)
        Expected count of each word in each topic.

    Returns
    -------
    topics : array of shape (K, V)
    """
    smoothed = word_counts + LDA_PARAMETERS.pseudo_count
    return smoothed / smoothed.sum(1, keepdims=True)


def compute_expected_word_counts(
    topics: Float[Array, "K V"], topic_weights: Float[Array, "N K"], counts: Float[Array, "N V"]
) -> Float[Array, "K V"]:
    """Compute Σ_n X_nv φ_nvk, without storing φ_nvk ∝ topic_weights_nk · topics_kv.

    Parameters
    ----------
    topics : array of shape (K, V)
        Each topic's distribution over the words.
    topic_weights : array of shape (N, K)
        Each image's topic weights, up to a factor per image.
    counts : array of shape (N, V)
        Word counts of each image. A row of zeros is padding.

    Returns
    -------
    word_counts : array of shape (K, V)
    """
    ratio = counts / jnp.maximum(matmul(topic_weights, topics), TINY)
    return topics * matmul(topic_weights.T, ratio)


@partial(jax.jit, static_argnames="n_topics")
def initialise_topics(
    key: PRNGKeyArray, counts: Float[Array, "N V"], n_topics: int
) -> Float[Array, "K V"]:
    """Initialise topics as the corpus word frequencies, each perturbed by up to ±20%.

    Parameters
    ----------
    key : PRNG key
        The source of randomness.
    counts : array of shape (N, V)
        Word counts of each image. A row of zeros is padding.
    n_topics : int
        Number of topics, K.

    Returns
    -------
    topics : array of shape (K, V)
        For `fit_plsa`, or for `fit_lda` as `Lda(np.ones((C, K)), topics)`.
    """
    noise = jax.random.uniform(key, (n_topics, counts.shape[1]), jnp.float32, 0.8, 1.2)
    return normalise_topics(counts.sum(0) * noise)


def infer_topic_posteriors(
    topics: Float[Array, "K V"],
    prior: Float[Array, "N K"],
    counts: Float[Array, "N V"],
    start: Float[Array, "N K"] | None = None,
    steps: int = LDA_PARAMETERS.max_steps,
) -> VariationalPosterior:
    """Run the E step of LDA. Each image converges independently of its batch.

    Parameters
    ----------
    topics : array of shape (K, V)
        Each topic's distribution over the words.
    prior : array of shape (N, K)
        Each image's α.
    counts : array of shape (N, V)
        Word counts of each image. A row of zeros is padding.
    start : array of shape (N, K), default=None
        Initial γ. None assigns the words uniformly.
    steps : int, default=100
        Maximum number of updates of γ.

    Returns
    -------
    posteriors : VariationalPosterior
        Every field has a leading axis of length N.
    """
    A, tol = jnp.log(topics).T, LDA_PARAMETERS.tolerance
    infer_posterior = partial(variational_posterior, A, max_iter=steps, tol=tol)
    posteriors: VariationalPosterior = jax.vmap(infer_posterior)(prior, counts, start=start)
    return posteriors


@jax.jit
def class_posteriors(
    alpha: Float[Array, "C K"], topics: Float[Array, "#C K V"], counts: Float[Array, "N V"]
) -> tuple[Float[Array, "N C K"], Float[Array, "N C"]]:
    """Compute each image's variational posterior and ELBO under each class.

    Parameters
    ----------
    alpha : array of shape (C, K)
        Each class's Dirichlet prior over the topics.
    topics : array of shape (1, K, V) or (C, K, V)
        Topics that the classes share, or each class's topics.
    counts : array of shape (N, V)
        Word counts of each image. A row of zeros is padding.

    Returns
    -------
    gamma : array of shape (N, C, K)
        The Dirichlet parameters of q(π | image, class).
    elbo : array of shape (N, C)
        A lower bound of log p(image | class).
    """
    topics = jnp.broadcast_to(topics, (*alpha.shape, counts.shape[1]))

    def process_class(model: Lda) -> Array:
        def process_block(counts: Array) -> Array:
            prior = jnp.tile(model.alpha, (len(counts), 1))
            posterior = infer_topic_posteriors(model.topics, prior, counts)
            return jnp.column_stack([posterior.gamma, posterior.elbo])

        return map_blocks(process_block, counts)

    results = jnp.swapaxes(jax.lax.map(process_class, Lda(alpha, topics)), 0, 1)
    return results[..., :-1], results[..., -1]


@partial(jax.jit, static_argnames="learn_topics")
def fit_lda(
    start: Lda,
    counts: Float[Array, "N V"],
    classes: Int[Array, " N"],
    max_iter: int,
    tol: float = 0.0,
    *,
    steps: int = 10,
    learn_alpha: bool = True,
    learn_topics: bool = True,
) -> EmResult[Lda]:
    """Fit LDA with a class variable by variational EM.

    φ is at its optimum in every update, so the objective never decreases.

    Parameters
    ----------
    start : Lda
        Initial parameters, such as α = 1 with the topics of `initialise_topics`.
    counts : array of shape (N, V)
        Word counts of each image. A row of zeros is padding.
    classes : int array of shape (N,)
        Each image's class index. Use zeros and C = 1 for standard LDA.
    max_iter : int
        Maximum number of iterations.
    tol : float, default=0.0
        Stop when the objective changes by less than this. 0 disables early stopping.
    steps : int, default=10
        Per iteration, γ is updated up to this many times from its last value, then the topics this
        many times.
    learn_alpha : bool, default=True
        Whether to update α. Fit new topics with False first: a topic whose α has collapsed does not
        recover.
    learn_topics : bool, default=True
        Whether to update the topics.

    Returns
    -------
    result : EmResult[Lda]
        `objective` is (Σ ELBO + η Σ log topics) divided by the number of words.
    """
    word_totals = counts.sum(1)
    sum_by_class = partial(jax.ops.segment_sum, segment_ids=classes, num_segments=len(start.alpha))
    is_image = (word_totals > 0).astype(counts.dtype)[:, None]
    class_sizes = sum_by_class(is_image)

    def e_step(state: tuple[Lda, Array]) -> tuple[Array, Array]:
        (alpha, topics), gamma = state
        posterior = infer_topic_posteriors(topics, alpha[classes], counts, gamma, steps)
        bound = posterior.elbo.sum() + LDA_PARAMETERS.pseudo_count * jnp.log(topics).sum()
        return posterior.gamma, bound / word_totals.sum()

    def m_step(state: tuple[Lda, Array], gamma: Array) -> tuple[Lda, Array]:
        (alpha, topics), _ = state
        e = compute_expected_log(gamma)
        if learn_topics:
            topic_weights = jnp.exp(e - e.max(1, keepdims=True))

            def update_topics(_: int, topics: Array) -> Array:
                word_counts = compute_expected_word_counts(topics, topic_weights, counts)
                return normalise_topics(word_counts).astype(topics.dtype)

            topics = jax.lax.fori_loop(0, steps, update_topics, topics)
        mean_log = sum_by_class(e * is_image) / jnp.maximum(class_sizes, 1)
        new_alpha = run_newton_steps(alpha, mean_log, 2)
        return Lda(jnp.where(learn_alpha & (class_sizes > 0), new_alpha, alpha), topics), gamma

    gamma = start.alpha[classes] + word_totals[:, None] / len(start.topics)
    fit = run_em((start, gamma), e_step, m_step, max_iter, tol)
    return EmResult(fit.params[0], fit.objective, fit.n_iter, fit.stop_reason)

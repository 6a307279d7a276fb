"""HCM Fig. 8c: LDA with a class variable. Shapes: N images, C classes, K topics, V words."""

from contextlib import nullcontext
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float, Int

from holistic_jax.errors import HolisticError, check_count
from holistic_jax.inference.arrays import matmul
from holistic_jax.models import distributions
from holistic_jax.models.sites import check_entries, sample_alpha, sample_uniform_category

# The Dirichlet concentration of each word. A flat prior gives diffuse topics and lower accuracy.
TOPIC_PRIOR = 0.05


def class_lda(
    counts: Float[ArrayLike, "*N V"] | None = None,
    y: Int[ArrayLike, " *N"] | None = None,
    *,
    alpha: Float[ArrayLike, "C K"] | None = None,
    topics: Float[ArrayLike, "K V"] | None = None,
    n_classes: int | None = None,
    n_topics: int | None = None,
    n_words: int = 1,
) -> None:
    """Run the program y ~ Uniform(classes);  π ~ Dir(α_y);  z_n ~ π;  word_n ~ topics[z_n].

    Parameters
    ----------
    counts : array-like of shape (V,) or (N, V), default=None
        Word counts of one image or of a corpus to condition on; each z_n is then marginalised, and
        `pi` remains. None samples one image's words instead.
    y : int or int array-like of shape (N,), default=None
        Observed class indices. If None, y is marginalised given `counts`, and otherwise sampled.
    alpha : array-like of shape (C, K), default=None
        Each class's Dirichlet prior over the topics. None makes it latent, and LogNormal(0, 2).
    topics : array-like of shape (K, V), default=None
        Each topic's distribution over the words. None makes each latent, and Dir(0.05); that
        requires `counts`.
    n_classes : int, default=None
        C. Required if `alpha` is None.
    n_topics : int, default=None
        K, at least 2. Required if `topics` is None.
    n_words : int, default=1
        Number of words to sample if `counts` is None.
    """
    if counts is not None:
        counts = jnp.asarray(counts)
        if counts.ndim not in (1, 2) or (y is not None and jnp.shape(y) != counts.shape[:-1]):
            raise HolisticError(
                "counts must be (words,) or (images, words), with one y for each image, "
                f"not {counts.shape}" + ("" if y is None else f" and {jnp.shape(y)}")
            )
        check_entries("counts", counts, lambda n: n >= 0, "at least 0")
    if topics is None:
        if counts is None or n_topics is None:
            raise HolisticError("pass topics, or counts and n_topics to learn them")
        check_count("n_topics", n_topics, 2)
        topic_prior = distributions.build_dirichlet(jnp.full(counts.shape[-1], TOPIC_PRIOR))
        with numpyro.plate("topic", n_topics):
            topics = _sample_proportions("topics", topic_prior, counts.sum() / n_topics)
    topics = jnp.asarray(topics, float)
    if alpha is None:
        if n_classes is None:
            raise HolisticError("pass alpha, or n_classes to learn it")
        check_count("n_classes", n_classes, 1)
        with numpyro.plate("class", n_classes):
            alpha = sample_alpha(len(topics))
    alpha = jnp.asarray(alpha, float)

    if alpha.ndim != 2 or topics.ndim != 2 or alpha.shape[1] != len(topics):
        raise HolisticError(
            "alpha must be (classes, topics) and topics (topics, words), "
            f"not {alpha.shape} and {topics.shape}"
        )
    if counts is not None and counts.shape[-1] != topics.shape[1]:
        shape = (*counts.shape[:-1], topics.shape[1])
        raise HolisticError(f"counts must have shape {shape}, not {counts.shape}")
    check_entries("alpha", alpha, lambda a: a > 0, "positive")
    check_entries("y", y, lambda y: np.isin(y, range(len(alpha))), f"from 0 to {len(alpha) - 1}")

    batch_shape = () if counts is None else counts.shape[:-1]
    with numpyro.plate("image", batch_shape[0]) if batch_shape else nullcontext():
        if counts is not None and y is None:
            prior = distributions.build_dirichlet_mixture(jnp.zeros(len(alpha)), alpha)
        else:
            observed = None if y is None else jnp.asarray(y, int)
            y = sample_uniform_category("y", len(alpha), observed)
            prior = distributions.build_dirichlet(alpha[y])
        if counts is not None:
            word_totals = counts.sum(-1)
            if batch_shape:
                pi = _sample_proportions("pi", prior, word_totals)
            else:
                pi = numpyro.sample("pi", prior)
            likelihood = distributions.WordCounts(matmul(pi, topics), word_totals)
            numpyro.sample("counts", likelihood, obs=counts)
            return
    pi = numpyro.sample("pi", prior)
    with numpyro.plate("words", n_words):
        z = numpyro.sample("z", dist.Categorical(pi))
        numpyro.sample("word", dist.Categorical(topics[z]))


def _sample_proportions(name: str, prior: Any, n_words: Array) -> Array:
    """Declare proportions with this `prior`, reparameterised as `Masses` for mean-field SVI."""
    mass_prior = distributions.Masses(prior, n_words + 1.0)
    masses = numpyro.sample(f"{name}_masses", mass_prior, infer={"start": 1 / prior.event_shape[0]})
    proportions: Array = numpyro.deterministic(name, masses / masses.sum(-1, keepdims=True))
    return proportions

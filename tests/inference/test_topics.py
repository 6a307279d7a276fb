"""LDA and pLSA against reference loops, scikit-learn and the SMN rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import digamma, gammaln, softmax
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.naive_bayes import MultinomialNB

from holistic_jax.inference.em import StopReason
from holistic_jax.inference.lda import (
    LDA_PARAMETERS,
    Lda,
    class_posteriors,
    fit_lda,
    initialise_topics,
)
from holistic_jax.inference.plsa import fit_plsa, fold_in
from holistic_jax.inference.semantic import log_smn

N, V, K = 120, 20, 3
RNG = np.random.default_rng(0)
ALPHA = np.array([[4, 0.5, 0.5], [0.5, 1, 3]], np.float32)
TOPICS = (0.98 * RNG.dirichlet(np.full(V, 0.2), K) + 0.02 / V).astype(np.float32)
CLASSES = np.arange(N) % 2
COUNTS = np.float32([RNG.multinomial(200, RNG.dirichlet(ALPHA[y]) @ TOPICS) for y in CLASSES])


def initialise_lda(counts=COUNTS):
    return Lda(jnp.ones((2, K), np.float32), initialise_topics(jax.random.key(0), counts, K))


def match_topics(topics):
    """Return the permutation of `topics` that best matches `TOPICS`."""
    return linear_sum_assignment(np.abs(TOPICS[:, None] - np.asarray(topics)).sum(2))[1]


def compute_reference_posterior(alpha, topics, counts, steps):
    """Run Blei, Ng and Jordan's updates and bound, with a row of φ for each word occurrence."""
    alpha = np.asarray(alpha, float)
    words = np.repeat(np.arange(V), counts.astype(int))
    A = np.log(np.asarray(topics, float).T[words])
    gamma = alpha + len(words) / K
    for _ in range(steps):
        gamma = alpha + softmax(A + digamma(gamma), 1).sum(0)
    e = digamma(gamma) - digamma(gamma.sum())
    phi = softmax(A + e, 1)
    prior, entropy = (gammaln(a.sum()) - gammaln(a).sum() + (a - 1) @ e for a in (alpha, gamma))
    elbo = prior - entropy + np.sum(phi * (e + A - np.log(phi)))
    return gamma, elbo, phi.T @ np.eye(V)[words]


def test_class_posteriors_match_reference_updates():
    gamma, elbo = map(np.asarray, class_posteriors(ALPHA, TOPICS[None], COUNTS))
    for image in range(3):
        for y in range(2):
            expected, bound, _ = compute_reference_posterior(ALPHA[y], TOPICS, COUNTS[image], 300)
            np.testing.assert_allclose(gamma[image, y], expected, atol=0.1)
            assert elbo[image, y] == pytest.approx(bound, abs=0.01)


def test_proportions_match_scikit_learn():
    reference = LatentDirichletAllocation(K, doc_topic_prior=0.7, max_iter=1, random_state=0)
    reference.fit(COUNTS[:5]).exp_dirichlet_component_ = TOPICS
    gamma = np.asarray(class_posteriors(np.full_like(ALPHA, 0.7), TOPICS[None], COUNTS)[0])[:, 0]
    np.testing.assert_allclose(
        gamma / gamma.sum(1)[:, None], reference.transform(COUNTS), atol=1e-3
    )


def test_lda_iteration_matches_reference_m_step():
    initial_model = initialise_lda()
    expected = LDA_PARAMETERS.pseudo_count + sum(
        compute_reference_posterior(np.ones(K), initial_model.topics, counts, 1)[2]
        for counts in COUNTS
    )
    topics = fit_lda(initial_model, COUNTS, CLASSES, 1, steps=1).params.topics
    np.testing.assert_allclose(topics, expected / expected.sum(1)[:, None], rtol=1e-3)


def test_lda_is_monotonic_and_recovers_parameters():
    bounds = [fit_lda(initialise_lda(), COUNTS, CLASSES, n).objective for n in range(1, 20)]
    assert np.diff(bounds).min() > -1e-5
    pretrained = fit_lda(initialise_lda(), COUNTS, CLASSES, 30, learn_alpha=False).params
    np.testing.assert_array_equal(pretrained.alpha, 1)
    fit = fit_lda(pretrained, COUNTS, CLASSES, 500, 1e-5)
    assert fit.stop_reason == StopReason.CONVERGED
    alpha, topics = map(np.asarray, fit.params)
    order = match_topics(topics)
    assert np.abs(topics[order] - TOPICS).sum(1).max() < 0.15
    means = alpha[:, order] / alpha.sum(1, keepdims=True)
    np.testing.assert_allclose(means, ALPHA / ALPHA.sum(1, keepdims=True), atol=0.1)
    assert (class_posteriors(alpha, topics[None], COUNTS)[1].argmax(1) == CLASSES).mean() > 0.9


def test_fits_are_invariant_to_padding():
    padded = np.pad(COUNTS, ((0, 8), (0, 0)))
    unpadded_fit = fit_lda(initialise_lda(), COUNTS, CLASSES, 3).params
    padded_fit = fit_lda(initialise_lda(), padded, np.pad(CLASSES, (0, 8)), 3).params
    for a, b in zip(unpadded_fit, padded_fit, strict=True):
        np.testing.assert_allclose(a, b, rtol=0.02)
    unpadded_fit, padded_fit = (
        fit_plsa(initialise_lda().topics, x, 3).params.topics for x in (COUNTS, padded)
    )
    np.testing.assert_allclose(unpadded_fit, padded_fit, rtol=1e-4)


def test_one_topic_for_each_class_is_naive_bayes():
    single_topic = Lda(jnp.ones((1, 1)), jnp.full((1, V), 1 / V, np.float32))
    class_counts = (COUNTS[y::2] for y in range(2))
    models = [fit_lda(single_topic, x, np.zeros(N // 2, int), 2).params for x in class_counts]
    alpha, topics = map(np.stack, zip(*models, strict=True))
    bayes = MultinomialNB(alpha=LDA_PARAMETERS.pseudo_count).fit(COUNTS, CLASSES)
    elbo = class_posteriors(alpha[:, 0], topics, COUNTS)[1]
    np.testing.assert_allclose(elbo, COUNTS @ bayes.feature_log_prob_.T, rtol=1e-4)


def test_one_plsa_iteration_matches_the_explicit_posterior():
    before, after = (fit_plsa(initialise_lda().topics, COUNTS, n).params for n in (2, 3))
    joint = np.asarray(before.proportions, float)[:, :, None] * np.asarray(before.topics)
    expected = COUNTS[:, None] * joint / joint.sum(1, keepdims=True)
    topics = expected.sum(0) + LDA_PARAMETERS.pseudo_count
    np.testing.assert_allclose(after.proportions, expected.sum(2) / 200, rtol=1e-4)
    np.testing.assert_allclose(after.topics, topics / topics.sum(1)[:, None], rtol=1e-4)


def test_plsa_is_monotonic_and_recovers_topics():
    fits = [fit_plsa(initialise_lda().topics, COUNTS, n) for n in [*range(1, 20), 500]]
    assert np.diff([fit.objective for fit in fits]).min() > -1e-5
    topics = np.asarray(fits[-1].params.topics)
    assert np.abs(topics[match_topics(topics)] - TOPICS).sum(1).max() < 0.2


def test_fold_in_converges_to_map_rule():
    words = np.repeat(np.arange(V), COUNTS[0].astype(int))
    expected = np.exp(log_smn(np.log(TOPICS.T[words]), "map"))
    np.testing.assert_allclose(fold_in(TOPICS, COUNTS, 1000)[0], expected, atol=1e-3)


def test_unseen_word_and_empty_image_have_finite_scores():
    training = COUNTS * (np.arange(V) > 0).astype(np.float32)
    queries = COUNTS.copy()
    queries[:2], queries[0, 0] = 0, 5000
    alpha, topics = fit_lda(initialise_lda(training), training, CLASSES, 10).params
    assert all(np.isfinite(part).all() for part in class_posteriors(alpha, topics[None], queries))
    topics = fit_plsa(initialise_lda(training).topics, training, 10).params.topics
    np.testing.assert_allclose(fold_in(topics, queries, 10).sum(1), 1, rtol=1e-5)


def test_proportions_are_independent_of_batch():
    def infer_lda_proportions(counts):
        gamma = np.asarray(class_posteriors(ALPHA, TOPICS[None], counts)[0])
        return gamma / gamma.sum(2, keepdims=True)

    for infer_proportions in (
        infer_lda_proportions,
        lambda counts: np.asarray(fold_in(TOPICS, counts, 10)),
    ):
        np.testing.assert_allclose(
            infer_proportions(COUNTS[7:8])[0], infer_proportions(COUNTS)[7], atol=1e-5
        )

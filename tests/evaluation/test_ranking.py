"""Similarities and ranking metrics against SciPy, scikit-learn and brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import log_softmax
from scipy.stats import entropy
from sklearn.metrics import average_precision_score, precision_recall_curve

from holistic_jax import HolisticError
from holistic_jax.evaluation.ranking import (
    classify_then_return,
    mean_average_precision,
    precision_recall,
)
from holistic_jax.retrieval.similarity import COSINE_WEIGHT, similarities

seeds = st.integers(0, 2**32 - 1)


def generate_log_probabilities(seed, scale):
    log_probabilities = log_softmax(np.random.default_rng(seed).normal(0, scale, (24, 6)), axis=1)
    return log_probabilities[:4], log_probabilities[4:]


def generate_search(seed):
    rng = np.random.default_rng(seed)
    relevant = rng.random((5, 40)) < 0.3
    relevant[:, 0] = True
    return rng.normal(relevant, 1), relevant


@given(seeds, st.sampled_from([0.1, 3, 40]))
def test_kl_matches_scipy_entropy(seed, scale):
    queries, database = generate_log_probabilities(seed, scale)
    expected = entropy(np.exp(queries)[:, None], np.exp(database)[None], axis=2)
    np.testing.assert_allclose(similarities(queries, database, "kl"), -expected, 1e-4, 1e-5)


@given(seeds, st.sampled_from([0.1, 3, 40]))
def test_overlap_is_dot_product_plus_correlation(seed, scale):
    queries, database = generate_log_probabilities(seed, scale)
    correlation = 1 - cdist(queries, database, "correlation")
    expected = np.exp(queries) @ np.exp(database).T + COSINE_WEIGHT * correlation
    np.testing.assert_allclose(similarities(queries, database, "overlap"), expected, atol=1e-5)


@pytest.mark.parametrize("measure", ["kl", "overlap"])
def test_one_hot_and_uniform_rows_have_finite_similarities(measure):
    log_probabilities = np.array(
        [[0, -np.inf, -np.inf], [-np.inf, 0, -np.inf], np.log([1 / 3] * 3)]
    )
    scores = similarities(log_probabilities, log_probabilities, measure)
    assert np.isfinite(scores).all()
    assert scores[0].argsort().tolist() == [1, 2, 0]


def test_unknown_similarity_raises():
    with pytest.raises(HolisticError, match="'kl' or 'overlap'"):
        similarities(*generate_log_probabilities(0, 1), "cosine")


@given(seeds)
def test_map_matches_scikit_learn(seed):
    scores, relevant = generate_search(seed)
    expected = np.mean(list(map(average_precision_score, relevant, scores, strict=False)))
    assert mean_average_precision(scores, relevant) == (pytest.approx(expected), 0)


@given(seeds)
def test_curve_matches_interpolated_scikit_learn_curve(seed):
    scores, relevant = generate_search(seed)
    levels, curve = precision_recall(scores, relevant)
    expected = [
        [precision[:-1][recall[:-1] >= level - 1e-12].max() for level in levels]
        for precision, recall, _ in map(precision_recall_curve, relevant, scores, strict=False)
    ]
    np.testing.assert_allclose(curve, np.mean(expected, 0))


def test_query_without_relevant_image_is_excluded_and_counted():
    scores, relevant = generate_search(0)
    relevant[:2] = False
    expected, _ = mean_average_precision(scores[2:], relevant[2:])
    assert mean_average_precision(scores, relevant) == (expected, 2)
    undefined, excluded_count = mean_average_precision(scores[:2], relevant[:2])
    assert np.isnan(undefined)
    assert excluded_count == 2
    assert np.isnan(precision_recall(scores[:2], relevant[:2])[1]).all()


def test_ties_do_not_favour_the_class_stored_first():
    first_class = np.arange(1500)[None] < 100
    assert mean_average_precision(np.zeros((1, 1500)), first_class)[0] < 0.1


def test_nan_similarity_ranks_last():
    assert mean_average_precision([[np.nan, -5, -9]], [[True, False, False]])[0] == 1 / 3


def test_shape_mismatch_raises():
    with pytest.raises(HolisticError, match=r"\(2, 3\).*\(3, 2\)"):
        mean_average_precision(np.zeros((2, 3)), np.ones((3, 2), bool))


def test_classify_then_return_ranks_whole_classes():
    classes = np.array([0, 0, 1, 1, 2, 2])
    scores = classify_then_return(np.log([[0.2, 0.7, 0.1]] * 2), classes)
    value, _ = mean_average_precision(scores, classes == np.array([[1], [0]]))
    assert value == pytest.approx((1 + (1 / 3 + 2 / 4) / 2) / 2)

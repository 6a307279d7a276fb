"""Tag probabilities and thresholds, against known distributions and scikit-learn."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score

from holistic_jax.context.tagging import (
    TagClassifier,
    fit_platt_scaling,
    fit_tag_classifier,
    select_tag_thresholds,
)

NAMES = ["sea", "sand", "boat", "tree", "grass", "cow"]


def sample_captions(count, seed):
    """Return noisy scores and captions from two scene types with different tag frequencies."""
    rng = np.random.default_rng(seed)
    scenes = np.array([[0.9, 0.7, 0.4, 0.02, 0.02, 0.02], [0.02, 0.02, 0.02, 0.9, 0.7, 0.4]])
    captions = rng.random((count, 6)) < scenes[rng.integers(2, size=count)]
    return np.float32(1.5 * captions + rng.normal(size=captions.shape)), captions


def predict_probabilities(classifier, scores):
    return np.exp(jax.jit(jax.vmap(TagClassifier.predict_log_proba, (None, 0)))(classifier, scores))


def test_platt_scaling_matches_logistic_regression_on_large_samples():
    rng = np.random.default_rng(0)
    scores = np.float32(rng.normal(size=(20_000, 3)))
    targets = rng.random(scores.shape) < expit(scores * [1, 2, 4] + [0, -3, -1])
    for x, y, *actual in zip(scores.T, targets.T, *fit_platt_scaling(scores, targets), strict=True):
        reference = LogisticRegression(alpha=1e-6).fit(x[:, None], y)
        np.testing.assert_allclose(
            actual, [reference.coef_[0, 0], reference.intercept_[0]], atol=0.04
        )


def test_selected_threshold_maximises_f1():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-3, 2, (20_000, 1)))
    y_true = rng.random(p.shape) < p
    best = max(f1_score(y_true, p >= threshold) for threshold in np.linspace(0.05, 0.7, 14))
    assert f1_score(y_true, p >= select_tag_thresholds(p)) > best - 0.01


@pytest.mark.parametrize(("concepts", "gain"), [(NAMES, 0.03), (list("abcdef"), 0.02)])
def test_tags_are_calibrated_and_benefit_from_cooccurrence(concepts, gain):
    classifier, _ = fit_tag_classifier(*sample_captions(600, 0), concepts, NAMES, relative=False)
    scores, captions = sample_captions(3000, 1)
    p = predict_probabilities(classifier, scores)
    assert average_precision_score(captions, p) > average_precision_score(captions, scores) + gain
    for mask in (p < 0.2, (p > 0.2) & (p < 0.7), p > 0.7):
        assert p[mask].mean() == pytest.approx(captions[mask].mean(), abs=0.04)


def test_relative_scores_are_shift_invariant():
    scores, captions = sample_captions(600, 0)
    classifier, _ = fit_tag_classifier(scores, captions, NAMES, NAMES, relative=True)
    np.testing.assert_allclose(
        *(predict_probabilities(classifier, x) for x in (scores, scores - 50)), atol=1e-3
    )


@given(seed=st.integers(0, 2**32 - 1), margin=st.floats(0, 1e3), noise=st.sampled_from([0, 1]))
def test_singleton_constant_and_separable_tags_have_finite_parameters(seed, margin, noise):
    captions = np.array([[1, 1, 0], [1, 0, 1], [1, 0, 1], [1, 0, 0]], bool)
    scores = np.float32(margin * captions + noise * np.random.default_rng(seed).normal(size=(4, 3)))
    classifier, _ = fit_tag_classifier(scores, captions, NAMES[:3], NAMES[:3], relative=False)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(classifier))
    assert (
        predict_probabilities(classifier, scores)[:, 0] > np.exp(classifier.log_thresholds[0])
    ).all()

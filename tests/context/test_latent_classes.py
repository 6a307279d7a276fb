import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import gammaln, log_softmax, softmax

from holistic_jax import ContextClassifier
from holistic_jax.context.dirichlet import DIRICHLET
from holistic_jax.context.semi_supervised import _interpolate_dirichlets
from holistic_jax.errors import HolisticError
from holistic_jax.estimators.context_classifier import _encode_targets


def sample_biased_smns(counts, seed=0):
    """Sample SMNs in which class 1 has a distinct mean, but its argmax is mostly class 0."""
    y = np.repeat(np.arange(len(counts)), counts)
    class_logits = 6 * np.eye(len(counts))
    class_logits[1, :2] = 5, 4
    noise = np.random.default_rng(seed).normal(size=(len(y), len(counts)))
    return softmax(class_logits[y] + noise, 1), y


def compute_accuracy(model, P, y):
    return np.mean(model.predict(P) == y)


@pytest.mark.parametrize("power", [0.02, 0.2, 1])
def test_em_recovers_class_missed_by_argmax_at_any_temperature(power):
    (P, _), (P_test, y) = sample_biased_smns([100] * 4), sample_biased_smns([100] * 4, 1)
    P, P_test = (softmax(power * np.log(rows), 1) for rows in (P, P_test))
    model = ContextClassifier().fit(P)
    assert model.classes_.tolist() == [0, 1, 2, 3]
    assert np.mean(P_test.argmax(1) == y) < 0.85 < 0.95 < compute_accuracy(model, P_test, y)


def test_logistic_normal_is_fitted_to_em_assignments():
    model = ContextClassifier("logistic-normal").fit(sample_biased_smns([100] * 4)[0])
    assert compute_accuracy(model, *sample_biased_smns([100] * 4, 1)) > 0.95


def test_absent_classes_are_not_predicted():
    P, y = sample_biased_smns([0, 0, 500, 500, 0, 0, 0, 0])
    assert compute_accuracy(ContextClassifier().fit(P), P, y) > 0.995


def test_two_unlabelled_rows_preserve_probabilities():
    P, _ = sample_biased_smns([20] * 8)
    assert np.abs(ContextClassifier().fit(P[[25, 70]]).predict_proba(P) - P).mean() < 0.005


@pytest.mark.parametrize(
    ("names", "missing"), [([0, 1, 2], -1), ([0, 1, 2], None), ("abc", None), ("abc", -1)]
)
def test_minus_one_or_none_marks_unlabelled_row(names, missing):
    P, y = sample_biased_smns([100] * 3)
    labels = [names[label] if index % 50 == 0 else missing for index, label in enumerate(y)]
    model, y_true = ContextClassifier().fit(P, labels), np.array(list(names))[y]
    assert model.classes_.tolist() == list(names)
    supervised = ContextClassifier().fit(P[::50], y_true[::50])
    assert compute_accuracy(model, P, y_true) > compute_accuracy(supervised, P, y_true)


@pytest.mark.parametrize("missing", [np.nan, None, ""])
@pytest.mark.parametrize("names", [["a", "b"], ["-1", "1"]])
@pytest.mark.parametrize("dtype", [None, object])
def test_missing_label_is_not_a_class(names, missing, dtype):
    labels = [names[1], missing, names[0]]  # a string array would convert NaN to the name "nan"
    classes, targets = _encode_targets(np.array(labels, dtype) if dtype else labels, 3, 2)
    assert (classes.tolist(), targets.tolist()) == (names, [[0, 1], [0, 0], [1, 0]])


def test_single_class_raises_unless_labels_are_signs():
    P, y = sample_biased_smns([20, 20])
    assert ContextClassifier().fit(P, 2 * y - 1).classes_.tolist() == [-1, 1]
    with pytest.raises(HolisticError, match="only one class"):
        ContextClassifier().fit(P, y - 1)


def test_context_interpolates_tied_and_free_dirichlets():
    rng = np.random.default_rng(0)
    tied_mean, free = np.log([0.5, 0.2, 0.2]), np.log(0.9 * rng.dirichlet([5] * 3, 3))
    log_p = log_softmax(rng.normal(size=(5, 3)), 1)

    def log_density(alpha, rows):
        return rows @ (alpha - 1) + gammaln(alpha.sum()) - gammaln(alpha).sum()

    def fit_alpha(mean_log):
        return np.exp(minimize(lambda a: -log_density(np.exp(a), mean_log), np.ones(3)).x)

    tied = fit_alpha(tied_mean)
    free_scores = np.transpose([log_density(fit_alpha(row), log_p) for row in free])
    expected = 0.25 * free_scores / (tied[0] - tied[1]) + 0.75 * log_p
    alpha, scale, offsets = map(np.asarray, _interpolate_dirichlets(tied_mean, free, 0.25))
    actual = scale * np.transpose([log_density(row, log_p) for row in alpha]) + offsets
    np.testing.assert_allclose(
        softmax(actual, 1), softmax(expected / DIRICHLET.softening, 1), atol=2e-3
    )


def test_single_absent_class_is_not_predicted():
    P, y = sample_biased_smns([100, 100, 100, 0])
    model = ContextClassifier().fit(P)
    assert 3 not in model.predict(P)
    assert compute_accuracy(model, P, y) >= np.mean(P.argmax(1) == y)

"""Calibration and the Dirichlet context, against SciPy and known distributions."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.linear_model import LogisticRegression

from holistic_jax.context.dirichlet import DirichletConfig, DirichletDensity
from holistic_jax.context.layer import ContextLayer
from holistic_jax.context.logistic_normal import LogisticNormalConfig
from holistic_jax.context.model_selection import EitherConfig, fit_context
from holistic_jax.inference.calibration import (
    build_linear_model,
    compute_label_weights,
    fit_calibration,
    fit_confidence_shrinkage,
    fit_logit_scale,
    fit_penalised_softmax,
)

seeds = st.integers(0, 2**32 - 1)
CONCEPT_COUNT = 3


def test_penalised_softmax_matches_logistic_regression():
    rng = np.random.default_rng(0)
    x, sample_weights = rng.normal(size=(40, 3)), rng.uniform(0.5, 2, 40)
    y = x @ [1, -2, 0] + rng.normal(size=40) > 0
    model = build_linear_model(np.stack([x, np.zeros_like(x)], 1))
    targets = np.c_[y, ~y] * sample_weights[:, None]
    theta, _ = fit_penalised_softmax(model, targets, [0] * 3, [4] * 3, [(None, None)] * 3)
    reference = LogisticRegression(alpha=4, fit_intercept=False, tol=1e-8).fit(x, y, sample_weights)
    np.testing.assert_allclose(theta, reference.coef_[0], atol=1e-4)


@pytest.mark.parametrize("scale", [0.3, 2.5])
def test_logit_scale_recovers_multiplier(scale):
    scores = 2 * np.random.default_rng(0).standard_normal((5000, 5), np.float32)
    assert fit_logit_scale(scores, softmax(scale * scores, 1)) == pytest.approx(scale, rel=0.005)


def test_calibration_finds_maximum_likelihood_temperature():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 4))
    targets = rng.multinomial(1, softmax(3 * scores, 1)).astype(bool)
    scale, offset, loss = fit_calibration(scores, compute_label_weights(targets), targets.sum(0))
    best = optimize.minimize_scalar(lambda s: -log_softmax(s * scores, 1)[targets].mean(), (1, 5))
    np.testing.assert_allclose(scale, best.x, rtol=0.02)
    np.testing.assert_allclose(offset, 0, atol=0.05)
    assert loss == pytest.approx(best.fun, abs=0.01)


@pytest.mark.parametrize("sharpening", [0.8, 1.4])
def test_confidence_shrinkage_corrects_only_overconfidence(sharpening):
    rng = np.random.default_rng(0)
    scores = 2 * rng.normal(size=(20_000, 10))
    targets = rng.multinomial(1, softmax(scores, 1)).astype(bool)
    factor = fit_confidence_shrinkage(sharpening * scores, compute_label_weights(targets))
    assert factor == pytest.approx(min(1, 1 / sharpening), rel=0.04)


def test_calibration_undoes_a_bias_towards_large_classes():
    rng = np.random.default_rng(0)
    sizes = np.array([3000, 600, 200])
    targets = np.eye(3, dtype=bool).repeat(sizes, 0)
    scores = targets + rng.normal(size=targets.shape) + np.log(sizes)
    scale, offset, _ = fit_calibration(scores, compute_label_weights(targets), sizes)
    predictions = np.argmax(scores * scale + offset, 1)
    recalls = [np.mean(predictions[members] == index) for index, members in enumerate(targets.T)]
    np.testing.assert_allclose(recalls, 0.634, atol=0.07)  # Bayes' rate at equal priors


@given(seed=seeds, sizes=st.lists(st.integers(1, 9), min_size=2, max_size=4), gap=st.floats(0, 1e4))
def test_calibration_is_finite_for_separable_and_singleton_classes(seed, sizes, gap):
    targets = np.eye(len(sizes), dtype=bool).repeat(sizes, 0)
    scores = gap * targets + np.random.default_rng(seed).normal(size=targets.shape)
    scale, offset, loss = fit_calibration(
        scores, compute_label_weights(targets), np.array(sizes), scale_by_size=True
    )
    assert np.isfinite([*scale, *offset, loss]).all()
    assert (scale > 0).all()


def test_label_weights_balance_classes_and_exclude_singletons():
    totals = compute_label_weights(np.eye(3, dtype=bool).repeat([50, 4, 1], 0)).sum(0)
    np.testing.assert_allclose(totals / totals[0], [1, 1, 0])


@given(seed=seeds, softening=st.floats(0.1, 1), scale=st.floats(0.1, 2))
def test_context_layer_matches_bayes_rule_with_scipy_dirichlets(seed, softening, scale):
    rng = np.random.default_rng(seed)
    regions, classes, components, subsets = 2, 4, 3, 5
    alpha = rng.uniform(0.5, 9, (regions, classes, components, CONCEPT_COUNT))
    log_weights = log_softmax(rng.normal(size=alpha.shape[:3]), -1)
    smns, log_prior = (
        rng.dirichlet([2] * CONCEPT_COUNT, (regions, subsets)),
        rng.normal(size=classes),
    )
    layer = ContextLayer(DirichletDensity(log_weights, alpha), softening, scale, log_prior)

    softened = softmax(softening * np.log(smns), -1)
    joint = np.empty((*log_weights.shape, subsets))
    for index in np.ndindex(log_weights.shape):
        joint[index] = log_weights[index] + stats.dirichlet.logpdf(
            softened[index[0]].T, alpha[index]
        )
    expected = log_softmax(scale * logsumexp(joint, 2).mean((0, 2)) + log_prior)
    actual = jax.jit(ContextLayer.log_cmn)(layer, np.log(smns))
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def sample_smns(alphas, class_size, seed):
    """Return log SMNs [images, 1 region, 1 subset, concepts] of each class, and the targets."""
    smns = np.random.default_rng(seed).gamma(np.repeat(alphas, class_size, 0))
    log_smns = np.float32(np.log(smns / smns.sum(1, keepdims=True)))
    return log_smns[:, None, None], np.eye(len(alphas), dtype=bool).repeat(class_size, 0)


def fit_layer(config, log_smns, targets, **options):
    return fit_context(config, log_smns, targets, list(range(len(targets.T))), True, 0, **options)[
        0
    ]


def compute_cmns(layer, log_smns):
    return np.exp(jax.jit(jax.vmap(ContextLayer.log_cmn, (None, 0)))(layer, log_smns))


def compute_accuracy(layer, log_smns, targets):
    return np.mean(compute_cmns(layer, log_smns).argmax(1) == targets.argmax(1))


def test_unvalidated_context_recovers_class_dirichlets():
    alphas = np.array([[8, 2, 3], [1, 6, 6]])
    layer = fit_layer(DirichletConfig(validate=False, dirichlets=1), *sample_smns(alphas, 1000, 0))
    np.testing.assert_allclose(layer.density.alpha[0, :, 0], alphas, rtol=0.1)


@pytest.mark.parametrize("family", [DirichletConfig, LogisticNormalConfig])
def test_validation_selects_generating_family(family):
    log_smns, targets = sample_smns(0.4 + 1.5 * np.eye(6), 400, 0)
    if family is LogisticNormalConfig:  # the first two concepts are correlated
        rng = np.random.default_rng(0)
        scores = targets + 0.3 * rng.normal(size=targets.shape)
        scores[:, :2] += 3 * rng.normal(size=(len(scores), 1))
        log_smns = np.float32(log_softmax(scores, 1))[:, None, None]
    config = EitherConfig(prior="equal")
    assert config.resolve_config(fit_layer(config, log_smns, targets).density) == family(
        prior="equal"
    )


@pytest.mark.parametrize("last_class_size", [100, 1])
def test_validated_context_uses_cooccurrence_despite_a_small_class(last_class_size):
    alphas = 1 + 2 * np.eye(6)
    alphas[0], alphas[1] = [4, 4, 4, 1, 1, 1], [4, 4, 1, 4, 1, 1]  # only co-occurrence differs
    layer = fit_layer(
        DirichletConfig(prior="equal"), *sample_smns(3 * alphas, [100] * 5 + [last_class_size], 0)
    )
    log_smns, targets = sample_smns(3 * alphas, 300, 1)
    assert np.mean(log_smns.argmax(-1).ravel() == targets.argmax(1)) < 0.75
    assert compute_accuracy(layer, log_smns, targets) > 0.85


@pytest.mark.parametrize("class_size", [1, 3, 20])
def test_validated_context_preserves_accuracy_of_optimal_appearance(class_size):
    alphas = 1 + 2 * np.eye(6)
    layer = fit_layer(DirichletConfig(), *sample_smns(alphas, class_size, 0))
    log_smns, targets = sample_smns(alphas, 300, 1)
    appearance_accuracy = np.mean(log_smns.argmax(-1).ravel() == targets.argmax(1))
    assert compute_accuracy(layer, log_smns, targets) >= appearance_accuracy - 0.01


def test_context_reproduces_calibrated_smns_for_small_classes():
    alphas = 1 + 2 * np.eye(6)
    layer = fit_layer(DirichletConfig(), *sample_smns(alphas, 2, 0), calibrated=True)
    log_smns, _ = sample_smns(alphas, 300, 1)
    np.testing.assert_allclose(compute_cmns(layer, log_smns), np.exp(log_smns[:, 0, 0]), atol=2e-3)


@pytest.mark.parametrize(("prior", "test_counts"), [("training", [400, 20]), ("equal", [210, 210])])
def test_probabilities_sum_to_class_counts_under_matching_prior(prior, test_counts):
    alphas = 2 + 2 * np.eye(2)
    layer = fit_layer(DirichletConfig(prior=prior), *sample_smns(alphas, [600, 30], 0))
    np.testing.assert_allclose(
        compute_cmns(layer, sample_smns(alphas, test_counts, 1)[0]).sum(0), test_counts, rtol=0.25
    )


def test_confidence_matches_test_accuracy_with_two_images_per_class():
    rng, classes = np.random.default_rng(0), np.arange(100)
    centres = 0.25 * rng.normal(size=(len(classes), 1, 400))
    first, second, *test_rows = np.moveaxis(
        centres + rng.normal(size=(len(classes), 12, 400)), 1, 0
    )
    sums, identity = first + second, np.eye(len(classes), dtype=bool)
    pair_products = np.sum(first * second, 1)
    held_out = np.concatenate(
        [np.where(identity, pair_products, rows @ sums.T) for rows in (first, second)]
    )
    scale, _, _ = fit_calibration(
        held_out / 30, np.tile(identity, (2, 1)) * 1.0, np.full(len(classes), 2)
    )
    p = softmax(np.concatenate(test_rows) @ sums.T / 30 * scale, 1)
    assert p.max(1).mean() == pytest.approx(np.mean(p.argmax(1) == np.tile(classes, 10)), abs=0.05)

"""The public mixtures. Most tests share three columns and two components, to compile once."""

import jax
import numpy as np
import pytest
import sklearn.mixture
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from holistic_jax.errors import HolisticError, HolisticWarning
from holistic_jax.estimators import mixture_base
from holistic_jax.estimators.mixtures import DirichletMixture, GaussianMixture
from holistic_jax.inference import dirichlet, mixed_precision_gaussian

MEANS = np.array([[0, 1e4, -5e-3], [6, 1e4 + 300, 5e-3]])
STDS = np.array([[1, 20, 1e-3], [0.5, 50, 2e-3]])
ALPHA = np.array([[2, 5, 20], [30, 8, 3]])
COMPONENTS = (np.arange(3000) % 10 >= 3).astype(int)
X = np.random.default_rng(0).normal(MEANS[COMPONENTS], STDS[COMPONENTS])
P = np.random.default_rng(0).gamma(ALPHA[COMPONENTS])
P /= P.sum(1, keepdims=True)

for_both_mixtures = pytest.mark.parametrize("mixture_class", [GaussianMixture, DirichletMixture])


def compute_log_joint(model, x):
    if isinstance(model, GaussianMixture):
        log_densities = stats.norm.logpdf(
            x[:, None], model.means_, np.sqrt(model.covariances_)
        ).sum(2)
    else:
        log_densities = np.transpose([stats.dirichlet.logpdf(x.T, alpha) for alpha in model.alpha_])
    return log_densities + np.log(model.weights_)


@pytest.mark.filterwarnings("ignore::holistic_jax.errors.HolisticWarning")
@parametrize_with_checks([GaussianMixture(), DirichletMixture()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_gaussians_are_recovered_in_the_units_of_the_data():
    model = GaussianMixture(2, random_state=0).fit(X)
    order = model.weights_.argsort()
    np.testing.assert_allclose(model.weights_[order], [0.3, 0.7], atol=0.01)
    assert (np.abs(model.means_[order] - MEANS) < 0.15 * STDS).all()
    np.testing.assert_allclose(model.covariances_[order], STDS**2, rtol=0.15)
    assert (model.converged_, model.stop_reason_) == (True, "converged")


def test_dirichlets_are_recovered_from_probabilities_or_counts():
    model = DirichletMixture(2, random_state=0).fit(P)
    np.testing.assert_allclose(model.alpha_[model.weights_.argsort()], ALPHA, rtol=0.12)
    np.testing.assert_allclose(model.score_samples(50 * P), model.score_samples(P), atol=1e-4)


@pytest.mark.parametrize(("mixture_class", "x"), [(GaussianMixture, X), (DirichletMixture, P)])
def test_scores_and_posteriors_match_scipy(mixture_class, x):
    model = mixture_class(2, random_state=0).fit(x)
    x = np.concatenate([x, x[::-1]])  # long enough for chunks of both lengths
    joint = compute_log_joint(model, x)
    np.testing.assert_allclose(model.score_samples(x), logsumexp(joint, 1), atol=2e-4)
    np.testing.assert_allclose(model.predict_proba(x), softmax(joint, 1), atol=1e-4)
    np.testing.assert_array_equal(model.predict(x), joint.argmax(1))
    assert model.score(x) == pytest.approx(logsumexp(joint, 1).mean(), abs=1e-4)


@pytest.mark.parametrize(("mixture_class", "x"), [(GaussianMixture, X), (DirichletMixture, P)])
def test_the_numpyro_distribution_has_the_same_density(mixture_class, x):
    model = mixture_class(2, random_state=0).fit(x)
    densities = jax.jit(lambda x: model.distribution().log_prob(x))(x)
    np.testing.assert_allclose(densities, logsumexp(compute_log_joint(model, x), 1), atol=1e-3)
    with pytest.raises(NotFittedError):
        mixture_class().distribution()


def sample_sparse_rows(value, rng):
    """Imitate SIFT descriptors: 3/8 of the rows are constant, and half are partly constant."""
    patterns = rng.random((8, 64)) < np.array([0, 0, 0, 0.2, 0.5, 0.5, 1, 1])[:, None]
    return (value + rng.gamma(8, 8, (800, 64)) * np.tile(patterns, (100, 1))).astype(np.float32)


def sample_tight_clusters(distance, rng):
    centres = distance * rng.normal(size=(3, 64))
    return centres[np.arange(800) % 3] + rng.normal(size=(800, 64))


for_ill_conditioned_data = pytest.mark.parametrize(
    ("sample_rows", "size", "floor"),
    [
        (sample_sparse_rows, 0, 1e-6),
        (sample_sparse_rows, 37.3, 1e-6),
        (sample_tight_clusters, 500, 1e-6),
        (sample_tight_clusters, 1e5, 1e-13),
    ],
)


def fit_gaussians(x, floor, steps):
    return GaussianMixture(8, variance_floor=floor, tol=0, max_iter=steps, random_state=0).fit(x)


@for_ill_conditioned_data
def test_ill_conditioned_scores_match_scipy(sample_rows, size, floor):
    x = sample_rows(size, np.random.default_rng(0))
    model = fit_gaussians(x, floor, 3)
    with np.errstate(divide="ignore"):
        joint = compute_log_joint(model, x.astype(float))
    np.testing.assert_allclose(model.score_samples(x), logsumexp(joint, 1), atol=0.01)
    np.testing.assert_allclose(model.predict_proba(x), softmax(joint, 1), atol=0.003)


@for_ill_conditioned_data
def test_ill_conditioned_em_step_matches_float64(sample_rows, size, floor):
    x = sample_rows(size, np.random.default_rng(0))
    before, after, x = fit_gaussians(x, floor, 3), fit_gaussians(x, floor, 4), x.astype(float)
    with np.errstate(divide="ignore"):
        joint = compute_log_joint(before, x)
    r = softmax(joint, 1)
    np.testing.assert_allclose(after.weights_, r.mean(0), atol=1e-4)
    for k in np.flatnonzero(r.sum(0) > 1):
        mean = np.average(x, 0, r[:, k])
        variance = np.maximum(np.average((x - mean) ** 2, 0, r[:, k]), floor * x.var(0))
        np.testing.assert_allclose((after.means_[k] - mean) / np.sqrt(variance), 0, atol=0.01)
        np.testing.assert_allclose(after.covariances_[k], variance, rtol=0.01)
    assert after.lower_bound_ == pytest.approx(logsumexp(joint, 1).mean(), abs=0.01)


@for_both_mixtures
def test_scores_are_independent_of_x64(mixture_class):
    scores = []
    for enabled in (False, True):
        with jax.enable_x64(enabled):
            scores.append(mixture_class(2, random_state=0).fit(P).score_samples(P))
    np.testing.assert_array_equal(*scores)


@for_both_mixtures
def test_lower_bounds_increase_to_score(mixture_class):
    model = mixture_class(4, tol=1e-5, max_iter=500, random_state=0).fit(P)
    assert len(model.lower_bounds_) == model.n_iter_ > 3
    assert np.diff(model.lower_bounds_).min() > -1e-4
    assert model.lower_bound_ == pytest.approx(model.score(P), abs=0.01)


@for_both_mixtures
def test_n_init_selects_highest_objective(mixture_class):
    noise, rng = np.random.default_rng(0).random((200, 3)), np.random.RandomState(1)
    single_runs = [mixture_class(4, random_state=rng).fit(noise) for _ in range(4)]
    best = max(single_runs, key=lambda model: model.lower_bound_)
    assert best is not single_runs[0]
    np.testing.assert_array_equal(
        mixture_class(4, n_init=4, random_state=1).fit(noise).weights_, best.weights_
    )


def test_bic_matches_scikit_learn_and_selects_component_count():
    reference = sklearn.mixture.GaussianMixture(
        2, covariance_type="diag", reg_covar=0, random_state=0
    )
    actual = GaussianMixture(2, random_state=0).fit(X)
    assert actual.bic(X) == pytest.approx(reference.fit(X).bic(X), abs=0.1)
    models = [DirichletMixture(k, random_state=0).fit(P) for k in (1, 2, 4)]
    assert np.argmin([model.bic(P) for model in models]) == 1
    assert models[1].bic(P) == pytest.approx(7 * np.log(len(P)) - 2 * len(P) * models[1].score(P))


@for_both_mixtures
def test_samples_follow_the_mixture(mixture_class):
    model = mixture_class(2, random_state=0).fit(P)
    rows, components = model.sample(4000)
    np.testing.assert_allclose(np.bincount(components) / 4000, model.weights_, atol=0.03)
    np.testing.assert_allclose(rows.mean(0), P.mean(0), atol=0.02)
    np.testing.assert_allclose(rows.std(0), P.std(0), rtol=0.05)
    assert np.mean(model.predict(rows) == components) > 0.99
    np.testing.assert_array_equal(model.sample(4000)[0], rows)
    with pytest.raises(NotFittedError):
        mixture_class().sample()


@for_both_mixtures
def test_weights_count_as_repeated_rows(mixture_class):
    counts = np.arange(900) % 3 * (1 + COMPONENTS[:900])
    weighted = mixture_class(2, tol=0, max_iter=20, random_state=0).fit(
        P[:900], sample_weight=1e40 * counts
    )
    repeated = mixture_class(2, tol=0, max_iter=20, random_state=0).fit(P[:900].repeat(counts, 0))
    np.testing.assert_allclose(weighted.score_samples(P), repeated.score_samples(P), atol=0.05)


@for_both_mixtures
def test_seed_determines_fit(mixture_class):
    noise = np.random.default_rng(0).random((200, 3))
    first, repeated, other = (
        mixture_class(4, random_state=s).fit(noise).score(noise) for s in (0, 0, 1)
    )
    assert first == repeated != other


@for_both_mixtures
@pytest.mark.filterwarnings("error")
def test_the_iteration_limit_warns_only_if_there_is_a_tolerance(mixture_class):
    assert mixture_class(2, tol=0, max_iter=37, random_state=0).fit(P).n_iter_ == 37
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = mixture_class(2, max_iter=1, random_state=0).fit(P)
    assert (model.n_iter_, model.converged_, model.stop_reason_) == (1, False, "iteration_limit")


@pytest.mark.parametrize(
    ("mixture_class", "compiled"),
    [
        (GaussianMixture, [mixed_precision_gaussian.run_em_step, mixture_base._score_blocks]),
        (DirichletMixture, [dirichlet.fit_dirichlets, mixture_base._score_blocks]),
    ],
)
@pytest.mark.usefixtures("disable_eviction")
def test_row_counts_and_settings_cause_no_recompilation(mixture_class, compiled):
    mixture_class(2, random_state=0).fit(P).score(P)
    before = [function._cache_size() for function in compiled]
    for count in range(100, 3000, 333):
        mixture_class(2, max_iter=count, tol=1 / count, random_state=0).fit(P[:count]).score(
            P[:count]
        )
    assert [function._cache_size() for function in compiled] == before


@for_both_mixtures
def test_too_few_rows_give_fewer_components(mixture_class):
    with pytest.warns(HolisticWarning) as caught:
        model = mixture_class(16, random_state=0).fit(P[2:4])
    assert "2 rows are too few for 16 components" in str(caught[0].message)
    np.testing.assert_allclose(model.weights_, [0.5, 0.5])
    assert np.isfinite(model.score_samples(P)).all()


def test_a_large_mean_does_not_cancel_the_variance():
    x = np.random.default_rng(0).normal(1e4, 1, (1000, 3)).astype(np.float32)
    np.testing.assert_allclose(GaussianMixture().fit(x).covariances_[0], x.var(0, float), rtol=1e-4)


def test_variance_floor_holds_for_duplicates_and_outlier():
    x = np.array([[0.1, 2, 0.7]] * 100 + [[50, -3, 0.7]])
    model = GaussianMixture(4, random_state=0).fit(x)
    assert np.isfinite([model.means_, model.covariances_]).all()
    assert (model.covariances_ >= 0.999999e-6 * np.append(x.var(0)[:2], 1)).all()
    np.testing.assert_allclose(np.sort(model.weights_), np.array([0, 0, 1, 100]) / 101, atol=1e-6)
    assert np.isfinite(model.score_samples(x)).all()


def test_distant_rows_get_finite_scores_and_posteriors():
    model, outliers = GaussianMixture(2, random_state=0).fit(X), np.array([[1e3] * 3, [-1e30] * 3])
    assert np.isfinite(model.score_samples(outliers)).all()
    np.testing.assert_allclose(model.predict_proba(outliers).sum(1), 1)


def test_zeros_are_smoothed_alike_in_fitting_and_scoring():
    p = np.concatenate([P, [[1, 0, 0]]])
    assert np.isfinite(DirichletMixture(2, random_state=0).fit(p).score_samples(np.eye(3))).all()
    actual = DirichletMixture(smoothing=0.01).fit(p).score_samples(p)
    smoothed = (p + 0.01) / 1.03
    expected = DirichletMixture().fit(smoothed).score_samples(smoothed)
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("copies", range(1, 13))
def test_duplicate_rows_cap_concentration_and_warn(copies):
    with pytest.warns(HolisticWarning, match="capped"):
        model = DirichletMixture().fit([[0.2, 0.3, 0.5]] * copies)
    assert model.converged_
    assert model.alpha_.sum() == pytest.approx(1e4, rel=0.3)
    np.testing.assert_allclose(model.alpha_[0] / model.alpha_.sum(), [0.2, 0.3, 0.5], atol=0.01)


def test_a_constant_coordinate_keeps_its_mean():
    fraction = np.random.default_rng(0).uniform(0.2, 0.4, 200)
    alpha = (
        DirichletMixture().fit(np.column_stack([fraction, 0.7 - fraction, [0.3] * 200])).alpha_[0]
    )
    np.testing.assert_allclose(alpha / alpha.sum(), [0.3, 0.4, 0.3], atol=0.01)


@pytest.mark.parametrize(("entry", "message"), [(-0.1, "Negative"), (np.nan, "NaN")])
def test_invalid_probabilities_raise(entry, message):
    for method in (DirichletMixture().fit, DirichletMixture().fit(P).score_samples):
        with pytest.raises(ValueError, match=message):
            method([[entry, 0.5, 0.6]])


def test_a_row_of_zeros_is_reported():
    with pytest.warns(HolisticWarning, match="1 of 2 rows are all zeros"):
        scores = DirichletMixture().fit(P).score_samples([[0, 0, 0], [1, 1, 1]])
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize(
    ("mixture_class", "name", "value"),
    [
        (GaussianMixture, "n_components", 0),
        (GaussianMixture, "max_iter", 2.5),
        (GaussianMixture, "n_init", 0),
        (GaussianMixture, "tol", np.nan),
        (GaussianMixture, "variance_floor", 0),
        (DirichletMixture, "smoothing", "small"),
        (DirichletMixture, "max_concentration", np.inf),
    ],
)
def test_invalid_parameter_raises_with_its_name(mixture_class, name, value):
    with pytest.raises(HolisticError, match=name):
        mixture_class(**{name: value}).fit(P)

"""The built-in context models as programs and by EM, and a user's own, against SciPy."""

import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from PIL import Image
from scipy import stats
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import validate_data

from holistic_jax import ContextClassifier, ContextModel, HolisticError, Index, collect_reports
from holistic_jax.evaluation import evaluate
from holistic_jax.inference.logistic_normal import LogisticNormals, build_log_ratio_basis
from holistic_jax.models import dirichlet_context, logistic_normal_context
from holistic_jax.models.conditioning import compute_class_log_densities, run_weighted_program
from holistic_jax.plots import plot_class_simplex, plot_cooccurrence, plot_explanation

ALPHAS = np.array([[6, 5, 2, 1.5], [6, 2, 5, 1.5], [2, 2, 2, 6]])  # two share their top concept
FAST_SETTINGS = {"svi_steps": 600, "draws": 100}


def sample_smns(class_size, seed):
    y = np.repeat(np.arange(len(ALPHAS)), class_size)
    gammas = np.random.default_rng(seed).gamma(ALPHAS[y])
    return gammas / gammas.sum(1, keepdims=True), y


TRAIN, (ROWS, LABELS) = sample_smns(150, 0), sample_smns(200, 1)
BAYES = softmax([stats.dirichlet.logpdf(ROWS.T, alpha) for alpha in ALPHAS], 0).T


def spherical_program(log_smns, y, n_classes):
    centred = log_smns - log_smns.mean(1, keepdims=True)
    prior = dist.Normal(0, 3).expand([n_classes, centred.shape[1]]).to_event(2)
    means = numpyro.sample("means", prior)
    with numpyro.plate("smns", len(y)):
        numpyro.sample("smn", dist.Normal(means[y], 1).to_event(1), obs=centred)


@pytest.fixture(scope="module")
def svi_models():
    names = "dirichlet", "logistic-normal"
    return {name: ContextClassifier(name, "svi", **FAST_SETTINGS).fit(*TRAIN) for name in names}


@given(seed=st.integers(0, 2**32 - 1))
def test_logistic_normal_densities_match_scipy_gaussian_of_log_ratios(seed):
    rng = np.random.default_rng(seed)
    means, log_p = np.float32(rng.normal(size=(2, 4))), np.float32(np.log(ROWS[:5]))
    scales, couplings = np.float32(rng.uniform(0.5, 2, 3)), np.float32(rng.normal(size=(3, 3)) / 2)
    factor = (np.tril(couplings, -1) + np.eye(3, dtype=np.float32)) * scales
    to_last = np.vstack([np.eye(3), -np.ones(3)])  # the ratios to the last entry have Jacobian Π p
    ratio_factor = to_last.T @ build_log_ratio_basis(4) @ factor
    expected = np.transpose(
        [
            stats.multivariate_normal(m @ to_last, ratio_factor @ ratio_factor.T).logpdf(
                log_p @ to_last
            )
            for m in means
        ]
    ) - log_p.sum(1, keepdims=True)
    values = {"means": means, "scales": scales, "couplings": couplings}
    np.testing.assert_allclose(
        compute_em_density(means, factor, log_p), expected, rtol=1e-3, atol=1e-3
    )
    np.testing.assert_allclose(
        compute_program_density(values, log_p), expected, rtol=1e-3, atol=1e-3
    )


compute_em_density = jax.jit(
    lambda means, factor, log_p: LogisticNormals.from_cholesky(means, factor).log_density(log_p)
)
compute_program_density = jax.jit(
    lambda values, x: compute_class_log_densities(logistic_normal_context, values, x, 2)
)


def test_softened_dirichlet_density_matches_its_samples():
    rng = np.random.default_rng(0)
    alpha, beta = rng.uniform(2, 9, (2, 2, 2)), np.array([[0.3, 0.7], [0.5, 0.5]])
    program = jax.tree_util.Partial(dirichlet_context, n_components=2, softening=0.5)
    values, grid = {"log_alpha": np.log(alpha), "beta": beta}, np.linspace(0, 1, 2001)[1:-1]
    log_p = jnp.log(np.stack([grid, 1 - grid], 1))
    density = np.exp(compute_class_log_densities(program, values, log_p, 2))[:, 0]
    softened = grid**0.5 / (grid**0.5 + (1 - grid) ** 0.5)
    expected = beta[0] @ [stats.beta.cdf(softened, *component) for component in alpha[0]]
    np.testing.assert_allclose(np.cumsum(density) / 2000, expected, atol=0.01)

    fixed = numpyro.handlers.seed(numpyro.handlers.substitute(program, values), 0)
    site = numpyro.handlers.trace(fixed).get_trace(log_p, np.zeros(len(grid), int), 2)["smn"]
    draws = np.asarray(site["fn"].sample(jax.random.key(0)))[:, 0]
    assert stats.kstest(draws, lambda x: np.interp(x, grid, expected)).pvalue > 0.01


def test_minibatches_and_weights_scale_only_the_likelihood():
    log_p, means = np.log(ROWS[::20]), np.random.default_rng(0).normal(size=(3, 4))
    y, weights = LABELS[::20], np.linspace(0, 1, 30)
    rows = stats.norm.logpdf(log_p - log_p.mean(1, keepdims=True), means[y]).sum(1)
    expected = stats.norm.logpdf(means, 0, 3).sum() + weights @ rows

    def compute_log_joint(batch, key):
        arguments = spherical_program, log_p, y, weights, 3, batch
        return log_density(
            numpyro.handlers.seed(run_weighted_program, key),
            arguments,
            {},
            {"means": jnp.array(means)},
        )[0]

    assert compute_log_joint(None, 0) == pytest.approx(expected, rel=1e-5)
    estimates = jax.jit(jax.vmap(lambda key: compute_log_joint(10, key)))(
        jax.random.split(jax.random.key(0), 2000)
    )
    assert estimates.mean() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", ["dirichlet", "logistic-normal"])
def test_em_and_svi_agree_and_approach_bayes_rule(name, svi_models):
    em_probabilities = ContextClassifier(name).fit(*TRAIN).predict_proba(ROWS)
    assert np.abs(em_probabilities - svi_models[name].predict_proba(ROWS)).mean() < 0.02
    assert np.mean(em_probabilities.argmax(1) == LABELS) > np.mean(BAYES.argmax(1) == LABELS) - 0.03
    assert np.abs(em_probabilities - BAYES).mean() < 0.04


def test_logistic_normal_converges_to_linear_discriminant_analysis():
    rows, y = sample_smns(3000, 2)
    basis = build_log_ratio_basis(4)
    reference = LinearDiscriminantAnalysis().fit(np.log(rows) @ basis, y)
    model = ContextClassifier("logistic-normal").fit(rows, y)
    assert np.mean(model.predict(ROWS) == reference.predict(np.log(ROWS) @ basis)) > 0.995


def test_arviz_ranks_generating_model_first_and_recovers_its_density(svi_models):
    data = {name: model.posterior_ for name, model in svi_models.items()}
    rows, y = TRAIN
    expected = np.mean(
        [stats.dirichlet.logpdf(row, ALPHAS[c]) for row, c in zip(rows, y, strict=True)]
    )
    assert float(data["dirichlet"]["log_likelihood"]["smn"].mean()) == pytest.approx(
        expected, abs=0.05
    )
    with warnings.catch_warnings(action="ignore"):
        assert az.compare(data).index[0] == "dirichlet"
    for posterior in data.values():
        np.testing.assert_allclose(posterior["observed_data"]["smn"], rows, atol=1e-5)
        replicated = posterior["posterior_predictive"]["smn"].mean(("chain", "draw", "smns"))
        np.testing.assert_allclose(replicated, rows.mean(0), atol=0.02)
        assert len(posterior["svi"]["loss"]) == FAST_SETTINGS["svi_steps"]
    assert data["dirichlet"]["posterior"]["log_alpha"].dims[2:] == ("class", "concept")


def test_nuts_matches_conjugate_posterior_and_averages_densities():
    rows, y = sample_smns(20, 0)
    model = ContextClassifier(spherical_program, "nuts", svi_steps=300, draws=600).fit(rows, y)
    centred, test_centred = (np.log(p) - np.log(p).mean(1, keepdims=True) for p in (rows, ROWS))
    variance = 1 / (20 + 1 / 9)
    means = variance * centred.reshape(3, 20, 4).sum(1)
    draws = model.posterior_["posterior"]["means"]
    np.testing.assert_allclose(draws.mean(("chain", "draw")), means, atol=0.04)
    np.testing.assert_allclose(draws.std(("chain", "draw")), variance**0.5, rtol=0.2)

    averaged_draws = model.layer_.density.draws["means"][0]
    scores = logsumexp(stats.norm.logpdf(test_centred[:, None, None], averaged_draws).sum(3), 1)
    expected = softmax(model.layer_.scale * scores + model.layer_.log_prior, 1)
    np.testing.assert_allclose(model.predict_proba(ROWS), expected, atol=1e-3)
    sampled = model.sample_proba(ROWS[:7])
    assert sampled.shape == (1200, 7, 3)
    first_draw_scores = stats.norm.logpdf(test_centred[:7, None], draws[0, 0]).sum(2)
    expected = log_softmax(model.layer_.scale * first_draw_scores + model.layer_.log_prior, 1)
    np.testing.assert_allclose(np.log(sampled[0]), expected, atol=1e-3)


def reserved_names_program(log_smns, y, n_classes):
    """`spherical_program` with a param, a per-row site, and names that the library also uses."""
    centred = log_smns - log_smns.mean(1, keepdims=True)
    with numpyro.plate("minibatch", n_classes):
        means = numpyro.sample("class", dist.Normal(jnp.zeros(centred.shape[1]), 3).to_event(1))
    numpyro.deterministic("gap", means[0] - means[1])
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    row_means = numpyro.deterministic("own", means[y])
    numpyro.sample("smn", dist.Normal(row_means, scale).to_event(1), obs=centred)


def test_program_supports_deterministic_sites_params_and_reserved_names():
    rows, y = sample_smns(200, 2)  # more than a minibatch
    model = ContextClassifier(reserved_names_program, **FAST_SETTINGS).fit(rows, y)
    centred, test_centred = (np.log(p) - np.log(p).mean(1, keepdims=True) for p in (rows, ROWS))
    means, draws = centred.reshape(3, 200, 4).mean(1), model.posterior_["posterior"]
    assert set(draws.data_vars) == {"class", "gap", "scale"}
    np.testing.assert_allclose(draws["class"].mean(("chain", "draw")), means, atol=0.03)
    np.testing.assert_allclose(draws["scale"], np.std(centred - means[y]), atol=0.02)
    nearest = np.linalg.norm(test_centred[:, None] - means, axis=2).argmin(1)
    assert np.mean(model.predict(ROWS) == nearest) > 0.98
    with pytest.raises(HolisticError, match="NUTS cannot fit the param 'scale'"):
        ContextClassifier(reserved_names_program, "nuts").fit(rows, y)


def test_density_tolerates_rounding_error_in_row_sums():
    def fixed_dirichlet_program(log_smns, y, n_classes):
        numpyro.sample("smn", dist.Dirichlet(jnp.asarray(ALPHAS)[y]), obs=jnp.exp(log_smns))

    actual = compute_class_log_densities(fixed_dirichlet_program, {}, jnp.log(ROWS[:5]) + 1e-5, 3)
    expected = [stats.dirichlet.logpdf(ROWS[:5].T, alpha) for alpha in ALPHAS]
    np.testing.assert_allclose(actual.T, expected, atol=1e-3)


def missing_site_program(log_smns, y, n_classes):
    numpyro.sample("rows", dist.Normal(numpyro.sample("m", dist.Normal())), obs=log_smns[:, 0])


def local_latent_program(log_smns, y, n_classes):
    with numpyro.plate("smns", len(y)):
        numpyro.sample("smn", dist.Normal(numpyro.sample("z", dist.Normal())), obs=log_smns[:, 0])


def non_finite_program(log_smns, y, n_classes):
    alpha = numpyro.sample("alpha", dist.LogNormal().expand([log_smns.shape[1]]).to_event(1))
    numpyro.sample("smn", dist.Dirichlet(alpha), obs=log_smns)


def per_entry_program(log_smns, y, n_classes):
    numpyro.sample("smn", dist.Normal(numpyro.sample("m", dist.Normal())), obs=log_smns)


INVALID_PROGRAMS = {
    "no observed site 'smn'": missing_site_program,
    "'z' is local": local_latent_program,
    "not finite at the site 'smn'": non_finite_program,
    "one density a row": per_entry_program,
    "use jax.numpy": lambda rows, y, n_classes: spherical_program(np.exp(rows), y, n_classes),
    "take sizes from shapes": lambda rows, y, _: spherical_program(rows, y, int(y.max()) + 1),
    "depends on the other rows": lambda rows, *rest: spherical_program(rows - rows.mean(0), *rest),
    r"program\(log_smns, y, n_classes\), failed: TypeError": lambda rows: None,
    "choose dirichlet, logistic-normal": "normal",
}


@pytest.mark.parametrize("cause", INVALID_PROGRAMS)
def test_invalid_program_raises_before_images_are_read(cause):
    with collect_reports() as reports, pytest.raises(HolisticError, match=cause) as caught:
        ContextModel(context=INVALID_PROGRAMS[cause]).fit(["a.jpg", "b.jpg"], [0, 1])
    assert not reports
    assert "\n" not in str(caught.value)


def test_user_program_supports_evaluation_and_search_but_not_saving(
    tiny_hcm, tiny_scenes, tiny_unseen, tmp_path
):
    model = ContextModel("hcm", context=spherical_program, size=64, subsets=40, **FAST_SETTINGS)
    model.fit(*tiny_scenes, appearance=tiny_hcm)
    assert evaluate(model, *tiny_unseen).context.accuracy > tiny_hcm.score(*tiny_unseen) - 0.15
    assert plot_explanation(model, tiny_unseen[0][0]).axes
    data = model.context_posterior_
    assert data["log_likelihood"]["smn"].sizes["photo"] == len(tiny_scenes[0])
    assert data["posterior"]["concept"].values.tolist() == model.concepts_.tolist()
    with pytest.raises(HolisticError, match="no patterns to draw"):
        plot_cooccurrence(model, "city")
    with pytest.raises(HolisticError, match="context is a Python object"):
        model.save(tmp_path / "model")
    for image_index, image in enumerate(tiny_unseen[0][::10]):
        Image.fromarray(image).save(tmp_path / f"{image_index}.png")
    index = Index(tmp_path / "photos.index", model)
    index.update(tmp_path)
    assert index.search(tiny_unseen[0][10], k=1)[0].path.endswith("1.png")
    with pytest.raises(HolisticError, match="pass that model"):
        Index(tmp_path / "photos.index")


@pytest.mark.parametrize("name", ["dirichlet", "logistic-normal"])
def test_saved_svi_context_classifies_without_numpyro(
    name, tiny_model, tiny_scenes, tiny_unseen, run_python, tmp_path
):
    model = (
        clone(tiny_model)
        .set_params(context=name, inference="svi", **FAST_SETTINGS)
        .fit(*tiny_scenes)
    )
    assert model.score(*tiny_unseen) > tiny_model.score(*tiny_unseen) - 0.1
    assert plot_class_simplex(model, "city", tiny_scenes[0][:2]).axes
    model.save(tmp_path / "model")
    np.save(tmp_path / "images.npy", images := tiny_unseen[0][::10])
    program = """
        import sys, numpy as np
        from holistic_jax import ContextModel
        np.save(sys.argv[2], ContextModel.load(sys.argv[1]).cmn(np.load(sys.argv[2])))
        assert "numpyro" not in sys.modules
    """
    run_python(program, tmp_path / "model", tmp_path / "images.npy")
    np.testing.assert_allclose(np.load(tmp_path / "images.npy"), model.cmn(images), atol=1e-6)


@pytest.mark.parametrize("rule", ["product", "map", "variational"])
def test_likelihood_rules_raise_without_patch_likelihoods(rule, tiny_model, tiny_unseen):
    with pytest.raises(HolisticError, match="use the recipe hcm"):
        ContextModel(rule=rule).fit(["a.jpg", "b.jpg"], [0, 1])
    with pytest.raises(HolisticError, match="use the recipe hcm"):
        tiny_model.posterior(tiny_unseen[0][0])


def test_zeros_are_smoothed_and_non_probabilities_raise():
    rows, y = TRAIN
    votes = np.random.default_rng(0).multinomial(8, rows) / 8
    model = ContextClassifier().fit(votes, y)
    assert model.score(votes, y) > 0.7
    assert np.isfinite(model.predict_proba(np.eye(4))).all()
    for invalid_rows in (np.log(rows), 10 * rows, np.zeros_like(rows)):
        with pytest.raises(HolisticError, match="row 0 is not probabilities"):
            model.predict(invalid_rows)
    with pytest.raises(HolisticError, match="EM gives no draws"):
        model.sample_proba(rows)


class LogitContextClassifier(ContextClassifier):
    """scikit-learn's checks draw any numbers, so they are read as logits."""

    def _validate_rows(self, X, **options):
        return softmax(validate_data(self, X, dtype=float, **options), 1)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only, tags.classifier_tags.poor_score = False, True
        return tags


@parametrize_with_checks([LogitContextClassifier("logistic-normal")])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)

"""NUTS and SVI against enumeration and calibration, and their draws in ArviZ."""

import warnings
from functools import partial
from itertools import product

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.autoguide import AutoNormal
from scipy.special import gammaln, logsumexp, softmax
from scipy.stats import chisquare, dirichlet, norm

from holistic_jax.errors import HolisticError, HolisticWarning
from holistic_jax.inference.gaussian import Gaussians
from holistic_jax.models import (
    class_lda,
    concept_proportions,
    context_posterior,
    posteriors,
    program_posterior,
    proportions_posterior,
)
from holistic_jax.models.arviz_data import check_svi_convergence, to_arviz
from holistic_jax.models.posteriors import align_components
from holistic_jax.models.sampling import PosteriorDraws, Sampler, bind

pytestmark = pytest.mark.filterwarnings("error::holistic_jax.errors.HolisticWarning")

CONCEPTS = ["coast", "forest", "street"]
PRIOR = np.array([1.0, 2.0, 0.8])
A = (2 * np.random.default_rng(0).standard_normal((7, 3)) - [298, 300, 300]).astype(np.float32)
BETA, ALPHA = np.array([0.3, 0.7]), np.array([[12.0, 3.0, 3.0], [2.0, 4.0, 14.0]])
MEANS = np.array([-1.5, 0, 1.5])
APPEARANCE = Gaussians(np.zeros((3, 1)), MEANS.reshape(3, 1, 1), np.ones((3, 1, 1)))


def compute_exact_moments():
    """Compute the mean and std of π, a mixture with one Dirichlet for each assignment."""
    w = np.array(list(product(range(3), repeat=len(A))))
    gamma, total = PRIOR + np.eye(3)[w].sum(1), PRIOR.sum() + len(A)
    weights = softmax(gammaln(gamma).sum(1) + A.astype(float)[np.arange(len(A)), w].sum(1))
    mean, square = weights @ gamma / total, weights @ (gamma * (gamma + 1)) / (total * (total + 1))
    return mean, np.sqrt(square - mean**2)


def assert_matches_enumeration(draws, atol):
    pi = np.asarray(draws).reshape(-1, 3)
    assert_allclose([pi.mean(0), pi.std(0)], compute_exact_moments(), atol=atol)


@pytest.fixture(scope="module", autouse=True)
def _limit_padding():
    """Pad to at most 1280 patches, which fits every input here. Padding dominates sampling time."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(posteriors, "PATCH_CAPACITY", min(posteriors.PATCH_CAPACITY, 1280))
        yield


@pytest.fixture(scope="module")
def nuts_posterior():
    return proportions_posterior(A, CONCEPTS, alpha=PRIOR, appearance=APPEARANCE)


def test_nuts_matches_enumeration(nuts_posterior):
    assert_matches_enumeration(nuts_posterior["posterior"]["pi"], atol=0.01)


def test_numpyro_mcmc_runs_on_uncentred_scores():
    mcmc = MCMC(NUTS(concept_proportions), num_warmup=300, num_samples=4000, progress_bar=False)

    def sample_pi(key):
        mcmc.run(key, A, alpha=PRIOR)
        return mcmc.get_samples()["pi"]

    assert_matches_enumeration(jax.jit(sample_pi)(jax.random.key(0)), atol=0.01)


def test_posterior_has_concept_coordinates(nuts_posterior):
    assert dict(nuts_posterior["posterior"]["pi"].sizes) == {"chain": 4, "draw": 1000, "concept": 3}
    assert list(az.summary(nuts_posterior).index) == [f"pi[{name}]" for name in CONCEPTS]


def test_log_likelihood_has_one_term_per_patch(nuts_posterior):
    pi = nuts_posterior["posterior"]["pi"].values[2, 7]
    assert_allclose(
        nuts_posterior["log_likelihood"]["x"][2, 7], logsumexp(A + np.log(pi), 1), atol=1e-3
    )
    assert az.loo(nuts_posterior, pointwise=True).pareto_k.sizes == {"patch": len(A)}


def plot_predictive(data):
    az.plot_ppc_dist(data)
    plt.close("all")


def test_posterior_predictive_matches_gaussian_confusion_matrix(nuts_posterior):
    confusion = np.diff(norm.cdf([-np.inf, -0.75, 0.75, np.inf], MEANS[:, None]))
    best = nuts_posterior["posterior_predictive"]["best_concept"].values
    assert_allclose(
        np.bincount(best.ravel()) / best.size, compute_exact_moments()[0] @ confusion, atol=0.02
    )
    assert_array_equal(nuts_posterior["observed_data"]["best_concept"], A.argmax(1))
    plot_predictive(nuts_posterior.isel(draw=slice(5), missing_dims="ignore"))


@pytest.mark.usefixtures("disable_eviction")
def test_different_patch_count_does_not_recompile(caplog):
    proportions_posterior(A, CONCEPTS, alpha=PRIOR)
    rng = np.random.default_rng(1)
    scores = 30 * np.eye(3)[rng.choice(3, 1200, p=[0.8, 0.2, 0])] - 300
    with jax.log_compiles():
        data = proportions_posterior(scores, CONCEPTS, alpha=PRIOR, seed=1)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text

    conjugate = dirichlet(PRIOR + np.sum(scores > -300, 0))  # each patch's concept is certain
    pi = data["posterior"]["pi"].values.reshape(-1, 3)
    assert_allclose(pi.mean(0), conjugate.mean(), atol=1e-3)
    assert_allclose(pi.std(0), np.sqrt(conjugate.var()), rtol=0.1)


def test_svi_with_an_optax_optimiser_is_close_to_enumeration():
    optimizer = optax.adam(optax.linear_schedule(0.05, 0, 600))
    data = proportions_posterior(
        A, CONCEPTS, method="svi", alpha=PRIOR, optimizer=optimizer, steps=600
    )
    assert list(data["posterior"]["concept"].values) == CONCEPTS
    assert_matches_enumeration(data["posterior"]["pi"], atol=0.03)
    assert data["svi"]["loss"].sizes == {"step": 600}
    assert data["log_likelihood"]["x"].shape == (1, 1000, len(A))


def test_simulation_based_calibration():
    simulate = Predictive(concept_proportions, num_samples=200)
    images = jax.device_get(
        jax.jit(partial(simulate, alpha=PRIOR, appearance=APPEARANCE, n_patches=20))(
            jax.random.key(0)
        )
    )
    ranks = []
    for seed, (expected_value, x) in enumerate(zip(images["pi"], images["x"], strict=True)):
        scores, sampler = -((x - MEANS) ** 2) / 2 - 300, Sampler(chains=1, warmup=100, draws=95)
        sites = sampler.run(bind(concept_proportions, scores, PRIOR), jax.random.key(seed)).sites
        pi = np.vstack([expected_value, np.asarray(sites["pi"])[0, ::5]])
        # Ranks of π alone would pass a sampler that ignored the data; the likelihood's do not.
        quantities = np.column_stack([pi, np.log(pi @ softmax(scores, 1).T).sum(1)])
        ranks.append(np.sum(quantities[1:] < quantities[0], 0))
    for rank in np.transpose(ranks):
        assert chisquare(np.bincount(rank // 4, minlength=5)).pvalue > 0.01


@pytest.fixture(scope="module")
def smns():
    rng = np.random.default_rng(0)
    return np.vstack([rng.dirichlet(a, int(100 * b)) for b, a in zip(BETA, ALPHA, strict=True)])


@pytest.fixture(scope="module")
def mixture_posteriors(smns):
    return {k: context_posterior(np.log(smns), k, CONCEPTS, chains=3) for k in (1, 2)}


def test_mixture_posterior_covers_true_parameters(mixture_posteriors):
    posterior = mixture_posteriors[2]["posterior"]
    assert posterior["alpha"].dims == ("chain", "draw", "component", "concept")
    order = np.argsort(posterior["beta"].values.mean((0, 1)))
    for name, expected_value in {"beta": BETA, "alpha": ALPHA}.items():
        low, high = np.quantile(posterior[name].values, [0.002, 0.998], (0, 1))[:, order]
        assert np.all(
            (expected_value / 4 < low)
            & (low < expected_value)
            & (expected_value < high)
            & (high < expected_value * 4)
        )


def test_pointwise_likelihood_matches_scipy(mixture_posteriors, smns):
    beta, alpha = (
        mixture_posteriors[2]["posterior"][name].values[1, 5] for name in ("beta", "alpha")
    )
    expected = logsumexp([dirichlet.logpdf(smns.T, a) for a in alpha], 0, beta[:, None])
    assert_allclose(mixture_posteriors[2]["log_likelihood"]["pi"].values[1, 5], expected, atol=1e-4)


def test_arviz_compare_selects_true_component_count(mixture_posteriors):
    table = az.compare({f"{k} components": data for k, data in mixture_posteriors.items()})
    assert table.index[0] == "2 components"
    assert table["weight"].iloc[0] > 0.9


def test_mixture_predictive_matches_observed_moments(mixture_posteriors, smns):
    assert_allclose(mixture_posteriors[2]["observed_data"]["pi"], smns, rtol=1e-5)
    replicates = mixture_posteriors[2]["posterior_predictive"]["pi"]
    assert replicates.dims == ("chain", "draw", "smn", "concept")
    rows = replicates.values.reshape(-1, 3)
    assert_allclose([rows.mean(0), rows.std(0)], [smns.mean(0), smns.std(0)], atol=0.02)
    plot_predictive(mixture_posteriors[2].isel(draw=slice(5), missing_dims="ignore"))


def test_image_weight_is_independent_of_subset_count(mixture_posteriors, smns):
    copies = 1 + np.arange(len(smns)) % 5
    names = np.array([f"{index:03}.jpg" for index in range(len(smns))])
    order = np.random.default_rng(0).permutation(copies.sum())
    rows, image_ids = np.log(smns).repeat(copies, 0)[order], names.repeat(copies)[order]
    data = context_posterior(rows, 1, CONCEPTS, photos=image_ids, method="svi", steps=500)
    terms, expected = (
        data["log_likelihood"]["pi"],
        mixture_posteriors[1]["log_likelihood"]["pi"].values,
    )
    assert terms["photo"].values.tolist() == names.tolist()
    assert_allclose(terms.values.mean((0, 1)), expected.mean((0, 1)), atol=0.1)
    assert terms.values.var((0, 1)).sum() == pytest.approx(expected.var((0, 1)).sum(), rel=0.3)


def group_means_program(x, y, n_groups):
    """Run a conjugate model with a static size argument and a likelihood scale of 0.5."""
    with numpyro.plate("group", n_groups):
        means = numpyro.sample("means", dist.Normal(0, 1))
    numpyro.deterministic("gap", means[1] - means[0])
    with numpyro.plate("row", len(y)), numpyro.handlers.scale(scale=0.5):
        numpyro.sample("x", dist.Normal(means[y], 1), obs=x)


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_program_posterior_has_all_arviz_groups(method, tmp_path):
    y = np.arange(40) // 20
    x, image_ids = np.random.default_rng(0).normal(2 * y), np.arange(40) // 2
    data = program_posterior(
        group_means_program, x, y, 2, method=method, coords={"group": ["a", "b"]}, photos=image_ids
    )
    means = data["posterior"]["means"]
    assert_allclose(means.sel(group="b").mean(), x[20:].sum() / 22, atol=0.03)
    assert_allclose(means.std(("chain", "draw")), 11**-0.5, rtol=0.1)
    assert_allclose(data["posterior"]["gap"], means[..., 1] - means[..., 0], atol=1e-5)
    expected = norm.logpdf(x, means.values[0, 3, y]).reshape(20, 2).mean(1)
    assert_allclose(data["log_likelihood"]["x"][0, 3], expected, atol=1e-4)
    assert az.loo(data, pointwise=True).pareto_k.sizes == {"photo": 20}
    assert_allclose(data["observed_data"]["x"], x, rtol=1e-6)
    replicates = data["posterior_predictive"]["x"].isel(row=slice(20, None)).values
    assert_allclose(
        [replicates.mean(), replicates.var()], [x[20:].sum() / 22, 1 + 1 / 11], atol=0.06
    )
    data.to_netcdf(tmp_path / "posterior.nc")


def test_svi_recovers_corpus_topics():
    rng = np.random.default_rng(0)
    topics = np.kron(np.eye(3), [0.5, 0.3, 0.2])
    alpha, y = np.array([[3, 0.5, 0.5], [0.5, 1, 2]]), np.arange(200) % 2
    counts = rng.multinomial(200, np.array([rng.dirichlet(a) for a in alpha[y]]) @ topics)
    program = partial(class_lda, n_classes=2, n_topics=3)
    data = program_posterior(
        program,
        counts,
        y,
        starts={"alpha": 1},
        method="svi",
        guide=AutoNormal,
        draws=20,
        particles=1,
    )
    posterior_means = {
        name: data["posterior"][name].values.mean((0, 1)) for name in ("topics", "alpha")
    }
    order = posterior_means["topics"].argmax(1).argsort()
    assert_allclose(posterior_means["topics"][order], topics, atol=0.04)
    assert_allclose(posterior_means["alpha"][:, order], alpha, rtol=0.3)
    replicates = data["posterior_predictive"]["counts"]
    assert (replicates.dims[2], np.unique(replicates.values.sum(-1))) == ("image", 200)
    assert np.corrcoef(replicates.values.mean((0, 1)).ravel(), counts.ravel())[0, 1] > 0.95


def test_non_finite_loss_raises():
    with pytest.raises(HolisticError, match="loss is not finite"):
        Sampler("svi", steps=4).run(
            bind(group_means_program, np.full(2, np.inf), np.arange(2), 2), jax.random.key(0)
        )


def test_short_chains_of_too_many_components_warn(smns):
    with pytest.warns(HolisticWarning) as records:
        context_posterior(np.log(smns), 3, CONCEPTS, chains=3, warmup=20, draws=20)
    assert any("not converged: R-hat is" in str(warning.message) for warning in records)


def generate_chains(*centres):
    rng = np.random.default_rng(0)
    alpha = np.array(centres)[:, None] * rng.lognormal(0, 0.1, (len(centres), 500, 2, 3))
    return {"beta": alpha.sum(-1) / alpha.sum((-1, -2))[..., None], "alpha": alpha}


def check_mixing(sites, divergences=0):
    diverging = np.arange(sites["beta"][..., 0].size).reshape(-1, 500) < divergences
    to_arviz(PosteriorDraws(sites, {"diverging": diverging}), {}, {}, {}, {}, {})


def test_alignment_resolves_label_switching():
    swapped = generate_chains(ALPHA, ALPHA[::-1])
    with pytest.warns(HolisticWarning, match="R-hat"):
        check_mixing(swapped)
    check_mixing(align_components(swapped, ALPHA))


def test_chains_in_different_modes_warn_even_when_aligned():
    with pytest.warns(HolisticWarning, match="R-hat"):
        check_mixing(align_components(generate_chains(ALPHA, ALPHA[:, ::-1]), ALPHA))


@given(order=st.permutations(range(5)), seed=st.integers(0, 1000))
def test_alignment_inverts_any_permutation(order, seed):
    rng = np.random.default_rng(seed)
    beta, alpha = rng.dirichlet(np.ones(5), (1, 1)), rng.lognormal(size=(1, 1, 5, 3))
    aligned = align_components(
        {"beta": beta[:, :, order], "alpha": alpha[:, :, order]}, alpha[0, 0]
    )
    assert_array_equal(aligned["beta"], beta)
    assert_array_equal(aligned["alpha"], alpha)


def test_one_drifting_chain_warns():
    sites = generate_chains(ALPHA)
    check_mixing(sites)
    sites["alpha"][:, 250:] *= 2
    with pytest.warns(HolisticWarning, match="R-hat"):
        check_mixing(sites)


def test_loss_decrease_within_noise_does_not_warn():
    jitter = 60 * (1 + np.cos(np.linspace(0, np.pi, 2000)))
    with warnings.catch_warnings(action="error"):
        check_svi_convergence(jitter + np.random.default_rng(0).normal(0, 90, 2000), 242)


def test_divergences_warn():
    with pytest.warns(HolisticWarning, match="3 NUTS transitions diverged"):
        check_mixing(generate_chains(ALPHA, ALPHA), divergences=3)


@pytest.mark.parametrize("losses", [np.linspace(500, 100, 400), np.full(400, np.nan)])
def test_unconverged_svi_warns(losses):
    with pytest.warns(HolisticWarning, match="SVI has not converged"):
        check_svi_convergence(losses)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (partial(proportions_posterior, A, CONCEPTS, method="gibbs"), "unknown method 'gibbs'"),
        (partial(proportions_posterior, A, CONCEPTS[:2]), r"\(rows, 2\).* not \(7, 3\)"),
        (partial(proportions_posterior, A[:0], CONCEPTS), r"not \(0, 3\)"),
        (partial(proportions_posterior, A * np.nan, CONCEPTS), r"\[0, 0\] is nan"),
        (partial(proportions_posterior, A, CONCEPTS, alpha=0), "positive and finite, not 0"),
        (partial(proportions_posterior, A, CONCEPTS, chains=0), "chains .* not 0"),
        (partial(proportions_posterior, A, CONCEPTS, draws=10.5), r"draws .* not 10\.5"),
        (partial(context_posterior, np.log([[0.5, 0.3, 0.2]]), 0, CONCEPTS), "n_components"),
        (
            partial(context_posterior, np.log([[0.5, 0.3, 0.2]]), 1, CONCEPTS, photos=[1, 2]),
            r"photos .*\(1,\), not \(2,\)",
        ),
        (partial(program_posterior, lambda: numpyro.sample("k", dist.Bernoulli(0.5))), "discrete"),
        (
            partial(
                program_posterior, group_means_program, MEANS, np.arange(3), 3, starts={"mean": 0}
            ),
            "starts names 'mean'; the latent sites are means",
        ),
        (partial(program_posterior, lambda: None), "no latent site"),
        (partial(context_posterior, [[0.5, 0.25, 0.25]], 1, CONCEPTS), r"row 0 .*0\.25"),
        (partial(context_posterior, [[0, -np.inf, -np.inf]], 1, CONCEPTS), "smoothed.*-inf"),
    ],
)
def test_invalid_input_raises_specific_error(function, message):
    with pytest.raises(HolisticError, match=message):
        function()

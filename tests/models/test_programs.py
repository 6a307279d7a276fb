"""Each program's density against the fast code and brute force, and its prior samples."""

import shutil
import subprocess
import sys
from functools import partial
from itertools import product

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import render_model
from numpyro.infer import Predictive
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import log_density
from scipy.special import logsumexp
from scipy.stats import dirichlet, gamma, lognorm, norm

from holistic_jax.errors import HolisticError
from holistic_jax.inference.dirichlet import (
    Dirichlets,
    dirichlet_log_density,
    fit_dirichlets,
    initialise_dirichlets,
)
from holistic_jax.inference.gaussian import (
    Gaussians,
    concept_log_densities,
    fit_gaussians,
    initialise_gaussians,
)
from holistic_jax.inference.semantic import (
    compute_proportions_log_likelihood,
    compute_single_concept_log_likelihood,
)
from holistic_jax.models import (
    class_lda,
    concept_proportions,
    context,
    patch_concepts,
    single_concept,
)

N, L = 4, 3
A = (2 * np.random.default_rng(0).standard_normal((N, L)) - 300).astype(np.float32)
ASSIGNMENTS = np.array(list(product(range(L), repeat=N)))
PI = np.array([0.5, 0.375, 0.125])
ALPHA = np.array([[12.0, 3.0, 1.5], [2.0, 4.0, 9.0]])
TOPICS = np.array([[0.7, 0.1, 0.2, 0], [0.1, 0.6, 0.3, 0], [0.2, 0.05, 0.75, 0]])
BETA = np.array([0.25, 0.75])
MIXTURE = Dirichlets(np.log(BETA), ALPHA)
SMNS = np.random.default_rng(0).dirichlet(np.full(L, 2), N)
APPEARANCE = Gaussians(
    np.log(np.tile(BETA, (L, 1))),
    np.array([[[-3.0, 10 * i], [3.0, 10 * i + 1]] for i in range(L)]),
    np.tile([[1.0, 0.25], [0.5, 1.0]], (L, 1, 1)),
)
SAMPLING_ARGUMENTS = {
    single_concept: {"appearance": APPEARANCE, "n_patches": N},
    patch_concepts: {"appearance": APPEARANCE, "n_patches": N},
    concept_proportions: {"appearance": APPEARANCE, "n_patches": N, "alpha": ALPHA[1]},
    class_lda: {"alpha": ALPHA, "topics": TOPICS, "n_words": N},
    context: {"mixture": MIXTURE, "n_smns": N},
}
fixed_lda = partial(class_lda, alpha=ALPHA, topics=TOPICS)


def compute_log_density(program, *data, **sites):
    return float(jax.jit(lambda data, sites: log_density(program, data, {}, sites)[0])(data, sites))


def marginalise_assignments(pi, scores):
    return logsumexp(np.sum(np.log(pi)[ASSIGNMENTS] + scores[np.arange(N), ASSIGNMENTS], 1))


def assert_densities_agree(program, fast, brute_force):
    assert_allclose([program, fast], brute_force, rtol=2e-7, atol=1e-4)


def sample_prior(program, count):
    predictive = partial(Predictive(program, num_samples=count), **SAMPLING_ARGUMENTS[program])
    return jax.device_get(jax.jit(predictive)(jax.random.key(0)))


def decode_concept(x):
    return np.rint(x[..., 1] / 10 - 0.05)


def test_single_concept_density():
    brute_force = logsumexp([A[:, w].astype(float).sum() - np.log(L) for w in range(L)])
    assert_densities_agree(
        compute_log_density(single_concept, A),
        jax.jit(compute_single_concept_log_likelihood)(A),
        brute_force,
    )


def test_patch_concepts_density():
    uniform = np.full(L, 1 / L)
    fast = jax.jit(compute_proportions_log_likelihood)(uniform, A)
    assert_densities_agree(
        compute_log_density(patch_concepts, A), fast, marginalise_assignments(uniform, A)
    )


def test_concept_proportions_density():
    prior = dirichlet.logpdf(PI, ALPHA[0])
    assert_densities_agree(
        compute_log_density(concept_proportions, A, ALPHA[0], pi=PI),
        prior + float(jax.jit(compute_proportions_log_likelihood)(PI, A)),
        prior + marginalise_assignments(PI, A),
    )


@pytest.mark.parametrize("y", [None, 1])
def test_class_lda_density(y):
    words = [0, 2, 1, 2]  # the last word is in no topic, and not in this image
    counts = np.bincount(words, minlength=4)
    classes = ALPHA if y is None else ALPHA[[y]]
    prior = logsumexp([dirichlet.logpdf(PI, alpha) - np.log(len(ALPHA)) for alpha in classes])
    with np.errstate(divide="ignore"):
        scores = np.log(TOPICS.T)
    assert_densities_agree(
        compute_log_density(partial(class_lda, alpha=ALPHA, topics=TOPICS), counts, y, pi=PI),
        prior + float(jax.jit(compute_proportions_log_likelihood)(PI, scores, counts)),
        prior + marginalise_assignments(PI, scores[words]),
    )


def test_context_density_with_and_without_priors():
    joint = np.log(BETA) + [[dirichlet.logpdf(smn, alpha) for alpha in ALPHA] for smn in SMNS]
    brute_force = logsumexp([joint[range(N), k].sum() for k in product(range(2), repeat=N)])
    fast = np.sum(np.asarray(dirichlet_log_density(MIXTURE, np.log(SMNS))))
    assert_densities_agree(
        compute_log_density(partial(context, mixture=MIXTURE), np.log(SMNS)), fast, brute_force
    )

    priors = dirichlet.logpdf(BETA, [1, 1]) + lognorm.logpdf(ALPHA, 2).sum()
    with_priors = compute_log_density(
        partial(context, n_components=2), np.log(SMNS), beta=BETA, alpha=ALPHA
    )
    assert with_priors == pytest.approx(brute_force + priors, abs=1e-4)


def marginalise_site(program, name, values, **sites):
    """Sum the generative program's density over these values of one site."""

    def compute_log_joint(value):
        return log_density(program, (), SAMPLING_ARGUMENTS[program], sites | {name: value})[0]

    return logsumexp(jax.jit(jax.vmap(compute_log_joint))(values))


@pytest.mark.parametrize("program", [single_concept, patch_concepts, concept_proportions])
def test_marginalising_concepts_matches_conditioned_program(program):
    x = np.array([[0, 4.0], [1, 5], [-2, 15], [0, 16]])
    log_weights, means, variances = APPEARANCE
    gaussians = norm.logpdf(x[:, None, None], means, np.sqrt(variances)).sum(-1)
    scores = concept_log_densities(APPEARANCE, x)
    assert_allclose(scores, logsumexp(log_weights + gaussians, -1), rtol=1e-5)

    values = np.arange(L) if program is single_concept else ASSIGNMENTS
    prior = [ALPHA[1]] if program is concept_proportions else []
    conditioned = compute_log_density(program, scores, *prior, pi=PI)
    assert marginalise_site(program, "w", values, pi=PI, x=x) == pytest.approx(
        conditioned, abs=1e-3
    )


def test_marginalising_topics_and_class_matches_conditioned_program():
    words = np.array([0, 2, 1, 2])
    counts = np.bincount(words, minlength=4)
    marginal = [
        marginalise_site(class_lda, "z", ASSIGNMENTS, y=y, pi=PI, word=words) for y in range(2)
    ]
    assert marginal[1] == pytest.approx(compute_log_density(fixed_lda, counts, 1, pi=PI), abs=1e-4)
    assert logsumexp(marginal) == pytest.approx(
        compute_log_density(fixed_lda, counts, pi=PI), abs=1e-4
    )


def test_marginalising_components_matches_conditioned_program():
    marginal = marginalise_site(context, "k", np.array(list(product(range(2), repeat=N))), pi=SMNS)
    assert marginal == pytest.approx(
        compute_log_density(partial(context, mixture=MIXTURE), np.log(SMNS)), abs=1e-4
    )


@pytest.mark.parametrize("y", [None, np.array([1, 0, 0, 1])])
def test_corpus_density_includes_topic_and_alpha_priors(y):
    rng = np.random.default_rng(0)
    words, masses, counts = (
        rng.gamma(2, 0.1, (L, 5)),
        rng.gamma(3, 0.1, (N, L)),
        rng.poisson(2, (N, 5)),
    )
    pi, topics = (part / part.sum(1, keepdims=True) for part in (masses, words))
    priors = np.transpose([dirichlet.logpdf(pi.T, alpha) - np.log(2) for alpha in ALPHA])

    def compute_sum_log_density(parts, n):
        """Return the log density of the sums, which has no parameter, with the Jacobian."""
        sums = parts.sum(1)
        return np.sum(gamma.logpdf(sums, n, scale=1 / n) - (parts.shape[1] - 1) * np.log(sums))

    expected = (
        np.sum(counts * np.log(pi @ topics))
        + np.sum(logsumexp(priors, 1) if y is None else priors[range(N), y])
        + dirichlet.logpdf(topics.T, np.full(5, 0.05)).sum()
        + lognorm.logpdf(ALPHA, 2).sum()
        + compute_sum_log_density(masses, counts.sum(1) + 1)
        + compute_sum_log_density(words, counts.sum() / L + 1)
    )
    program = partial(class_lda, n_classes=2, n_topics=L)
    actual = compute_log_density(
        program, counts, y, pi_masses=masses, topics_masses=words, alpha=ALPHA
    )
    assert actual == pytest.approx(expected, abs=1e-3)


def test_single_concept_samples_one_concept_per_image():
    sites = sample_prior(single_concept, 500)
    assert np.mean(decode_concept(sites["x"]) == sites["w"][:, None]) > 0.999
    assert_allclose(np.bincount(sites["w"]) / 500, 1 / L, atol=0.06)


def test_class_lda_samples_class_word_frequencies():
    sites = sample_prior(class_lda, 2000)
    for y, alpha in enumerate(ALPHA):
        words = sites["word"][sites["y"] == y].ravel()
        frequencies = np.bincount(words, minlength=4) / len(words)
        assert_allclose(frequencies, alpha / alpha.sum() @ TOPICS, atol=0.025)


def test_em_recovers_generating_gaussians():
    sites = sample_prior(patch_concepts, 8000)
    x, concept_weights = sites["x"].reshape(-1, 2), np.float32(sites["w"].ravel() == 0)
    assert concept_weights.mean() == pytest.approx(1 / L, abs=0.02)
    start = initialise_gaussians(jax.random.key(1), x, concept_weights, 2, 1e-3)
    fitted = jax.device_get(fit_gaussians(start, x, concept_weights, 1e-3, 30).params)
    order = np.argsort(fitted.means[:, 0])
    for actual, expected in zip(fitted, APPEARANCE, strict=True):
        assert_allclose(actual[order], expected[0], atol=0.12)


def test_gem_recovers_generating_dirichlets():
    log_smns = np.log(sample_prior(context, 1000)["pi"].reshape(-1, L))
    weights = np.ones(len(log_smns), np.float32)
    start = initialise_dirichlets(jax.random.key(1), log_smns, weights, 2)
    fitted = jax.device_get(fit_dirichlets(start, log_smns, weights, 50).params)
    order = np.argsort(fitted.log_weights)
    assert_allclose(np.exp(fitted.log_weights[order]), BETA, atol=0.02)
    assert_allclose(fitted.alpha[order], ALPHA, rtol=0.1)


@pytest.mark.parametrize(
    ("program", "parents", "plate"),
    [
        (single_concept, {"w": [], "x": ["w"]}, {"x"}),
        (patch_concepts, {"w": [], "x": ["w"]}, {"w", "x"}),
        (concept_proportions, {"pi": [], "w": ["pi"], "x": ["w"]}, {"w", "x"}),
        (class_lda, {"y": [], "pi": ["y"], "z": ["pi"], "word": ["z"]}, {"z", "word"}),
        (context, {"k": [], "pi": ["k"]}, {"k", "pi"}),
    ],
)
def test_model_graph_matches_paper_figure(program, parents, plate):
    relations = get_model_relations(partial(program, **SAMPLING_ARGUMENTS[program]))
    assert relations["sample_sample"] == parents
    assert [set(sites) for sites in relations["plate_sample"].values()] == [plate]


def test_render_model_draws_the_figure():
    pytest.importorskip("graphviz")
    graph = render_model(concept_proportions, model_kwargs=SAMPLING_ARGUMENTS[concept_proportions])
    assert "pi -> w" in graph.source
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    assert b"patches" in graph.pipe("svg")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (single_concept, "pass patch scores A"),
        (partial(single_concept, A[0]), r"not \(3,\)"),
        (partial(patch_concepts, A[None]), r"one image's scores.* not \(1, 4, 3\)"),
        (partial(concept_proportions, A * np.nan), r"\[0, 0\] is nan"),
        (partial(concept_proportions, A, -1.0), r"positive and finite, not -1\.0"),
        (partial(fixed_lda, topics=TOPICS[:2]), r"not \(2, 3\) and \(2, 4\)"),
        (partial(fixed_lda, alpha=-ALPHA), r"-12\.0 in alpha"),
        (partial(fixed_lda, np.ones(5)), r"shape \(4,\), not \(5,\)"),
        (partial(fixed_lda, np.array([1, 2, np.nan, 0])), "nan in counts"),
        (partial(fixed_lda, np.ones(4), 2), "2 in y, which must be from 0 to 1"),
        (
            partial(fixed_lda, np.ones((3, 4)), np.zeros(2)),
            r"one y for each image, not \(3, 4\) and \(2,\)",
        ),
        (partial(class_lda, np.ones((3, 4))), "pass topics, or counts and n_topics"),
        (partial(class_lda, topics=TOPICS), "pass alpha, or n_classes"),
        (context, "pass log_smns"),
        (partial(context, np.zeros((N, 5)), mixture=MIXTURE), r"not \(4, 5\)"),
        (partial(context, np.array([[0, -np.inf]])), "-inf in log_smns.* smooth"),
    ],
)
def test_invalid_input_raises_specific_error(function, message):
    with pytest.raises(HolisticError, match=message):
        function()


def test_imports_are_lazy_and_preserve_jax_config():
    script = """
import sys, jax
settings = dict(jax.config.values)
import holistic_jax, holistic_jax.inference.semantic
assert not {"numpyro", "arviz"} & set(sys.modules)
import holistic_jax.models
assert "arviz" not in sys.modules
assert settings.items() <= jax.config.values.items() and not jax.live_arrays()
"""
    subprocess.run([sys.executable, "-c", script], check=True)

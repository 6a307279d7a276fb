"""Posteriors as ArviZ data: any program's, an image's proportions, a class's Dirichlet mixture.

Shapes: N patches or SMNs, L concepts, K components.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp, softmax

from holistic_jax.errors import HolisticError, check_count
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.inference.dirichlet import fit_dirichlets, initialise_dirichlets
from holistic_jax.inference.gaussian import Gaussians, concept_log_densities
from holistic_jax.inference.semantic import centre_scores, check_alpha, validate_scores
from holistic_jax.models import arviz_data
from holistic_jax.models.concept_proportions import concept_proportions
from holistic_jax.models.context import context
from holistic_jax.models.sampling import Draws, Program, Sampler, bind

PATCH_CAPACITY = 5120  # images are padded to a multiple, so that one compilation serves them all
SIMULATED_PATCHES = 2**15  # over all concepts, for the posterior predictive of one image


def program_posterior(
    program: Program,
    /,
    *arguments: Any,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    photos: ArrayLike | Sequence[Any] | None = None,
    starts: Mapping[str, ArrayLike] | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Any:
    """Sample the posterior of any NumPyro program whose latent sites are continuous.

    Parameters
    ----------
    program : callable
        The NumPyro function.
    *arguments
        Its positional arguments.
    coords : mapping, default=None
        Labels by dimension name.
    dims : mapping, default=None
        Names of the leading axes by site name. By default, axes are named after their plates.
    photos : array-like of shape (N,), default=None
        The image ID of each observed row. The log likelihood then has one term per image.
    starts : mapping, default=None
        Initial values of some latent sites, by name.
    seed : int, default=0
        The random seed.
    **sampling
        Options of `sampling.Sampler`, such as `method`, `draws` and `chains`.

    Returns
    -------
    data : xarray.DataTree
        With ArviZ's groups.
    """
    sampler, model = Sampler(**sampling), bind(program, *arguments)
    trace, coords = model.trace_eagerly(), dict(coords or {})
    latent = [name for name, site in trace.items() if site.get("is_observed") is False]
    if not latent:
        raise HolisticError("the program has no latent site, so there is no posterior")
    if discrete := [name for name in latent if trace[name]["fn"].support.is_discrete]:
        raise HolisticError(f"latent site {discrete[0]!r} is discrete; observe or marginalise it")
    initial_values = {}
    for name, value in (starts or {}).items():
        if name not in latent:
            raise HolisticError(f"starts names {name!r}; the latent sites are {', '.join(latent)}")
        shape = sampler.chains, *np.shape(trace[name]["value"])
        initial_values[name] = np.broadcast_to(value, shape)
    image_indices = None
    if photos is not None:
        sites = arviz_data.select_observed_sites(trace).values()
        term_shape = max((site["fn"].log_prob(site["value"]).shape for site in sites), default=())
        coords["photo"], image_indices = arviz_data.encode_image_indices(photos, term_shape[:1])

    run_key, predictive_key = jax.random.split(jax.random.key(seed))
    run, observed = sampler.run(model, run_key, initial_values), arviz_data.get_observations(trace)
    observed_shapes = {name: value.shape for name, value in observed.items()}
    pointwise = arviz_data.log_likelihoods(model, run.sites, image_indices)
    predictive = arviz_data.replicates(model, run.sites, observed_shapes, predictive_key)
    dims = arviz_data.get_plate_dims(trace) | dict(dims or {})
    return arviz_data.to_arviz(run, pointwise, observed, predictive, coords, dims)


def proportions_posterior(
    A: Float[ArrayLike, "N L"],
    concepts: Sequence[str],
    *,
    program: Program = concept_proportions,
    alpha: Float[ArrayLike, "*#L"] = 1.0,
    appearance: Gaussians | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Any:
    """Sample the posterior of one image's concept proportions.

    Parameters
    ----------
    A : array-like of shape (N, L)
        Patch scores log p(x_n | concept i).
    concepts : sequence of str
        The L concept names, used as coordinates.
    program : callable, default=concept_proportions
        Called as `program(A, alpha)`, with each row's maximum subtracted and rows of zeros appended
        as padding. Its sites of shape (L,) get the concepts as coordinates, and its factors with a
        term per patch give the log likelihood.
    alpha : float or array-like of shape (L,), default=1.0
        The positive Dirichlet prior.
    appearance : Gaussians, default=None
        One mixture for each concept, from which to sample the posterior predictive.
    seed : int, default=0
        The random seed.
    **sampling
        Options of `sampling.Sampler`, such as `method`, `draws` and `chains`.

    Returns
    -------
    data : xarray.DataTree
        With ArviZ's groups. The default program's site is `pi`. The observed and predictive
        variable is `best_concept`, the highest-scoring concept of each patch.
    """
    sampler, scores = Sampler(**sampling), _validate_rows(A, concepts, "patch scores")
    check_alpha(alpha, len(concepts))
    if appearance is not None and np.shape(appearance.means)[:-2] != (len(concepts),):
        raise HolisticError(f"appearance must have a mixture for each of {len(concepts)} concepts")
    padded, _ = pad_rows(scores, -(-len(scores) // PATCH_CAPACITY) * PATCH_CAPACITY)
    model = bind(program, centre_scores(validate_scores(padded)[0]), np.asarray(alpha, np.float32))
    run = sampler.run(model, jax.random.key(seed))

    terms = [
        site[..., : len(scores)]
        for site in arviz_data.log_likelihoods(model, run.sites).values()
        if site.shape[2:] == (len(padded),)
    ]
    pointwise = {"x": sum(terms, np.nan_to_num(scores.max(1), neginf=0))} if terms else {}
    predictive = {}
    if appearance is not None and "pi" in run.sites:
        pi = run.sites["pi"]
        predictive["best_concept"] = _simulate_best_concepts(pi, appearance, len(scores), seed)
    dims = {
        name: ["concept"] for name, site in run.sites.items() if site.shape[2:] == (len(concepts),)
    }
    dims |= {"x": ["patch"], "best_concept": ["patch"]}
    observed, coords = {"best_concept": scores.argmax(1)}, {"concept": list(concepts)}
    return arviz_data.to_arviz(run, pointwise, observed, predictive, coords, dims)


def context_posterior(
    log_smns: Float[ArrayLike, "N L"],
    n_components: int,
    concepts: Sequence[str],
    *,
    photos: ArrayLike | Sequence[Any] | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Any:
    """Sample the posterior of one class's Dirichlet mixture.

    Each chain starts from a separate GEM fit, so that R-hat can reveal multiple modes.

    Parameters
    ----------
    log_smns : array-like of shape (N, L)
        Smoothed log SMNs.
    n_components : int
        Number of components, K.
    concepts : sequence of str
        The L concept names, used as coordinates.
    photos : array-like of shape (N,), default=None
        The image ID of each row, for SMNs of subsets. An image then counts once, in the posterior
        and in the log likelihood, by the mean of its rows' log densities.
    seed : int, default=0
        The random seed.
    **sampling
        Options of `sampling.Sampler`, such as `method`, `draws` and `chains`.

    Returns
    -------
    data : xarray.DataTree
        With ArviZ's groups and the sites `beta` and `alpha`. The log likelihood is each SMN's
        density on the simplex.
    """
    check_count("n_components", n_components, 1)
    sampler, rows = Sampler(**sampling), _validate_rows(log_smns, concepts, "log_smns")
    is_invalid = ~np.isfinite(rows).all(1) | (np.abs(logsumexp(rows, 1)) > 1e-3)
    if len(invalid := np.flatnonzero(is_invalid)):
        raise HolisticError(
            f"row {invalid[0]} is not the log of a smoothed SMN, positive and summing to 1: "
            f"{rows[invalid[0]].tolist()}"
        )
    coords: dict[str, Any] = {"concept": list(concepts)}
    image_indices, weights = None, np.ones(len(rows), np.float32)
    if photos is not None:
        coords["photo"], image_indices = arviz_data.encode_image_indices(photos, rows.shape[:1])
        weights /= np.bincount(image_indices)[image_indices]

    start_key, run_key, predictive_key = jax.random.split(jax.random.key(seed), 3)
    model = bind(context, rows, int(n_components), weights=weights)
    chain_keys = jax.random.split(start_key, sampler.chains)
    run = sampler.run(model, run_key, _fit_initial_values(chain_keys, rows, weights, n_components))
    pointwise = arviz_data.log_likelihoods(model, run.sites, image_indices)
    totals = pointwise["pi"].sum(-1)
    best_alpha = run.sites["alpha"][np.unravel_index(totals.argmax(), totals.shape)]
    simulator = bind(context, None, int(n_components), n_concepts=len(concepts), n_smns=len(rows))
    predictive = arviz_data.replicates(simulator, run.sites, {"pi": rows.shape}, predictive_key)
    run = run._replace(sites=align_components(run.sites, best_alpha))
    dims = {"beta": ["component"], "alpha": ["component", "concept"], "pi": ["smn", "concept"]}
    return arviz_data.to_arviz(run, pointwise, {"pi": np.exp(rows)}, predictive, coords, dims)


def align_components(sites: Draws, reference: Float[np.ndarray, "K L"]) -> Draws:
    """Undo label switching, by permuting each draw's components to match a reference.

    Parameters
    ----------
    sites : dict of arrays
        Draws of `beta`, of shape (chain, draw, K), and `alpha`, of shape (chain, draw, K, L).
    reference : ndarray of shape (K, L)
        The α to match, by squared distance between logs.

    Returns
    -------
    aligned : dict of arrays
        The permuted `beta` and `alpha`.
    """
    beta, alpha = np.array(sites["beta"]), np.array(sites["alpha"])
    for draw in np.ndindex(beta.shape[:2]):
        distance = np.sum((np.log(reference)[:, None] - np.log(alpha[draw])) ** 2, -1)
        _, order = linear_sum_assignment(distance)
        beta[draw], alpha[draw] = beta[draw][order], alpha[draw][order]
    return {"beta": beta, "alpha": alpha}


def _simulate_best_concepts(
    pi: Float[np.ndarray, "chain draw L"], appearance: Gaussians, n_patches: int, seed: int
) -> Int[np.ndarray, "chain draw N"]:
    """Sample the highest-scoring concept of each new patch, from a pool of simulated patches."""
    rng, n_concepts = np.random.default_rng(seed), pi.shape[-1]
    patches_per_concept = max(SIMULATED_PATCHES // n_concepts, 1)
    patches = []
    for log_weights, means, variances in zip(*map(np.asarray, appearance), strict=True):
        k = rng.choice(len(means), patches_per_concept, p=softmax(log_weights.astype(float)))
        patches.append(rng.normal(means[k], np.sqrt(variances[k])))
    scores = concept_log_densities(appearance, np.concatenate(patches, dtype=np.float32))
    best_concepts = (
        np.asarray(scores).argmax(1).reshape(n_concepts, patches_per_concept).astype(np.int16)
    )

    def simulate_image(pi: np.ndarray) -> np.ndarray:
        w = rng.choice(n_concepts, n_patches, p=pi / pi.sum())
        return np.asarray(best_concepts[w, rng.integers(patches_per_concept, size=n_patches)])

    return np.apply_along_axis(simulate_image, -1, pi.astype(float))


@partial(jax.jit, static_argnames="n_components")
def _fit_initial_values(
    keys: PRNGKeyArray,
    log_smns: Float[Array, "N L"],
    weights: Float[Array, " N"],
    n_components: int,
) -> Draws:
    """Fit `beta` and `alpha` by GEM, once for each key."""

    def fit_chain(key: PRNGKeyArray) -> Draws:
        start = initialise_dirichlets(key, log_smns, weights, n_components)
        mixture = fit_dirichlets(start, log_smns, weights, 100, 1e-4).params
        # An unused component must still start inside the simplex.
        beta = jax.nn.softmax(jnp.maximum(mixture.log_weights, -7))
        return {"beta": beta, "alpha": mixture.alpha}

    starts: Draws = jax.lax.map(fit_chain, keys)
    return starts


def _validate_rows(
    array: ArrayLike, concepts: Sequence[str], name: str
) -> Float[np.ndarray, "N L"]:
    rows = np.asarray(array, np.float32)
    if rows.ndim != 2 or not len(rows) or rows.shape[1] != len(concepts):
        expected = f"(rows, {len(concepts)}), a column for each concept"
        raise HolisticError(f"{name} must have shape {expected}, not {rows.shape}")
    return rows

"""Conversion of a program and its draws to ArviZ's groups, and convergence checks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
lazy import arviz as az

from holistic_jax.errors import HolisticError, warn
from holistic_jax.models.sampling import BoundProgram, Draws, PosteriorDraws, Trace

MAX_R_HAT = 1.01
SVI_TOLERANCE = 0.02  # the largest final decrease of a converged loss, per latent scalar
MAX_PREDICTIVE_SIZE = 2**20  # scalars in a posterior predictive; later draws are omitted


def log_likelihoods(
    model: BoundProgram, sites: Draws, photos: Int[np.ndarray, " N"] | None = None
) -> Draws:
    """Compute each draw's pointwise log likelihood, including the program's scale factors.

    Parameters
    ----------
    model : BoundProgram
        A program with its arguments, from `bind`.
    sites : dict of arrays
        Posterior draws by site name, each of shape (chain, draw, ...).
    photos : int ndarray of shape (N,), default=None
        Each row's image index, from 0. The terms of an image's rows are then summed, and sites
        without a leading axis of length N are omitted.

    Returns
    -------
    terms : dict of ndarray of shape (chain, draw, ...)
        One entry for each observed site and factor.
    """
    n_images = 0 if photos is None else int(photos.max()) + 1
    terms: Draws = jax.device_get(_compute_log_likelihoods(model, sites, photos, n_images))
    return terms


def replicates(
    model: BoundProgram, sites: Draws, shapes: Mapping[str, tuple[int, ...]], key: PRNGKeyArray
) -> Draws:
    """Sample the posterior predictive distribution.

    Parameters
    ----------
    model : BoundProgram
        A program with its arguments, from `bind`.
    sites : dict of arrays
        Posterior draws by site name, each of shape (chain, draw, ...).
    shapes : mapping
        The shape of the value to sample, by site name. A site that cannot be sampled is omitted.
    key : PRNG key
        The source of randomness.

    Returns
    -------
    values : dict of ndarray of shape (chain, draw, ...)
        From only the first draws of each chain if all would exceed `MAX_PREDICTIVE_SIZE` scalars.
    """
    chains, _ = next(iter(sites.values())).shape[:2]
    size = chains * sum(int(np.prod(shape)) for shape in shapes.values())
    max_draws = max(1, MAX_PREDICTIVE_SIZE // max(size, 1))
    sites = {name: site[:, :max_draws] for name, site in sites.items()}
    values: Draws = jax.device_get(_sample_replicates(model, sites, tuple(shapes.items()), key))
    return values


def select_observed_sites(trace: Trace) -> Trace:
    """Select the observed sites of a trace, including factors.

    Parameters
    ----------
    trace : dict
        One run, from `BoundProgram.trace` or `trace_eagerly`.

    Returns
    -------
    sites : dict
    """
    return {name: site for name, site in trace.items() if site.get("is_observed")}


def get_observations(trace: Trace) -> dict[str, np.ndarray]:
    """Return the values of the observed sites, excluding factors.

    Parameters
    ----------
    trace : dict
        One run, from `BoundProgram.trace` or `trace_eagerly`.

    Returns
    -------
    observations : dict of ndarray
        By site name.
    """
    return {
        name: np.asarray(site["value"])
        for name, site in select_observed_sites(trace).items()
        if site["fn"].event_shape != (0,)
    }


def get_plate_dims(trace: Trace) -> dict[str, list[str]]:
    """Name the leading axes of each site after its plates.

    Parameters
    ----------
    trace : dict
        One run, from `BoundProgram.trace` or `trace_eagerly`.

    Returns
    -------
    dims : dict of list of str
        Only for the sites whose shape begins with the sizes of their plates.
    """
    dims = {}
    for name, site in trace.items():
        plates = sorted(site.get("cond_indep_stack", ()), key=lambda plate: plate.dim)
        if np.shape(site["value"])[: len(plates)] == tuple(plate.size for plate in plates):
            dims[name] = [plate.name for plate in plates]
    return dims


def encode_image_indices(
    photos: ArrayLike | Sequence[Any], shape: tuple[int, ...]
) -> tuple[np.ndarray, Int[np.ndarray, " N"]]:
    """Encode each row's image ID as an index.

    Parameters
    ----------
    photos : array-like of shape (N,)
        Each row's image ID.
    shape : tuple of int
        The expected shape of `photos`. A mismatch raises `HolisticError`.

    Returns
    -------
    image_ids : ndarray
        The sorted unique IDs.
    image_indices : int ndarray of shape (N,)
        Each row's index into `image_ids`.
    """
    if np.shape(photos) != shape or not shape:
        raise HolisticError(f"photos must have the rows' shape {shape}, not {np.shape(photos)}")
    return np.unique(np.asarray(photos), return_inverse=True)


def to_arviz(
    run: PosteriorDraws,
    log_likelihood: Draws,
    observed: Mapping[str, np.ndarray],
    predictive: Draws,
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
) -> Any:
    """Assemble ArviZ's groups, and issue a `HolisticWarning` if the run has not converged.

    Parameters
    ----------
    run : PosteriorDraws
        The result of `Sampler.run`.
    log_likelihood : dict of arrays
        The result of `log_likelihoods`.
    observed : mapping
        Observed values by site name.
    predictive : dict of arrays
        The result of `replicates`.
    coords : mapping
        Labels by dimension name. If it has "photo", that is the first dimension of the log
        likelihood after chain and draw.
    dims : mapping
        Names of the leading axes of each site.

    Returns
    -------
    data : xarray.DataTree
        Empty groups are omitted. After SVI, the group `svi` holds the losses.
    """

    def build_dataset(
        values: Draws,
        dims: Mapping[str, Sequence[str]] = dims,
        sample_dims: Sequence[str] = ("chain", "draw"),
    ) -> Any:
        names = {
            name: _name_axes(name, dims.get(name, ()), site.ndim - len(sample_dims))
            for name, site in values.items()
        }
        arrays = jax.tree.map(np.array, values)
        return az.dict_to_dataset(arrays, coords=coords, dims=names, sample_dims=list(sample_dims))

    image_dims = {name: ["photo", *dims.get(name, ())[1:]] for name in log_likelihood}
    groups = {
        "posterior": build_dataset(run.sites),
        "log_likelihood": build_dataset(log_likelihood, image_dims if "photo" in coords else dims),
        "observed_data": build_dataset(dict(observed), sample_dims=()),
        "posterior_predictive": build_dataset(predictive),
        "sample_stats": build_dataset(run.stats),
    }
    data = az.from_dict({name: dataset for name, dataset in groups.items() if dataset})
    if run.losses is None:
        check_mcmc_convergence(data)
    else:
        data["svi"] = build_dataset({"loss": run.losses}, {"loss": ["step"]}, ())
        check_svi_convergence(run.losses, sum(site[0, 0].size for site in run.sites.values()))
    return data


def check_mcmc_convergence(data: Any) -> None:
    """Warn of divergent transitions, and of an R-hat above `MAX_R_HAT`.

    Parameters
    ----------
    data : xarray.DataTree
        With the groups `posterior` and `sample_stats`.
    """
    if divergences := int(data["sample_stats"]["diverging"].sum()):
        warn(f"{divergences} NUTS transitions diverged, so the draws may be biased")
    sites = {name: site.values for name, site in data["posterior"].data_vars.items()}
    if data["posterior"].sizes["chain"] == 1:  # treat its halves as two chains
        sites = {
            name: np.stack(np.split(site[0, len(site[0]) % 2 :], 2)) for name, site in sites.items()
        }
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant site has no R-hat
        r_hat = float(az.rhat(az.dict_to_dataset(sites)).max().to_dataarray().max())
    if r_hat > MAX_R_HAT:
        warn(
            f"the chains have not converged: R-hat is {r_hat:.3f}, above {MAX_R_HAT}; "
            "increase warmup and draws, or reduce a mixture's n_components"
        )


def check_svi_convergence(losses: Float[np.ndarray, " steps"], n_unknowns: int = 1) -> None:
    """Warn if the mean loss fell by more than its noise from the third quarter to the fourth.

    With minibatches, a decaying learning rate alone lowers the loss by about the standard deviation
    of one step, so a decrease of that size is ignored.

    Parameters
    ----------
    losses : ndarray of shape (steps,)
        The negative ELBO at each step.
    n_unknowns : int, default=1
        Number of scalars in a draw, which scales the tolerance.
    """
    _, second, third, last = np.array_split(losses, 4)
    decrease, noise = third.mean() - last.mean(), last.std() / np.sqrt(len(last))
    is_jitter = second.mean() - last.mean() < 2 * last.std()
    if not (is_jitter or decrease < max(1, SVI_TOLERANCE * n_unknowns, 3 * noise)):
        warn(
            f"SVI has not converged: the ELBO still increased by {decrease:.3g} near the end; "
            "increase steps (svi_steps for a context model)"
        )


def _name_axes(name: str, leading: Sequence[str], count: int) -> list[str]:
    """Name `count` axes, by `leading` and then by ArviZ's default pattern."""
    return [*leading[:count], *(f"{name}_dim_{axis}" for axis in range(len(leading), count))]


def _map_draws(
    function: Callable[[Draws, PRNGKeyArray], Draws], sites: Draws, key: PRNGKeyArray
) -> Draws:
    """Apply `function` to one draw at a time, so that memory is proportional to the result."""
    keys = jax.random.split(key, next(iter(sites.values())).shape[:2])
    results: Draws = jax.lax.map(partial(jax.lax.map, lambda draw: function(*draw)), (sites, keys))
    return results


@partial(jax.jit, static_argnames="n_images")
def _compute_log_likelihoods(
    model: BoundProgram, sites: Draws, image_indices: Array | None, n_images: int
) -> Draws:
    def compute_site_terms(site: dict[str, Any]) -> Array:
        terms: Array = site["fn"].log_prob(site["value"])
        return terms if site["scale"] is None else terms * site["scale"]

    def process_draw(values: Draws, key: PRNGKeyArray) -> Draws:
        observed = select_observed_sites(model.trace(values, key))
        terms = {name: compute_site_terms(site) for name, site in observed.items()}
        if image_indices is None:
            return terms
        return {
            name: jax.ops.segment_sum(rows, image_indices, n_images)
            for name, rows in terms.items()
            if rows.shape[:1] == image_indices.shape
        }

    return _map_draws(process_draw, sites, jax.random.key(0))


@partial(jax.jit, static_argnames="shapes")
def _sample_replicates(
    model: BoundProgram,
    sites: Draws,
    shapes: tuple[tuple[str, tuple[int, ...]], ...],
    key: PRNGKeyArray,
) -> Draws:
    def process_draw(values: Draws, key: PRNGKeyArray) -> Draws:
        trace_key, *keys = jax.random.split(key, 1 + len(shapes))
        trace, samples = model.trace(values, trace_key), {}
        for (name, shape), site_key in zip(shapes, keys, strict=True):
            distribution = trace[name]["fn"]
            with suppress(NotImplementedError):  # a distribution may have only a density
                batch_shape = shape[: len(shape) - distribution.event_dim]
                batch_shape = jnp.broadcast_shapes(distribution.batch_shape, batch_shape)
                samples[name] = distribution.expand(batch_shape).sample(site_key)
        return samples

    return _map_draws(process_draw, sites, key)

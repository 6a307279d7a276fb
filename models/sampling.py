"""NUTS and SVI for any NumPyro function, compiled once for each program, shape and sampler."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.initialization import init_to_feasible, init_to_median, init_to_uniform

from holistic_jax.errors import HolisticError, check_count

Program = Callable[..., Any]
Draws = dict[str, Any]  # arrays of shape (chain, draw, ...) by site name
Trace = dict[str, dict[str, Any]]

TARGET_ACCEPTANCE = 0.9  # small steps, because the density is steep near a zero proportion
SAMPLE_STATS = {
    "diverging": "diverging",
    "energy": "energy",
    "n_steps": "num_steps",
    "acceptance_rate": "accept_prob",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundProgram:
    """A program with its arguments, as a pytree whose only leaves are the array arguments.

    Attributes
    ----------
    arrays : dict of arrays
        The traced arguments, by their index among the flattened arguments.
    program : callable
        The NumPyro function.
    constants : tuple
        The static arguments, such as sizes, with None at each index of `arrays`.
    structure : PyTreeDef
        The tree structure of `(args, kwargs)`.
    """

    arrays: dict[int, Any]
    program: Program = field(metadata={"static": True})
    constants: tuple[Any, ...] = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})

    def __call__(self) -> Any:
        """Call the program with its arguments, and return its result."""
        leaves = [self.arrays.get(index, leaf) for index, leaf in enumerate(self.constants)]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        return self.program(*args, **kwargs)

    def trace(self, values: Mapping[str, Any], key: PRNGKeyArray) -> Trace:
        """Run the program once, and record every site.

        Parameters
        ----------
        values : mapping
            Values to substitute, by site name. The other latent sites are sampled.
        key : PRNG key
            The source of randomness.

        Returns
        -------
        trace : dict
            NumPyro's message for each site, by name.
        """
        substituted = handlers.substitute(handlers.seed(self, key), values)
        trace: Trace = handlers.trace(substituted).get_trace()
        return trace

    def trace_eagerly(self) -> Trace:
        """Run the program outside `jit`, so that it can check the values of its arguments.

        Returns
        -------
        trace : dict
            NumPyro's message for each site, by name, with the latent sites at feasible values.
        """
        feasible = handlers.substitute(handlers.seed(self, 0), substitute_fn=init_to_feasible)
        trace: Trace = handlers.trace(feasible).get_trace()
        return trace


def bind(program: Program, /, *args: Any, **kwargs: Any) -> BoundProgram:
    """Bind arguments to a program, like `functools.partial`, in a form that `jit` accepts.

    Parameters
    ----------
    program : callable
        Any NumPyro function.
    *args
        Its positional arguments. Arrays are traced; other leaves are static, and must be hashable.
    **kwargs
        Its keyword arguments, treated likewise.

    Returns
    -------
    model : BoundProgram
        The input of `Sampler.run` and of the functions of `arviz_data`.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | Array)}
    constants = tuple(None if i in arrays else leaf for i, leaf in enumerate(leaves))
    return BoundProgram(arrays, program, constants, structure)


class PosteriorDraws(NamedTuple):
    """The result of `Sampler.run`.

    Attributes
    ----------
    sites : dict of arrays of shape (chain, draw, ...)
        Draws of the latent and deterministic sites.
    stats : dict of arrays of shape (chain, draw)
        The NUTS diagnostics. Empty for SVI.
    losses : array of shape (steps,), default=None
        The negative ELBO at each SVI step. None for NUTS.
    """

    sites: Draws
    stats: Draws
    losses: Any = None


@dataclass(frozen=True)
class Sampler:
    """The options of NUTS or SVI.

    Parameters
    ----------
    method : {"nuts", "svi"}, default="nuts"
        The inference algorithm.
    draws : int, default=1000
        Draws per chain, at least 8. SVI gives one chain.
    chains : int, default=4
        Number of NUTS chains.
    warmup : int, default=300
        Adaptation steps of each NUTS chain.
    optimizer : optax.GradientTransformation, default=None
        The SVI optimiser. None uses Adam, with cosine decay from a learning rate of 0.05.
    steps : int, default=2000
        Number of SVI steps, at least 4.
    guide : callable, default=AutoMultivariateNormal
        The class of SVI's autoguide.
    particles : int, default=4
        Draws from the guide per SVI step.
    """

    method: Literal["nuts", "svi"] = "nuts"
    draws: int = 1000
    chains: int = 4
    warmup: int = 300
    optimizer: optax.GradientTransformation | None = None
    steps: int = 2000
    guide: Callable[..., Any] = AutoMultivariateNormal
    particles: int = 4

    def __post_init__(self) -> None:
        if self.method not in ("nuts", "svi"):
            raise HolisticError(f"unknown method {self.method!r}; choose nuts or svi")
        minima = {"draws": 8, "chains": 1, "warmup": 1, "steps": 4, "particles": 1}
        for name, minimum in minima.items():
            check_count(name, getattr(self, name), minimum)

    def run(
        self, model: BoundProgram, key: PRNGKeyArray, starts: Draws | None = None
    ) -> PosteriorDraws:
        """Sample from the posterior of a program.

        Parameters
        ----------
        model : BoundProgram
            A program with its arguments, from `bind`.
        key : PRNG key
            The source of randomness.
        starts : dict of arrays of shape (chains, ...), default=None
            Initial values of some latent sites. SVI uses the first chain's.

        Returns
        -------
        run : PosteriorDraws
            In host memory.

        Raises
        ------
        HolisticError
            If the final SVI loss is not finite.
        """
        run_method = _run_nuts if self.method == "nuts" else _run_svi
        run: PosteriorDraws = jax.device_get(run_method(self, model, key, starts or {}))
        if run.losses is not None and not np.isfinite(run.losses[-1]):
            raise HolisticError(
                "SVI's loss is not finite: check the program's densities on this data, "
                "or lower the optimizer's learning rate"
            )
        return run


def _initialise_site(values: Draws, fallback: Callable[..., Any], site: Any = None) -> Any:
    """Initialise a site from `values`, else its `infer={"start": ...}`, else by `fallback`."""
    if site is None:
        return partial(_initialise_site, values, fallback)
    start = values.get(site["name"], (site.get("infer") or {}).get("start"))
    return fallback(site) if start is None else jnp.full(site["fn"].shape(), start, float)


@partial(jax.jit, static_argnums=0)
def _run_nuts(
    sampler: Sampler, model: BoundProgram, key: PRNGKeyArray, starts: Draws
) -> PosteriorDraws:
    def run_chain(chain: tuple[PRNGKeyArray, Draws]) -> PosteriorDraws:
        key, start = chain
        strategy = partial(_initialise_site, start, init_to_uniform)
        kernel = NUTS(model, target_accept_prob=TARGET_ACCEPTANCE, init_strategy=strategy)
        mcmc = MCMC(
            kernel, num_warmup=sampler.warmup, num_samples=sampler.draws, progress_bar=False
        )
        mcmc.run(key, extra_fields=tuple(SAMPLE_STATS.values()))
        fields = mcmc.get_extra_fields()
        stats = {name: fields[source] for name, source in SAMPLE_STATS.items()}
        return PosteriorDraws(mcmc.get_samples(), stats)

    chains: PosteriorDraws = jax.lax.map(run_chain, (jax.random.split(key, sampler.chains), starts))
    return chains


@partial(jax.jit, static_argnums=0)
def _run_svi(
    sampler: Sampler, model: BoundProgram, key: PRNGKeyArray, starts: Draws
) -> PosteriorDraws:
    fit_key, draw_key = jax.random.split(key)
    start = {name: values[0] for name, values in starts.items()}
    guide = sampler.guide(model, init_loc_fn=partial(_initialise_site, start, init_to_median))
    schedule = optax.cosine_decay_schedule(0.05, sampler.steps)
    optimizer = sampler.optimizer or optax.adam(schedule, b2=0.99)
    svi = SVI(model, guide, optimizer, Trace_ELBO(num_particles=sampler.particles))
    fit = svi.run(fit_key, sampler.steps, progress_bar=False)

    def sample_sites(key: PRNGKeyArray) -> Draws:
        # A `numpyro.param` site has its fitted value in every draw.
        latent = handlers.substitute(handlers.seed(guide, key), fit.params)()
        return {
            name: jnp.asarray(site["value"])
            for name, site in model.trace(fit.params | latent, key).items()
            if name in latent or site["type"] in ("deterministic", "param")
        }

    sites = jax.lax.map(sample_sites, jax.random.split(draw_key, sampler.draws))
    return PosteriorDraws({name: site[None] for name, site in sites.items()}, {}, fit.losses)

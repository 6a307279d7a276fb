"""Fit any context density through its program, by SVI or NUTS. Importing this loads NumPyro.

Shapes: N rows, L concepts, C classes, M new rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.infer.autoguide import AutoNormal
lazy from scipy.special import log_softmax

from holistic_jax.context.layer import ContextConfig, ContextData, Density, Draws
from holistic_jax.data.labels import Label
from holistic_jax.errors import HolisticError
from holistic_jax.models.arviz_data import (
    get_observations,
    get_plate_dims,
    log_likelihoods,
    replicates,
    to_arviz,
)
from holistic_jax.models.conditioning import (
    SMN_SITE,
    check_finite,
    disable_validation,
    run_weighted_program,
)
from holistic_jax.models.sampling import BoundProgram, PosteriorDraws, Sampler, Trace, bind

BATCH_SIZE = 512  # rows in a step of SVI
# Above these row counts, fewer subsets per image are used: by SVI, and by NUTS and ArviZ.
MAX_BATCHED_ROWS, MAX_ROWS = 200_000, 12_000
MAX_NUTS_IMAGES = 50_000
MAX_DRAWN_VALUES = 2**26  # numbers in all the draws, or in their log likelihoods
MAX_PREDICTION_COST = 2**20  # averaged draws × numbers in a draw × subsets
MIN_AVERAGED_DRAWS, MAX_AVERAGED_DRAWS = 4, 64


@dataclass(frozen=True, eq=False)
class ContextPosterior:
    """Posterior draws of one region's context program."""

    config: ContextConfig
    data: ContextData
    run: PosteriorDraws

    @classmethod
    @disable_validation()
    def from_data(cls, config: ContextConfig, data: ContextData, method: Any) -> ContextPosterior:
        """Fit the program of `config` by `method`, "svi" or "nuts"."""
        if method == "nuts" and len(data.targets) > MAX_NUTS_IMAGES:
            raise HolisticError(f"NUTS takes at most {MAX_NUTS_IMAGES:,} examples; choose svi")
        batch_size = BATCH_SIZE if method == "svi" else None
        model, _ = _bind_program(config, data, batch_size, config.is_validated)
        check_finite(trace := model.trace_eagerly())
        size = sum(np.size(site["value"]) for site in trace.values() if not site.get("is_observed"))
        draws = int(np.clip(MAX_DRAWN_VALUES // size, 8, config.draws))
        sampler = Sampler(method, draws, 2, steps=config.svi_steps, guide=AutoNormal, particles=1)
        initial_values = {
            name: np.stack([np.asarray(value, np.float32)] * sampler.chains)
            for name, value in config.get_initial_values(data).items()
        }
        return cls(config, data, sampler.run(model, jax.random.key(data.seed), initial_values))

    @property
    def draws(self) -> Draws:
        """The draws of all chains, concatenated."""
        sites = self.run.sites.items()
        return {name: np.concatenate(site, dtype=np.float32) for name, site in sites}

    def build_mean_density(self) -> Density:
        """Average the density over draws, thinned to bound the cost of prediction."""
        cost = sum(site[0].size for site in self.draws.values()) * self.data.log_smns.shape[1]
        count = np.clip(MAX_PREDICTION_COST // cost, MIN_AVERAGED_DRAWS, MAX_AVERAGED_DRAWS)
        thinned = {name: site[:: -(-len(site) // count)] for name, site in self.draws.items()}
        density: Density = jax.device_get(self.config.build_density(thinned, self.data))
        return density

    def compute_log_densities(
        self, log_smns: Float[np.ndarray, "M L"]
    ) -> Float[np.ndarray, "draws M C"]:
        """Compute the log densities under each draw."""

        def score_draw(draw: Draws) -> Array:
            return self.config.build_density(draw, self.data).log_density(jnp.asarray(log_smns))

        single_draws = {name: site[:, None] for name, site in self.draws.items()}
        return np.asarray(jax.lax.map(score_draw, single_draws))

    @disable_validation()
    def to_arviz(self, concepts: Sequence[Label], classes: Sequence[Label]) -> Any:
        """Convert to ArviZ data, with one log likelihood per image: the mean over its subsets."""
        model, images = _bind_program(self.config, self.data, None, per_image=True)
        trace, step = model.trace_eagerly(), 1 + len(images) * self.config.draws // MAX_DRAWN_VALUES
        sites, stats = jax.tree.map(lambda site: site[:, ::step], (self.run.sites, self.run.stats))
        observations = get_observations(trace)  # a factor has none
        observed = {SMN_SITE: observations[SMN_SITE]} if SMN_SITE in observations else {}
        observed_shapes = {name: rows.shape for name, rows in observed.items()}
        shapes = {name: site.shape[2:] for name, site in sites.items()}
        dims, plates = {}, get_plate_dims(trace) | {SMN_SITE: ["smns"]}
        axes = ("class", list(classes)), ("concept", list(concepts))
        labels = {axis: names for axis, names in axes if _is_axis_free(axis, len(names), trace)}
        for name, shape in (shapes | observed_shapes).items():
            dims[name] = _name_axes(name, shape, plates.get(name, []), labels)
        return to_arviz(
            PosteriorDraws(sites, stats, self.run.losses),
            {SMN_SITE: log_likelihoods(model, sites, images)[SMN_SITE]},
            observed,
            replicates(model, sites, observed_shapes, jax.random.key(0)),
            labels | {"photo": np.unique(images)},
            dims,
        )


def _bind_program(
    config: ContextConfig, data: ContextData, batch_size: int | None, per_image: bool
) -> tuple[BoundProgram, np.ndarray]:
    """Bind the program to one row per subset and label of an image. Also return each row's image.

    An image's subsets are dependent, so with `per_image` they have a total weight of 1. The papers'
    fit gives each a weight of 1.
    """
    images, y = np.nonzero(data.targets)
    max_subsets = (MAX_BATCHED_ROWS if batch_size else MAX_ROWS) // len(y)
    subsets = data.log_smns[images, : max(1, max_subsets)]
    n_subsets = subsets.shape[1]
    # A program describes the SMNs themselves, so that all programs' densities can be compared.
    rows = log_softmax(np.concatenate(subsets) / data.softening, -1).astype(np.float32)
    images, y = images.repeat(n_subsets), y.repeat(n_subsets).astype(np.int32)
    weights = (data.included[images] / (n_subsets if per_image else 1)).astype(np.float32)
    program, n_classes = config.build_program(data), data.targets.shape[1]
    return bind(run_weighted_program, program, rows, y, weights, n_classes, batch_size), images


def _is_axis_free(axis: str, length: int, trace: Trace) -> bool:
    """Return whether the program uses the name `axis` for nothing but a plate of `length`."""
    site = trace.get(axis)
    return site is None or (site["type"] == "plate" and len(site["value"]) == length)


def _name_axes(
    site: str, shape: tuple[int, ...], plates: list[str], labels: dict[str, list[Label]]
) -> list[str]:
    """Name a site's axes. Outside plates, infer a first "class" and a last "concept" by length."""
    names = [*plates, *(f"{site}_dim_{axis}" for axis in range(len(plates), len(shape)))]
    for axis, name in (0, "class"), (len(shape) - 1, "concept"):
        is_unnamed = len(plates) <= axis < len(shape) and name not in plates
        if is_unnamed and name in labels and shape[axis] == len(labels[name]):
            names[axis] = name
    return names

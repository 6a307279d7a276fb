"""Fit Gaussian mixtures to samples of patches, on one device or sharded across several."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray
from msgspec import Meta

from holistic_jax.appearance.layer import WhiteningConfig
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.inference.compilation import compile_function
from holistic_jax.inference.em import EmResult
from holistic_jax.inference.gaussian import Gaussians, fit_gaussians, initialise_gaussians
from holistic_jax.parallel.processes import get_working_devices
from holistic_jax.parallel.threads import map_in_threads

TOLERANCE = 1e-3
AXIS = "rows"

Iterations = Annotated[int, Meta(ge=1, le=1000)]


class WeightedPoints(NamedTuple):
    """A mixture's training data: patches or, with `variances`, the Gaussians of images."""

    x: Float[Array | np.ndarray, "N D"]
    weights: Float[Array | np.ndarray, " N"]
    variances: Float[Array | np.ndarray, "N D"] | None = None


class MixtureConfig(WhiteningConfig, frozen=True):
    """An appearance layer that is built on Gaussian mixtures."""

    gaussians: Annotated[int, Meta(ge=1, le=4096)] = 128
    iterations: Iterations = 10

    def fit_mixtures(
        self, samples: Iterable[tuple[PRNGKeyArray, WeightedPoints]], is_small_job: bool = False
    ) -> Iterator[EmResult[Gaussians]]:
        """Fit a mixture to each sample. Set `is_small_job` if compilation dominates the time."""
        is_sharded = len(get_working_devices()) > 1
        fit_locally = _fit_mixture_unoptimised if is_small_job else fit_mixture
        fit: Any = fit_sharded_mixture if is_sharded else fit_locally

        def fit_sample(sample: tuple[PRNGKeyArray, WeightedPoints]) -> Any:
            key, rows = sample
            result = fit(key, rows, self.gaussians, self.variance_floor, self.iterations)
            return jax.device_get(result)

        if is_sharded:  # collectives must run in the same order on every device
            return map(fit_sample, samples)
        return map_in_threads(fit_sample, samples, max_workers=2)


def _fit_mixture(
    key: PRNGKeyArray, rows: WeightedPoints, n_components: int, floor: float, iterations: int
) -> EmResult[Gaussians]:
    start = initialise_gaussians(key, rows.x, rows.weights, n_components, floor)
    return _run_em(start, rows, floor, iterations)


_compile_fit = partial(compile_function, _fit_mixture, static_argnames="n_components")
fit_mixture, _fit_mixture_unoptimised = _compile_fit(), _compile_fit(optimization_level=0)


def fit_sharded_mixture(
    key: PRNGKeyArray, rows: WeightedPoints, n_components: int, floor: float, iterations: int
) -> EmResult[Gaussians]:
    """Fit like `fit_mixture`. Each device takes a shard of `rows`, and `psum` adds statistics."""
    start = jax.device_get(initialise_gaussians(key, rows.x, rows.weights, n_components, floor))
    mesh = Mesh(np.array(get_working_devices()), (AXIS,))

    def shard_rows(column: np.ndarray) -> Array:
        """Shard round-robin, so that the trailing padding is spread evenly."""
        padded, _ = pad_rows(column, len(column) + -len(column) % mesh.size)
        ordered = np.concatenate([padded[device :: mesh.size] for device in range(mesh.size)])
        sharding = NamedSharding(mesh, PartitionSpec(AXIS))
        return jax.make_array_from_callback(ordered.shape, sharding, ordered.__getitem__)

    shards = jax.tree.map(shard_rows, rows)
    fit: EmResult[Gaussians] = _run_sharded_em(mesh, start, shards, floor, iterations)
    return fit


@partial(jax.jit, static_argnums=0)
def _run_sharded_em(
    mesh: Mesh, start: Gaussians, rows: WeightedPoints, floor: float, iterations: int
) -> EmResult[Gaussians]:
    run_em, replicated = partial(_run_em, axis=AXIS), PartitionSpec()
    specs = replicated, PartitionSpec(AXIS), replicated, replicated
    run = jax.shard_map(run_em, mesh=mesh, in_specs=specs, out_specs=replicated, check_vma=False)
    return run(start, rows, floor, iterations)


def _run_em(
    start: Gaussians, rows: WeightedPoints, floor: float, iterations: int, axis: str | None = None
) -> EmResult[Gaussians]:
    fit: EmResult[Gaussians] = fit_gaussians(
        start, rows.x, rows.weights, floor, iterations, TOLERANCE, spread=rows.variances, axis=axis
    )
    return fit

"""Control of XLA compilation: its optimisation level, fusion, and the size of JAX's caches.

Compilation dominates the run time of a small job. Products and reductions call tuned libraries at
every optimisation level, so the level affects only the elementwise code between them.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from itertools import count
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array

from holistic_jax.inference.arrays import is_cpu_backend

Function = Callable[..., Any]

_CPU_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_parallel_codegen_split_count": 2,
}

MAX_MEMORY_MAPS = 30_000
CHECK_INTERVAL = 8  # compilations between checks; reading the maps takes milliseconds

_compilation_counter = count(1)


def compile_function(function: Function, optimization_level: int = 1, **options: Any) -> Function:
    """Apply `jax.jit`, with a lower LLVM optimisation level on a CPU.

    Parameters
    ----------
    function : callable
        The function to compile.
    optimization_level : int, default=1
        Level 1 compiles in under half the default's time, to loops about as fast. Level 0 compiles
        in a sixth of the time, to loops ten times slower, which suits small arrays.
    **options
        Passed to `jax.jit`.

    Returns
    -------
    compiled : callable
        It can be nested in `jit`, `vmap` and `grad`; the outermost `jit` then sets the level.
    """
    default_jit = jax.jit(function, **options)

    @cache
    def get_outermost_jit() -> Any:
        if not is_cpu_backend():
            return default_jit
        cpu_options = _CPU_COMPILER_OPTIONS | {"xla_backend_optimization_level": optimization_level}
        return jax.jit(function, compiler_options=cpu_options, **options)

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost `jit` takes compiler options.
        is_traced = get_opaque_trace_state() != _get_eager_trace_state()
        return (default_jit if is_traced else get_outermost_jit())(*args, **kwargs)

    return call_function


@jax.custom_jvp
def materialise_array(array: Array) -> Array:
    """Force XLA to store an array, instead of recomputing it in each fused consumer.

    The CPU backend fuses through `optimization_barrier`, but not through a loop whose condition
    that barrier hides. The loop never runs, and copies nothing.

    Parameters
    ----------
    array : array
        Of any shape.

    Returns
    -------
    array : array
        The same values.
    """
    false = jax.lax.optimization_barrier(False)
    return jax.lax.while_loop(lambda _: false, lambda a: a.at[(0,) * a.ndim].set(0), array)


materialise_array.defjvps(lambda tangent, *_: tangent)


@cache
def _get_eager_trace_state() -> object:
    """Return the trace state outside every JAX transformation."""
    with jax.core.eval_context():
        return get_opaque_trace_state()


def count_memory_maps() -> int:
    """Count the memory maps of this process.

    Returns
    -------
    map_count : int
        0 on a system without `/proc`.
    """
    with suppress(OSError):
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0


def evict_compiled_code(event: str, duration_secs: float, **_: object) -> None:
    """Clear JAX's caches if the process has more than `MAX_MEMORY_MAPS` memory maps.

    This is a `jax.monitoring` listener. JAX caches an executable for every input shape, each CPU
    executable takes memory maps, and XLA aborts at the kernel's limit (65,530 by default on Linux).

    Parameters
    ----------
    event : str
        Name of the monitoring event. Only compilations trigger a check.
    duration_secs : float
        Unused, like the other arguments that JAX passes.
    **_
        Event metadata.
    """
    if not event.endswith("backend_compile_duration"):
        return
    if next(_compilation_counter) % CHECK_INTERVAL == 0 and count_memory_maps() > MAX_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()

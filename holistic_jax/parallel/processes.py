"""Distributes the images of a job over several processes, with `jax.distributed`.

Every process runs the same program, reads its shard of the images, and receives every result.
Messages contain only numbers and text, never code.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import batched, chain
from typing import Any

import jax
import msgspec
import numpy as np
lazy from jax.experimental.multihost_utils import process_allgather

from holistic_jax.errors import HolisticError

IMAGES_PER_EXCHANGE = 64  # for each process, on average
HEARTBEAT_TIMEOUT_SECONDS = 30

_is_distributed: ContextVar[bool] = ContextVar("is_distributed", default=False)


@contextmanager
def distributed(
    coordinator: str, processes: int | None = None, process_id: int | None = None
) -> Iterator[int]:
    """Distribute the calls in the `with` block over several processes.

    Enter it before any JAX computation. Inside it, every process must make the same calls, and
    each receives the whole result.

    Parameters
    ----------
    coordinator : str
        The HOST:PORT of process 0, which listens only at that address.
    processes : int, default=None
        The number of processes. None reads it from Slurm.
    process_id : int, default=None
        The index of this process, from 0 to `processes` − 1. None reads it from Slurm.

    Yields
    ------
    int
        The index of this process.

    Raises
    ------
    HolisticError
        If `coordinator` is malformed, initialisation fails, or another process stops.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise HolisticError(f"coordinator must have the form HOST:PORT, not {coordinator!r}")
    # By default, JAX preallocates 75% of each GPU, and assigns only one GPU to a Slurm task.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if (tasks := os.environ.get("SLURM_NTASKS")) and tasks == os.getenv("SLURM_STEP_NUM_NODES"):
        processes = int(tasks) if processes is None else processes
        process_id = int(os.environ["SLURM_PROCID"]) if process_id is None else process_id
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            coordinator_bind_address=coordinator,
            cluster_detection_method="slurm" if None in (processes, process_id) else "deactivate",
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=10 * HEARTBEAT_TIMEOUT_SECONDS,
        )
    except (RuntimeError, TypeError, ValueError) as error:
        failure = f"cannot join {coordinator} as process {process_id} of {processes}"
        raise HolisticError(f"{failure}: {_summarise_error(error)}") from None
    try:
        with _is_distributed.set(True):
            _open_connections()
            yield jax.process_index()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(backend in str(error).lower() for backend in ("gloo", "nccl")):
            raise
        cause = _summarise_error(error)
        raise HolisticError(f"another process of this run stopped ({cause})") from None


def get_working_devices() -> list[Any]:
    """Return the devices of all processes inside `distributed`, and otherwise the local devices."""
    return jax.devices() if _is_distributed.get() else jax.local_devices()


def map_across_processes[Item, Result](
    process_shard: Callable[[Iterable[Item]], Iterable[Result]],
    items: Iterable[Item],
    get_name: Callable[[Item], str],
) -> Iterator[Result]:
    """Yield each item's result, in order. The hash of `get_name(item)` selects its process."""
    if not _is_distributed.get():
        yield from process_shard(items)
        return
    process_count, process_id = jax.process_count(), jax.process_index()
    # The final empty chunk detects a process that has more items.
    for chunk in chain(batched(items, IMAGES_PER_EXCHANGE * process_count), [[]]):
        hashes = [zlib.crc32(get_name(item).encode(errors="backslashreplace")) for item in chunk]
        owners = [name_hash % process_count for name_hash in hashes]
        shard = [item for item, owner in zip(chunk, owners, strict=True) if owner == process_id]
        messages = _gather_messages([hashes, list(map(_encode_value, process_shard(shard)))])
        if any(peer_hashes != hashes for peer_hashes, _ in messages):
            raise HolisticError("the processes list different images; pass the same paths to all")
        results = [iter(shard_results) for _, shard_results in messages]
        yield from (_decode_value(next(results[owner])) for owner in owners)


def _open_connections() -> None:
    """Exchange a first message with stdout redirected to stderr, because Gloo logs to stdout."""
    stdout_descriptor = os.dup(1)
    try:
        os.dup2(2, 1)
        _gather_messages(None)
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def _gather_messages(message: Any) -> list[Any]:
    """Send `message` to all processes, and return the message of each."""
    content = np.frombuffer(msgspec.msgpack.encode(message), np.uint8)
    lengths = process_allgather(np.int32(len(content)))
    size = 1 << max(16, int(lengths.max()).bit_length())  # powers of two limit recompilation
    rows = process_allgather(np.pad(content, (0, size - len(content))))
    return [msgspec.msgpack.decode(row[:n].data) for row, n in zip(rows, lengths, strict=True)]


def _encode_value(value: Any) -> Any:
    """Convert arrays and tuples to dictionaries that MessagePack can serialise."""
    if isinstance(value, np.ndarray | np.generic):
        return {"dtype": value.dtype.str, "shape": value.shape, "bytes": value.tobytes()}
    if isinstance(value, tuple):
        return {"type": _get_qualified_name(type(value)), "values": list(map(_encode_value, value))}
    return value


def _decode_value(value: Any) -> Any:
    match value:
        case {"dtype": dtype, "shape": shape, "bytes": content}:
            return np.frombuffer(content, dtype).reshape(shape)[()]
        case {"type": type_name, "values": values}:
            return tuple.__new__(_find_tuple_type(type_name), map(_decode_value, values))
    return value


@cache
def _find_tuple_type(name: str) -> Any:
    """Return the already defined tuple subclass called `name`, or `tuple`. Nothing is imported."""
    return next((cls for cls in tuple.__subclasses__() if _get_qualified_name(cls) == name), tuple)


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _summarise_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]

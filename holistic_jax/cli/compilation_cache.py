"""Enables JAX's persistent compilation cache. A cache failure only causes recompilation."""

import os
import re
from contextlib import suppress
from pathlib import Path

from holistic_jax.storage.outputs import get_cache_directory

DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_FAILURE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([^']*)'")


def enable_compilation_cache() -> None:
    """Set defaults for the environment variables that JAX reads when it is imported."""
    if (directory := get_cache_directory()).is_absolute():
        os.environ.setdefault(DIRECTORY_VARIABLE, str(directory / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def handle_cache_warning(message: str) -> bool:
    """Return whether `message` is JAX's warning of a cache failure.

    JAX never overwrites an unreadable entry, so delete the entries of the function that it names.
    """
    failure = _FAILURE.match(message)
    if failure and failure[1] == "reading" and (directory := os.environ.get(DIRECTORY_VARIABLE)):
        entry_name = re.compile(rf"{re.escape(failure[2])}-[0-9a-f]{{64}}-(cache|atime)")
        with suppress(OSError):
            for entry in Path(directory).iterdir():
                if entry_name.fullmatch(entry.name):
                    entry.unlink()
    return failure is not None

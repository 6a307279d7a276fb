"""Atomic file output: write to a temporary file in the target's directory, then rename it."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from holistic_jax.errors import HolisticError
from holistic_jax.storage.inputs import FilePath

_temporary_paths: set[Path] = set()  # of the active `write_atomically` blocks


def check_output(
    path: FilePath,
    description: str,
    is_replaceable: Callable[[Path], bool],
    inputs: Iterable[FilePath] = (),
) -> None:
    """Raise if `path` is unwritable, is one of `inputs`, or holds a file of another type.

    `is_replaceable` tests an existing file, and `description` names the expected type.
    """
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise HolisticError(f"{os.fspath(path)!r} is not a valid file name")
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir() or not os.path.basename(path):
            raise HolisticError(f"{path} is a directory; give a file name")
        with suppress(FileNotFoundError):
            target.stat()  # raises for an unusable name, for which exists() returns False
        if target.exists():
            if any(os.path.exists(other) and target.samefile(other) for other in inputs):
                raise HolisticError(f"{path} is one of the inputs; choose another name")
            if not target.is_file() or (target.stat().st_size and not is_replaceable(target)):
                raise HolisticError(
                    f"{path} exists and is not {description}; choose another name, or delete it"
                )
            if not os.access(target, os.W_OK):
                raise HolisticError(f"{path} cannot be written (it is read-only)")
        probe = _make_temporary_path(target)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise _make_write_error(path, error) from None


@contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    target = Path(os.path.realpath(path))
    _temporary_paths.add(temporary := _make_temporary_path(target))
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise _make_write_error(path, error) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
        _temporary_paths.discard(temporary)


def get_cache_directory() -> Path:
    """Return this package's directory in the user's cache. It may not exist."""
    user_cache = os.environ.get("XDG_CACHE_HOME", "")
    root = user_cache if os.path.isabs(user_cache) else os.path.expanduser("~/.cache")
    return Path(root, "holistic-jax")


def remove_temporary_files() -> None:
    """Clean up every active `write_atomically` block, before an exit that does not unwind."""
    for path in _temporary_paths.copy():
        with suppress(OSError):
            path.unlink()


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(f".holistic-{secrets.token_hex(6)}.part")


def _make_write_error(path: FilePath, error: OSError) -> HolisticError:
    is_missing = isinstance(error, FileNotFoundError)
    reason = "its directory does not exist" if is_missing else error.strerror
    return HolisticError(f"{path} cannot be written ({reason or error})")

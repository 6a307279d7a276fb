"""Opening of input files, with one error message for each cause of failure."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

from holistic_jax.errors import HolisticError

FilePath = str | os.PathLike[str]
MISSING_MESSAGE = "no such file or directory"


def describe_os_error(error: OSError) -> str:
    """Return the reason for a failed read, without the file name."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MISSING_MESSAGE
    return f"cannot be read ({error.strerror or error})"


def get_file_size(path: FilePath, max_bytes: float = math.inf) -> int:
    """Return the size of a regular, non-empty file. Pipes and devices raise unopened."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise HolisticError(describe_os_error(error)) from None
    except ValueError:
        raise HolisticError("not a valid file name") from None
    if stat.S_ISDIR(status.st_mode):
        raise HolisticError("a directory, not a file")
    if not stat.S_ISREG(status.st_mode):
        raise HolisticError("not a regular file")
    check_file_size(status.st_size, max_bytes)
    return status.st_size


def check_file_size(size: int, max_bytes: float) -> None:
    """Raise `HolisticError` if `size` is 0 or exceeds `max_bytes`."""
    if size == 0:
        raise HolisticError("the file is empty")
    if size > max_bytes:
        limit = f"the limit is {max_bytes / 2**20:,.0f}"
        raise HolisticError(f"too large: {size / 2**20:,.0f} MiB, {limit}")


@contextmanager
def open_input(path: FilePath, max_bytes: int) -> Iterator[BufferedReader]:
    """Open a file for reading. Error messages omit `path`, which the caller adds."""
    get_file_size(path, max_bytes)
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise HolisticError(describe_os_error(error)) from None

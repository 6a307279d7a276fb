"""Prints progress, warnings and skipped inputs to standard error."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from holistic_jax.cli.compilation_cache import handle_cache_warning
from holistic_jax.errors import HolisticWarning, InputReport
from holistic_jax.progress import show_progress

# Control characters, and the surrogates that represent bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Escape newlines and other characters that a terminal would interpret."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_message(message: str) -> None:
    """Print one escaped line to standard error."""
    print(escape_unprintable(message), file=sys.stderr)


def print_page_location(path: object) -> None:
    """Print the path of an HTML page that was written."""
    print_message(f"wrote {path}; open it in a browser")


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each distinct warning as one line, and at the end how many inputs were skipped."""
    printed_messages: set[str] = set()
    skipped_sources: set[str] = set()

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if (text := str(message)) in printed_messages or handle_cache_warning(text):
            return
        printed_messages.add(text)
        if isinstance(message, InputReport) and message.skipped:
            skipped_sources.add(message.source)
            print_message(text)
        else:
            print_message(f"warning: {text}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", HolisticWarning)
        # Pillow warns of invalid metadata, which decoding ignores.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        warnings.showwarning = show_warning
        try:
            yield
        finally:
            if count := len(skipped_sources):
                print_message(f"{count:,} input{'s' * (count > 1)} skipped")


@contextmanager
def show_terminal_progress() -> Iterator[None]:
    """Show progress bars on a terminal. Standard output to that terminal appears above them."""
    if not sys.stderr.isatty():
        yield
        return
    # On Windows a pipe and a console count as the same file.
    shares_terminal = sys.stdout.isatty() and os.path.sameopenfile(1, 2)
    with show_progress(), redirect_stdout(sys.stderr) if shares_terminal else nullcontext():
        yield

"""The `holistic` command. Each command imports its heavy modules only when it runs."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn
lazy from importlib.metadata import version

import PIL.Image
import typer

from holistic_jax.cli import classify, curation, demo, evaluate, explain, fit, info, papers, search
from holistic_jax.cli.compilation_cache import enable_compilation_cache
from holistic_jax.cli.interrupts import exit_on_interrupt
from holistic_jax.cli.messages import print_message, print_warnings, show_terminal_progress
from holistic_jax.cli.options import expand_option_groups
from holistic_jax.errors import HolisticError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
# In the order of `--help`.
_COMMANDS: list[Callable[..., None]] = [demo.run_demo, fit.run_fit, classify.run_classify]
_COMMANDS += [curation.run_sort, curation.run_audit, evaluate.run_evaluate, explain.run_explain]
_COMMANDS += [search.run_index, search.run_search, info.run_info]
_COMMANDS += [papers.run_compare, papers.run_reproduce]
for command in _COMMANDS:
    app.command(command.__name__.removeprefix("run_"))(expand_option_groups(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"holistic-jax {version('holistic-jax')}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Classify, annotate and search images with holistic context models.

    Start with 'holistic demo'. 'holistic COMMAND --help' describes each command.
    """


def run_command_line(arguments: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit status. Invalid input prints a one-line error.

    With `arguments=None`, Typer reads `sys.argv` itself, and expands wildcards on Windows.
    """
    argv = None if arguments is None and sys.argv[1:] else list(arguments or ["--help"])
    try:
        with print_warnings(), show_terminal_progress():
            status = app(argv, "holistic", standalone_mode=False)
            sys.stdout.flush()
    except typer.TyperException as error:
        print_message(f"error: {' '.join(error.format_message().split())} (see --help)")
        return error.exit_code
    except (HolisticError, OSError) as error:
        print_message(f"error: {error}")
        return 1
    return int(status or 0)


def main() -> NoReturn:
    """Apply the process-wide settings, run the command line and exit."""
    enable_compilation_cache()
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # the library reports invalid files
    PIL.Image.MAX_IMAGE_PIXELS = None  # the library enforces its own pixel limit
    # Imports and tracing allocate many long-lived objects, which the GC would rescan repeatedly.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with exit_on_interrupt():
        sys.exit(run_command_line())

"""Progress bars on standard error, shown only inside `show_progress`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

lazy from rich import progress
lazy from rich.console import Console

_active_display: ContextVar[progress.Progress | None] = ContextVar("active_display", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show a progress bar for each long-running step in the `with` block.

    Notes
    -----
    Bars are written to standard error, and are removed when their step ends. Standard output is
    not redirected. Outside this block, the library shows no bars of its own.
    """
    label = progress.TextColumn("{task.description}", markup=False)
    counters = progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    columns = label, progress.BarColumn(), *counters
    console = Console(stderr=True, soft_wrap=True)
    display = progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
    )
    with display, _active_display.set(display):
        yield


@contextmanager
def pause_progress() -> Iterator[None]:
    """Suspend the display, which would otherwise overwrite another library's progress bar."""
    if display := _active_display.get():
        display.stop()
    try:
        yield
    finally:
        if display:
            display.start()


def track_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items`, and advance a bar named `label` if `show_progress` is active."""
    if (display := _active_display.get()) is None:
        yield from items
        return
    task = display.add_task(label, total=total)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        display.remove_task(task)

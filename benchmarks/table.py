"""The rows that benchmarks yield, and their Markdown."""

from collections.abc import Iterable
from typing import NamedTuple

COLUMNS = "What", "Ours", "Peer", "Ratio", "Target"


class Row(NamedTuple):
    description: str
    ours: str
    peer: str = ""
    ratio: str = ""
    target: str = ""


def format_speedup(description: str, ours: float, peer: float, target: str = "") -> Row:
    return Row(
        description,
        _format_seconds(ours),
        _format_seconds(peer),
        f"{peer / ours:.2f}× as fast",
        target,
    )


def format_duration(description: str, ours: float, peer: float, target: str = "") -> Row:
    return Row(
        description,
        _format_seconds(ours),
        _format_seconds(peer),
        f"{ours / peer:.2f}× as long",
        target,
    )


def format_memory(
    description: str, ours: float, peer: float | None = None, target: str = ""
) -> Row:
    if peer is None:
        return Row(description, f"{ours:.2f} GiB", target=target)
    return Row(
        description, f"{ours:.2f} GiB", f"{peer:.2f} GiB", f"{ours / peer:.2f}× as much", target
    )


def format_score(
    description: str, ours: float, peer: float, target: str = "", digits: int = 3
) -> Row:
    """A quality, where more is better; the difference stands in for the ratio."""
    difference = f"{ours - peer:+.{digits}f}"
    return Row(description, f"{ours:.{digits}f}", f"{peer:.{digits}f}", difference, target)


def print_table(rows: Iterable[Row], columns: Iterable[str]) -> None:
    for index, row in enumerate(rows):
        if index == 0:
            _print_line(columns)
            _print_line(["---", "--:", "--:", "--:", "---"])
        _print_line(row)


def _print_line(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _format_seconds(seconds: float) -> str:
    if seconds < 0.1:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"

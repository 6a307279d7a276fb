"""Errors, warnings, reports about individual inputs, and argument validation."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real

lazy import numpy as np


class HolisticError(ValueError):
    """Raised for an invalid argument, or a file that cannot be used.

    Parameters
    ----------
    message : str
        One line that gives the cause and, where there is one, the remedy.
    """


class HolisticWarning(UserWarning):
    """Issued for a condition that does not prevent a result. The base class of `InputReport`.

    Parameters
    ----------
    message : str
        A description of the condition.
    """


class InputReport(HolisticWarning):
    """A warning about one file, row or class. `collect_reports` collects these in a list.

    Parameters
    ----------
    source : str
        The input: for example a path, a line of a label file, or "image 3" for an array.
    reason : str
        What is wrong with the input.
    skipped : bool, default=True
        True if the input was omitted, and False if it was used regardless.

    Attributes
    ----------
    source, reason : str
        As given.
    skipped : bool
        As given.
    """

    def __init__(self, source: str, reason: str, skipped: bool = True) -> None:
        super().__init__(source, reason, skipped)
        self.source, self.reason, self.skipped = source, reason, skipped

    def __str__(self) -> str:
        return f"{'skipped ' if self.skipped else ''}{self.source}: {self.reason}"


_active_reports: ContextVar[list[InputReport] | None] = ContextVar("active_reports", default=None)


def report_input(source: object, reason: str, *, skipped: bool = True) -> None:
    """Issue an `InputReport` warning, or append it to the enclosing `collect_reports` list."""
    report = InputReport(str(source), reason, skipped)
    if (reports := _active_reports.get()) is None:
        warnings.warn(report, stacklevel=2)
    else:
        reports.append(report)


def warn(message: str) -> None:
    """Issue a `HolisticWarning`."""
    warnings.warn(message, HolisticWarning, stacklevel=3)


@contextmanager
def collect_reports() -> Iterator[list[InputReport]]:
    """Collect each `InputReport` of the `with` block in a list, instead of issuing a warning.

    Yields
    ------
    list of InputReport
        Initially empty; reports are appended in order. If blocks are nested, only the innermost
        receives a report. Other warnings are still issued.
    """
    reports: list[InputReport] = []
    with _active_reports.set(reports):
        yield reports


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of a `HolisticError` from the block with `source`, such as a path."""
    try:
        yield
    except HolisticError as error:
        raise type(error)(f"{source}: {error}") from None


def check_count(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    """Raise `HolisticError` unless the argument `name` is an integer in [minimum, maximum]."""
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        is_bounded = maximum < math.inf
        bounds = f"from {minimum} to {maximum:,}" if is_bounded else f"of at least {minimum}"
        raise HolisticError(f"{name} must be an integer {bounds}, not {value!r}")


def check_positive(name: str, value: object) -> None:
    """Raise `HolisticError` unless the argument `name` is a finite number above 0."""
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise HolisticError(f"{name} must be a finite number above 0, not {value!r}")


def resolve_seed(random_state: object) -> int:
    """Return `random_state` as an integer seed. For None or a NumPy generator, draw one."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator | None):
        return int(np.random.default_rng(random_state).integers(2**31))
    if not isinstance(random_state, int | np.integer) or not 0 <= random_state < 2**32:
        raise HolisticError(f"the seed must be an integer from 0 to 2³² − 1, not {random_state}")
    return int(random_state)


def format_truncated(items: Iterable[object], max_count: int = 10) -> str:
    """Join the first `max_count` items for a message, as in "a, b and 3 more"."""
    texts = list(map(str, items))
    excess = len(texts) - max_count
    return ", ".join(texts[:max_count]) + f" and {excess:,} more" * (excess > 0)

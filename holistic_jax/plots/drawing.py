"""Helpers that all plots share: figures, colours, labels, bars and thumbnails."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from holistic_jax.errors import HolisticError, report_input
from holistic_jax.features.patches import AreaSize
from holistic_jax.images.reading import ImageSource, get_source_name, read_image

# The Okabe-Ito palette, which is colour-blind safe.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
COLOURS = (BLUE, ORANGE, GREEN, RED, "#cc79a7", "#56b4e9", "#000000")
GREY = "#666666"

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for user-supplied text
MAX_LABEL_LENGTH = 26
THUMBNAIL_SIZE = AreaSize(280, enlarge=False)
MAX_IMAGE_ROWS = 40


class NotebookFigure(Figure):
    """A figure that a notebook can display without pyplot."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def create_figure(width: float, height: float) -> Figure:
    """Create a figure of this size in inches that is not registered with pyplot."""
    return NotebookFigure(figsize=(width, height), layout="constrained")


def format_label(label: object, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Format a label on one line. Elide the middle of a long one, as suffixes often differ."""
    text = "".join(character if character.isprintable() else " " for character in str(label))
    tail = max_length // 3
    return text if len(text) <= max_length else f"{text[: max_length - tail - 1]}…{text[-tail:]}"


def format_probability(p: float) -> str:
    """Format with two decimals, or three below 0.01."""
    return "<0.001" if p < 0.001 else f"{p:.{2 if p >= 0.01 else 3}f}"


def find_top_indices(values: Float[np.ndarray, " n"], count: int) -> list[int]:
    """Return the indices of the `count` largest values, in descending order of value."""
    return list(map(int, np.argsort(-values, kind="stable")[:count]))


def check_item_count(count: int, max_count: int, noun: str) -> None:
    """Raise `HolisticError` unless `count` is from 1 to `max_count`."""
    if not 1 <= count <= max_count:
        raise HolisticError(f"this plot takes 1 to {max_count} {noun}, not {count}")


def label_rows(axes: Axes, labels: Sequence[object], max_length: int = MAX_LABEL_LENGTH) -> None:
    """Set one y tick per label, from top to bottom."""
    texts = [format_label(label, max_length) for label in labels]
    axes.set_yticks(range(len(texts)), texts, **LITERAL_TEXT)
    axes.set_ylim(len(texts) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def draw_bars(
    axes: Axes, labels: Sequence[object], values: np.ndarray, colour: str, max_value: float
) -> None:
    """Draw horizontal bars of probabilities, each annotated with its value."""
    bars = axes.barh(range(len(labels)), values, height=0.75, color=colour)
    axes.bar_label(bars, fmt=format_probability, padding=2, fontsize=8, color=GREY)
    label_rows(axes, labels)
    axes.set(xlim=(0, 1.2 * max_value), xticks=[])
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_image(axes: Axes, image: ImageSource, index: int = 0) -> None:
    """Draw a thumbnail. Report an unreadable image, by `index` if unnamed, and leave its frame."""
    axes.set(xticks=[], yticks=[])
    try:
        axes.imshow(read_image(image, THUMBNAIL_SIZE))
    except HolisticError as error:
        report_input(get_source_name(image, index), str(error))
        axes.text(0.5, 0.5, "unreadable", ha="center", va="center", color=GREY)

"""Plots of evaluation results: confusions, calibration, curves, comparisons and search hits."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError
from holistic_jax.images.reading import ImageSource
from holistic_jax.plots.drawing import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    LITERAL_TEXT,
    MAX_IMAGE_ROWS,
    RED,
    check_item_count,
    create_figure,
    draw_image,
    find_top_indices,
    format_label,
    label_rows,
)

Curves = Mapping[str, tuple[ArrayLike, ArrayLike]]

MAX_CONFUSION_CLASSES = 25
MAX_CURVES = 21
MAX_METHODS = 100
MAX_NAME_LENGTH = 36
BIN_COUNT = 15
MAX_HITS = 12
CELL_SIZE = 1.45  # inches per image of a search


def plot_confusions(matrix: ArrayLike, classes: Sequence[object]) -> Figure:
    """Plot a confusion matrix as percentages of each true class.

    With more than 25 classes, only the 25 in the most frequent confusions are drawn.

    Parameters
    ----------
    matrix : array-like of shape (n_classes, n_classes)
        Counts, with true classes as rows and predicted classes as columns.
    classes : sequence of length n_classes
        The class labels.

    Returns
    -------
    matplotlib.figure.Figure
    """
    counts = np.asarray(matrix, float)
    if counts.shape != (len(classes), len(classes)) or not counts.size:
        raise HolisticError(
            f"matrix has shape {counts.shape}, but there are {len(classes)} classes"
        )
    errors = counts - np.diag(counts.diagonal())
    max_errors = np.maximum(errors, errors.T).max(1)  # equal for the two classes of a confusion
    indices = np.sort(find_top_indices(max_errors, MAX_CONFUSION_CLASSES))
    with np.errstate(invalid="ignore"):  # a class with no test image is left blank
        percent = (100 * counts / counts.sum(1, keepdims=True))[np.ix_(indices, indices)]

    names = [format_label(classes[int(index)]) for index in indices]
    side = 1.6 + 0.075 * max(map(len, names)) + 0.29 * len(indices)
    figure = create_figure(side, side)
    axes = figure.subplots()
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100)
    for row, column in np.argwhere(percent > 0.5).tolist():
        value = percent[row, column]
        colour = "white" if value > 55 else "black"
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", size=8, color=colour)
    label_rows(axes, names)
    axes.set_xticks(range(len(indices)), names, rotation=90, **LITERAL_TEXT)
    axes.tick_params(length=0, labelsize=9)
    axes.set(xlabel="predicted (% of the row)", ylabel="true")
    if len(indices) < len(classes):
        axes.set_title(f"The {len(indices)} most confused of {len(classes)} classes", fontsize=10)
    return figure


def plot_calibration(confidence: ArrayLike, correct: ArrayLike) -> Figure:
    """Plot a reliability diagram with 15 equal-width bins, above a histogram of the bin sizes.

    Parameters
    ----------
    confidence : array-like of shape (n_samples,)
        The probability of each predicted class, from 0 to 1.
    correct : array-like of bool of shape (n_samples,)
        Whether each prediction is correct.

    Returns
    -------
    matplotlib.figure.Figure
    """
    confidence, correct = _validate_pair("confidence and correct", confidence, correct)
    if not (len(confidence) and np.all((confidence >= 0) & (confidence <= 1 + 1e-6))):
        raise HolisticError("confidence must be a non-empty array of probabilities from 0 to 1")
    bins = np.digitize(confidence, np.linspace(0, 1, BIN_COUNT + 1)[1:-1], right=True)
    sizes = np.bincount(bins)
    nonempty = np.flatnonzero(sizes)
    x = np.bincount(bins, confidence)[nonempty] / sizes[nonempty]
    y = np.bincount(bins, correct)[nonempty] / sizes[nonempty]

    figure = create_figure(4.6, 5)
    curve, histogram = figure.subplots(2, 1, sharex=True, height_ratios=[4, 1])
    curve.plot(x, y, "o-", color=BLUE, label="measured", clip_on=False)
    curve.plot([0, 1], [0, 1], ":", color=GREY, label="calibrated")
    curve.set(xlim=(0, 1), ylim=(0, 1), ylabel="accuracy")
    curve.legend(frameon=False)
    histogram.bar((nonempty + 0.5) / BIN_COUNT, sizes[nonempty], width=0.9 / BIN_COUNT, color=GREY)
    histogram.set(xlabel="probability of the top class", ylabel="images")
    for axes in (curve, histogram):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_precision_recall(curves: Curves, chance: float | None = None) -> Figure:
    """Plot precision-recall curves.

    Parameters
    ----------
    curves : mapping of str to (recall, precision)
        From 1 to 21 named curves, each a pair of array-likes of shape (n_points,).
    chance : float, default=None
        The precision of a random ranking, drawn as a dotted line.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, axes = _plot_curves(curves, "recall", "precision")
    if chance is not None:
        axes.axhline(chance, color=GREY, linestyle=":")
        axes.text(0.01, chance + 0.01, "chance", color=GREY, fontsize=9)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    return figure


def plot_sweep(series: Curves, xlabel: str, ylabel: str) -> Figure:
    """Plot a result against a parameter, with one line per series (HCM Fig. 10).

    The x axis is logarithmic if all x are positive and span a factor of at least 8.

    Parameters
    ----------
    series : mapping of str to (x, y)
        From 1 to 21 named series, each a pair of array-likes of shape (n_points,).
    xlabel, ylabel : str
        The axis labels.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, axes = _plot_curves(series, xlabel, ylabel, marker="o", markersize=4)
    x = np.unique(np.concatenate([np.asarray(x, float) for x, _ in series.values()]))
    if len(x) and 0 < 8 * x[0] <= x[-1]:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    elif np.all(x == x.round()):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_comparison(scores: Mapping[str, Sequence[float]], xlabel: str = "accuracy") -> Figure:
    """Plot each method's mean score as a bar, in descending order, and each split's as a dot.

    Parameters
    ----------
    scores : mapping of str to sequence of float
        From 1 to 100 methods, each with one score per split. A method may have no scores.
    xlabel : str, default="accuracy"
        The name of the score.

    Returns
    -------
    matplotlib.figure.Figure
    """
    check_item_count(len(scores), MAX_METHODS, "methods")
    names, splits = list(scores), [np.ravel(values).astype(float) for values in scores.values()]
    means = np.array([values.mean() if len(values) else np.nan for values in splits])
    order = find_top_indices(means, len(means))

    figure = create_figure(7, 0.8 + 0.3 * len(names))
    axes = figure.subplots()
    axes.barh(range(len(order)), means[order], height=0.7, color=BLUE, alpha=0.45)
    for row, index in enumerate(order):
        axes.plot(splits[index], np.full_like(splits[index], row), ".", color=BLUE)
        mean = "none" if np.isnan(means[index]) else f"{means[index]:#.3g}"
        axes.text(1.01, row, mean, va="center", transform=axes.get_yaxis_transform())
    label_rows(axes, [names[index] for index in order], MAX_NAME_LENGTH)
    axes.set_xlabel(xlabel, **LITERAL_TEXT)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_hits(
    queries: Iterable[ImageSource | None],
    hits: Iterable[Iterable[ImageSource]],
    relevant: Iterable[Iterable[bool]] | None = None,
    titles: Iterable[object] | None = None,
) -> Figure:
    """Plot one row per query: its image, then its first 12 hits (HCM Fig. 13, QBCE Figs. 8, 9).

    Parameters
    ----------
    queries : iterable of image or None, of length n_queries
        From 1 to 40 query images. None stands for a query by text or by concept.
    hits : iterable of n_queries iterables of images
        Each query's results, best first. An unreadable image is reported and leaves an empty frame.
    relevant : iterable of n_queries iterables of bool, default=None
        Whether each hit is relevant, drawn as a green or red frame. None draws plain frames.
    titles : iterable of length n_queries, default=None
        A title for each row.

    Returns
    -------
    matplotlib.figure.Figure
    """
    queries = to_image_list(queries)  # type: ignore[arg-type]  # None passes through
    check_item_count(len(queries), MAX_IMAGE_ROWS, "queries")
    hit_lists = [to_image_list(row) for row in hits]
    relevance = None if relevant is None else [list(row) for row in relevant]
    titles = [""] * len(queries) if titles is None else list(titles)
    if not len(queries) == len(hit_lists) == len(titles):
        raise HolisticError(f"hits and titles must have one entry per query ({len(queries)})")
    if relevance is not None and list(map(len, relevance)) != list(map(len, hit_lists)):
        raise HolisticError("relevant must have one entry for each hit of each query")

    first_hit_column = int(any(query is not None for query in queries))
    columns = max(1, first_hit_column + min(MAX_HITS, max(map(len, hit_lists))))
    figure = create_figure(CELL_SIZE * columns, (CELL_SIZE + 0.3) * len(queries))
    for row, subfigure in enumerate(figure.subfigures(len(queries), 1, squeeze=False).flat):
        title = format_label(titles[row], 14 * columns)
        subfigure.suptitle(title, x=0.005, ha="left", fontsize=10, **LITERAL_TEXT)
        cells = [] if queries[row] is None else [(0, queries[row], "query", BLUE)]
        for rank, hit in enumerate(hit_lists[row][:MAX_HITS]):
            mark, colour = "", "black"
            if relevance is not None:
                mark, colour = (" ✓", GREEN) if relevance[row][rank] else (" ✗", RED)
            cells.append((first_hit_column + rank, hit, f"{rank + 1}{mark}", colour))
        panels = subfigure.subplots(1, columns, squeeze=False)[0]
        for axes in panels:
            axes.set_axis_off()
        for column, image, caption, colour in cells:
            axes = panels[column]
            axes.set_axis_on()
            axes.set_anchor("N")  # directly below the title
            draw_image(axes, image, column)
            axes.set_xlabel(caption, color=colour, fontsize=9, labelpad=2)
            axes.spines[:].set(color=colour, linewidth=0.5 if colour == "black" else 2.5)
    return figure


def _plot_curves(curves: Curves, xlabel: str, ylabel: str, **style: Any) -> tuple[Figure, Axes]:
    check_item_count(len(curves), MAX_CURVES, "curves")
    names = [format_label(name, MAX_NAME_LENGTH) for name in curves]
    figure = create_figure(5.6 + 0.075 * max(map(len, names)), max(3.8, 0.23 * len(names)))
    axes = figure.subplots()
    line_styles = product(("-", "--", "-."), COLOURS)
    for (name, (x, y)), (dashes, colour) in zip(curves.items(), line_styles, strict=False):
        axes.plot(*_validate_pair(f"the curve {name!r}", x, y), dashes, color=colour, **style)
    legend = figure.legend(axes.lines, names, loc="outside right upper", frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT)
    axes.set_xlabel(xlabel, **LITERAL_TEXT)
    axes.set_ylabel(ylabel, **LITERAL_TEXT)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _validate_pair(name: str, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(x, float), np.asarray(y, float)
    if x.ndim != 1 or x.shape != y.shape:
        raise HolisticError(f"{name} must be 1-D and of equal length; got {x.shape}, {y.shape}")
    return x, y

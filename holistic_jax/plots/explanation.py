"""Plots that explain a prediction: an image's SMN and CMN (HCM Fig. 12), and its concept maps.

Shapes: N patches, L concepts, G grid cells per side of the image.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure, FigureBase, SubFigure
from matplotlib.gridspec import GridSpec
from scipy.special import softmax

from holistic_jax.data.labels import Label, find_label_indices
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError
from holistic_jax.estimators.context_model import ContextModel
from holistic_jax.features.patches import AreaSize
from holistic_jax.images.reading import ImageSource, read_image
from holistic_jax.pipeline.concepts import CONCEPTS, explain_concepts
from holistic_jax.pipeline.pipeline import Explanation, Prediction
from holistic_jax.plots.drawing import (
    BLUE,
    LITERAL_TEXT,
    MAX_IMAGE_ROWS,
    ORANGE,
    RED,
    check_item_count,
    create_figure,
    draw_bars,
    draw_image,
    find_top_indices,
    format_label,
    format_probability,
)

WIDTH, ROW_HEIGHT = 10, 2.3  # inches
MAX_BARS = 8
AGREEMENT_TOLERANCE = 0.05  # an SMN and a CMN that differ by no more than this share one chart
MAPS_PER_ROW = 4
MAX_MAPS = 24
GRID_SIZE = 32
WINDOW_STD = 0.08  # of a cell's Gaussian window, as a fraction of the image's side
OVERLAY = LinearSegmentedColormap.from_list("overlay", [to_rgba(ORANGE, 0), to_rgba(ORANGE, 0.7)])


def plot_multinomials(model: ContextModel, images: Iterable[ImageSource]) -> Figure:
    """Plot each image beside the 8 largest entries of its SMN and of its CMN (HCM Fig. 12).

    If both have the same top label and differ by at most 0.05, one chart represents both.

    Parameters
    ----------
    model : ContextModel
        A fitted model.
    images : iterable of path, bytes, file object, PIL image or ndarray
        From 1 to 40 images, one per row. An unreadable one is skipped and reported.

    Returns
    -------
    matplotlib.figure.Figure
    """
    images = to_image_list(images)
    check_item_count(len(images), MAX_IMAGE_ROWS, "images")
    predictions = model.get_pipeline().iter_predictions(images)
    rows = [(image, prediction) for image, prediction in predictions if prediction is not None]
    if not rows:
        raise HolisticError("no usable image to draw")
    figure = create_figure(WIDTH, ROW_HEIGHT * len(rows))
    grid = figure.add_gridspec(len(rows), 3)
    for row, (image, prediction) in enumerate(rows):
        _draw_multinomials(figure, grid, row, model, image, prediction)
    return figure


def plot_concept_map(
    model: ContextModel, image: ImageSource, concepts: Iterable[Label] | None = None
) -> Figure:
    """Plot each concept's local probability as a heat map over the image.

    A map shows the SMN (HCM Eq. 10) of the patches in a Gaussian window whose standard deviation
    is 8% of the image's side. All maps share one colour scale, which starts at chance.

    Parameters
    ----------
    model : ContextModel
        A fitted model.
    image : path, bytes, file object, PIL image or ndarray
        An unreadable image raises `HolisticError`.
    concepts : iterable of str or int, default=None
        From 1 to 24 entries of `model.concepts_`. None selects the 4 most probable.

    Returns
    -------
    matplotlib.figure.Figure
    """
    explanation = model.get_pipeline().explain_image(image)
    if concepts is None:
        indices = find_top_indices(explanation.prediction.log_smn, MAPS_PER_ROW)
    else:
        indices = find_label_indices(concepts, model.get_pipeline().concepts, "concept")
        check_item_count(len(indices), MAX_MAPS, "concepts")
    figure = create_map_figure(len(indices))
    _draw_concept_maps(figure, model, image, explanation, indices)
    return figure


def plot_explanation(model: ContextModel, image: ImageSource) -> Figure:
    """Plot an image with its SMN and CMN, above the maps of its 4 most probable concepts.

    A model with a text encoder adds the maps of up to 4 general concepts, each with its support for
    the top class: the log odds that the class loses without it. For an unfamiliar image, such a
    model draws only those maps.

    Parameters
    ----------
    model : ContextModel
        A fitted model.
    image : path, bytes, file object, PIL image or ndarray
        An unreadable image raises `HolisticError`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    return draw_explanation(model, image, model.get_pipeline().explain_image(image))


def draw_explanation(model: ContextModel, image: ImageSource, explanation: Explanation) -> Figure:
    """Draw the figure of `plot_explanation` from an existing `explanation`."""
    prediction, has_text = explanation.prediction, model.get_pipeline().extractor.has_text_encoder
    has_class_maps = not (has_text and prediction.unfamiliar)
    row_count = 1 + has_text + has_class_maps
    figure = create_figure(WIDTH, row_count * ROW_HEIGHT)
    rows = figure.subfigures(row_count, 1, squeeze=False)[:, 0]
    _draw_multinomials(rows[0], rows[0].add_gridspec(1, 3), 0, model, image, prediction)
    if has_text:
        _draw_general_concepts(rows[1], model, image, explanation)
    if has_class_maps:
        indices = find_top_indices(prediction.log_smn, MAPS_PER_ROW)
        _draw_concept_maps(rows[-1], model, image, explanation, indices)
    return figure


def compute_local_smns(scores: np.ndarray, positions: np.ndarray) -> Float[np.ndarray, "G G L"]:
    """Apply Eq. 10 around each grid cell: the softmax of the local mean of the patch scores."""
    return np.asarray(softmax(compute_local_means(scores, positions), axis=2))


def compute_local_means(values: np.ndarray, positions: np.ndarray) -> Float[np.ndarray, "G G L"]:
    """Average `values` (N × L) at `positions` (N × 2) in a Gaussian window around each cell."""
    centres = (np.arange(GRID_SIZE, dtype=np.float32) + 0.5) / GRID_SIZE
    y_logits, x_logits = -0.5 * ((centres[:, None] - positions.T[:, None]) / WINDOW_STD) ** 2
    return np.stack([softmax(row + x_logits, axis=1) @ values for row in y_logits])


def _draw_multinomials(
    figure: FigureBase,
    grid: GridSpec,
    row: int,
    model: ContextModel,
    image: ImageSource,
    prediction: Prediction,
) -> None:
    draw_image(axes := figure.add_subplot(grid[row, 0]), image)
    if prediction.unfamiliar:
        axes.set_xlabel("unlike the training images", color=RED)
    log_smn, log_p = prediction.log_smn, prediction.log_probabilities
    title = "In context" if prediction.log_tag_probabilities is None else "In context, per tag"
    charts = [
        (grid[row, 1], "By appearance alone", model.concepts_, log_smn, ORANGE),
        (grid[row, 2], title, model.classes_, log_p, BLUE),
    ]
    if (
        np.array_equal(model.concepts_, model.classes_)
        and log_smn.argmax() == log_p.argmax()
        and np.abs(np.exp(log_smn) - np.exp(log_p)).max() <= AGREEMENT_TOLERANCE
    ):
        charts = [(grid[row, 1:], "Class probabilities", model.classes_, log_p, BLUE)]
    for cell, title, names, logs, colour in charts:
        axes, top = figure.add_subplot(cell), find_top_indices(logs, MAX_BARS)
        max_value = min(1, 4 * np.exp(logs.max()))  # among hundreds of concepts, all can be small
        draw_bars(axes, names[top].tolist(), np.exp(logs[top]), colour, max_value)
        axes.set_title(title, loc="left", fontsize=10)
        if len(logs) > len(top) and logs is not prediction.log_tag_probabilities:
            total = format_probability(np.exp(np.delete(logs, top)).sum())
            axes.set_xlabel(f"{len(logs) - len(top)} more: {total} in all", loc="left", fontsize=8)


def _draw_concept_maps(
    figure: FigureBase,
    model: ContextModel,
    image: ImageSource,
    explanation: Explanation,
    indices: Sequence[int],
) -> None:
    maps = compute_local_smns(explanation.scores, explanation.positions)[:, :, indices]
    draw_maps(figure, image, maps, model.concepts_[indices].tolist(), 1 / len(model.concepts_))


def _draw_general_concepts(
    figure: SubFigure, model: ContextModel, image: ImageSource, explanation: Explanation
) -> None:
    concepts = explain_concepts(model.get_pipeline(), image)[:MAPS_PER_ROW]
    label = format_label(model.classes_[explanation.prediction.log_probabilities.argmax()])
    title = f"General concepts, and the log odds that each adds to “{label}”"
    if is_unfamiliar := explanation.prediction.unfamiliar:
        title = "No class fits this image. Its general concepts"
    figure.suptitle(title if concepts else f"{title}: none applies", fontsize=10, **LITERAL_TEXT)
    if concepts:
        scores = np.stack([concept.patch_scores for concept in concepts], 1)
        names = [c.name if is_unfamiliar else f"{c.name} {c.support:+.1f}" for c in concepts]
        maps = compute_local_means(scores, explanation.positions)
        draw_maps(figure, image, maps, names, CONCEPTS.min_concept_score, "local match score")
        for axes in figure.axes[:-1]:  # the colour bar has anchored them to its side
            axes.set_anchor("C")


def create_map_figure(count: int) -> Figure:
    """Create a figure sized for `count` heat maps."""
    width = 1 + (WIDTH - 1) * min(1, count / MAPS_PER_ROW)
    return create_figure(width, ROW_HEIGHT * math.ceil(count / MAPS_PER_ROW))


def draw_maps(
    figure: FigureBase,
    image: ImageSource,
    maps: np.ndarray,
    names: Sequence[object],
    chance: float,
    unit: str = "local probability",
) -> None:
    """Overlay each of `maps` (G × G × names) on the image, transparent at and below `chance`."""
    grey = read_image(image, AreaSize(256)).mean(2)
    extent, vmax = (0, grey.shape[1], grey.shape[0], 0), max(maps.max(), 2 * chance)
    rows, columns = math.ceil(len(names) / MAPS_PER_ROW), min(len(names), MAPS_PER_ROW)
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(names))]
    for axes, name, values in zip(panels, names, np.unstack(maps, axis=2), strict=True):
        axes.imshow(grey, cmap="gray", vmin=0, vmax=330, extent=extent)  # dimmed
        overlay = axes.imshow(
            values, cmap=OVERLAY, vmin=chance, vmax=vmax, extent=extent, interpolation="bilinear"
        )
        axes.set_title(format_label(name), fontsize=10, **LITERAL_TEXT)
        axes.set_axis_off()
    colorbar = figure.colorbar(overlay, ax=panels, pad=0.02, shrink=0.8, aspect=15 * rows)
    colorbar.set_label(unit, fontsize=9)
    colorbar.ax.tick_params(labelsize=8)

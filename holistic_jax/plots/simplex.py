"""Ternary plots of the SMNs of three concepts, over a mixture's density.

Shapes: n SMNs, R regions, K components, L concepts.
"""

import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import softmax

from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.data.labels import Label, find_label_indices
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError
from holistic_jax.estimators.context_model import ContextModel
from holistic_jax.estimators.mixtures import DirichletMixture
from holistic_jax.features.patches import compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.images.reading import ImageSource
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.plots.context import ClassContext
from holistic_jax.plots.drawing import (
    GREY,
    LITERAL_TEXT,
    RED,
    create_figure,
    find_top_indices,
    format_label,
)

CORNERS = np.array([[0.5, 3**0.5 / 2], [0, 0], [1, 0]])
GRID_STEPS = 90  # per side of the triangle
LOG_DENSITY_RANGE = 6  # the colour scale spans this much below the peak
MAX_POINTS = 400


def plot_simplex(
    smns: ArrayLike, concepts: Sequence[Label], mixture: DirichletMixture | None = None
) -> Figure:
    """Plot probability vectors of length 3 as points in a triangle.

    Parameters
    ----------
    smns : array-like of shape (n_samples, 3)
        Non-negative rows, each of which is divided by its sum. At most 400 are drawn.
    concepts : sequence of length 3
        The name of each column, written at the top, left and right corner.
    mixture : DirichletMixture, default=None
        A mixture fitted to three columns, whose log density is shaded under the points.

    Returns
    -------
    matplotlib.figure.Figure
    """
    rows = np.asarray(smns, float)
    if rows.ndim != 2 or rows.shape[1] != 3 or len(concepts) != 3:
        raise HolisticError(
            f"expected three concepts and smns of shape (n, 3); got {len(concepts)}, {rows.shape}"
        )
    if not (np.isfinite(rows).all() and (rows >= 0).all() and rows.any(1).all()):
        raise HolisticError("smns must be finite and non-negative, with no row of all zeros")
    figure = create_figure(5.5, 4)
    axes = figure.subplots()
    if mixture is not None:
        _draw_density(axes, mixture.score_samples(_build_grid()))
    _draw_points(axes, rows / rows.sum(1, keepdims=True), concepts)
    return figure


def plot_class_simplex(
    model: ContextModel,
    label: Label,
    images: Iterable[ImageSource] = (),
    concepts: Iterable[Label] | None = None,
) -> Figure:
    """Plot a class's context density over three concepts, with one triangle per region.

    The density is the exact marginal of the three SMN entries divided by their sum.

    Parameters
    ----------
    model : ContextModel
        A fitted model.
    label : str or int
        An entry of `model.classes_`.
    images : iterable of path, bytes, file object, PIL image or ndarray, default=()
        Images whose SMNs, as the context layer receives them, are drawn as at most 400 points.
    concepts : iterable of three str or int, default=None
        Distinct entries of `model.concepts_`. None selects the most probable under the class.

    Returns
    -------
    matplotlib.figure.Figure
    """
    pipeline, context = model.get_pipeline(), ClassContext(model, label)
    if concepts is None:
        indices = find_top_indices(np.mean(context.weights[:, None] @ context.centres, (0, 1)), 3)
    else:
        indices = find_label_indices(concepts, pipeline.concepts, "concept")
    if len(indices) != 3 or len(set(indices)) != 3:
        raise HolisticError(f"a simplex takes three different concepts, not {len(set(indices))}")
    log_smns = _collect_log_smns(pipeline, to_image_list(images), indices)
    points = softmax(context.softening * log_smns, axis=2)

    columns = min(2, len(points))
    rows = math.ceil(len(points) / columns)
    figure = create_figure(5.5 * columns, 0.4 + 4 * rows)
    figure.suptitle(context.title, fontsize=11, **LITERAL_TEXT)
    for region, density in enumerate(context.densities):
        axes = figure.add_subplot(rows, columns, region + 1)
        log_densities = density.marginalise(indices).log_density(jnp.log(_build_grid()))
        _draw_density(axes, np.asarray(log_densities)[:, context.class_index])
        _draw_points(axes, points[region], model.concepts_[indices].tolist())
        axes.set_title(context.region_names[region], loc="left", fontsize=10)
    return figure


def _collect_log_smns(
    pipeline: Pipeline, images: list[ImageSource], indices: list[int]
) -> Float[np.ndarray, "R n 3"]:
    """Return the columns `indices` of the log SMNs of each image's first patch subsets."""
    pooling, layer = pipeline.recipe.pooling, pipeline.layers.appearance
    pool_batch = compile_batched(SmnPooling.pool_patches, pooling, layer)
    per_image = max(1, MAX_POINTS // max(1, len(images)))
    rows = map_patches(pool_batch, pipeline.extractor, images, "Describing")
    log_smns = [smns.subsets[:, :per_image, indices] for _, smns in rows if smns is not None]
    return np.concatenate([np.empty((pipeline.recipe.regions, 0, 3)), *log_smns], axis=1)


def _build_grid() -> Float[np.ndarray, "n 3"]:
    """Return evenly spaced SMNs, inset from the edges, where a density can be infinite."""
    low, high = np.triu_indices(GRID_STEPS + 1)
    counts = np.stack([low, high - low, GRID_STEPS - high], 1) + 0.25
    return np.asarray(counts / counts.sum(1, keepdims=True))


def _draw_density(axes: Axes, log_density: Float[np.ndarray, " n"]) -> None:
    x, y = (_build_grid() @ CORNERS).T
    vmax = np.quantile(log_density, 0.998)  # a spike in a corner must not set the colour scale
    vmin = vmax - LOG_DENSITY_RANGE
    mesh = axes.tripcolor(x, y, log_density, shading="gouraud", cmap="Blues", vmin=vmin, vmax=vmax)
    axes.figure.colorbar(mesh, ax=axes, shrink=0.7, label="log density")


def _draw_points(axes: Axes, smns: Float[np.ndarray, "n 3"], concepts: Sequence[Label]) -> None:
    x, y = (smns[np.random.default_rng(0).permutation(len(smns))[:MAX_POINTS]] @ CORNERS).T
    axes.scatter(x, y, s=18 if len(x) < 200 else 7, color=RED, edgecolor="white", lw=0.3, zorder=3)
    axes.fill(*CORNERS.T, fill=False, edgecolor=GREY)
    anchors = (0.02, "center", "bottom"), (-0.03, "left", "top"), (-0.03, "right", "top")
    for name, corner, (dy, ha, va) in zip(concepts, CORNERS, anchors, strict=True):
        axes.text(corner[0], corner[1] + dy, format_label(name, 20), ha=ha, va=va, **LITERAL_TEXT)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.1, 0.95), aspect="equal")
    axes.set_axis_off()

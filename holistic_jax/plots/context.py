"""Plots of a class's context model: its co-occurrence patterns (HCM Fig. 11).

Shapes: R regions, K components, L concepts.
"""

from operator import itemgetter

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from holistic_jax.context.layer import DrawableDensity
from holistic_jax.data.labels import Label, find_label_indices
from holistic_jax.errors import HolisticError
from holistic_jax.estimators.context_model import ContextModel
from holistic_jax.plots.drawing import (
    BLUE,
    LITERAL_TEXT,
    create_figure,
    draw_bars,
    find_top_indices,
    format_label,
)
from holistic_jax.pytrees import stack_trees

MAX_COMPONENTS = 4
MAX_BARS = 10


class ClassContext:
    """One class's context: per-region `densities`, `weights` (R × K) and `centres` (R × K × L)."""

    def __init__(self, model: ContextModel, label: Label) -> None:
        pipeline = model.get_pipeline()
        (self.class_index,) = find_label_indices([label], pipeline.classes, "class")
        layer, count = pipeline.layers.context, pipeline.recipe.regions
        if not isinstance(layer.density, DrawableDensity):
            raise HolisticError("this context model has no patterns to draw")
        self.densities = [jax.tree.map(itemgetter(i), layer.density) for i in range(count)]
        self.region_names = [f"band {i + 1} of {count}" if count > 1 else "" for i in range(count)]
        prototypes = stack_trees(density.get_prototypes() for density in self.densities)
        self.weights, self.centres = (array[:, self.class_index] for array in prototypes)
        self.softening = float(layer.softening)
        self.title = f"Context of {format_label(label)}"
        if self.softening != 1:
            self.title += f"\nprobabilities to the power {self.softening:.2g}"


def plot_cooccurrence(model: ContextModel, label: Label) -> Figure:
    """Plot the means of a class's mixture components as bar charts (HCM Fig. 11).

    Each region has a row of up to 4 components, selected for high weight and mutual distance.
    The bars are the 10 most probable concepts.

    Parameters
    ----------
    model : ContextModel
        A fitted model.
    label : str or int
        An entry of `model.classes_`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    context = ClassContext(model, label)
    components = list(map(_select_components, context.weights, context.centres, strict=False))
    means = [context.centres[row, indices] for row, indices in enumerate(components)]
    maxima = np.concatenate(means).max(0)
    top = find_top_indices(maxima, MAX_BARS)
    names = model.concepts_[top].tolist()

    rows, columns = len(means), max(map(len, means))
    figure = create_figure(2.4 + 1.9 * columns, 0.6 + rows * (0.4 + 0.22 * len(top)))
    figure.suptitle(context.title, fontsize=11, **LITERAL_TEXT)
    for row, region_name in enumerate(context.region_names):
        for column, component in enumerate(components[row]):
            axes = figure.add_subplot(rows, columns, row * columns + column + 1)
            draw_bars(axes, names, means[row][column, top], BLUE, 1.1 * maxima.max())
            axes.set_title(f"weight {context.weights[row, component]:.2f}", loc="left", fontsize=10)
            axes.set_ylabel("" if column else region_name)
            axes.tick_params(labelleft=not column)
    return figure


def _select_components(weights: np.ndarray, centres: Float[np.ndarray, "K L"]) -> list[int]:
    """Greedily maximise weight × squared Hellinger distance, as many components nearly coincide."""
    selected = [int(weights.argmax())]
    while len(selected) < MAX_COMPONENTS:
        distances = np.square(np.sqrt(centres)[:, None] - np.sqrt(centres[selected])).sum(2).min(1)
        if not np.any(weights * distances):
            break
        selected.append(int(np.argmax(weights * distances)))
    return sorted(selected, key=lambda component: -weights[component])

"""The figures that show a fitted model: HCM Figs. 11 and 12, and QBCE Figs. 6 and 7."""

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from holistic_jax.evaluation.papers.split_context import SplitContext
from holistic_jax.evaluation.papers.study import (
    Section,
    Study,
    TableSpecification,
    require_experiments,
)
from holistic_jax.plots import plot_class_simplex, plot_cooccurrence, plot_multinomials


def draw_cooccurrence(split: SplitContext, label: str, **settings: Any) -> Figure:
    """Plot the concept co-occurrences of the class `label`."""
    return plot_cooccurrence(split.build_model(**settings), label)


def draw_multinomials(split: SplitContext, count: int, label: str = "") -> Figure:
    """Plot the SMN and CMN of `count` evenly spaced test images, of class `label` if given."""
    images = [image for image, names in zip(*split.test, strict=True) if label in (*names, "")]
    return plot_multinomials(split.build_model(), images[:: max(1, len(images) // count)][:count])


def draw_simplex(split: SplitContext, label: str, corners: list[str], **settings: Any) -> Figure:
    """Plot the training SMNs and density of `label` on the simplex of the concepts `corners`."""
    images = [image for image, names in zip(*split.training, strict=True) if label in names]
    return plot_class_simplex(split.build_model(**settings), label, images, corners)


DRAW_FUNCTIONS: dict[str, Callable[..., Figure]] = {
    "cooccurrence": draw_cooccurrence,
    "multinomials": draw_multinomials,
    "simplex": draw_simplex,
}


def build_figure_section(study: Study, table: TableSpecification) -> Section:
    """Build a section that contains only figures."""
    experiments = {
        row["caption"]: study.define_experiment(
            DRAW_FUNCTIONS[row["draw"]], row["data"], row["recipe"], **row["options"]
        )
        for row in table["figures"]
    }
    require_experiments(experiments.values())
    files = {caption: experiment.path for caption, experiment in experiments.items()}
    return Section(table["title"], table["note"], figures=files)

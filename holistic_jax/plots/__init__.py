"""Plots of models and results. Each returns a matplotlib figure that pyplot does not manage."""

from holistic_jax.plots.context import plot_cooccurrence
from holistic_jax.plots.explanation import plot_concept_map, plot_explanation, plot_multinomials
from holistic_jax.plots.results import (
    plot_calibration,
    plot_comparison,
    plot_confusions,
    plot_hits,
    plot_precision_recall,
    plot_sweep,
)
from holistic_jax.plots.simplex import plot_class_simplex, plot_simplex
from holistic_jax.plots.topics import plot_topic_map, plot_topic_priors, plot_word_patches

__all__ = [
    "plot_calibration",
    "plot_class_simplex",
    "plot_comparison",
    "plot_concept_map",
    "plot_confusions",
    "plot_cooccurrence",
    "plot_explanation",
    "plot_hits",
    "plot_multinomials",
    "plot_precision_recall",
    "plot_simplex",
    "plot_sweep",
    "plot_topic_map",
    "plot_topic_priors",
    "plot_word_patches",
]

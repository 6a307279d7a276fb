"""The running times of HCM § VIII-E."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from holistic_jax.appearance.layer import AppearanceFit
from holistic_jax.evaluation.papers.split_context import SplitContext
from holistic_jax.evaluation.papers.study import (
    Measurements,
    Section,
    Study,
    TableSpecification,
    require_experiments,
)
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.pipeline.fitting import fit_supervised
from holistic_jax.pipeline.held_out import HeldOutScores, sample_training_images
from holistic_jax.training.training_set import build_training_set

N_TIMED_CLASSES = 2


def measure_step_times(split: SplitContext) -> Measurements:
    """Time each step, in seconds per image, per class, or per image and class."""
    pipeline, recipe, seed = split.fitted, split.fitted.recipe, split.seed
    layer, classes = pipeline.layers.appearance, set(pipeline.classes[:N_TIMED_CLASSES])
    indices = [index for index, names in enumerate(split.training.labels) if set(names) <= classes]
    training = build_training_set(pipeline.extractor, *split.training.select_images(indices))
    images, n_classes = training.images, len(pipeline.classes)
    # Sampling is outside the timed step, so this cannot call `fit_appearance`.
    sample, _ = sample_training_images(training, recipe.max_patches, seed)
    log_smns = np.stack([smns.subsets for smns in split.compute_smns(recipe.pooling, images)])
    scores = HeldOutScores(
        appearance=AppearanceFit(layer, np.zeros((len(images), n_classes), np.float32)),
        concepts=pipeline.concepts,
        log_smns=log_smns[training.representative_indices],
    )

    def time_per_image(function: Callable[[Patches], Any]) -> float:
        return _time_call(lambda: list(training.map_patches(function, "Timing"))) / len(images)

    fit_gaussians = recipe.appearance_config.fit
    return {
        "features": time_per_image(lambda batch: batch.descriptors[:, 0]),
        "gaussians": _time_call(fit_gaussians, training, sample, seed) / N_TIMED_CLASSES,
        "dirichlets": _time_call(fit_supervised, recipe, training, scores, seed) / N_TIMED_CLASSES,
        "appearance": time_per_image(compile_batched(type(layer).score_image, layer)) / n_classes,
        "context": _time_call(split.describe, pipeline, images) / len(images) / n_classes,
    }


def build_timings_table(study: Study, table: TableSpecification) -> Section:
    """Tabulate each step's published and measured duration."""
    runs = [
        study.define_experiment(measure_step_times, "N15", row["recipe"]) for row in table["rows"]
    ]
    require_experiments(runs)
    rows = [
        [row["label"], row["published"], _format_duration(run.result[row["step"]])]
        for row, run in zip(table["rows"], runs, strict=True)
    ]
    return Section(table["title"], table["note"], ("Step", "Published", "Ours"), rows)


def _time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the seconds that a call takes, after a first call that compiles it."""
    function(*arguments)
    start = perf_counter()
    function(*arguments)
    return perf_counter() - start


def _format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.2f} ms"

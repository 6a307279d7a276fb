"""Accuracy, calibration, unfamiliar images and search of `default` and `fast`, on three splits."""

from collections.abc import Iterator

import numpy as np

from benchmarks.graphics import draw_graphics
from benchmarks.splits import SEEDS, format_percent, load_split
from benchmarks.table import Row
from holistic_jax import ContextModel
from holistic_jax.data.splits import split_per_class
from holistic_jax.evaluation.metrics import calibration_error, mean_class_accuracy
from holistic_jax.evaluation.ranking import mean_average_precision
from holistic_jax.retrieval.similarity import similarities

QUERIES = 50  # a class of N15; its other test images are the database


def measure_rows() -> Iterator[Row]:
    yield from measure_recipe("default", "N15", "87", "0.85")
    yield from measure_recipe("default", "C50", "68")
    yield from measure_recipe("fast", "N15", "80")


def measure_recipe(
    recipe: str, collection: str, target: str, search_target: str = ""
) -> Iterator[Row]:
    runs = [measure_split(recipe, collection, seed) for seed in SEEDS]
    values = {name: [run[name] for run in runs] for name in runs[0]}
    description = f"`{recipe}`, {collection}"
    gain = 100 * np.mean(np.subtract(values["context"], values["smn"]))
    accuracies = format_percent(values["context"]), format_percent(values["smn"])
    yield Row(
        f"{description}: accuracy, against its appearance layer",
        *accuracies,
        f"{gain:+.1f}",
        target,
    )
    yield Row(
        f"{description}: calibration error",
        f"{np.mean(values['error']):.3f}",
        target="at most 0.04",
    )
    flagged = format_percent(values["graphics"]), format_percent(values["held out"])
    yield Row(
        f"{description}: unfamiliar, % of non-photographic images and of test images",
        *flagged,
        "",
        "90; 5",
    )
    if search_target:
        maps = (f"{np.mean(values[name]):.3f}" for name in ("context MAP", "semantic MAP"))
        yield Row(f"{description}: MAP, against the semantic space", *maps, target=search_target)


def measure_split(recipe: str, collection: str, seed: int) -> dict[str, float]:
    training, test = load_split(collection, seed)
    model = ContextModel(recipe, random_state=seed).fit(*training)
    log_smn, log_cmn, unfamiliar = model.describe(test.images)
    y_true = test.labels[:, None] == model.classes_
    metrics = {
        "context": mean_class_accuracy(log_cmn, y_true),
        "smn": mean_class_accuracy(log_smn, y_true),
        "error": calibration_error(np.exp(log_cmn), y_true),
        "graphics": model.unfamiliar(draw_graphics()).mean(),
        "held out": unfamiliar.mean(),
    }
    if collection == "N15":
        queries, database = split_per_class(test.labels.tolist(), QUERIES, seed)
        relevant = test.labels[queries, None] == test.labels[database]
        for space, logs in {"context": log_cmn, "semantic": log_smn}.items():
            scores = similarities(logs[queries], logs[database], model.recipe_.similarity)
            metrics[f"{space} MAP"] = mean_average_precision(scores, relevant)[0]
    return metrics

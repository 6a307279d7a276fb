"""The figures of `accuracy`, `captions` and `new_classes` for the recipe `dinov2`."""

from collections.abc import Iterator

from benchmarks.accuracy import measure_recipe
from benchmarks.datasets import get_data_path
from benchmarks.new_classes import measure_known_classes, measure_novel_classes
from benchmarks.table import Row
from holistic_jax import ContextModel, cached_features, load_dataset
from holistic_jax.data.labels import build_indicators, normalise_labels
from holistic_jax.evaluation.metrics import accuracy, annotation_metrics


def measure_rows() -> Iterator[Row]:
    with cached_features():
        yield from measure_recipe("dinov2", "N15", "97", "0.95")
        yield from measure_known_classes("dinov2", "0.967")
    with cached_features():
        yield from measure_recipe("dinov2", "C50", "77")
        yield from measure_corel_split()
        yield from measure_novel_classes("dinov2")


def measure_corel_split() -> Iterator[Row]:
    path = get_data_path("corel5k/captions.csv")
    for column in ("cd", "labels"):
        model = ContextModel("dinov2").fit(*load_dataset(path, "train", label_column=column))
        images, labels = load_dataset(path, "test", label_column=column)
        scores = model.class_scores(images)
        y_true = build_indicators(normalise_labels(labels, len(images)), model.classes_.tolist())
        if column == "cd":
            yield Row("`dinov2`, C50, Corel's own split", f"{100 * accuracy(scores, y_true):.1f}")
        else:
            f1 = annotation_metrics(scores, y_true).f1
            yield Row("`dinov2`, Corel5k: annotation F1", f"{f1:.3f}", target="0.50")

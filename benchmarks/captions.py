"""Fitting Corel5k's hundreds of caption words, against fitting its 50 CDs as classes."""

import json
from collections.abc import Iterator

from benchmarks.datasets import get_data_path
from benchmarks.table import Row, format_duration, format_memory
from benchmarks.timing import ProcessResult, create_temporary_directory, run_holistic


def fit_and_evaluate(label_column: str) -> tuple[ProcessResult, dict[str, float]]:
    """The fit, and the context layer's figures on the test rows."""
    data = get_data_path("corel5k/captions.csv"), "--label-column", label_column
    model = create_temporary_directory() / "model.holistic"
    fit = run_holistic("fit", *data, "-o", model)
    rows = json.loads(run_holistic("evaluate", model, *data, "--json").output)
    return fit, {row["metric"]: row["context"] for row in rows}


def measure_rows() -> Iterator[Row]:
    tag_run, annotation = fit_and_evaluate("labels")
    class_run, classification = fit_and_evaluate("cd")
    description = "`fit`, the words against the CDs"
    yield format_duration(f"{description}: time", tag_run.seconds, class_run.seconds, "at most 3×")
    yield format_memory(f"{description}: peak memory", tag_run.gib, class_run.gib, "under 4 GiB")
    for description, metric, target in (
        ("Words' mean average precision", "mean_average_precision", "0.49"),
        ("Words' mean F1 by tags", "tags_f1", "0.40"),
        ("F1 of five words", "f1", "0.384"),
    ):
        yield Row(description, f"{annotation[metric]:.3f}", target=target)
    yield Row(
        "Accuracy on the CDs", f"{100 * classification['mean_class_accuracy']:.1f}", target="68"
    )

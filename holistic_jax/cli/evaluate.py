"""The `evaluate` command."""

import sys
from collections.abc import Iterator

from holistic_jax.cli.messages import print_message, print_page_location
from holistic_jax.cli.options import Data, LabelFileOptions, Model, Weights
from holistic_jax.cli.output import OutputOptions, Row, write_rows
lazy from holistic_jax.data.dataset import load_dataset
lazy from holistic_jax.data.layouts import find_label_files
lazy from holistic_jax.evaluation import Evaluation, evaluate
lazy from holistic_jax.html import check_page_output
lazy from holistic_jax.pipeline.serialisation import load_model

COLUMNS = "metric", "label", "taken_for", "context", "appearance"
MAX_TERMINAL_ROWS = 20  # for each per-class metric, and for the confusions


def run_evaluate(
    *,
    model: Model,
    data: Data,
    weights: Weights = None,
    label_file: LabelFileOptions,
    destination: OutputOptions,
) -> None:
    """Evaluate a model on labelled test images.

    Reports accuracy, calibration error and confusions for both layers. For multilabel data it adds
    precision, recall, F1 and N+ (the number of tags with nonzero recall). Uses the 'test' rows of a
    CSV file that has a split column. '-o FILE.html' writes a report with figures.

    Example: holistic evaluate scenes.holistic test/ -o report.html
    """
    if html_path := destination.html_path:
        check_page_output(html_path, "report", [model, data])
    else:
        destination.check_path([model, data, *find_label_files(data)])
    pipeline = load_model(model, weights)
    evaluation = evaluate(pipeline, *load_dataset(data, "test", **vars(label_file)))
    if html_path:
        write_report(evaluation, html_path, f"{model} on {data}", [], destination.as_json)
        return
    is_table = destination.output is None and not destination.as_json and sys.stdout.isatty()
    class_rows = _iter_class_rows(evaluation, MAX_TERMINAL_ROWS if is_table else None)
    destination.write_rows(COLUMNS, [*_iter_summary_rows(evaluation), *class_rows])


def write_report(
    evaluation: Evaluation, path: str, title: str, notes: list[str], as_json: bool
) -> None:
    """Write the HTML report, and print the summary metrics."""
    evaluation.save_report(path, title, notes)
    write_rows(COLUMNS, _iter_summary_rows(evaluation), as_json)
    print_page_location(path)


def _build_row(
    metric: str, values: list[object], label: object = "", predicted: object = ""
) -> Row:
    """Build a row from one value per layer. The appearance layer's value may be missing."""
    return metric, label, predicted, values[0], values[1] if len(values) > 1 else None


def _iter_summary_rows(evaluation: Evaluation) -> Iterator[Row]:
    layers = [scores.get_summary_metrics() for scores in evaluation.layers.values()]
    for metric in layers[0]:
        yield _build_row(metric, [layer[metric] for layer in layers])
    yield _build_row("images", [len(evaluation.images)] * 2)
    if evaluation.seen_unlabelled:
        yield _build_row("images_seen_unlabelled", [evaluation.seen_unlabelled] * 2)
    yield _build_row("images_left_out", [sum(evaluation.left_out.values())] * 2)
    yield _build_row("classes_without_images", [len(evaluation.classes_without_images)] * 2)


def _iter_class_rows(evaluation: Evaluation, max_count: int | None) -> Iterator[Row]:
    """Yield per-class metrics and confusions: all of them, or the `max_count` worst."""
    names, pairs = evaluation.classes, evaluation.find_confused_pairs()
    indices = list(range(len(names)))
    if max_count is not None and max(len(names), len(pairs)) > max_count:
        print_message(f"showing at most {max_count} worst classes and confusions; -o writes all")
        indices = sorted(evaluation.context.class_accuracies.argsort(kind="stable")[:max_count])
    layers = [scores.get_class_metrics() for scores in evaluation.layers.values()]
    for metric in layers[0]:
        for index in indices:
            yield _build_row(metric, [layer[metric][index] for layer in layers], names[index])
    for true, predicted in pairs[:max_count]:
        counts = [scores.confusions[true, predicted] for scores in evaluation.layers.values()]
        yield _build_row("confusions", counts, names[true], names[predicted])

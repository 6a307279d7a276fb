"""The `info` command."""

import math
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument

from holistic_jax.cli.fit import summarise_training
from holistic_jax.cli.messages import print_message
from holistic_jax.cli.options import AsJson
from holistic_jax.cli.output import Row, write_rows
from holistic_jax.errors import prefix_errors
lazy from holistic_jax.pipeline.serialisation import ModelSummary, read_model_summary
lazy from holistic_jax.retrieval.directories import read_index_summary
lazy from holistic_jax.storage.inputs import open_input
lazy from holistic_jax.storage.model_file import read_model_bytes

COLUMNS = "fact", "label", "value"


def run_info(
    path: Annotated[str, Argument(metavar="FILE", help="A model or an index.")],
    as_json: AsJson = False,
) -> None:
    """Print the metadata of a model or an index.

    Lists the format version, recipe and classes, and the image count and held-out accuracy of each
    class. Requires neither the images nor pretrained weights.

    Example: holistic info scenes.holistic
    """
    with prefix_errors(path), open_input(path, sys.maxsize) as file:
        is_index = file.read(6) == b"SQLite"
        content = b"" if is_index else read_model_bytes(path)
    rows: list[Row] = [("kind", "", "index" if is_index else "model")]
    if is_index:
        content, version, directories = read_index_summary(path)
        rows.append(("index_format", "", version))
        rows.append(("indexed_photos", "", sum(count for _, count in directories)))
        rows += [("indexed_in", directory, count) for directory, count in directories]
    if not content:
        write_rows(COLUMNS, rows, as_json)
        print_message("this index does not store its model, which contains a Python object")
        return
    with prefix_errors(path):
        summary = read_model_summary(content)
    write_rows(COLUMNS, [*rows, *_iter_model_rows(summary)], as_json)
    if summary.training_metadata.held_out_predictions is None:
        print_message("this model has no held-out predictions; score it with 'holistic evaluate'")


def _iter_model_rows(summary: ModelSummary) -> Iterator[Row]:
    recipe, classes, metadata = summary.recipe, summary.classes, summary.training_metadata
    yield "format", "", summary.version
    if summary.version > 1:  # format 1 stores the settings, but not their base recipe
        yield "recipe", "", recipe.request.base
    for key in dict.fromkeys(["features", "appearance", "context", *recipe.request.changes]):
        yield "setting", key, recipe.settings.get(key)
    yield "classes", "", len(classes)
    if summary.concepts != classes:
        yield "concepts", "", len(summary.concepts)
    for key, value in summarise_training(metadata).items():
        yield key, "", value
    sizes = [None] * len(classes) if metadata.class_sizes is None else metadata.class_sizes
    for name, size in zip(classes, sizes, strict=True):
        yield "class_photos", name, size
    if (held_out := metadata.held_out_predictions) and not math.isnan(held_out.accuracy):
        for name, accuracy in zip(classes, held_out.class_accuracies, strict=True):
            yield "class_accuracy", name, accuracy

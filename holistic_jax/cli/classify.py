"""The `classify` command."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from typer import BadParameter, Option
lazy import numpy as np

from holistic_jax.cli.options import Inputs, LaunchOptions, Weights
from holistic_jax.cli.output import OutputOptions, Row
from holistic_jax.errors import HolisticError
lazy from holistic_jax.data.directories import find_images
lazy from holistic_jax.pipeline.concepts import ConceptScorer
lazy from holistic_jax.pipeline.pipeline import Pipeline
lazy from holistic_jax.pipeline.serialisation import load_model
lazy from holistic_jax.recipes import Recipe, load_recipe

COLUMNS = "path", "rank", "label", "probability", "unfamiliar"
CONCEPT_COLUMNS = "path", "rank", "label", "score"
_LAYER_HELP = (
    "'context' ranks classes by the contextual multinomial (CMN), the context layer's output; "
    "'appearance' ranks concepts by the semantic multinomial (SMN), the appearance layer's."
)


def run_classify(
    *,
    inputs: Inputs,
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Labels per image. Default: 1, or all tags.")
    ] = None,
    tags: Annotated[bool, Option("--tags", help="Predict tags with a multilabel model.")] = False,
    concepts: Annotated[bool, Option("--concepts", help="Tag with general concepts.")] = False,
    vocabulary: Annotated[str, Option(metavar="FILE", help="Concept names, without MODEL.")] = "",
    layer: Annotated[Literal["context", "appearance"], Option(help=_LAYER_HELP)] = "context",
    weights: Weights = None,
    destination: OutputOptions,
    launch: LaunchOptions,
) -> None:
    """Predict the labels of images.

    Streams the columns path, rank, label, probability and unfamiliar. An unfamiliar image is
    outside the training distribution, so its probability is unreliable. With --concepts, streams
    path, rank, label and score for each general concept that applies; MODEL is then optional.

    Example: holistic classify scenes.holistic holiday/ -o labels.csv
    """
    if concepts + tags + (layer != "context") > 1:
        raise HolisticError("specify only one of --concepts, --tags and --layer appearance")
    with launch.join_processes() as is_writer:  # first, so that an error also stops the peers
        model, paths = inputs.split_arguments()
        if not paths or not (model or concepts):
            raise BadParameter("specify MODEL or --concepts, and the images", param_hint="PATH")
        if vocabulary and model:
            raise HolisticError("--vocabulary requires --concepts and no MODEL, which has its own")
        if is_writer:
            destination.check_path(filter(None, [model, vocabulary, *paths]))
        pipeline, images = load_model(model, weights) if model else None, list(find_images(paths))
        if pipeline and not concepts:
            rows = _iter_rows(pipeline, images, top, tags, layer)
        else:
            settings = {"vocabulary": vocabulary} | ({"weights": weights} if weights else {})
            rows = _iter_concept_rows(pipeline or load_recipe("siglip", **settings), images, top)
        if is_writer:
            destination.write_rows(CONCEPT_COLUMNS if concepts else COLUMNS, rows)
        else:
            deque(rows, maxlen=0)


def _iter_concept_rows(
    source: Pipeline | Recipe, images: list[str], top: int | None
) -> Iterator[Row]:
    for path, scores in _drop_skipped(ConceptScorer(source).iter_concepts(images)):
        for rank, name in enumerate(list(scores)[:top], start=1):
            yield path, rank, name, scores[name]


def _iter_rows(
    pipeline: Pipeline, images: Iterable[str], top: int | None, tags: bool, layer: str
) -> Iterator[Row]:
    def select_top(scores: np.ndarray) -> np.ndarray:
        return np.argsort(-scores, kind="stable")[: top or 1]

    select_labels = pipeline.get_tag_selector() if tags else select_top
    names = pipeline.classes if layer == "context" else pipeline.concepts
    for path, prediction in _drop_skipped(pipeline.iter_predictions(images)):
        scores = prediction.log_probabilities if layer == "context" else prediction.log_smn
        for rank, index in enumerate(select_labels(scores)[:top], start=1):
            probability = np.exp(scores[index], dtype=float)
            yield path, rank, names[index], probability, prediction.unfamiliar


def _drop_skipped[T](results: Iterable[tuple[object, T | None]]) -> Iterator[tuple[object, T]]:
    """Yield the results that are not None, and raise if there is none."""
    usable = ((path, result) for path, result in results if result is not None)
    if (first := next(usable, None)) is None:
        raise HolisticError("no usable image was found")
    yield first
    yield from usable

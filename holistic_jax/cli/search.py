"""The `index` and `search` commands."""

import os
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from holistic_jax.cli.options import PATHS_HELP, AsJson, Inputs, Weights, build_output_option
from holistic_jax.cli.output import OutputOptions, check_suffix, write_rows
from holistic_jax.errors import HolisticError, report_input, warn
lazy from holistic_jax.data.directories import find_images
lazy from holistic_jax.evaluation.contact_sheet import write_contact_sheet
lazy from holistic_jax.retrieval.directories import count_images
lazy from holistic_jax.retrieval.index import Index, Result, remove_images
lazy from holistic_jax.retrieval.index_file import check_index_output
lazy from holistic_jax.retrieval.updating import Changes
lazy from holistic_jax.storage.model_file import read_model_bytes

COLUMNS = "query", "rank", "path", "score"
_SPACE_HELP = (
    "'context' compares embeddings and class probabilities, 'semantic' concept probabilities, "
    "and 'visual' patch descriptors."
)


def run_index(
    *,
    inputs: Inputs,
    output: Annotated[str, build_output_option("INDEX", "The index to create or update.")],
    remove: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="First remove this image or directory. Repeatable."),
    ] = None,
    replace_model: Annotated[
        bool, Option("--replace-model", help="Replace the model of the index. PATH is optional.")
    ] = False,
    visual: Annotated[
        bool, Option("--visual", help="Also store the mixtures for 'search --space visual'.")
    ] = False,
    weights: Weights = None,
    as_json: AsJson = False,
) -> None:
    """Create or update an image index for 'holistic search'.

    A later run adds new images, updates modified ones and drops deleted ones. An interrupted run
    can be resumed. Without MODEL, an existing index uses its stored model, and a new one uses the
    siglip weights, for search by text and by example.

    Example: holistic index photos/ -o photos.index
    """
    is_new, (model, paths) = not os.path.exists(output), inputs.split_arguments()
    if model is None and replace_model:
        raise BadParameter("required with --replace-model", param_hint="MODEL")
    if not (paths or remove) and (is_new or not replace_model):
        raise BadParameter("specify the images or directories to index", param_hint="PATH")
    check_index_output(output, filter(None, [model, *paths]))
    check_suffix(output, "an SQLite index", [".index", ".db", ".sqlite", ".sqlite3"])
    removed_count = _remove_paths(output, remove, inputs.model) if remove else 0
    if paths or replace_model or visual:
        index = Index(output, model, weights=weights, replace_model=replace_model, create=True)
        if visual and not paths:  # the indexed images need their mixtures
            paths = index.paths()
        changes, total = index.update(paths, visual=visual), len(index)
    else:
        changes, total = Changes(), count_images(output)
        if not removed_count:
            raise HolisticError(f"--remove matches none of the {total:,} images in {output}")
    if not paths:
        changes = changes._replace(unchanged=total)
    elif not (changes.added or changes.changed or changes.unchanged):
        if is_new and not total:
            os.remove(index.path)
        detail = f"; {output} still holds {total:,}" if total else ""
        raise HolisticError(f"no usable image was found{detail}")
    changes = changes._replace(removed=changes.removed + removed_count)
    write_rows(("photos", *changes._fields), [(total, *changes)], as_json)


def _remove_paths(index_path: str, paths: list[str], model: str | None) -> int:
    if model is not None:  # in `--remove a b`, b is parsed as MODEL
        try:
            read_model_bytes(model)
        except HolisticError as error:
            raise HolisticError(
                f"MODEL {model}: {error}; --remove needs no MODEL, and takes one path each time"
            ) from None
    removed_counts = remove_images(index_path, paths)
    for path, count in removed_counts.items():
        if not count:
            report_input(path, "not in the index")
    return removed_counts.total()


def run_search(
    *,
    index_path: Annotated[str, Argument(metavar="INDEX", help="A file from 'holistic index'.")],
    paths: Annotated[list[str] | None, Argument(metavar="[PATH...]", help=PATHS_HELP)] = None,
    concept: Annotated[
        list[str] | None, Option(metavar="NAME", help="A required concept. Repeatable.")
    ] = None,
    text: Annotated[
        str | None, Option(metavar="WORDS", help="Text query (siglip). '-word' acts as --not.")
    ] = None,
    without: Annotated[
        list[str] | None,
        Option("--not", metavar="NAME", help="An excluded concept, or text (siglip). Repeatable."),
    ] = None,
    together: Annotated[bool, Option("--together", help="Use all images as one query.")] = False,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="Results per query.")] = 10,
    min_score: Annotated[
        float | None,
        Option(metavar="X", help="Drop hits below it. Default: only for text queries."),
    ] = None,
    space: Annotated[
        Literal["context", "semantic", "visual"], Option(help=_SPACE_HELP)
    ] = "context",
    weights: Weights = None,
    destination: OutputOptions,
) -> None:
    """Search an index by example image, concept or text.

    These can be combined. Each image in PATH is one query. Writes query, rank, path and score, in
    descending order of score. '-o FILE.html' writes a contact sheet. Text alone returns only the
    images that match it, which may be none; --min-score=-inf returns the nearest regardless.

    Example: holistic search photos.index beach.jpg -k 20 -o hits.html
    """
    html_path, inputs = destination.html_path, [index_path, *(paths or [])]
    if not html_path:
        destination.check_path(inputs)
    elif destination.as_json:
        raise HolisticError(f"{html_path} would be a contact sheet; omit --json, or rename it")
    index, concepts = Index(index_path, weights=weights), concept or []
    criteria: dict[str, Any] = {"concepts": concepts, "text": text, "without": without or []}
    queries: Any = list(find_images(paths)) if paths else None
    options: dict[str, Any] = {"k": k, "space": space, "min_score": min_score, **criteria}
    results: Iterable[Result]
    if paths and not together:
        results = index.search_each(queries, **options)
    else:
        results = [Result(queries, index.search(queries, **options), {})]
    if html_path:
        write_contact_sheet(_iter_usable_results(results), html_path, inputs=inputs, **criteria)
        return
    combined_name = "|".join(paths or filter(None, [text, *concepts]))
    rows = (
        (result.query if paths and not together else combined_name, rank, hit.path, hit.score)
        for result in _iter_usable_results(results)
        for rank, hit in enumerate(result.hits, start=1)
    )
    destination.write_rows(COLUMNS, rows)


def _iter_usable_results(results: Iterable[Result]) -> Iterator[Result]:
    """Drop skipped queries, raise if none remains, and warn if a hit's file is missing."""
    any_usable, missing = False, ""
    for result in results:
        if not result.skipped:
            any_usable = True
            missing = next((h.path for h in result.hits if not os.path.exists(h.path)), missing)
            yield result
    if not any_usable:
        raise HolisticError("no usable image was found")
    if missing:
        warn(f"some hits, such as {missing}, no longer exist; 'holistic index' updates them")

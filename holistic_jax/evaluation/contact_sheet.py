"""Writes search results as one HTML file: each query, its hits and their top concepts."""

from collections.abc import Iterable, Iterator, Sequence

from holistic_jax.data.labels import Label
from holistic_jax.html import check_page_output, encode_thumbnail_url, write_page
from holistic_jax.images.reading import get_source_name
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.retrieval.index import Result
from holistic_jax.storage.inputs import FilePath

SHOWN_EXAMPLES = 12


def write_contact_sheet(
    results: Iterable[Result],
    path: FilePath,
    *,
    concepts: Sequence[Label] = (),
    text: str | None = None,
    without: Sequence[Label] = (),
    inputs: Iterable[FilePath] = (),
) -> None:
    """Stream search results to a self-contained HTML file.

    Parameters
    ----------
    results : iterable of Result
        Search results, such as those of `Index.search_each`.
    path : str or path-like
        The output file. An existing file is overwritten only if it is an earlier contact sheet.
    concepts : sequence of label, default=()
        The required concepts of the search, for the headings.
    text : str, default=None
        The text query of the search, for the headings.
    without : sequence of label, default=()
        The excluded concepts of the search, for the headings.
    inputs : iterable of path, default=()
        Files that `path` must not overwrite.
    """

    def iter_sections() -> Iterator[dict[str, object]]:
        for result_index, result in enumerate(results):
            query, paths = result.query, [hit.path for hit in result.hits]
            examples = [] if query is None else query if isinstance(query, list) else [query]
            yield {
                "result": result,
                "example_count": len(examples),
                "examples": [
                    (get_source_name(image, index), encode_thumbnail_url(image))
                    for index, image in enumerate(examples[:SHOWN_EXAMPLES], result_index)
                ],
                "hits": zip(result.hits, map_in_threads(encode_thumbnail_url, paths), strict=True),
            }

    check_page_output(path, "contact sheet", inputs)
    criteria = {"concepts": concepts, "text": text, "without": without}
    write_page("contact_sheet.html", path, sections=iter_sections(), **criteria)

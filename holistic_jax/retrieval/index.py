"""A searchable image index, stored in one file together with its model."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice, starmap
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from holistic_jax.data.labels import Label
from holistic_jax.data.sources import is_single_image, to_image_list
from holistic_jax.errors import HolisticError, report_input, warn
from holistic_jax.features.patches import Patches
from holistic_jax.features.stream import load_image, map_patches
from holistic_jax.images.reading import ImageSource, get_source_name
from holistic_jax.pipeline.concepts import CONCEPTS, ConceptScorer
from holistic_jax.pipeline.pipeline import Layers, Pipeline
from holistic_jax.pipeline.serialisation import compute_model_id, resolve_pipeline
from holistic_jax.recipes import load_recipe
from holistic_jax.retrieval import directories, index_file, visual
from holistic_jax.retrieval.directories import DirectoryTable, format_path
from holistic_jax.retrieval.entries import IndexEntry, build_entry_function
from holistic_jax.retrieval.index_file import from_blobs, get_setting
from holistic_jax.retrieval.model_replacement import ModelReplacement
from holistic_jax.retrieval.multinomials import Multinomials
from holistic_jax.retrieval.request import Concepts, SearchRequest, Space
from holistic_jax.retrieval.similarity import iter_ranked_indices
from holistic_jax.retrieval.updating import Changes, IndexUpdate
from holistic_jax.storage.inputs import FilePath
lazy from holistic_jax.estimators.context_model import ContextModel
lazy from holistic_jax.pipeline.fitting import fit_pipeline

GENERAL_CLASSES = "animal artwork building document food landscape person plant room tool vehicle"

# An encoded query image. It has a patch sample only in the visual space.
Example = tuple[IndexEntry, visual.PatchSample | None]


class Hit(NamedTuple):
    """One image that a search returned.

    Attributes
    ----------
    path : str
        Relative to the working directory if the image lies inside it, else absolute.
    score : float
        Higher is more similar. Only the scores of text alone are comparable between queries.
    concepts : dict of {label: float}
        The image's three most probable concepts, with their probabilities.
    """

    path: str
    score: float
    concepts: dict[Label, float]


class Result(NamedTuple):
    """The hits of one query.

    Attributes
    ----------
    query : image, list of images or None
        The query image. It is a list for several examples, and None for concepts or text alone.
    hits : list of Hit
        In descending order of score. Empty if the query was skipped.
    concepts : dict of {label: float}
        The query image's three most probable concepts, with their probabilities.
    unfamiliar : bool
        Whether the query image is out of the training distribution.
    skipped : bool
        Whether the query image was unusable.
    """

    query: ImageSource | list[ImageSource] | None
    hits: list[Hit]
    concepts: dict[Label, float]
    unfamiliar: bool = False
    skipped: bool = False


class Index:
    """An index that retrieves images by example, by concept or by text.

    No file stays open between calls, and each call sees what other processes have committed.

    Parameters
    ----------
    path : path
        The index file. It is created if it does not exist and `model` or `create` is given.
    model : ContextModel or path, default=None
        A fitted model or its file. If None, the model stored in the index is loaded.
    weights : path, default=None
        The directory of the model's pretrained weights, if they were moved.
    replace_model : bool, default=False
        If the index has another model, recompute its entries with `model` instead of raising.
    create : bool, default=False
        If there is neither an index nor a `model`, create the index with the recipe "siglip", for
        search by text and by example.

    Attributes
    ----------
    path : str
        The absolute path of the index file.
    model : ContextModel
        The model that computes the entries.

    Examples
    --------
    ::

        index = Index("photos.index", model)
        index.update("photos/")
        index.search("beach.jpg", k=5)
        index.search(concepts=["sky", "water"])
        index.search(text="a red barn", without=["sky"])  # with the recipe siglip
    """

    def __init__(
        self,
        path: FilePath,
        model: ContextModel | Pipeline | FilePath | None = None,
        *,
        weights: FilePath | None = None,
        replace_model: bool = False,
        create: bool = False,
    ) -> None:
        if create and model is None and not (os.path.exists(path) and os.path.getsize(path)):
            index_file.check_index_output(path)
            model = _fit_general_model(weights)
        if model is None:
            if replace_model:
                raise HolisticError("replace_model=True requires the new model; got model=None")
            self._pipeline, self._model_id = index_file.load_stored_model(path, weights)
        else:
            self._pipeline = resolve_pipeline(model, weights)
            self._model_id = compute_model_id(self._pipeline)
            index_file.create_if_new(path, self._pipeline)
        self.path = os.path.realpath(path)
        self._table_cache: dict[str, tuple[str, Multinomials]] = {}  # column: (revision, table)
        with index_file.open_index(self._display_path) as db:
            if replace_model and get_setting(db, "model") != self._model_id:
                index_file.check_index_output(self.path)
                ModelReplacement(db, self.path, self._pipeline).run()
            self._check_model(db)

    @property
    def model(self) -> ContextModel:
        """The model that computes the entries."""
        return ContextModel.from_pipeline(self._pipeline)

    def __len__(self) -> int:
        with self._open_database() as db:
            return index_file.count_rows(db, "photos")

    def __repr__(self) -> str:
        return f"Index({self.path!r})"

    def paths(self) -> list[str]:
        """List the indexed images.

        Returns
        -------
        paths : list of str
            Relative to the working directory for the images inside it, else absolute.
        """
        with self._open_database() as db:
            table = DirectoryTable(db, self.path)
            rows = db.execute("SELECT folder, path FROM photos ORDER BY path").fetchall()
            return [format_path(table.resolve_path(id_, path)) for id_, path in rows]

    def update(self, paths: FilePath | Iterable[FilePath], *, visual: bool = False) -> Changes:
        """Add new images, recompute changed ones, and drop deleted ones.

        Parameters
        ----------
        paths : path or iterable of path
            Image files and directories. Unreadable images are reported as `InputReport`.
        visual : bool, default=False
            Also store the mixtures that `space="visual"` requires, in this and all later updates.

        Returns
        -------
        changes : Changes
            The number of images added, changed, unchanged and removed.
        """
        path_list = _to_path_list(paths)
        index_file.check_index_output(self.path)
        with self._open_database() as db:
            return IndexUpdate(db, self.path, self._pipeline, visual).run(path_list)

    def remove(self, paths: FilePath | Iterable[FilePath]) -> int:
        """Remove images from the index. No image file is modified.

        Parameters
        ----------
        paths : path or iterable of path
            Image files and directories. They need not exist.

        Returns
        -------
        removed_count : int
        """
        with self._open_database():  # raises if the index has another model
            return remove_images(self._display_path, paths).total()

    def search(
        self,
        photo: ImageSource | Iterable[ImageSource] | None = None,
        *,
        concepts: Concepts = (),
        text: str | None = None,
        without: Concepts = (),
        k: int = 10,
        space: Space = "context",
        min_score: float | None = None,
    ) -> list[Hit]:
        """Return the images that best match one query.

        Parameters
        ----------
        photo : path, bytes, file object, PIL image, ndarray or iterable of these, default=None
            The example image. Several examples form one query.
        concepts : label or iterable of label, default=()
            Concepts that every hit must match. With neither `photo` nor `text`, the images are
            instead ranked by their mean log probability of these concepts.
        text : str, default=None
            A text query, which requires a recipe with a text encoder. Terms written as `-word` or
            `-"a phrase"` are added to `without`.
        without : label or iterable of label, default=()
            Concepts that no hit may match; with a text encoder, any text.
        k : int, default=10
            The maximum number of hits.
        space : {"context", "semantic", "visual"}, default="context"
            Compare CMNs and embeddings, SMNs, or patches. "visual" requires `photo`, and an index
            that was updated with `visual=True`.
        min_score : float, default=None
            Hits with a lower score are dropped, with a warning if none remains. None drops only the
            weak hits of `text` without `photo`; `-inf` keeps every hit.

        Returns
        -------
        hits : list of Hit
            At most `k`, in descending order of score.
        """
        request = self._build_request(k, space, concepts, text, without, min_score)
        sources: Any = () if photo is None else photo
        images = [sources] if is_single_image(sources) else to_image_list(sources)
        if len(images) == 1:  # with several images, an unusable one is only skipped
            decoded = load_image(self._pipeline.extractor, images[0])
            if decoded.pixels is None:
                raise HolisticError(f"{get_source_name(images[0], 0)}: {decoded.problem}")
        examples = [example for _, example in self._encode_examples(images, space) if example]
        if photo is not None and not examples:
            raise HolisticError("no usable image was found")
        if not (examples or request.concepts) and request.text is None:
            raise HolisticError(
                "nothing to search for; pass an image, a concept or text that is not an exclusion"
            )
        if space == "visual" and not examples:
            raise HolisticError("space='visual' requires a query image; got only concepts")
        return self._find_hits(request, examples)

    def search_each(
        self,
        photos: Iterable[ImageSource],
        *,
        concepts: Concepts = (),
        text: str | None = None,
        without: Concepts = (),
        k: int = 10,
        space: Space = "context",
        min_score: float | None = None,
    ) -> Iterator[Result]:
        """Search with each image as a separate query, lazily.

        Parameters
        ----------
        photos : iterable of path, bytes, file object, PIL image or ndarray
            The query images. Unusable images are skipped and reported as `InputReport`.
        concepts, without : label or iterable of label, default=()
            Concepts that every hit must match, and that no hit may match.
        text : str, default=None
            A text query that is combined with each image, as in `search`.
        k : int, default=10
            The maximum number of hits per query.
        space : {"context", "semantic", "visual"}, default="context"
            As in `search`.
        min_score : float, default=None
            Hits with a lower score are dropped.

        Returns
        -------
        results : iterator of Result
            One for each of `photos`, in order.
        """
        images = photos if isinstance(photos, Iterator) else to_image_list(photos)
        request = self._build_request(k, space, concepts, text, without, min_score)

        def build_result(image: ImageSource, example: Example | None) -> Result:
            if example is None:
                return Result(image, [], {}, skipped=True)
            prediction, hits = example[0].prediction, self._find_hits(request, [example])
            log_probs = prediction.log_smn if space == "semantic" else prediction.log_probabilities
            top_concepts = request.get_top_concepts(log_probs)
            return Result(image, hits, top_concepts, bool(prediction.unfamiliar))

        return starmap(build_result, self._encode_examples(images, space))

    def _build_request(self, k: int, space: Space, *query: Any) -> SearchRequest:
        if space == "visual":
            with self._open_database() as db:
                if not get_setting(db, "visual"):
                    raise HolisticError(
                        f"{self._display_path} was built without visual search; "
                        "index the images again with --visual (in Python, visual=True)"
                    )
        return SearchRequest(self._pipeline, k, space, *query)

    def _encode_examples(
        self, images: Iterable[ImageSource], space: Space
    ) -> Iterator[tuple[ImageSource, Example | None]]:
        """Yield each query image with its encoding, which is None if the image is unusable."""
        compute_entries = build_entry_function(self._pipeline)
        sample_patches = visual.build_sampling_function(self._pipeline)

        def encode_batch(batch: Patches) -> Example:
            return compute_entries(batch), sample_patches(batch) if space == "visual" else None

        examples = map_patches(encode_batch, self._pipeline.extractor, images, "Searching")
        for index, (image, example) in enumerate(examples):
            if example and example[0].prediction.unfamiliar:
                reason = "unfamiliar: unlike the model's training images"
                report_input(get_source_name(image, index), reason, skipped=False)
            yield image, example

    def _find_hits(self, request: SearchRequest, examples: list[Example]) -> list[Hit]:
        """Score every image, apply the concept filters, and return the top `request.k`."""
        with self._open_database() as db:
            if examples or request.text is not None:
                content_ids, scores = self._score_images(db, request, examples)
                required = request.concepts
            else:
                table = self._load_table(db, request, request.concept_column, request.has_text)
                content_ids, scores = table.content_ids, table.score_by_concepts(request.concepts)
                required = []
            if required or request.excluded_concepts or request.excluded_texts:
                with_embeddings = bool(request.excluded_texts)
                table = self._load_table(db, request, request.concept_column, with_embeddings)
                mask = _compute_filter_mask(table, request, required)
                if content_ids is not table.content_ids:
                    mask = np.isin(content_ids, table.content_ids[mask])
                content_ids, scores = content_ids[mask], scores[mask]
            if required and not len(content_ids):
                names = " and ".join(f"'{request.vocabulary[index]}'" for index in required)
                warn(f"no indexed image matches {names}; search by concepts alone for the nearest")
            min_score = -np.inf
            if request.text is not None and not examples and len(scores):
                content_ids, scores = self._match_shortlist(db, request, content_ids, scores)
                min_score = CONCEPTS.min_search_score
            min_score = min_score if request.min_score is None else request.min_score
            if len(scores) and scores.max() < min_score:
                warn(
                    f"no indexed image matches the query: the best score is {scores.max():.2f}, "
                    f"and --min-score (in Python, min_score) is {min_score:g}"
                )
            hits = islice(self._iter_hits(db, request, content_ids, scores), min(request.k, 2**31))
            return [hit for hit in hits if hit.score >= min_score]

    def _match_shortlist(
        self, db: Connection, request: SearchRequest, content_ids: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `content_ids` with the best `scores`, and their match scores for the text."""
        table = self._load_table(db, request, request.similarity_column, with_embeddings=True)
        assert table.embeddings is not None
        assert request.text is not None
        size = min(max(request.k, CONCEPTS.shortlist_size), len(scores))
        content_ids = content_ids[list(islice(iter_ranked_indices(scores, size), size))]
        vectors = table.embeddings.dequantise_rows(table.content_ids.searchsorted(content_ids))
        return content_ids, self._concept_scorer.compute_scores(vectors, request.text[None])[:, 0]

    @cached_property
    def _concept_scorer(self) -> ConceptScorer:
        return ConceptScorer(self._pipeline)

    def _score_images(
        self, db: Connection, request: SearchRequest, examples: list[Example]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the content ids, and their similarity to `examples` and to `request.text`."""
        column, uses_embeddings = request.similarity_column, request.uses_embeddings
        table = self._load_table(db, request, column, uses_embeddings or request.has_text)
        if samples := [sample for _, sample in examples if sample is not None]:
            content_ids, scores = visual.score_stored_mixtures(db, self._pipeline, samples)
            if count := np.isin(table.content_ids, content_ids, invert=True).sum():
                warn(f"{count:,} images were indexed without --visual, and are not searched")
            return content_ids, scores
        vectors = np.array([entry.vector for entry, _ in examples])
        if table.embeddings is not None and request.text is not None:
            return table.content_ids, table.embeddings.score_by_text(request.text, vectors)
        log_probs = np.array([getattr(entry.prediction, column) for entry, _ in examples])
        scores = table.score_by_example(log_probs, vectors if uses_embeddings else None)
        return table.content_ids, scores

    def _iter_hits(
        self, db: Connection, request: SearchRequest, content_ids: np.ndarray, scores: np.ndarray
    ) -> Iterator[Hit]:
        """Yield hits by descending score. A content id has one path per copy, or none."""
        query = f"""SELECT folder, path, {request.concept_column} FROM photos
            JOIN descriptions USING (content) WHERE content = ? ORDER BY path"""
        table = DirectoryTable(db, self.path)
        for index in iter_ranked_indices(scores, request.k):
            for id_, path, blob in db.execute(query, [int(content_ids[index])]).fetchall():
                concepts = request.get_top_concepts(from_blobs([blob], len(request.vocabulary))[0])
                display_path = format_path(table.resolve_path(id_, path))
                yield Hit(display_path, float(scores[index]), concepts)

    def _load_table(
        self, db: Connection, request: SearchRequest, column: str, with_embeddings: bool
    ) -> Multinomials:
        """Return `column` from the cache, reloading it if it is stale or lacks embeddings."""
        revision, width = get_setting(db, "revision"), len(request.vocabulary)
        cached_revision, table = self._table_cache.get(column, ("", None))
        if not table or cached_revision != revision or (with_embeddings and not table.embeddings):
            table = Multinomials.load(db, column, width, self._pipeline, with_embeddings)
            self._table_cache[column] = revision, table
        return table

    @property
    def _display_path(self) -> str:
        return format_path(os.fsencode(self.path))

    @contextmanager
    def _open_database(self) -> Iterator[Connection]:
        with index_file.open_index(self._display_path) as db:
            self._check_model(db)
            yield db

    def _check_model(self, db: Connection) -> None:
        if get_setting(db, "model") != self._model_id:
            raise HolisticError(
                f"{self._display_path} belongs to another model; to replace that model, use "
                "--replace-model (in Python, replace_model=True)"
            )


def _fit_general_model(weights: FilePath | None) -> Pipeline:
    """Fit a zero-shot model of `GENERAL_CLASSES`, to which no image is unfamiliar."""
    recipe = load_recipe("siglip", **({"weights": weights} if weights else {}))
    pipeline, _ = fit_pipeline(recipe, (), (), 0, names=GENERAL_CLASSES.split())
    return replace(pipeline, layers=Layers(pipeline.layers.appearance, pipeline.layers.context))


def remove_images(index_path: FilePath, paths: FilePath | Iterable[FilePath]) -> Counter[str]:
    """Delete the entries at or under `paths`, and count them by path. No model is loaded."""
    removed_counts: Counter[str] = Counter()
    delete = "DELETE FROM photos WHERE path = ? OR path BETWEEN ? AND ?"
    with index_file.open_index(index_path) as db:
        with index_file.begin_transaction(db):
            DirectoryTable(db, index_path).record_moves()
            for path in _to_path_list(paths):
                for alias in directories.get_path_aliases(path):
                    cursor = db.execute(delete, [alias, *directories.get_path_range(alias)])
                    removed_counts[path] += cursor.rowcount
            index_file.drop_unused_rows(db)
        index_file.vacuum_index(db)
    return removed_counts


def _compute_filter_mask(
    table: Multinomials, request: SearchRequest, required: list[int]
) -> np.ndarray:
    """Return the mask of the images that match all `required` concepts and no exclusion."""
    mask = table.match_concepts(required, request.log_thresholds)
    for concept in request.excluded_concepts:
        mask &= ~table.match_concepts([concept], request.log_thresholds)
    for text in request.excluded_texts:
        assert table.embeddings is not None
        mask &= ~table.embeddings.match_text(text)
    return mask


def _to_path_list(paths: FilePath | Iterable[FilePath]) -> list[str]:
    items = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise HolisticError("paths must be paths of image files or directories, not arrays")
    path_list = [os.fspath(item) for item in items]
    if invalid_paths := [path for path in path_list if not path or "\0" in path]:
        raise HolisticError(f"{invalid_paths[0]!r} is not a valid file name")
    return path_list

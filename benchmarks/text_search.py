"""Text search and general concepts, in an index that was created without a model.

Everything runs except the network, whose embeddings are cached on disk.
"""

import json
import re
import tomllib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.names import CachedSiglip, load_pool
from benchmarks.table import Row
from benchmarks.timing import create_temporary_directory
from benchmarks.unlabelled_draws import load_cached_arrays
from holistic_jax import HolisticWarning, Index
from holistic_jax.appearance.sketched_pca import quantise_int8
from holistic_jax.appearance.vocabulary import Vocabulary
from holistic_jax.appearance.zero_shot import PROMPTS, embed_names
from holistic_jax.evaluation.ranking import mean_average_precision
from holistic_jax.features.siglip import Siglip
from holistic_jax.pipeline.concepts import CONCEPTS, ConceptScorer
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.recipes import load_recipe
from holistic_jax.retrieval.index import GENERAL_CLASSES

COLUMNS = "What, in %", "N15", "Aerial", "Pets", "Places"
QUERIES = tomllib.loads(Path(__file__).with_name("text_queries.toml").read_text("utf-8"))
BIRDS = "eagle flamingo heron hummingbird owl pelican penguin robin sparrow woodpecker"
Metrics = defaultdict[str, list[float]]


@cache
def load_query_embeddings() -> dict[str, np.ndarray]:
    """Map each prompt of a query to the mean embedding of that query's prompts."""
    groups = (group for collection in COLUMNS[1:] for group in QUERIES[collection].values())
    texts = sorted({*QUERIES["absent"], *GENERAL_CLASSES.split()}.union(*groups))
    arrays = load_cached_arrays(
        "siglip-queries", lambda: dict(zip(texts, embed_names(Siglip(), texts), strict=True))
    )
    return {
        prompt.format(text.replace("-", " ")): arrays[text] for text in texts for prompt in PROMPTS
    }


class CachedQueries(CachedSiglip, frozen=True):
    def embed_text(self, texts: Sequence[str]) -> np.ndarray:
        vectors = load_query_embeddings() | load_pool(self.weights).texts
        return np.stack([vectors[text] for text in texts])


def build_index(collection: str) -> tuple[Index, list[str]]:
    directory, placeholders = create_temporary_directory(), load_pool(collection).placeholders
    paths = [str(directory / f"{row}.png") for row in range(len(placeholders))]
    for path, pixels in zip(paths, placeholders, strict=True):
        Image.fromarray(pixels).save(path)
    recipe = replace(load_recipe("siglip"), extractor=CachedQueries(collection))
    with patch("holistic_jax.retrieval.index.load_recipe", return_value=recipe):
        index = Index(directory / "pool.index", create=True)
    index.update(paths)
    return index, paths


def measure_text_search(collection: str, index: Index, metrics: Metrics) -> None:
    classes, y_true, *_ = load_pool(collection)
    for kind, texts in ("unrelated", QUERIES["absent"]), ("related", QUERIES[collection]["near"]):
        is_empty = [not index.search(text=text) for text in texts]
        metrics["Absent things that return nothing"] += is_empty
        metrics[f"– {kind} to the collection"] += is_empty
    queries = {"name": {name: re.escape(name) for name in classes}} | QUERIES[collection]
    for kind in "name", "coarse", "phrase":
        for text, pattern in queries[kind].items():
            hits = index.search(text=text, k=len(y_true), min_score=-np.inf)
            labels = classes[y_true[[int(Path(hit.path).stem) for hit in hits]]]
            is_true = np.array([bool(re.fullmatch(pattern, label)) for label in labels])
            is_kept = np.array([hit.score >= CONCEPTS.min_search_score for hit in hits])
            for description in "True top-10 hits that are kept", f"– {kind} queries":
                metrics[description] += is_kept[:10][is_true[:10]].tolist()
            if kind == "name":
                metrics["Class names: precision at 20"].append(is_true[:20].mean())
                metrics["A class's name returns nothing once its images are removed"].append(
                    not is_kept[~is_true].any()
                )


def measure_example_search(
    collection: str, index: Index, paths: list[str], metrics: Metrics
) -> None:
    _, y_true, embeddings, *_ = load_pool(collection)
    rows = np.random.default_rng(0).permutation(len(paths))[:50]
    scores = np.zeros((len(rows), len(paths)))
    for row, result in zip(
        scores, index.search_each([paths[i] for i in rows], k=len(paths)), strict=True
    ):
        row[[int(Path(hit.path).stem) for hit in result.hits]] = [hit.score for hit in result.hits]
    cosines, relevant = embeddings[rows] @ embeddings.T, y_true[rows, None] == y_true
    for description, values in ("Search by example: MAP", scores), ("– plain cosine", cosines):
        metrics[description].append(mean_average_precision(values, relevant)[0])


def select_concepts(
    pipeline: Pipeline, vectors: np.ndarray, names: Sequence[str], embeddings: np.ndarray
) -> list[dict[str, float]]:
    encoded_names = np.frombuffer(json.dumps(list(names)).encode(), np.uint8)
    vocabulary = Vocabulary(encoded_names, *quantise_int8(embeddings))
    scorer = ConceptScorer(
        replace(pipeline, layers=pipeline.layers._replace(vocabulary=vocabulary))
    )
    return list(map(scorer.select_concepts, vectors))


def measure_concepts(collection: str, pipeline: Pipeline, metrics: Metrics) -> None:
    classes, y_true, vectors, *_ = load_pool(collection)
    built_in = ConceptScorer(pipeline)
    counts = [len(built_in.select_concepts(vector)) for vector in vectors]
    metrics["Images with a built-in concept"] += [count > 0 for count in counts]
    metrics["Built-in concepts for each 100 images"] += counts
    birds = built_in.embeddings[[built_in.names.index(name) for name in BIRDS.split()]]
    tags = select_concepts(pipeline, vectors, BIRDS.split(), birds)
    metrics["Ten birds as the vocabulary: images with no concept"] += [not row for row in tags]
    names = classes[::2].tolist()
    tags = select_concepts(pipeline, vectors, names, embed_names(pipeline.extractor, names))
    for label, row in zip(classes[y_true], tags, strict=True):
        if label in names:
            metrics["Every second class as the vocabulary: its images get it"].append(label in row)
        else:
            metrics["– the other images get no concept"].append(not row)


def measure_rows() -> Iterator[Row]:
    warnings.simplefilter("ignore", HolisticWarning)  # of each query that returns nothing
    columns: list[Metrics] = []
    for collection in COLUMNS[1:]:
        columns.append(metrics := defaultdict(list))
        index, paths = build_index(collection)
        measure_text_search(collection, index, metrics)
        measure_example_search(collection, index, paths, metrics)
        measure_concepts(collection, index.model.pipeline_, metrics)
    for description in columns[0]:
        yield Row(description, *(f"{100 * np.mean(column[description]):.1f}" for column in columns))

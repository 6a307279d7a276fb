"""Search by example among classes that the model never saw, and among its training classes.

For the former it learns 35 Corel CDs, and the other 15 are searched.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import QUERIES
from benchmarks.datasets import get_data_path
from benchmarks.splits import SEEDS, Subset, load_split
from benchmarks.table import Row, format_score
from holistic_jax import ContextModel, load_dataset
from holistic_jax.appearance.layer import VectorLayer
from holistic_jax.evaluation.ranking import mean_average_precision
from holistic_jax.features.patches import compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.pipeline.pipeline import Prediction
from holistic_jax.pytrees import stack_trees
from holistic_jax.retrieval.entries import build_entry_function
from holistic_jax.retrieval.multinomials import search_scores
from holistic_jax.retrieval.similarity import similarities

RARE_CLASS_SIZE = 10  # images of each novel class among the known ones


class Encodings(NamedTuple):
    labels: np.ndarray
    prediction: Prediction
    vectors: np.ndarray
    full: np.ndarray  # the appearance layer's own vectors, or None unless `full` is set

    @classmethod
    def from_model(cls, model: ContextModel, part: Subset, full: bool) -> Encodings:
        pipeline = model.pipeline_
        layer = pipeline.layers.appearance
        assert isinstance(layer, VectorLayer)
        compute_entries = build_entry_function(pipeline)
        encode_batch = compile_batched(type(layer).encode_image, layer)
        rows = map_patches(
            lambda batch: (*compute_entries(batch)[:2], encode_batch(batch) if full else None),
            *(pipeline.extractor, part.images, "Describing"),
        )
        return cls(part.labels, *stack_trees(row for _, row in rows))


def measure_rows() -> Iterator[Row]:
    yield from measure_novel_classes("default")
    yield from measure_known_classes("default", "0.876")


def measure_novel_classes(recipe: str) -> Iterator[Row]:
    """Corel's test images of the 15 are the queries, and its training images the database."""
    path = get_data_path("corel5k/captions.csv")
    loaded = (load_dataset(path, name, label_column="cd") for name in ("train", "test"))
    training, test = (Subset(images, np.array(labels)) for images, labels in loaded)
    new = np.random.default_rng(0).permutation(np.unique(training.labels))[:15]
    (known_training, database), (known_test, queries) = (
        [
            part.select_images(np.flatnonzero(np.isin(part.labels, new) == is_new))
            for is_new in (False, True)
        ]
        for part in (training, test)
    )
    model = ContextModel(recipe).fit(*known_training)
    query_encodings = Encodings.from_model(model, queries, True)
    few = database.split_per_class(RARE_CLASS_SIZE, 0)[0]
    mixed = Subset(few.images + known_test.images, np.concatenate([few.labels, known_test.labels]))
    for description, part, target in ("novel", database, "−0.02"), ("rare novel", mixed, ""):
        ours, by_cmn, by_cosine = compute_maps(
            model, query_encodings, Encodings.from_model(model, part, True)
        )
        yield format_score(
            f"`{recipe}`, {description}: against the full vectors' cosine", ours, by_cosine, target
        )
        yield format_score(f"`{recipe}`, {description}: against CMNs alone", ours, by_cmn)


def measure_known_classes(recipe: str, target: str) -> Iterator[Row]:
    runs = []
    for seed in SEEDS:
        training, test = load_split("N15", seed)
        model = ContextModel(recipe, random_state=seed).fit(*training)
        runs.append(
            compute_maps(
                model,
                *(
                    Encodings.from_model(model, x, False)
                    for x in test.split_per_class(QUERIES, seed)
                ),
            )
        )
    yield format_score(
        f"`{recipe}`, known: against CMNs alone", *np.mean(runs, 0), target, digits=4
    )


def compute_maps(model: ContextModel, queries: Encodings, database: Encodings) -> list[float]:
    """By the default search, by CMNs alone, and by the cosine of any full vectors."""
    tables = [
        search_scores(model.pipeline_, queries[1:3], database[1:3]),
        similarities(queries.prediction.log_cmn, database.prediction.log_cmn, "overlap"),
    ]
    if queries.full is not None:
        tables.append(queries.full @ database.full.T / np.linalg.norm(database.full, axis=1))
    relevant = queries.labels[:, None] == database.labels
    return [mean_average_precision(table, relevant)[0] for table in tables]

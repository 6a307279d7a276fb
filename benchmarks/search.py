"""Large indexes: a query on a million images, and a new `dinov2` model for 100,000.

The stored rows are random. Describing the query image is not timed.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from benchmarks.table import Row, format_duration
from benchmarks.timing import create_temporary_directory, measure_min_seconds
from holistic_jax import ContextModel, Index
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.pipeline.pipeline import Prediction
from holistic_jax.retrieval.embeddings import ZERO_POINT
from holistic_jax.retrieval.entries import IndexEntry
from holistic_jax.retrieval.index_file import (
    FLOAT16,
    begin_transaction,
    mark_revised,
    open_index,
    to_blob,
)

CONCEPTS, DIMENSIONS, HITS, SUPPORT_VECTORS = 15, 768, 10, 1500


def build_random_index(model: ContextModel, vectors: np.ndarray, with_means: bool) -> Index:
    """Image `/n.jpg` has row n of `vectors`, and of random logs as its SMN and its CMN."""
    index = Index(create_temporary_directory() / "random.index", model)
    rng = np.random.default_rng(1)
    logs = log_softmax(4 * rng.standard_normal((len(vectors), CONCEPTS), np.float32), -1)
    hashes = np.sort(rng.integers(-(2**63), 2**63, len(vectors))).tolist()
    with open_index(index.path) as db, begin_transaction(db):
        db.execute("PRAGMA cache_size = -1000000")
        db.execute("INSERT INTO folders VALUES (1, ?, ?)", [b"/", b"/"])
        db.executemany(
            "INSERT INTO photos VALUES (?, 1, ?, 0, '')",
            ((b"/%d.jpg" % row, content) for row, content in enumerate(hashes)),
        )
        rows = zip(hashes, map(to_blob, logs), map(bytes, vectors), strict=True)
        db.executemany("INSERT INTO descriptions VALUES (?1, ?2, ?2, NULL, ?3)", rows)
        if with_means:
            means = (to_blob((row - np.float32(ZERO_POINT)) / 64, FLOAT16) for row in vectors)
            db.executemany("INSERT INTO means VALUES (?, ?)", zip(hashes, means, strict=True))
        mark_revised(db)
    return index


def generate_vectors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 256, (count, DIMENSIONS), np.uint8)


def generate_scenes() -> tuple[list[np.ndarray], np.ndarray]:
    images, _ = synthetic_scenes(5, size=(64, 64))
    return images, np.arange(len(images)) % CONCEPTS


def measure_rows() -> Iterator[Row]:
    yield from measure_query(1_000_000)
    yield from measure_model_replacement(100_000)


def measure_query(count: int) -> Iterator[Row]:
    model = ContextModel("fast", size=64, gaussians=8, max_patches=4000).fit(*generate_scenes())
    index = build_random_index(model, vectors := generate_vectors(count), with_means=False)
    vectors = np.subtract(vectors, ZERO_POINT, dtype=np.float32)
    logs = log_softmax(np.arange(CONCEPTS, dtype=np.float32), -1)
    query = IndexEntry(Prediction(logs, logs, np.array(False)), vectors[7])
    request = index._build_request(HITS, "context")

    def query_index() -> list[str]:
        return [hit.path for hit in index._find_hits(request, [(query, None)])]

    def multiply_vectors() -> np.ndarray:
        return np.asarray(vectors @ query.vector)

    (loading,) = measure_min_seconds(query_index, rounds=1, clock=time.process_time)
    yield Row(f"Loading {count:,} images, in CPU time", f"{loading:.2g} s")
    times = measure_min_seconds(query_index, multiply_vectors, rounds=10, clock=time.process_time)
    yield format_duration(
        "A query, against one float32 product, in CPU time", *times, "at most 1.5×"
    )
    embeddings = index._table_cache["log_cmn"][1].embeddings
    size = (embeddings.vectors.nbytes + embeddings._squared_norms.nbytes) / count
    yield Row("An image's vector in memory", f"{size:.0f} bytes", target="at most 1,024")
    assert query_index()[0] == "/7.jpg"


def measure_model_replacement(count: int) -> Iterator[Row]:
    """The new model has the prediction cost of one with `SUPPORT_VECTORS` training images."""
    model = ContextModel("dinov2").fit(*generate_scenes())
    path = build_random_index(model, generate_vectors(count), with_means=True).path
    layers = model.pipeline_.layers
    support_vectors = np.resize(
        layers.appearance.support_vectors, (SUPPORT_VECTORS - len(generate_scenes()[0]), DIMENSIONS)
    )
    larger = layers.appearance.add_support_vectors(
        support_vectors, np.zeros((CONCEPTS, len(support_vectors)), np.float32)
    )
    new = replace(model.pipeline_, layers=layers._replace(appearance=larger))
    start = time.perf_counter(), time.process_time()
    assert len(Index(path, new, replace_model=True)) == count
    seconds, cpu = time.perf_counter() - start[0], time.process_time() - start[1]
    description = f"A new `dinov2` model for {count:,} images"
    yield Row(description, f"{seconds:.0f} s ({cpu:.0f} s of CPU)", target="under 60 s")

"""Discovery in many embedded images: blends of the embeddings of Places' 100 classes.

Everything runs except decoding and the network.
"""

import resource
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from sklearn.preprocessing import normalize

from benchmarks.names import load_pool
from benchmarks.open_world import CachedConcepts
from benchmarks.table import Row, format_memory
from holistic_jax.features.patches import Patches
from holistic_jax.pipeline.fitting import fit_pipeline
from holistic_jax.recipes import load_recipe

COUNTS = 10_000, 100_000
PLACE_VALUES = np.array([2**16, 2**8, 1])


@cache
def generate_embeddings() -> np.ndarray:
    """Each is a random blend of two images of one class, so that none duplicates another."""
    pool, rng = load_pool("Places"), np.random.default_rng(0)
    by_class = pool.embeddings.reshape(len(pool.classes), -1, pool.embeddings.shape[1])
    classes = rng.integers(len(by_class), size=max(COUNTS))
    x = by_class[classes, rng.integers(by_class.shape[1], size=len(classes))]
    x += by_class[classes, rng.integers(by_class.shape[1], size=len(classes))]
    return normalize(x, copy=False)


class GeneratedEmbeddings(CachedConcepts, frozen=True):
    def __call__(self, images: Sequence[np.ndarray]) -> Patches:
        indices = [image[0, 0] @ PLACE_VALUES for image in images]
        return Patches.from_means(generate_embeddings()[indices])


def measure_rows() -> Iterator[Row]:
    recipe = replace(load_recipe("siglip"), extractor=GeneratedEmbeddings("Places"))
    for count in COUNTS:
        images = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
        images[:, 0, 0] = np.arange(count)[:, None] // PLACE_VALUES % 256
        start = time.perf_counter()
        pipeline, _ = fit_pipeline(recipe, (), (), 0, unlabelled=images)
        seconds = time.perf_counter() - start
        description = f"{count:,}: discovery of {len(pipeline.classes)} classes"
        yield Row(description, f"{seconds:.0f} s", target="180 s" * (count == max(COUNTS)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield format_memory(
        "Peak memory", peak / 2 ** (30 if sys.platform == "darwin" else 20), target="4 GiB"
    )

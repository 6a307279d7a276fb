"""Compute and store the index entry of an image.

Shapes: B images, D descriptor dimensions, d embedding dimensions.
"""

from collections.abc import Callable, Container, Iterator
from functools import partial
from sqlite3 import Connection
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.pipeline.pipeline import Layers, Pipeline, Prediction, compute_embedding
from holistic_jax.retrieval.embeddings import quantise_embeddings
from holistic_jax.retrieval.index_file import FLOAT16, PAGE_ROWS, STAGING_PREFIX, to_blob
from holistic_jax.retrieval.similarity import refine_top_log_probability
from holistic_jax.retrieval.visual import Mixture, build_mixture_function


class IndexEntry(NamedTuple):
    """The model outputs that an index stores for one image, or for a batch."""

    prediction: Prediction
    vector: Float[np.ndarray, "*B d"]
    mean_descriptor: Float[np.ndarray, "*B D"] | None = None  # only for an expensive extractor
    mixture: Mixture | None = None  # only for visual search

    def write_rows(
        self, db: Connection, content_id: int | None, staged: Container[str] = ()
    ) -> None:
        """Insert the entry. For the tables named in `staged`, write to the staging table."""
        log_smn = to_blob(refine_top_log_probability(self.prediction.log_smn))
        log_cmn = to_blob(refine_top_log_probability(self.prediction.log_cmn))
        log_tags = self.prediction.log_tag_probabilities
        tags = None if log_tags is None else to_blob(log_tags)
        vector = quantise_embeddings(self.vector).tobytes()
        rows = {"descriptions": [log_smn, log_cmn, tags, vector]}
        if self.mean_descriptor is not None:
            rows["means"] = [to_blob(self.mean_descriptor, FLOAT16)]
        if self.mixture is not None:
            rows["mixtures"] = [to_blob(self.mixture)]
        for table, row in rows.items():
            target = STAGING_PREFIX + table if table in staged else table
            insert = f"INSERT OR IGNORE INTO {target} VALUES (?{', ?' * len(row)})"
            db.execute(insert, [content_id, *row])


def build_entry_function(
    pipeline: Pipeline, visual: bool = False
) -> Callable[[Patches], IndexEntry]:
    """Return a function that computes the entries of a batch, with mixtures if `visual`."""
    encode_batch = compile_batched(_encode_image, pipeline.layers, pipeline.recipe.pooling)
    fit_mixtures = build_mixture_function(pipeline) if visual else None

    def compute_entries(batch: Patches) -> IndexEntry:
        prediction, vector, mean = encode_batch(batch)
        mixture: Any = fit_mixtures(batch) if fit_mixtures else None
        mean = mean if pipeline.extractor.is_expensive else None
        return IndexEntry(prediction, vector, mean, mixture)

    return compute_entries


def compute_entries_from_means(
    pipeline: Pipeline, means: Float[np.ndarray, "B D"]
) -> Iterator[IndexEntry]:
    """Yield the entries of up to `PAGE_ROWS` images, treating each mean as a single patch."""
    patches = Patches.from_means(pad_rows(means, PAGE_ROWS)[0])
    layers = pipeline.layers._replace(novelty_detector=None, open_set_detector=None)  # not stored
    prediction, vectors, _ = jax.device_get(_encode_batch(layers, pipeline.recipe.pooling, patches))
    for index in range(len(means)):
        fields = (None if field is None else field[index] for field in prediction)
        yield IndexEntry(Prediction._make(fields), vectors[index])


def _encode_image(layers: Layers, pooling: SmnPooling, patches: Patches) -> tuple[Any, ...]:
    prediction = layers.predict_image(pooling, patches)
    vector = compute_embedding(layers.appearance, patches, prediction.log_smn)
    return prediction, vector, patches.mean_descriptor


@jax.jit
def _encode_batch(layers: Layers, pooling: SmnPooling, batch: Patches) -> tuple[Any, ...]:
    return jax.vmap(partial(_encode_image, layers, pooling))(batch)

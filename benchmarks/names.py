"""The recipe `siglip` from names, labels and unlabelled images, beside StatA.

Fits run the whole pipeline except the network, whose embeddings are cached on disk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from benchmarks.datasets import get_data_path
from benchmarks.splits import DIRECTORIES, SEEDS
from benchmarks.stata import run_stata
from benchmarks.table import Row
from benchmarks.unlabelled_draws import (
    SHAPES,
    draw_collection,
    format_cells,
    hold_out_classes,
    load_cached_arrays,
)
from holistic_jax.appearance.zero_shot import PROMPTS, embed_names
from holistic_jax.data.class_names import normalise_to_text
from holistic_jax.features.patches import DescriptorGroup, Patches, SquareSize
from holistic_jax.features.siglip import Siglip
from holistic_jax.features.stream import map_patches
from holistic_jax.pipeline.fitting import fit_pipeline
from holistic_jax.recipes import load_recipe

COLUMNS = "What", "N15", "Aerial", "Places", "Mean"
POOL = {"N15": 130, "Aerial": 120, "Places": 25}  # images a class
MAX_CLASS_SIZES = {"N15": 80, "Aerial": 100, "Places": 21}
LABELS = {"N15": 100, "Aerial": 40, "Places": 15}


class Pool(NamedTuple):
    classes: np.ndarray
    y_true: np.ndarray
    embeddings: np.ndarray
    texts: dict[str, np.ndarray]
    placeholders: np.ndarray  # a small noise image for each image, which encodes its index


@cache
def load_pool(collection: str) -> Pool:
    rng = np.random.default_rng(0)
    directories = sorted(get_data_path(DIRECTORIES[collection]).glob("*/"))
    paths = [
        path
        for directory in directories
        for path in rng.permutation(sorted(directory.iterdir()))[: POOL.get(collection)]
    ]
    texts = [
        prompt.format(normalise_to_text(directory.name))
        for directory in directories
        for prompt in PROMPTS
    ]

    def compute_embeddings() -> dict[str, np.ndarray]:
        extractor = load_recipe("siglip").extractor
        rows = map_patches(lambda batch: batch.descriptors.mean(1), extractor, paths, "Describing")
        return {"images": np.stack([row for _, row in rows]), "texts": Siglip().embed_text(texts)}

    arrays = load_cached_arrays(f"siglip-{collection}", compute_embeddings)
    placeholders = rng.integers(0, 256, (len(paths), 32, 32, 3), np.uint8)
    placeholders[:, 0, 0, :2] = np.transpose(np.divmod(np.arange(len(paths)), 256))
    classes, y_true = np.unique([path.parent.name for path in paths], return_inverse=True)
    return Pool(
        classes,
        y_true,
        arrays["images"],
        dict(zip(texts, arrays["texts"], strict=True)),
        placeholders,
    )


class CachedSiglip(Siglip, frozen=True):
    """Maps a placeholder to its image's embedding, as one patch. `weights` names the pool."""

    is_expensive = False
    group_widths = {DescriptorGroup.SHAPE: 768}  # noqa: RUF012
    working_size = SquareSize(32)

    def __call__(self, images: Sequence[np.ndarray]) -> Patches:
        indices = [image[0, 0, :2] @ [256, 1] for image in images]
        return Patches.from_means(load_pool(self.weights).embeddings[indices])

    def load_weights(self, allow_download: bool = True) -> str:
        return ""

    def hash_text_encoder(self) -> str:
        return Siglip().hash_text_encoder()

    def read_logit_bias(self) -> float:
        return Siglip().read_logit_bias()

    def embed_text(self, texts: Sequence[str]) -> np.ndarray:
        return np.stack([load_pool(self.weights).texts[text] for text in texts])


def fit_and_predict(
    collection: str,
    names: Sequence[str],
    labelled: np.ndarray,
    unlabelled: np.ndarray,
    **settings: str,
) -> np.ndarray:
    """The probabilities that a model gives to all the pool."""
    classes, y_true, embeddings, _, placeholders = load_pool(collection)
    recipe = replace(load_recipe("siglip", **settings), extractor=CachedSiglip(collection))
    images = placeholders[labelled], classes[y_true[labelled]]
    pipeline, _ = fit_pipeline(recipe, *images, 0, names=names, unlabelled=placeholders[unlabelled])
    return np.exp(pipeline.predict_batch(Patches.from_means(embeddings)).log_cmn)


def measure_unlabelled(
    collection: str, shape: str, seed: int, novel_fraction: float = 0.0
) -> np.ndarray:
    """`Draw.compute_metrics` of zero-shot, of our fit and of StatA, which skips new images."""
    classes, y_true, embeddings, *_ = load_pool(collection)
    if novel_fraction:
        known_classes, y_true = hold_out_classes(y_true, seed)
        classes = classes[known_classes]
    rows = draw_collection(
        y_true, shape, MAX_CLASS_SIZES[collection], seed, novel_fraction=novel_fraction
    )
    unlabelled = np.concatenate([rows.unlabelled, rows.out_of_distribution])
    names = embed_names(CachedSiglip(collection), classes)
    zero_shot = softmax(embeddings @ names.T, 1)
    peer = zero_shot.copy()
    peer[unlabelled] = run_stata(embeddings[unlabelled], names)
    ours = fit_and_predict(collection, classes.tolist(), rows.labelled, unlabelled)
    return np.array([rows.compute_metrics(p, y_true) for p in (zero_shot, ours, peer)])


def measure_changed_predictions(collection: str, seed: int) -> float:
    classes, y_true, embeddings, *_ = load_pool(collection)
    indices = np.random.default_rng(seed).permutation(len(y_true))[:5]
    zero_shot = np.argmax(embeddings @ embed_names(CachedSiglip(collection), classes).T, 1)
    return 100 * np.mean(
        fit_and_predict(collection, classes.tolist(), indices[:0], indices).argmax(1) != zero_shot
    )


def measure_labelled_accuracy(collection: str, shots: int, seed: int, appearance: str) -> float:
    y_true = load_pool(collection).y_true
    rows = draw_collection(y_true, "even", shots, seed)
    p = fit_and_predict(collection, [], rows.unlabelled, rows.labelled, appearance=appearance)
    return 100 * np.mean(np.delete(p.argmax(1) == y_true, rows.unlabelled))


def _build_row(description: str, values: np.ndarray, format_spec: str = "+.1f") -> Row:
    """`values` has a row for each collection."""
    values = np.reshape(values, (len(POOL), -1))
    return Row(
        description,
        *(format_cells(row, format_spec) for row in values),
        format(values.mean(), format_spec),
    )


def _average_draws(novel_fraction: float) -> np.ndarray:
    table = [
        [[measure_unlabelled(d, s, seed, novel_fraction) for seed in SEEDS] for s in SHAPES]
        for d in POOL
    ]
    return np.mean(table, 2).transpose(2, 3, 0, 1)


def measure_rows() -> Iterator[Row]:
    zero_shot, ours, peer = _average_draws(0.0)
    yield _build_row("Names alone: even; skewed; few", zero_shot[0], ".1f")
    yield _build_row("With the collection, unlabelled", ours[0], ".1f")
    yield _build_row("Its gain", ours[0] - zero_shot[0])
    yield _build_row("Its gain on new images", ours[1] - zero_shot[1])
    yield _build_row("New images less the collection", ours[1] - ours[0])
    yield _build_row("StatA's gain", peer[0] - zero_shot[0])
    for description, metrics in (
        ("names alone", zero_shot),
        ("with the collection", ours),
        ("StatA", peer),
    ):
        yield _build_row(f"Calibration error: {description}", metrics[2], ".2f")
    zero_shot, ours, _ = _average_draws(0.2)
    yield _build_row("The gain if 20% are of none of the classes", ours[0] - zero_shot[0])
    changed = [
        np.mean([measure_changed_predictions(collection, seed) for seed in SEEDS])
        for collection in POOL
    ]
    yield _build_row("Answers that 5 unlabelled images change, %", changed, ".1f")
    for description, shots in (
        ("2 labels a class", dict.fromkeys(POOL, 2)),
        ("100; 40; 15 labels", LABELS),
    ):
        for variant, appearance in ("with names", "names"), ("without", "kernel"):
            accuracies = [
                [measure_labelled_accuracy(d, shots[d], s, appearance) for s in SEEDS] for d in POOL
            ]
            yield _build_row(f"{description}, {variant}", np.mean(accuracies, 1), ".1f")

"""`default` with five labels a class and unlabelled images, beside scikit-learn's LabelSpreading.

Each draw's appearance layer is fitted from files, and its images' scores and kernel are cached.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import softmax
from sklearn.semi_supervised import LabelSpreading

from benchmarks.splits import SEEDS, Subset, load_collection
from benchmarks.table import Row
from benchmarks.unlabelled_draws import (
    SHAPES,
    Draw,
    draw_collection,
    format_cells,
    load_cached_arrays,
)
from holistic_jax.appearance.discriminative import FisherLayer
from holistic_jax.appearance.self_training import RidgeSelfTrainer
from holistic_jax.context.semi_supervised import compute_log_cmns, fit_semi_supervised_context
from holistic_jax.features.patches import compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.pipeline.held_out import sample_training_images
from holistic_jax.recipes import load_recipe
from holistic_jax.training.training_set import build_training_set

COLUMNS = "What", "N15", "Aerial", "C50", "Mean"
SHOTS = 5
MAX_CLASS_SIZES = {"N15": 70, "Aerial": 90, "C50": 30}
NEW_IMAGES_PER_CLASS = {"N15": 20, "Aerial": 22, "C50": 8}
CLAMPING_FACTORS = 0.2, 0.8, 0.99  # LabelSpreading's; each cell takes the best
RECIPE = load_recipe()


def split_images(collection: str, seed: int) -> tuple[Subset, Subset]:
    labelled, remainder = load_collection(collection).split_per_class(SHOTS, seed)
    per_class = MAX_CLASS_SIZES[collection] + NEW_IMAGES_PER_CLASS[collection]
    return labelled, remainder.split_per_class(per_class, seed)[0]


def compute_arrays(collection: str, seed: int) -> dict[str, np.ndarray]:
    """Labelled images come first, with held-out scores. `vectors` is a factor of the kernel."""
    labelled, remainder = split_images(collection, seed)
    training = build_training_set(RECIPE.extractor, *labelled)
    sample, _ = sample_training_images(training, RECIPE.max_patches, seed)
    appearance = RECIPE.appearance_config.fit(training, sample, seed)
    layer, held_out = appearance.layer, appearance.held_out_scores
    encode_batch = compile_batched(_encode_and_score, layer)
    rows = [
        row
        for _, row in map_patches(
            encode_batch, training.extractor, training.images + remainder.images, ""
        )
    ]
    vectors, scores = map(np.stack, zip(*rows, strict=True))
    scores[: len(held_out)] = held_out
    factor = np.linalg.cholesky(vectors @ vectors.T + 1e-4 * np.eye(len(vectors)))
    y_true = np.concatenate(
        [training.targets.argmax(1), np.searchsorted(training.classes, remainder.labels)]
    )
    return {"vectors": factor.astype(np.float32), "scores": scores, "y_true": y_true}


def _encode_and_score(layer: FisherLayer, patches: object) -> tuple[object, object]:
    return layer.encode_image(patches), layer.score_image(patches)


def predict_semi_supervised(
    rows: Draw, vectors: np.ndarray, scores: np.ndarray, y_true: np.ndarray
) -> np.ndarray:
    indices = np.concatenate([rows.labelled, rows.unlabelled])
    classes = list(range(scores.shape[1]))
    layer = FisherLayer(None, (), np.zeros((len(classes), len(vectors)), np.float32))
    self_trainer = RidgeSelfTrainer(
        layer, RECIPE.pooling, RECIPE.ridge, vectors[indices], scores[indices]
    )
    targets = (y_true[indices, None] == classes) & np.isin(indices, rows.labelled)[:, None]
    start = self_trainer.compute_held_out_smns(0 * self_trainer.scores)
    result = fit_semi_supervised_context(
        RECIPE.context_config, start, targets, classes, True, 0, True, self_trainer
    )
    smns = RECIPE.pooling.pool_image_scores(
        scores + vectors @ self_trainer.build_updated_layer(result.pseudo_label_targets).weights.T
    )
    return np.exp(compute_log_cmns(result.context, np.asarray(smns.subsets)))


def measure_label_spreading(rows: Draw, vectors: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Its accuracy for each clamping, on ten neighbours by the cosine of the centred vectors."""
    indices = np.concatenate([rows.labelled, rows.unlabelled])
    x = vectors[indices] - vectors[indices].mean(0)
    cosines = (x := x / np.linalg.norm(x, axis=1, keepdims=True)) @ x.T
    graph = cosines >= np.sort(cosines)[:, [-11]]
    y = np.where(np.isin(indices, rows.labelled), y_true[indices], -1)
    models = (
        LabelSpreading(lambda *_: 1.0 * (graph | graph.T), alpha=alpha, max_iter=200)
        for alpha in CLAMPING_FACTORS
    )
    return np.array(
        [
            100 * np.mean(model.fit(x[:, :1], y).transduction_[y < 0] == y_true[rows.unlabelled])
            for model in models
        ]
    )


def measure_draw(collection: str, shape: str, seed: int) -> np.ndarray:
    label_seed = seed % len(SEEDS)
    arrays = load_cached_arrays(
        f"default-{collection}-{label_seed}", partial(compute_arrays, collection, label_seed)
    )
    vectors, scores, y_true = arrays["vectors"], arrays["scores"], arrays["y_true"]
    rows = draw_collection(y_true, shape, MAX_CLASS_SIZES[collection], seed, SHOTS)
    probabilities = softmax(scores, 1), predict_semi_supervised(rows, vectors, scores, y_true)
    return np.array(
        [
            *(rows.compute_metrics(p, y_true) for p in probabilities),
            measure_label_spreading(rows, vectors, y_true),
        ]
    )


def measure_rows() -> Iterator[Row]:
    table = [
        [[measure_draw(collection, shape, seed) for seed in range(12)] for shape in SHAPES]
        for collection in MAX_CLASS_SIZES
    ]
    supervised, semi_supervised, peer = np.mean(np.array(table)[:, :, SEEDS], 2).transpose(
        2, 3, 0, 1
    )
    more = np.mean(table, 2)[..., 0]
    for description, values, format_spec in (
        ("Labels alone: even; skewed; few", supervised[0], ".1f"),
        ("The gain from the collection, unlabelled", semi_supervised[0] - supervised[0], "+.1f"),
        (
            "The same in four collections for each draw of labels",
            more[..., 1] - more[..., 0],
            "+.1f",
        ),
        ("Its gain on new images", semi_supervised[1] - supervised[1], "+.1f"),
        ("New images less the collection", semi_supervised[1] - semi_supervised[0], "+.1f"),
        ("`LabelSpreading`'s gain", peer.max(0) - supervised[0], "+.1f"),
        ("Calibration error: labels alone", supervised[2], ".2f"),
        ("Calibration error: with the collection", semi_supervised[2], ".2f"),
    ):
        yield Row(
            description,
            *(format_cells(row, format_spec) for row in values),
            format(values.mean(), format_spec),
        )

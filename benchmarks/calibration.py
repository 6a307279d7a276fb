"""Calibration with few images, with Nyström's approximation, and for a rare class."""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from benchmarks.splits import SEEDS, load_collection
from benchmarks.table import Row
from holistic_jax import ContextModel
from holistic_jax.inference import ridge

COLUMNS = "What", "N15", "C50", "Aerial", "Places"
TEST_IMAGES = 400
NYSTROM_CLASS_SIZES = {"N15": 40, "C50": 20, "Aerial": 80, "Places": 20}  # images a class
COMMON_CLASS, RARE_CLASS = "OpenCountry", "Coast"  # of N15, and often confused


def measure_rows() -> Iterator[Row]:
    for image_count in (2, 5, 20):
        gaps = (
            measure_confidence_gap("default", collection, image_count) for collection in COLUMNS[1:]
        )
        yield Row(f"`default`, {image_count} a class", *gaps)
    gaps = (
        measure_confidence_gap("fast", collection, image_count, 4)
        for collection, image_count in NYSTROM_CLASS_SIZES.items()
    )
    yield Row("`fast`, four times as many images as support vectors", *gaps)
    for prior in ("training", "equal"):
        ratio = np.mean([measure_rare_class_ratio(prior, seed) for seed in SEEDS])
        description = f"`fast` at 200 : 10, `prior = {prior}`: the rare class's summed probability"
        yield Row(description, f"{ratio:.2f}× its count")


def measure_confidence_gap(
    recipe: str, collection: str, per_class: int, images_per_support_vector: int = 1
) -> str:
    """The mean top probability less the accuracy, as the mean of the draws."""
    gaps = []
    for seed in SEEDS:
        training, remainder = load_collection(collection).split_per_class(per_class, seed)
        test = remainder.select_images(
            np.random.default_rng(seed).permutation(len(remainder.images))[:TEST_IMAGES]
        )
        with patch.object(
            ridge, "MAX_SUPPORT_VECTORS", len(training.images) // images_per_support_vector
        ):
            model = ContextModel(recipe, random_state=seed).fit(*training)
        p = model.predict_proba(test.images)
        gaps.append(p.max(1).mean() - np.mean(model.classes_[p.argmax(1)] == test.labels))
    return f"{np.mean(gaps):+.3f}"


def measure_rare_class_ratio(prior: str, seed: int) -> float:
    """Among new images at the same 20 : 1."""
    scenes, rng = load_collection("N15"), np.random.default_rng(seed)
    common, rare = (
        rng.permutation(np.flatnonzero(scenes.labels == c)) for c in (COMMON_CLASS, RARE_CLASS)
    )
    training = scenes.select_images(np.concatenate([common[:200], rare[:10]]))
    model = ContextModel("fast", random_state=seed, prior=prior).fit(*training)
    is_rare = model.classes_ == RARE_CLASS
    common_mean, rare_mean = (
        model.predict_proba(scenes.select_images(indices).images)[:, is_rare].mean()
        for indices in (common[200:], rare[10:])
    )
    return float(20 * common_mean + rare_mean)

"""Seeded splits of Scene-15 (N15), Corel5k's CDs (C50), RSSCN7 (Aerial) and MiniPlaces."""

from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.datasets import get_data_path
from holistic_jax.data.dataset import load_dataset
from holistic_jax.data.splits import split_per_class

DIRECTORIES = {"N15": "scene15", "Aerial": "aerial7", "Places": "places100", "Pets": "pets37"}
TRAINING_IMAGES = {"N15": 100, "C50": 90}  # a class
SEEDS = range(3)


class Subset(NamedTuple):
    images: list[str]
    labels: np.ndarray

    def select_images(self, indices: np.ndarray) -> Subset:
        return Subset([self.images[index] for index in indices], self.labels[indices])

    def split_per_class(self, per_class: int, seed: int) -> tuple[Subset, Subset]:
        first, remainder = split_per_class(self.labels.tolist(), per_class, seed)
        return self.select_images(first), self.select_images(remainder)


@cache
def load_collection(collection: str) -> Subset:
    if collection in DIRECTORIES:
        images, labels = load_dataset(get_data_path(DIRECTORIES[collection]))
    else:
        images, labels = load_dataset(get_data_path("corel5k/captions.csv"), label_column="cd")
    return Subset(images, np.array(labels))


def load_split(collection: str, seed: int) -> tuple[Subset, Subset]:
    return load_collection(collection).split_per_class(TRAINING_IMAGES[collection], seed)


def format_percent(fractions: list[float]) -> str:
    """The mean over splits and, of several, the standard deviation."""
    deviation = f" ± {100 * np.std(fractions, ddof=1):.1f}" if len(fractions) > 1 else ""
    return f"{100 * np.mean(fractions):.1f}{deviation}"

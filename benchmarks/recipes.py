"""The accuracy of every recipe, and of the stock pipelines, on one split of every collection."""

import csv
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.datasets import write_label_file
from benchmarks.splits import Subset, load_collection
from benchmarks.table import Row
from benchmarks.timing import run_python
from holistic_jax.recipes.loading import list_recipe_names

# Of each class, to train on and to test on.
IMAGES = {"N15": (50, 40), "C50": (20, 10), "Aerial": (50, 70), "Places": (10, 5)}
STOCK = {"fisher": "Stock Fisher vectors", "words": "Stock bag of words"}
COLUMNS = "Recipe", *IMAGES
JOBS = Path(__file__).parent / "jobs"


def measure_rows() -> Iterator[Row]:
    for method in (*list_recipe_names(), *STOCK):
        cells = (f"{100 * measure_accuracy(method, collection):.1f}" for collection in IMAGES)
        yield Row(STOCK.get(method, f"`{method}`"), *cells)


def measure_accuracy(method: str, collection: str) -> float:
    file, test = write_split(collection)
    output = run_python(JOBS / ("stock.py" if method in STOCK else "ours.py"), method, file).output
    predicted = {Path(row["path"]): row["label"] for row in csv.DictReader(output.splitlines())}
    return float(
        np.mean([predicted[Path(path)] == label for path, label in zip(*test, strict=True)])
    )


@cache
def write_split(collection: str) -> tuple[Path, Subset]:
    """A label file, and its test images."""
    training_count, test_count = IMAGES[collection]
    training, remainder = load_collection(collection).split_per_class(training_count, 0)
    classes = (np.flatnonzero(remainder.labels == name) for name in np.unique(remainder.labels))
    rng = np.random.default_rng(0)
    test = remainder.select_images(
        np.concatenate([rng.permutation(rows)[:test_count] for rows in classes])
    )
    parts = {"train": training, "test": test}
    rows = ((*row, name) for name, part in parts.items() for row in zip(*part, strict=True))
    return write_label_file(rows, "split"), test

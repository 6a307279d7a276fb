"""`default` against the `FisherVector` baseline, with 5 and 20 training images a class."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from benchmarks.splits import SEEDS, format_percent, load_collection
from benchmarks.table import Row
from holistic_jax import ContextModel
from holistic_jax.baselines import FisherVector

TEST_IMAGES = {"N15": 50, "C50": 15}  # a class


def measure_rows() -> Iterator[Row]:
    for collection, per_class in product(TEST_IMAGES, (5, 20)):
        ours, peer = [], []
        for seed in SEEDS:
            training, remainder = load_collection(collection).split_per_class(per_class, seed)
            test, _ = remainder.split_per_class(TEST_IMAGES[collection], seed)
            ours.append(ContextModel(random_state=seed).fit(*training).score(*test))
            peer.append(FisherVector(random_state=seed).fit(*training).score(*test))
        gain = f"{100 * (np.mean(ours) - np.mean(peer)):+.1f}"
        yield Row(
            f"{collection}, {per_class} a class",
            format_percent(ours),
            format_percent(peer),
            gain,
            "no worse",
        )

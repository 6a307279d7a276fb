"""Draws of unlabelled collections from a pool of images, and a disk cache of their arrays."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

SHAPES = "even", "skewed", "few"


class Draw(NamedTuple):
    """Indices into a pool of images."""

    labelled: np.ndarray
    unlabelled: np.ndarray
    out_of_distribution: np.ndarray  # unlabelled too, but of none of the classes
    new: np.ndarray
    new_weights: np.ndarray  # give the new images the unlabelled images' class proportions

    def compute_metrics(self, p: np.ndarray, y_true: np.ndarray) -> np.ndarray:
        """Return the percent accuracy on unlabelled and new images, and the former's ECE.

        `p` and `y_true` have a row for each image of the pool.
        """
        is_correct, confidence = p.argmax(1) == y_true, p[self.unlabelled].max(1)
        gaps = np.bincount(
            np.minimum(confidence * 10, 9).astype(int), confidence - is_correct[self.unlabelled]
        )
        new_accuracy = np.average(is_correct[self.new], weights=self.new_weights)
        return np.array(
            [
                100 * is_correct[self.unlabelled].mean(),
                100 * new_accuracy,
                abs(gaps).sum() / len(confidence),
            ]
        )


def draw_collection(
    y_true: np.ndarray,
    shape: str,
    size: int,
    seed: int,
    shots: int = 0,
    novel_fraction: float = 0.0,
) -> Draw:
    """The largest class has `size` images. Skewed ones range over 10 : 1, and few are a quarter.

    Classes are numbered from 0, and out-of-distribution images are −1.
    A class's first `shots` images are labelled.
    """
    rng, n_classes = np.random.default_rng([16, seed]), y_true.max() + 1
    ranks = rng.permutation(n_classes)
    fractions = {
        "even": ranks * 0 + 1,
        "skewed": 0.1 ** (ranks / (n_classes - 1)),
        "few": ranks < round(n_classes / 4),
    }
    labelled, unlabelled, new, weights = [], [], [], []
    for label, count in enumerate(np.round(size * fractions[shape]).astype(int)):
        members = np.flatnonzero(y_true == label)
        remainder = rng.permutation(members[shots:])
        labelled += list(members[:shots])
        unlabelled += list(remainder[:count])
        if count:
            new += list(remainder[count:])
            weights += [count / len(remainder[count:])] * len(remainder[count:])
    novel = rng.permutation(np.flatnonzero(y_true < 0))[
        : round(len(unlabelled) * novel_fraction / (1 - novel_fraction))
    ]
    return Draw(
        *(np.array(rows, int) for rows in (labelled, unlabelled, novel, new)), np.array(weights)
    )


def hold_out_classes(y_true: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return four fifths of the classes, and labels in which the other classes are −1."""
    n_classes = y_true.max() + 1
    known_classes = np.sort(
        np.random.default_rng([5, seed]).permutation(n_classes)[round(n_classes / 5) :]
    )
    return known_classes, np.where(
        np.isin(y_true, known_classes), np.searchsorted(known_classes, y_true), -1
    )


def load_cached_arrays(
    name: str, compute: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Arrays that are slow to compute. Remove their directory when the features change."""
    path = Path(os.environ.get("HOLISTIC_KEPT", "benchmarks/kept"), f"{name}.npz")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **compute())
    return dict(np.load(path))


def format_cells(values: np.ndarray, format_spec: str = "+.1f") -> str:
    return "; ".join(format(value, format_spec) for value in values)

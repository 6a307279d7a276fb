"""Train/test splits: recognising their names in a data set, and drawing stratified ones."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from holistic_jax.errors import HolisticError, warn

DEFAULT_TRAIN_PER_CLASS = 100

# Words that also occur in class names, as in `dev board`, match only at the end of a name.
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|val)?)|(?P<test>test(?:ing)?)"
    r"|(?P<validation>val(?:id|idate|idation)?"
    r"|(?:dev(?:el|elopment)?|eval(?:uation)?|h[eo]ld[ _-]?out)(?=[\W_]?(?:set|data|images|\d*)$)))"
    r"(?:set|data|images)?(?![a-z])",
    re.IGNORECASE,
)


def parse_split_name(value: str) -> str | None:
    """Return "train", "test" or "validation" if all of `value` names that split, else None."""
    return match.lastgroup if (match := _SPLIT_NAME.fullmatch(value)) else None


def find_split_word(name: str) -> str | None:
    """Return the split that a word within `name` denotes, as in `seg_train` or `Test Set`."""
    return match.lastgroup if (match := _SPLIT_NAME.search(name)) else None


def is_train_test_partition(splits: set[str | None]) -> bool:
    """Return whether `splits` contains "train", at least one held-out split, and no None."""
    return None not in splits and splits > {"train"}


def split_per_class(
    labels: Sequence[Any],
    train_per_class: int | None,
    seed: int,
    groups: NDArray[np.intp] | None = None,
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the sorted training indices and test indices of a random stratified split.

    By default a class trains on DEFAULT_TRAIN_PER_CLASS images, or on two thirds if that is fewer.
    Multi-label data is not stratified: two thirds of all images are drawn. Images with equal
    `groups` must have the same label; they count as one and go to the same split.
    """
    if groups is not None:
        _, first_indices, group_ids = np.unique(groups, return_index=True, return_inverse=True)
        group_labels = [labels[index] for index in first_indices.tolist()]
        is_train = np.isin(group_ids, split_per_class(group_labels, train_per_class, seed)[0])
        return np.flatnonzero(is_train), np.flatnonzero(~is_train)
    if train_per_class is not None and train_per_class < 1:
        raise HolisticError(f"train_per_class must be 1 or more, not {train_per_class}")
    if seed < 0:
        raise HolisticError(f"the seed must be 0 or more, not {seed}")
    rng, is_train = np.random.default_rng(seed), np.zeros(len(labels), bool)
    if any(np.ndim(label) > 0 for label in labels):
        if train_per_class is not None:
            warn("multi-label data ignores train_per_class: two thirds are used for training")
        is_train[rng.permutation(len(labels))[: _compute_two_thirds(len(labels))]] = True
    else:
        class_indices: defaultdict[str, list[int]] = defaultdict(list)
        for index, label in enumerate(labels):
            class_indices[str(label)].append(index)
        if train_per_class is not None and class_indices:
            _check_class_sizes(class_indices, train_per_class)
        for _, indices in sorted(class_indices.items()):
            default_count = min(DEFAULT_TRAIN_PER_CLASS, _compute_two_thirds(len(indices)))
            is_train[rng.permutation(indices)[: train_per_class or default_count]] = True
    return np.flatnonzero(is_train), np.flatnonzero(~is_train)


def rank_in_class(targets: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return each image's 0-based index within its class; with several labels, the minimum.

    Sorting by rank interleaves the classes, and rank modulo k gives k stratified folds.
    """
    ranks = targets.cumsum(0, dtype=np.int32) - 1
    return np.asarray(np.where(targets, ranks, len(targets)).min(1))


def _compute_two_thirds(count: int) -> int:
    return max(1, 2 * count // 3)


def _check_class_sizes(class_indices: dict[str, list[int]], train_per_class: int) -> None:
    """Raise if the smallest class would have no test image."""
    size, name = min((len(indices), name) for name, indices in class_indices.items())
    if size <= train_per_class:
        advice = f"train on {size - 1} or fewer" if size > 1 else "add images or remove the class"
        raise HolisticError(
            f"class {name!r} has {size} image{'s' * (size != 1)}, so training on "
            f"{train_per_class} leaves none to test; {advice} (near-duplicates count as one)"
        )

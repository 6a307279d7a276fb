from collections import Counter

import numpy as np
import pytest

from holistic_jax.data.splits import split_per_class
from holistic_jax.errors import HolisticError, HolisticWarning

LABELS = np.random.default_rng(0).permutation(["a"] * 200 + ["b"] * 30 + ["c"] * 4).tolist()


@pytest.mark.parametrize(
    ("per_class", "counts"), [(None, {"a": 100, "b": 20, "c": 2}), (3, dict.fromkeys("abc", 3))]
)
def test_split_is_a_sorted_partition_with_expected_counts(per_class, counts):
    train, test = split_per_class(LABELS, per_class, 0)
    assert Counter(LABELS[index] for index in train) == counts
    assert list(train) == sorted(set(train))
    assert list(test) == sorted(set(range(len(LABELS))) - set(train))


def test_seed_determines_the_split():
    first, repeated, other = (list(split_per_class(LABELS, 3, seed)[0]) for seed in (1, 1, 2))
    assert first == repeated != other


def test_singleton_class_is_in_the_training_split():
    assert 0 in split_per_class(["a", "b", "b"], None, 0)[0]


def test_multilabel_split_is_not_stratified():
    captions = [["sky", "sea"], ["sky"], ["sun"]] * 10
    assert [len(indices) for indices in split_per_class(captions, None, 0)] == [20, 10]
    with pytest.warns(HolisticWarning, match="two thirds"):
        split_per_class(captions, 5, 0)


@pytest.mark.parametrize(
    ("per_class", "seed", "message"),
    [(4, 0, "'c' has 4 images.*3 or fewer"), (0, 0, "1 or more"), (1, -1, "seed")],
)
def test_invalid_split_arguments_raise(per_class, seed, message):
    with pytest.raises(HolisticError, match=message):
        split_per_class(LABELS, per_class, seed)

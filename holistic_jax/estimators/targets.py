"""Interpretation of `y` and `sample_weight`, which all estimators share."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from holistic_jax.data.labels import Labels, list_label_entries
from holistic_jax.errors import HolisticError

_TEXT_MINUS_ONE = {"-1", "-1.0"}


def find_unlabelled(
    y: Labels, n_columns: int | None = None, classes: Collection[Any] | None = None
) -> Bool[np.ndarray, " samples"]:
    """Return a mask of the samples labelled None, NaN, `pandas.NA`, "" or, unless a class, -1.

    A fitted model's `classes` determine whether -1 is a class. Otherwise the other labels do, with
    `n_columns`, the width of probability rows. Captions and indicator tables have no such samples.
    """
    labels = [
        entry[0] if isinstance(entry, list | tuple) and len(entry) == 1 else entry
        for entry in list_label_entries(y)
    ]
    if any(isinstance(label, Iterable) and not isinstance(label, str | bytes) for label in labels):
        return np.zeros(len(labels), bool)
    # pandas.NA has no truth value, so missing values are recognised by their repr.
    is_missing = np.array([repr(label) in ("None", "nan", "<NA>", "''") for label in labels], bool)
    if classes is None:
        distinct = set(compress(labels, ~is_missing))
        is_class = _is_minus_one_a_class(distinct, n_columns, bool(is_missing.any()))
    else:
        is_class = "-1" in map(str, classes) or -1 in classes
    return is_missing | np.array([not is_class and label in {-1} for label in labels], bool)


def clear_unlabelled(
    y: Labels, classes: Collection[Any] | None = None
) -> tuple[Labels, Bool[np.ndarray, " samples"]]:
    """Return `y` with an empty label list for each unlabelled sample, and their mask."""
    y = list(y) if isinstance(y, Iterator) else y
    if (is_unlabelled := find_unlabelled(y, classes=classes)).any():
        entries = zip(list_label_entries(y), is_unlabelled, strict=True)
        y = [[] if unlabelled else entry for entry, unlabelled in entries]
    return y, is_unlabelled


def _is_minus_one_a_class(labels: set[Any], n_columns: int | None, has_missing: bool) -> bool:
    """Raise `HolisticError` if -1 could be either a class or scikit-learn's unlabelled marker."""
    others = labels - {-1} - _TEXT_MINUS_ONE
    if labels & _TEXT_MINUS_ONE:  # a name, unless a string array may have converted the marker
        are_numerals = all(re.fullmatch(r"[-+]?[\d.]+", str(label)) for label in others)
        is_ambiguous = not are_numerals or len(others) == n_columns
    elif -1 in labels and others - {1} and all(isinstance(label, Real) for label in others):
        is_signed = min(others) < 0 or max(others) <= 1 or len(others) == 1
        could_be_class = is_signed or has_missing or len(others) + 1 == n_columns
        is_ambiguous = could_be_class and (min(others) < 0 or len(others) != n_columns)
    else:
        is_ambiguous = False
    if is_ambiguous:
        remainder = "only one class" if len(others) == 1 else f"{len(others)} classes"
        example = ", such as the text '-1' with y.astype(str)" if -1 in labels else ""
        raise HolisticError(
            f"the label -1 may be a class, or may mark unlabelled samples and leave {remainder}; "
            f"use None for an unlabelled sample, or give the class another label{example}"
        )
    return others == {1}


def normalise_sample_weight(sample_weight: ArrayLike | None, count: int) -> Float[np.ndarray, " N"]:
    """Validate the weights, and scale them to a maximum of 1 so that their sums fit in float32."""
    if sample_weight is None:
        return np.ones(count)
    weights = np.asarray(sample_weight, float)
    if weights.shape != (count,):
        raise HolisticError(f"sample_weight has shape {weights.shape}, but there are {count} rows")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise HolisticError("sample weights must be finite, non-negative, and not all zero")
    return np.asarray(weights / weights.max())

"""Normalisation of user-supplied labels: one label, or one list of labels, per image."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
from jaxtyping import Bool

from holistic_jax.data.text import to_nfc
from holistic_jax.errors import HolisticError

Label = str | int
Labels = Iterable[Any]


class LabelList(list[str]):
    """One image's labels. scikit-learn rejects ragged built-in lists as targets."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self), dtype)


def list_label_entries(labels: Labels) -> list[Any]:
    """Return the entries of any sequence, array or table as built-in scalars and lists."""
    entries = _to_builtin(labels)
    if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
        raise HolisticError(f"labels must be a list, one per image, not {reprlib.repr(labels)}")
    return [_to_builtin(entry) for entry in entries]


def normalise_labels(labels: Labels, image_count: int) -> list[list[Label]]:
    """Return each image's distinct labels, which are all strings or all integers.

    A 0/1 indicator matrix has one column per class, as in scikit-learn. Its classes are a data
    frame's column names, or otherwise the column indices.
    """
    entries = list_label_entries(labels)
    if (table := parse_indicators(entries)) is not None:
        classes = list(getattr(labels, "columns", range(table.shape[1])))
        entries = [[classes[column] for column in np.flatnonzero(row)] for row in table]
    lists = [_parse_entry(entry, image_index) for image_index, entry in enumerate(entries)]
    if len(lists) != image_count:
        raise HolisticError(f"there are {image_count} images but {len(lists)} labels")
    if len({isinstance(name, str) for names in lists for name in names}) > 1:
        raise HolisticError("the labels mix text and numbers; use one type")
    return lists


def build_indicators(
    labels: Sequence[Sequence[Label]], classes: Sequence[Label]
) -> Bool[np.ndarray, "images classes"]:
    """Return the image-by-class indicator matrix. Labels are compared as strings."""
    columns = {str(name): index for index, name in enumerate(classes)}
    table = np.zeros((len(labels), len(classes)), bool)
    for row, names in zip(table, labels, strict=True):
        row[[columns[str(name)] for name in names if str(name) in columns]] = True
    return table


def find_label_indices(names: Any, vocabulary: Sequence[Label], noun: str) -> list[int]:
    """Return the index in `vocabulary` of one name or several. Errors call a name a `noun`."""
    indices = {to_nfc(str(name)): index for index, name in enumerate(vocabulary)}
    is_collection = isinstance(names, Iterable) and not isinstance(names, str)
    queries = [to_nfc(str(name)) for name in (names if is_collection else [names])]
    if (unknown := next((name for name in queries if name not in indices), None)) is not None:
        folded = {name.casefold(): name for name in indices}
        matches = get_close_matches(unknown.casefold(), folded)
        options = " or ".join(f"'{folded[match]}'" for match in matches)
        hint = f"did you mean {options}?" if matches else f"choose {', '.join(indices)}"
        raise HolisticError(f"no {noun} '{unknown}'; {hint}")
    return [indices[name] for name in queries]


def _to_builtin(value: Any) -> Any:
    """Convert any array, data frame or sparse matrix to built-in lists and scalars."""
    for conversion in ("toarray", "to_numpy", "tolist"):
        if hasattr(value, conversion):
            value = getattr(value, conversion)()
    return value


def parse_indicators(entries: list[Any]) -> Bool[np.ndarray, "images classes"] | None:
    """Return `entries` as booleans if they form a 0/1 or -1/1 matrix of two or more columns."""
    try:
        table = np.array(entries, np.float32)
    except TypeError, ValueError, OverflowError:
        return None
    if table.ndim != 2 or table.shape[1] < 2:
        return None
    is_set = np.equal(table, 1)
    return is_set if any((is_set | (table == unset)).all() for unset in (0, -1)) else None


def _parse_entry(entry: object, image_index: int) -> list[Label]:
    if isinstance(entry, str | bytes) or not isinstance(entry, Iterable):
        return [_validate_label(entry, image_index)]
    names = [_validate_label(name, image_index) for name in entry]
    if len(set(names)) < len(names) and not any(isinstance(name, str) for name in names):
        raise HolisticError(
            f"image {image_index} has the labels {reprlib.repr(names)}; pass label names, "
            "or a matrix of only zeros and ones whose rows are of one length"
        )
    return list(dict.fromkeys(names))


def _validate_label(name: object, image_index: int) -> Label:
    value = _to_builtin(name)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | int) or value == "":
        raise HolisticError(f"image {image_index} has the label {name!r}; use a string or an int")
    return value

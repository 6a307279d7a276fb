"""Detection of the path, label and split columns of a table, and parsing of their cells."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from holistic_jax.data.labels import parse_indicators
from holistic_jax.data.splits import is_train_test_partition, parse_split_name
from holistic_jax.data.text import format_cells, normalise_cell, strip_cell, to_nfc
from holistic_jax.errors import HolisticError, report_input

LABEL_SEPARATOR = "|"

# The recognised names of each column type, in tiers of decreasing priority. Case, spacing and a
# plural "s" are ignored. Two columns from the same tier make a file ambiguous.
COLUMN_NAMES = {
    "path": (
        "path",
        "file file_name file_path fname image image_file image_file_name image_name image_path "
        "img img_file img_name img_path photo picture",
        "file_id id_code image_id img_id photo_id",
        "id image_url name url",
    ),
    "label": (
        "labels label",
        "breed categories category category_name choice class class_label class_name classes "
        "diagnosis keyword label_name species tag target",
        "category_id class_id label_id",
    ),
    "split": (
        "split",
        "data_set data_split is_dev is_eval is_holdout is_test is_testing is_train is_training "
        "is_val is_valid is_validation partition phase set split_name subset",
    ),
}
_FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False, "": False}
_FLAG_NUMBERS: dict[float, bool] = {1: True, 0: False, -1: False}
_FLAG_LETTERS = {"t": "true", "y": "true", "f": "false", "n": "false"}  # in split columns only
_UNLABELLED_COLUMN = "unlabeled"  # Roboflow's indicator column for images without a class

# A list as JSON, Python or NumPy print it, or as Label Studio does: {"choices": ["sea", "sky"]}.
_LIST_ITEM = r""""(?:[^"\\]|\\["\\/]|\\u[0-9a-fA-F]{4})*+"|'[^']*+'|[0-9][0-9.]*+"""
_LIST = re.compile(rf'(?:\{{"choices":\s*)?\[\s*((?:(?:{_LIST_ITEM})[\s,]*+)*+)\]\}}?')


class NoLabelsError(HolisticError):
    """A table whose header lacks a path column or a label column."""


class ColumnRole(NamedTuple):
    """A key of `COLUMN_NAMES`, and the user-specified column name that overrides its tiers."""

    column_type: str
    override: str | None = None

    def rank_name(self, name: str) -> int | None:
        """Return 0 for an exact primary name, the tier from 1 for other matches, or None."""
        primary_names, ranks = _build_name_ranks(self)
        return 0 if normalise_cell(name) in primary_names else ranks.get(_to_name_key(name))

    def find_best_rank(self, names: Sequence[str]) -> int | None:
        """Return the lowest rank among `names`, or None if no name matches."""
        return min((rank for rank in map(self.rank_name, names) if rank is not None), default=None)

    def find_best_columns(self, names: Sequence[str]) -> list[int]:
        """Return the indices of the `names` that have the lowest rank."""
        if (best_rank := self.find_best_rank(names)) is None:
            return []
        return [column for column, name in enumerate(names) if self.rank_name(name) == best_rank]


class Table(NamedTuple):
    """Column names and records by line number. Each record has a cell for every column."""

    header_line: int
    names: list[str]
    records: dict[int, list[str]]

    def find_column(self, role: ColumnRole) -> int:
        """Return the index of the column that matches `role`; raise unless it is unique."""
        columns, option = role.find_best_columns(self.names), f"--{role.column_type}-column"
        if len(columns) > 1:
            names = " and ".join(repr(self.names[column]) for column in columns[:2])
            advice = "rename one" if role.column_type == "split" else f"choose one with {option}"
            raise HolisticError(f"line {self.header_line} has both the columns {names}; {advice}")
        if not columns:
            name = role.override
            expected = f"{role.column_type} column" if name is None else f"column {name!r}"
            advice = f"among {format_cells(self.names)}; name one with {option}"
            raise NoLabelsError(f"line {self.header_line} has no {expected} {advice}")
        return columns[0]

    def get_cells(self, column: int) -> list[str]:
        """Return the cells of one column."""
        return [record[column] for record in self.records.values()]


class LabelRow(NamedTuple):
    """One row of a label file. `path` is unresolved; `path`, `labels` and `split` may be empty."""

    file: str
    line: int
    path: str
    labels: list[str]
    split: str


def parse_rows(
    file: str, table: Table, path_role: ColumnRole, label_role: ColumnRole, separator: str | None
) -> list[LabelRow]:
    """Convert `table` to rows, with labels from one column or from indicator columns."""
    path_column = table.find_column(path_role)
    label_columns = label_role.find_best_columns(table.names)
    split_columns, splits = _parse_splits(table, label_columns)
    reserved = {path_column, *split_columns}
    candidates = [i for i, name in enumerate(table.names) if name and i not in reserved]
    candidates = [column for column in candidates if any(table.get_cells(column))]
    is_explicit = label_role.override is not None or label_role.find_best_rank(table.names) == 0
    if not is_explicit and (indicators := _find_indicators(table, candidates, label_columns)):
        labels = _parse_indicator_labels(table, indicators)
        if ignored := format_cells(table.names[i] for i in candidates if i not in indicators):
            reason = f"each column of zeros and ones is read as a class, ignoring {ignored}"
            report_input(file, f"{reason}; --label-column reads one column instead", skipped=False)
    else:
        labels = _parse_labels(table.get_cells(table.find_column(label_role)), separator)
    fields = zip(table.records, table.get_cells(path_column), labels, splits, strict=True)
    rows = [LabelRow(file, line, path, names, split) for line, path, names, split in fields]
    for row in rows:
        if "\n" in "".join([row.path, *row.labels, row.split]):
            advice = f"check its quotes, and join several labels with '{LABEL_SEPARATOR}'"
            raise HolisticError(f"line {row.line} has a line break inside a cell; {advice}")
    return rows


def _parse_splits(table: Table, label_columns: Sequence[int]) -> tuple[list[int], list[str]]:
    """Return the split columns and each row's split.

    A column that is not named "split" counts only if it partitions the rows.
    """
    role, splits_by_column = ColumnRole("split"), {}
    for column in role.find_best_columns(table.names):
        splits = list(map(normalise_cell, table.get_cells(column)))
        if role.rank_name(table.names[column]) == 0:
            return [table.find_column(role)], splits
        if is_flag := (key := _to_name_key(table.names[column])).startswith("is"):
            complement = "test" if parse_split_name(key[2:]) == "train" else "train"
            names: dict[bool | None, str] = {True: key[2:], False: complement}
            splits = [names.get(_parse_flag(_FLAG_LETTERS.get(v, v)), v) for v in splits]
        is_partition = is_train_test_partition(set(map(parse_split_name, splits)) - {None})
        if column not in label_columns and (is_partition or (is_flag and len(set(splits)) > 1)):
            splits_by_column[column] = splits
    # A row is held out if any column marks it, as with both `is_test` and `is_valid`.
    rows = zip(*splits_by_column.values(), strict=True)
    splits = [next((v for v in row if parse_split_name(v) != "train"), row[-1]) for row in rows]
    return list(splits_by_column), splits or [""] * len(table.records)


def _find_indicators(table: Table, candidates: list[int], label_columns: list[int]) -> list[int]:
    """Return the `candidates` that are 0/1 class indicators, or [] if the table has none.

    If some candidates are not 0/1, every row needs a class: `is_blurred` and `is_dark` are not
    labels. If there are `label_columns`, every row needs exactly one class.
    """
    columns = [column for column in candidates if _is_flag_column(table.get_cells(column))]
    if len(columns) < 2 or not set(label_columns) <= set(columns):
        return []
    counts = {sum(bool(_parse_flag(row[i])) for i in columns) for row in table.records.values()}
    are_classes = counts == {1} if label_columns else columns == candidates or 0 not in counts
    return columns if are_classes else []


def _parse_indicator_labels(table: Table, columns: Sequence[int]) -> list[list[str]]:
    """Return, for each row, the names of the `columns` that are set."""
    names, labels = {column: to_nfc(table.names[column]) for column in columns}, []
    class_columns = [i for i in columns if normalise_cell(names[i]) != _UNLABELLED_COLUMN]
    for line, record in table.records.items():
        if invalid := [column for column in columns if _parse_flag(record[column]) is None]:
            raise HolisticError(
                f"line {line} has {record[invalid[0]][:40]!r} among the zeros and ones of "
                f"{names[invalid[0]]!r}; correct it, or read one column with --label-column"
            )
        labels.append([names[i] for i in class_columns if _parse_flag(record[i])])
    return list(map(_deduplicate_names, labels))


def _parse_labels(cells: list[str], separator: str | None) -> list[list[str]]:
    """Return the labels in each cell. If all cells are 0/1 vectors, labels are their indices."""
    lists = [_split_cell(cell, separator or LABEL_SEPARATOR) if cell else [] for cell in cells]
    if parse_indicators(list(filter(None, lists))) is not None:
        return [[str(i) for i, item in enumerate(items) if _parse_flag(item)] for items in lists]
    return list(map(_deduplicate_names, lists))


def _split_cell(cell: str, separator: str) -> list[str]:
    """Split a list literal into its items, or any other cell at `separator`."""
    if match := _LIST.fullmatch(cell):
        items = re.findall(_LIST_ITEM, match[1])
        names = [json.loads(v, strict=False) if v[0] == '"' else v.strip("'") for v in items]
    else:
        names = cell.split(separator)
    return [strip_cell(to_nfc(name)) for name in names]


@cache
def _build_name_ranks(role: ColumnRole) -> tuple[list[str], dict[str, int]]:
    """Return the names of the first tier, and a map from name keys to tiers."""
    tiers = [tier.split() for tier in COLUMN_NAMES[role.column_type]]
    tiers = tiers if role.override is None else [[normalise_cell(role.override)]]
    ranks = {_to_name_key(name): rank for rank, tier in enumerate(tiers, start=1) for name in tier}
    return tiers[0], ranks


def _to_name_key(name: str) -> str:
    return re.sub(r"[\s_.-]+", "", normalise_cell(name)).removesuffix("s")


@lru_cache(256)
def _parse_flag(cell: str) -> bool | None:
    """Return the boolean value of `cell`, or None if it is not boolean."""
    try:
        return _FLAG_NUMBERS.get(float(cell))
    except ValueError:
        return _FLAG_WORDS.get(normalise_cell(cell))


def _is_flag_column(cells: list[str]) -> bool:
    """Return whether most non-empty cells are boolean, which tolerates a few typos."""
    counts = Counter(_parse_flag(cell) is not None for cell in cells if cell)
    return counts[True] > counts[False]


def _deduplicate_names(names: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))

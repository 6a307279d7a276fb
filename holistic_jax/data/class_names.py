"""Normalisation, validation and file parsing of zero-shot class names."""

import json
import re
import reprlib
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

lazy import yaml

from holistic_jax.data.columns import ColumnRole
from holistic_jax.data.label_file import SEPARATORS, parse_csv_records, read_lines
from holistic_jax.data.labels import Label
from holistic_jax.data.text import format_cells, strip_cell, to_nfc
from holistic_jax.errors import HolisticError, prefix_errors, report_input

# Between two words of `LivingRoom` or `TVRoom`, but not inside `iPhone` or `TVs`.
_WORD_START = re.compile("(?<=[Aa]a)(?=A)|(?<=A)(?=Aaa)")
_HEADER_ROLES = [ColumnRole("label", name) for name in ("display_name", "name", "class_name", None)]
_NAME_KEYS = "names", "id2label", "label2id", "class_names", "classes", "categories", "labels"
_IDENTIFIER = re.compile(r"/\S+|[A-Za-z]?-?\d[\d.]*|\S+\.\w{3,4}")  # /m/0aa1, n0144, 7, a.jpg
_MARKUP_LINE = re.compile(r"""\{|\[\s*["']|<.*(</|/>)|names\s*[:=]|.*[{\[]$""")


def normalise_to_text(name: Label) -> str:
    """Convert `LivingRoom`, `living_room` or `Living-room` to the prompt text `living room`."""
    text = unicodedata.normalize("NFKC", str(name))
    cases = "".join("A" if char.isupper() else "a" if char.islower() else " " for char in text)
    starts = {match.start() for match in _WORD_START.finditer(cases)}
    spaced = "".join(" " * (index in starts) + char for index, char in enumerate(text))
    return " ".join(re.sub("[-_]", " ", spaced).lower().split())


def validate_names(names: Iterable[str], training_labels: Iterable[Label] = ()) -> list[str]:
    """Return `names` as a list. Raise if two collide, unless one repeats a training label."""
    if isinstance(names, str | bytes | Mapping) or not isinstance(names, Iterable):
        raise HolisticError(f"names must be a list of strings, not {reprlib.repr(names)}")
    labels, name_list = set(training_labels), list(names)
    if name_list and not all(isinstance(label, str) for label in labels):
        raise HolisticError("the labels are numbers and the names are text; use text for both")
    names_by_text = {normalise_to_text(label): label for label in labels}
    for name in name_list:
        if not isinstance(name, str) or not (words := normalise_to_text(name)):
            raise HolisticError(f"the name {reprlib.repr(name)} has no words; pass non-empty text")
        if words in names_by_text and name not in labels:
            pair = f"{names_by_text[words]!r:.80} and {name!r:.80}"
            raise HolisticError(f"the names {pair} both read {words!r:.80}; remove or reword one")
        names_by_text[words] = name
    return [str(name) for name in name_list]


def normalise_class_name(name: str) -> str:
    """Normalise `name` as the labels from class directories and label files are."""
    return strip_cell(to_nfc(name))


def read_names(file: str) -> list[str]:
    """Read class names from a JSON, TOML, YAML, CSV or text file, detected from its content."""
    with prefix_errors(file):
        cells = _parse_names(file, read_lines(file))
    if not (names := list(filter(None, map(normalise_class_name, cells)))):
        raise HolisticError(f"{file} holds no name; write one per line")
    if all(re.fullmatch(r"/\w/\w+|n\d{8}", name) for name in names):
        raise HolisticError(f"{file} contains identifiers such as {names[0]!r}; use display names")
    return names


def _parse_names(file: str, lines: list[str]) -> Sequence[str]:
    text, suffix = "".join(lines), Path(file).suffix.lower().replace(".yml", ".yaml")
    errors, lines = {}, [line for line in lines if strip_cell(line)]
    for extension in (".json", ".toml", ".yaml"):
        try:
            if extension == ".yaml":  # BaseLoader leaves `no`, `on` and `007` as strings
                document = yaml.load(text, yaml.BaseLoader)
            else:
                document = json.loads(text) if extension == ".json" else tomllib.loads(text)
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            errors[extension] = " ".join(str(error).split())
            continue
        if document and isinstance(document, list | dict):
            if suffix == extension or not _is_plain_text(document, lines):
                return _extract_names(document)
            break
    if not lines:
        return []
    has_markup = any(_MARKUP_LINE.match(strip_cell(line)) for line in lines)
    if has_markup or suffix in (".json", ".toml", ".yaml"):
        cause = errors.get(suffix) or errors.get(".yaml", "no list or map")
        raise HolisticError(f"cannot be parsed as JSON, TOML or YAML: {cause:.300}")
    separator = next((character for character in SEPARATORS if character in lines[0]), ",")
    cells = [strip_cell(cell).strip('"') for cell in lines[0].split(separator)]
    is_delimited = all(separator in line for line in lines)
    has_header = _find_name_columns(cells) or _IDENTIFIER.fullmatch(cells[0])
    if suffix not in (".csv", ".tsv") and not (has_header and is_delimited):
        return lines
    rows = [cells for _, cells in parse_csv_records(lines, separator, 1) if any(cells)]
    header, names = _select_column([c for c in zip_longest(*rows, fillvalue="") if any(c)])
    if header:
        report_input(file, f"{header!r} is read as a column header, not as a class", skipped=False)
    return names


def _is_plain_text(document: Any, lines: list[str]) -> bool:
    """Return whether names such as `sign: stop` or `[other]` parse as a map by coincidence."""
    if not isinstance(document, dict) or document.keys() & {"nc", *_NAME_KEYS}:
        return False
    if all(value == {} for value in document.values()):
        return True
    if not all(isinstance(value, str) for value in document.values()):
        return False
    has_repeated_key = len(document) < sum(": " in line for line in lines if line[0] != "#")
    has_ids = any(all(map(_IDENTIFIER.fullmatch, side)) for side in (document, document.values()))
    return has_repeated_key or not has_ids


def _extract_names(node: Any) -> Sequence[str]:
    """Return the names in a list, a list of records, or a map to or from IDs, in ID order."""
    while isinstance(node, dict):
        if not (keys := [key for key in _NAME_KEYS if isinstance(node.get(key), list | dict)]):
            break
        node = node[keys[0]]
    if isinstance(node, dict):
        for ids, values in ((node, node.values()), (node.values(), node)):
            if all(isinstance(i, str | int) and re.fullmatch(r"-?\d{1,18}", str(i)) for i in ids):
                by_id = dict(zip(map(int, ids), values, strict=True))
                if len(by_id) == len(node) and (ids is node or min(by_id) <= 1):  # not `nc: 2`
                    return _extract_names([by_id[index] for index in sorted(by_id)])
    elif all(type(item) in (str, int) and item != "" for item in node):
        return list(map(str, node))
    elif all(isinstance(item, dict) and item.keys() == node[0].keys() for item in node):
        columns = ([key, *(item[key] for item in node)] for key in node[0])
        header, names = _select_column([c for c in columns if {*map(type, c)} == {str} and all(c)])
        if header:
            return names
    expected = "a list of names or a map between IDs and names, alone or under"
    raise HolisticError(f"expected {expected} {format_cells(_NAME_KEYS)}; got {reprlib.repr(node)}")


def _find_name_columns(headers: Sequence[str]) -> list[int]:
    """Return the columns that match the first of `_HEADER_ROLES` that any column matches."""
    return next(filter(None, (role.find_best_columns(headers) for role in _HEADER_ROLES)), [])


def _is_id_column(column: Sequence[str]) -> bool:
    """Return whether `column` has identifiers or counts under a header."""
    is_id = {bool(_IDENTIFIER.fullmatch(cell)) for cell in column[1:] if cell}
    return is_id == {True} and not _IDENTIFIER.fullmatch(column[0])


def _select_column(columns: Sequence[Sequence[str]]) -> tuple[str, Sequence[str]]:
    """Return the header, or "" if there is none, and the cells of the column of names."""
    # Excluding a column of IDs also establishes that the first row is a header.
    candidates = [column for column in columns if len(columns) == 1 or not _is_id_column(column)]
    headers = [column[0] for column in candidates]
    best_columns = _find_name_columns(headers)
    if not best_columns and len(candidates) == 1 < len(columns):
        best_columns = [0]
    # A headerless column to the right means that an unquoted separator has split a name.
    if len(best_columns) == 1 and all(headers[best_columns[0] :]):
        return headers[best_columns[0]], candidates[best_columns[0]][1:]
    if len(columns) > 1:
        first_row = format_cells(column[0] for column in columns)
        advice = "add the header 'name' to one only, and quote names that contain the separator"
        raise HolisticError(f"it has several columns, starting with {first_row}; {advice}")
    return "", columns[0] if columns else []

"""Parsing of CSV, JSON, JSON Lines and plain-text label files into rows."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from holistic_jax.data.columns import ColumnRole, LabelRow, NoLabelsError, Table, parse_rows
from holistic_jax.data.directories import IMAGE_SUFFIXES
from holistic_jax.data.text import normalise_cell, strip_cell
from holistic_jax.errors import HolisticError, prefix_errors
from holistic_jax.storage.inputs import FilePath, open_input

MAX_LABEL_FILE_BYTES = 256 * 2**20
MAX_HEADER_SEARCH_LINES = 100
MAX_CELLS = 50_000_000
SEPARATORS = ",;\t|"
_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
_IMAGE_LIST_LINE = re.compile(rf"(?i)([^\s,;]+?(?:{_SUFFIX_PATTERN}))(?:[\s,;]+([^\s,;]+))?")


class LabelFileOptions(NamedTuple):
    """The keyword arguments of `load_dataset` that disambiguate a label file."""

    path_column: str | None = None
    label_column: str | None = None
    label_separator: str | None = None
    images: FilePath | None = None


def read_label_file(file: str, options: LabelFileOptions) -> list[LabelRow]:
    """Return the rows of `file`. Columns that `options` omits are detected from the header."""
    if options.label_separator == "":
        raise HolisticError("--label-separator is empty; for a space, write ' '")
    path_role = ColumnRole("path", options.path_column)
    label_role = ColumnRole("label", options.label_column)
    with prefix_errors(file):
        lines = read_lines(file)
        if (suffix := Path(file).suffix.lower()) in (".json", ".jsonl"):
            table = _parse_json_lines(_to_json_lines(lines) if suffix == ".json" else lines)
        elif suffix == ".txt" and (records := _parse_image_list(lines)):
            table = Table(1, ["path", "label"], records)
        else:
            table = _parse_csv_table(lines, path_role, label_role)
        return parse_rows(file, table, path_role, label_role, options.label_separator)


def read_lines(file: str) -> list[str]:
    """Return the lines of a UTF-8 text file, with universal newlines and without a BOM."""
    with open_input(file, MAX_LABEL_FILE_BYTES) as stream:
        text = stream.read().decode("utf-8-sig", "surrogateescape")
    if re.search("[\0\udc80-\udcff]", text):
        raise HolisticError("not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')")
    return io.StringIO(text, newline=None).readlines()


def _parse_image_list(lines: list[str]) -> dict[int, list[str]]:
    """Parse headerless lines of a path and an optional label; return {} if any line differs."""
    texts = enumerate(map(strip_cell, lines), start=1)
    matches = {number: _IMAGE_LIST_LINE.fullmatch(text) for number, text in texts if text}
    records = {number: list(match.groups("")) for number, match in matches.items() if match}
    return records if len(records) == len(matches) else {}


def _to_json_lines(lines: list[str]) -> list[str]:
    """Convert a JSON list of records, or a map from paths to labels, to JSON Lines."""
    try:
        document = json.loads("".join(lines))
    except ValueError, RecursionError:
        return lines
    if isinstance(document, dict) and all(isinstance(v, str | int) for v in document.values()):
        document = [{"path": path, "label": label} for path, label in document.items()]
    if not isinstance(document, list):
        raise NoLabelsError("expected a JSON list of records, or a map from paths to labels")
    return list(map(json.dumps, document))


def _parse_json_lines(lines: list[str]) -> Table:
    """Parse one JSON object per line, with its keys as the column names."""
    objects = {}
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                objects[number] = {key: _to_cell(value) for key, value in json.loads(line).items()}
        except ValueError, AttributeError, RecursionError:
            raise HolisticError(f"line {number} is not a JSON object") from None
    names = list(dict.fromkeys(key for cells in objects.values() for key in cells))
    _check_cell_count(len(objects) * len(names))
    records = {number: [cells.get(name, "") for name in names] for number, cells in objects.items()}
    return Table(min(objects, default=1), names, records)


def _to_cell(value: object) -> str:
    if isinstance(value, str):
        return strip_cell(value)
    return "" if value is None else json.dumps(value)


def _parse_csv_table(lines: list[str], path_role: ColumnRole, label_role: ColumnRole) -> Table:
    header_line, separator, names = _find_header(lines, path_role, label_role)
    table = Table(header_line, names, {})
    path_column, width = table.find_column(path_role), len(names)
    for line, cells in parse_csv_records(lines[header_line:], separator, header_line + 1):
        record = [*cells, *[""] * (width - len(cells))]
        has_path_header = normalise_cell(record[path_column]) == normalise_cell(names[path_column])
        if has_path_header and (record == names or label_role.find_best_columns(record)):
            continue  # a repeated header, as in concatenated files
        if extra_cell := next(filter(None, cells[width:]), None):
            raise HolisticError(
                f"line {line} has {extra_cell[:60]!r} under no column name; join several labels "
                f"with '|', quote cells that contain {separator!r}, or name the column"
            )
        if any(cells):
            table.records[line] = record
            _check_cell_count(len(table.records) * width)
    return table


def _check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise HolisticError(f"too large: the limit is {MAX_CELLS:,} cells; remove unused columns")


def _find_header(
    lines: list[str], path_role: ColumnRole, label_role: ColumnRole
) -> tuple[int, str, list[str]]:
    """Return the line number, separator and column names that best match the two roles."""
    candidates = []
    for number, line in enumerate(lines[:MAX_HEADER_SEARCH_LINES], start=1):
        text = line[: csv.field_size_limit()]
        for separator in SEPARATORS:
            reader = csv.reader([text], delimiter=separator, skipinitialspace=True)
            names = list(map(strip_cell, next(reader)))
            while names and not names[-1]:
                names.pop()
            ranks = [role.find_best_rank(names) for role in (path_role, label_role)]
            if ranks != [None, None]:
                # A title line may contain one of the names too, but a header has more columns.
                cost = -len(names) if None in ranks else sum(filter(None, ranks))
                sort_key = [rank is None for rank in ranks], cost, number
                candidates.append((sort_key, (number, separator, names)))
    if not candidates:
        first_line = next(filter(None, map(str.strip, lines)), "")
        label = "'labels' or 'label'" if label_role.override is None else repr(label_role.override)
        raise NoLabelsError(
            f"no header row with the columns {path_role.override or 'path'!r} and {label}, "
            "separated by commas, semicolons or tabs; add one, or name others with --path-column "
            f"and --label-column; the file starts with {first_line[:60]!r}"
        )
    return min(candidates, key=lambda candidate: candidate[0])[1]


def parse_csv_records(
    lines: list[str], separator: str, first_line: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the starting line number and the stripped cells of each CSV record."""
    # An unclosed quote consumes the rest of the file, including this sentinel line.
    reader = csv.reader([*lines, "\n"], delimiter=separator, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            if cells and reader.line_num > len(lines):
                raise HolisticError(f'line {line} opens a quote (") that is never closed')
            yield line, [strip_cell(cell) for cell in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise HolisticError(f"line {line} is not valid CSV ({error}); check its quotes") from None

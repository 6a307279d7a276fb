"""Validates output paths, and writes rows (as a table, CSV, TSV or JSON) and figures."""

import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Annotated
lazy from mimetypes import MimeTypes

from typer import Option
lazy from matplotlib.figure import Figure
lazy from rich.cells import cell_len

from holistic_jax.cli.messages import escape_unprintable
from holistic_jax.cli.options import AsJson, build_output_option
from holistic_jax.errors import HolisticError
from holistic_jax.storage.inputs import FilePath
from holistic_jax.storage.outputs import check_output, write_atomically

Row = Sequence[object]
WIDTH_SAMPLE_ROWS = 50  # the rows that determine a table's initial column widths
MAX_FIGURE_BYTES = 2**26  # the prefix of a figure file that is searched for its signature
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_ROW_SUFFIXES = ".csv", ".tsv", *_JSON_SUFFIXES
# The metadata field that holds a figure's signature, and its serialised form in each format.
_SIGNATURE_FIELDS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_SIGNATURE_TEMPLATES = "Software\0{}", "<dc:title>{}</dc:title>", "/Creator ({})"
# Model, array and metadata formats that the standard library's table of media types lacks.
_DATA_SUFFIXES = (
    ".arrow .ckpt .db .faiss .feather .gguf .hdf5 .joblib .jsonl .keras .mlmodel .mlpackage "
    ".msgpack .ndjson .npy .npz .onnx .parquet .pb .pickle .pkl .pt .pth .safetensors "
    ".tflite .xmp"
)
# Excludes a date, a version such as `.v2`, and the ten random characters of `mktemp`.
_TYPICAL_SUFFIX = re.compile(r"\.([a-z]{1,8}|[a-z]{2,7}\d)")
_PATH_COLUMNS = "path", "model", "destination", "other"
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


@dataclass
class OutputOptions:
    """The options of the commands that write rows to standard output or to a file."""

    # A Path would drop the trailing slash that `check_path` tests.
    output: Annotated[str | None, build_output_option("FILE", "The file to write.")] = None
    force: Annotated[bool, Option("--force", help="Overwrite a CSV or JSON file.")] = False
    as_json: AsJson = False

    @property
    def html_path(self) -> str | None:
        """The output path if it has an HTML suffix, and otherwise None."""
        return self.output if self.output and is_html_path(self.output) else None

    def check_path(self, inputs: Iterable[FilePath]) -> None:
        """Raise unless rows can be written. An existing file may hold manual corrections."""
        if (output := self.output) is None:
            return
        if os.path.isdir(output) or output.endswith(("/", os.sep)):
            raise HolisticError(
                f"{output} is a directory, but this command writes rows and copies no image; "
                "specify a .csv or .json file"
            )
        _get_row_format(output, self.as_json)
        check_output(output, "a CSV or JSON file", _is_text_file, inputs)
        target = os.path.realpath(output)  # the file that `write_atomically` would replace
        if not self.force and os.path.exists(target) and os.path.getsize(target):
            raise HolisticError(f"{output} exists; choose another name, or add --force")

    def write_rows(self, columns: Sequence[str], rows: Iterable[Row]) -> None:
        """Write rows to the destination, which must have passed `check_path`."""
        write_rows(columns, rows, self.as_json, self.output)


def write_rows(
    columns: Sequence[str], rows: Iterable[Row], as_json: bool, output: str | None = None
) -> None:
    """Stream rows to `output`, or to standard output. None and NaN mean undefined.

    If `rows` raises, an existing file is unchanged.
    """
    remaining_rows = ([_to_json_value(value) for value in row] for row in rows)
    # Fetch the first row now, so that a command that fails immediately prints no header.
    rows = chain(list(islice(remaining_rows, 1)), remaining_rows)
    match _get_row_format(output or "", as_json):
        case ".json":
            lines = _format_json_array(columns, rows)
        case ".jsonl" | ".ndjson":
            lines = _format_json_objects(columns, rows)
        case suffix if output is not None or not sys.stdout.isatty():
            lines = _format_csv(columns, rows, "\t" if suffix == ".tsv" else ",")
        case _:
            lines = _format_table(columns, rows)
    if output is None:
        for line in lines:
            print(line, flush=True)
        return
    # Non-UTF-8 bytes of a file name pass through, so that the written path still opens.
    with (
        write_atomically(output) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.writelines(f"{line}\n" for line in lines)


def check_figure_output(path: Path, command: str, inputs: Iterable[FilePath]) -> None:
    """Raise unless `path` is a new figure file, or one that `command` wrote and signed."""
    if path.suffix.lower() not in _SIGNATURE_FIELDS:
        raise HolisticError(f"{path}: specify a .png, .svg or .pdf file")
    signatures = [text.format(f"holistic {command}").encode() for text in _SIGNATURE_TEMPLATES]

    def is_signed(existing: Path) -> bool:
        with existing.open("rb") as file:
            content = file.read(MAX_FIGURE_BYTES)
        return any(signature in content for signature in signatures)

    check_output(path, "an earlier figure of this command", is_signed, inputs)


def write_figure(figure: Figure, path: Path, command: str) -> None:
    """Save `figure`, with the name of `command` as a signature in its metadata."""
    suffix = path.suffix.lower()
    metadata = {_SIGNATURE_FIELDS[suffix]: f"holistic {command}"}
    with write_atomically(path) as temporary:
        figure.savefig(temporary, format=suffix[1:], metadata=metadata)


def check_suffix(output: FilePath, expected: str, valid_suffixes: Sequence[str] = ()) -> None:
    """Raise if the suffix of a new model, index or directory names another known format."""
    suffix = get_suffix(output)
    if suffix not in valid_suffixes and not os.path.exists(output) and _is_known_format(suffix):
        hint = f"use {valid_suffixes[0]}" if valid_suffixes else "omit the suffix"
        raise HolisticError(f"{output}: the output is {expected}, not a {suffix} file; {hint}")


def get_suffix(path: FilePath) -> str:
    """Return the lowercase suffix, or "" if it cannot name a format, as in `run.2027-01-10`."""
    suffix = os.path.splitext(path)[1].lower()
    return suffix if _TYPICAL_SUFFIX.fullmatch(suffix) or _is_known_format(suffix) else ""


def _is_known_format(suffix: str) -> bool:
    media_type, encoding = MimeTypes().guess_file_type(f"output{suffix}", strict=False)
    is_generic = media_type in (None, "application/octet-stream") and encoding is None
    return not is_generic or suffix in _DATA_SUFFIXES.split()


def _get_row_format(output: str, as_json: bool) -> str:
    """Return the suffix that selects the row format; `as_json` decides if `output` has none."""
    suffix = get_suffix(output)
    if suffix in ("", ".txt"):
        return ".json" if as_json else ".csv"
    if suffix not in _ROW_SUFFIXES:
        raise HolisticError(
            f"{output}: rows cannot be written as {suffix}; specify a .csv or .json file, or .tsv "
            "or .jsonl; 'evaluate' and 'search' write .html pages, and 'explain' writes a figure"
        )
    if as_json and suffix not in _JSON_SUFFIXES:
        raise HolisticError(f"{output}: --json conflicts with {suffix}; omit it, or use .json")
    return suffix


def is_html_path(path: str) -> bool:
    """Return whether `path` has an HTML suffix."""
    return path.lower().endswith((".html", ".htm"))


def _is_text_file(path: Path) -> bool:
    """Detect binary files by an early NUL byte. UTF-16 text has one too, so trust its suffix."""
    with path.open("rb") as file:
        return b"\0" not in file.read(4096) or get_suffix(path) in _ROW_SUFFIXES


def _to_json_value(value: object) -> object:
    """Convert to a JSON value. Floats are rounded to the seven digits of single precision."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {item}" for key, item in value.items())
    if isinstance(value, bool):
        return str(value).lower()
    return "undefined" if value is None else str(value)


def _format_json_objects(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        line = json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False)
        yield line.encode(errors="backslashreplace").decode()


def _format_json_array(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    yield "["
    previous_line = ""  # a line gets its comma once another follows
    for line in _format_json_objects(columns, rows):
        if previous_line:
            yield f"{previous_line},"
        previous_line = line
    yield f"{previous_line}\n]" if previous_line else "]"


def _format_csv(columns: Sequence[str], rows: Iterable[Row], delimiter: str) -> Iterator[str]:
    cell_rows = (list(map(_format_csv_cell, columns, row, strict=False)) for row in rows)
    for cells in chain([columns], cell_rows):
        csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(cells)
        yield line.getvalue().removesuffix("\r\n")


def _format_csv_cell(column: str, value: object) -> str:
    """Escape text that a spreadsheet would evaluate as a formula. An escaped path stays valid."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return f"./{value}" if column in _PATH_COLUMNS else f"'{value}"
    return "" if value is None else _format_value(value)


def _format_table(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    def format_cell(value: object) -> str:
        text = f"{value:.4f}" if isinstance(value, float) else _format_value(value)
        return escape_unprintable(text)

    cells = ([format_cell(value) for value in row] for row in chain([columns], rows))
    first_rows = list(islice(cells, 1 + WIDTH_SAMPLE_ROWS))
    widths = [max(map(cell_len, column)) for column in zip(*first_rows, strict=True)]
    first_rows.insert(1, ["-" * width for width in widths])
    for row in chain(first_rows, cells):
        widths = list(map(max, widths, map(cell_len, row), strict=False))
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        yield "  ".join(padded).rstrip()

"""Conversion of label-file rows to examples: split selection and image lookup."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

from holistic_jax.data.columns import LabelRow
from holistic_jax.data.directories import has_image_suffix, is_image_file, walk_files
from holistic_jax.data.label_file import LabelFileOptions
from holistic_jax.data.path_resolution import resolve_listed_paths
from holistic_jax.data.splits import parse_split_name
from holistic_jax.data.text import format_cells
from holistic_jax.errors import HolisticError, format_truncated, report_input
from holistic_jax.storage.inputs import MISSING_MESSAGE, get_file_size

# For each label file, the candidate image files of each listed path.
PathMatches = dict[str, dict[str, list[str]]]


class Example(NamedTuple):
    """An image file, its labels, and its size in bytes."""

    path: str
    labels: list[str]
    size: int


def resolve_rows(
    source: str,
    rows: list[LabelRow],
    split: str | None,
    options: LabelFileOptions,
    videos: list[str],
) -> tuple[list[Example], list[Example]]:
    """Return the examples of `split`, and the training examples that they must not duplicate."""
    if (images := options.images) is not None and not os.path.isdir(images):
        raise HolisticError(f"--images must be a directory, not {os.fspath(images)!r}")
    selected_rows = _select_split(source, rows, split) if split else rows
    training_rows = [row for row in rows if parse_split_name(row.split) == "train"]
    matches: PathMatches = {}
    for file, file_rows in groupby(rows, lambda row: row.file):
        paths = (row.path for row in file_rows if row.path)
        matches[file] = resolve_listed_paths(paths, Path(images or Path(file).parent))
    examples, failures = _build_examples(selected_rows, matches, videos)
    if failures and not examples:
        row, reason = failures[0]
        if reason.endswith(MISSING_MESSAGE):
            reason += " (paths are absolute, or relative to the label file or to --images)"
        raise HolisticError(f"{row.file} has no usable row; line {row.line}: {reason}")
    for row, reason in failures:
        report_input(f"{row.file} line {row.line}", reason)
    if os.path.isdir(source):
        _report_unlisted_images(source, matches)
    report_dropped_classes(collect_classes(selected_rows), collect_classes(examples))
    if options.label_separator is None:
        _report_probable_separator(source, collect_classes(examples))
    training_examples, _ = _build_examples(training_rows if split == "test" else [], matches, [])
    return _merge_rows_by_path(examples), training_examples


def collect_classes(items: Iterable[Example | LabelRow]) -> set[str]:
    """Return the union of the labels of `items`."""
    return {name for item in items for name in item.labels}


def report_dropped_classes(before: set[str], after: set[str]) -> None:
    """Report each class that is in `before` but not in `after`."""
    for name in sorted(before - after):
        report_input(f"class '{name}'", "all of its images were skipped")


def _report_probable_separator(source: str, classes: set[str]) -> None:
    """Report the first class name that appears to join several labels.

    With "," or ";", one part must occur in another name. The other separators are common within
    names, as in `living room` and `dining room`, so all parts must.
    """
    for separator, quantifier in ((",", any), (";", any), (" ", all), ("/", all), ("+", all)):
        split_names = {name: set(map(str.strip, name.split(separator))) for name in sorted(classes)}
        part_counts = Counter(chain(*split_names.values()))
        for name, parts in split_names.items():
            if len(parts) > 1 and quantifier(part_counts[part] > 1 for part in parts):
                advice = f"if it is meant to join several, pass --label-separator '{separator}'"
                report_input(source, f"'{name}' is read as one label; {advice}", skipped=False)
                return


def _select_split(source: str, rows: list[LabelRow], split: str) -> list[LabelRow]:
    """Return the rows of `split`, or all if none has a split. Validation is the test fallback."""
    splits = {value: parse_split_name(value) for value in {row.split for row in rows}}
    if not any(splits):
        return rows
    test_split = "test" if "test" in splits.values() else "validation"
    target_split = test_split if split == "test" else split
    if target_split not in splits.values():
        values = format_cells(sorted(splits))
        raise HolisticError(f"{source} has no {split!r} rows; its split column contains {values}")
    ignored_lines = defaultdict(list)
    for row in rows:
        if splits[row.split] not in ("train", test_split):
            ignored_lines[row.file, row.split].append(row.line)
    for (file, value), lines in ignored_lines.items():
        location = f"{file} line {format_truncated(lines, 1)}"
        report_input(location, f"split {value!r} is neither 'train' nor 'test'")
    return [row for row in rows if splits[row.split] == target_split]


def _build_examples(
    rows: list[LabelRow], matches: PathMatches, videos: list[str]
) -> tuple[list[Example], list[tuple[LabelRow, str]]]:
    """Return an example for each usable row, and each other row with its error message."""
    examples, failures = [], []
    for row in rows:
        if not row.path or not row.labels:
            reason = f"{row.path}: the label is empty" if row.path else "the path is empty"
            failures.append((row, reason))
        elif len(files := matches[row.file][row.path]) > 1:
            advice = "pass the image directory as --images, or write the full path"
            failures.append((row, f"{row.path} may be {files[0]} or {files[1]}; {advice}"))
        else:
            try:
                size = get_file_size(files[0])
                if is_image_file(files[0], videos, is_explicit=True):
                    examples.append(Example(files[0], row.labels, size))
            except HolisticError as error:
                failures.append((row, f"{files[0]}: {error}"))
    return examples, failures


def _report_unlisted_images(directory: str, matches: PathMatches) -> None:
    candidates = [*files for table in matches.values() for files in table.values()]
    listed = set(map(os.path.abspath, candidates))
    images = filter(has_image_suffix, walk_files(directory, set()))
    if unlisted := [path for path in images if os.path.abspath(path) not in listed]:
        report_input(format_truncated(unlisted, 1), "not listed in the directory's label file")


def _merge_rows_by_path(examples: list[Example]) -> list[Example]:
    """Merge the examples of each path if most paths have several labels (long format).

    Otherwise a path with different labels is a labelling error, and remains a conflict.
    """
    labels_by_path: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for example in examples:
        labels_by_path[example.path].update(dict.fromkeys(example.labels))
    if 2 * sum(len(labels) > 1 for labels in labels_by_path.values()) <= len(labels_by_path):
        return examples
    sizes = {example.path: example.size for example in examples}
    return [Example(path, list(labels), sizes[path]) for path, labels in labels_by_path.items()]

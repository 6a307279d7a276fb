"""Detection of a data set's layout: class directories, label files, split directories or shards."""

import os
import re
from pathlib import Path

from holistic_jax.data.columns import LabelRow, NoLabelsError
from holistic_jax.data.directories import ARCHIVE_MESSAGE, is_archive, list_visible_entries
from holistic_jax.data.label_file import LabelFileOptions, read_label_file
from holistic_jax.data.label_tables import find_image_tables
from holistic_jax.data.path_resolution import resolve_listed_paths
from holistic_jax.data.splits import find_split_word, is_train_test_partition, parse_split_name
from holistic_jax.data.text import format_cells, normalise_cell
from holistic_jax.errors import HolisticError, collect_reports, report_input

METADATA_FILE_NAMES = "metadata.csv", "metadata.tsv", "metadata.jsonl", "_classes.csv"
_NUMBERED_CLASS = re.compile(r"(?i)(class|label|n)?[\W_]?\d+|(class[\W_]?)?[a-z]")
_IMAGE_DIRECTORY = re.compile(r"(?i)(jpeg)?(image|img)s?")
_MASK_DIRECTORY = re.compile(
    r"(?i)(.*[\W_])?(mask|label|annotation|seg|segmentation\w*|trimap|gt|ground[\W_]?truth)s?"
)


def find_label_files(root: str) -> list[str]:
    """Return the metadata file of `root`, else those of its subdirectories, else its image tables.

    Among the subdirectories only a held-out split may lack one: test images are often unlabelled.
    """
    if metadata_file := _find_metadata_file(root):
        return [metadata_file]
    files = {directory: _find_metadata_file(directory) for directory in list_subdirectories(root)}
    is_complete = all(files[path] for path in files if _infer_split(path) in (None, "train"))
    nested_files = [file for file in files.values() if file and is_complete]
    return nested_files or find_image_tables(root, _list_entries(root))


def read_label_rows(root: str, options: LabelFileOptions) -> list[LabelRow] | None:
    """Return the rows of a label file or a directory's label files; None for class directories."""
    if is_archive(root):
        raise HolisticError(f"{root} is {ARCHIVE_MESSAGE}")
    if not os.path.isdir(root):
        return read_label_file(root, options)
    tables, failures = dict[str, list[LabelRow]](), dict[str, HolisticError]()
    for file in find_label_files(root):
        try:
            tables[file] = read_label_file(file, options)
        except HolisticError as error:
            failures[file] = error
    if not any(Path(file).name.lower() in METADATA_FILE_NAMES for file in tables):
        merged = _merge_split_tables(tables)
        tables = {file: _select_label_rows(root, rows, options) for file, rows in merged.items()}
        tables = {file: rows for file, rows in tables.items() if rows}
        if len(tables) > 1:
            raise HolisticError(f"{' and '.join(tables)} each label the images; pass one of them")
    flags = [key.replace("_", "-") for key, value in options._asdict().items() if value is not None]
    for file, failure in failures.items():
        is_required = not tables and (flags or not _may_be_classes(_list_subdirectory_names(root)))
        is_tabular = file.lower().endswith((".csv", ".tsv", ".jsonl"))
        if is_required or (is_tabular and not isinstance(failure, NoLabelsError)):
            raise HolisticError(f"{failure} (or rename it to *.bak, if it contains no labels)")
        if not tables:
            report_input(root, f"directories are read as classes, since {failure}", skipped=False)
    if flags and not tables:
        raise HolisticError(f"{root} contains class directories; --{flags[0]} needs a CSV file")
    return _assign_directory_splits(root, [*rows for rows in tables.values()]) if tables else None


def _merge_split_tables(tables: dict[str, list[LabelRow]]) -> dict[str, list[LabelRow]]:
    """Merge `train.csv` and `test.csv` into one table, with their file names as the splits."""
    tables = {file: rows for file, rows in tables.items() if any(row.labels for row in rows)}
    splits = {file: split for file in tables if (split := _infer_split(file))}
    if not is_train_test_partition({*splits.values()}):
        return tables
    rows = [*tables.pop(file) for file in splits]
    merged = [row._replace(split=row.split or splits[row.file]) for row in rows]
    return tables | {" with ".join(splits): merged}


def _select_label_rows(
    root: str, rows: list[LabelRow], options: LabelFileOptions
) -> list[LabelRow]:
    """Return `rows` if they label the images in `root`, else []. Raise if directories disagree."""
    with collect_reports():  # `resolve_rows` emits the same reports
        matches = resolve_listed_paths((row.path for row in rows), Path(options.images or root))
    # The top-level entries of `root` that contain each listed path.
    parents = {
        path: {os.path.relpath(f, root).split(os.sep)[0] for f in files if os.path.isfile(f)}
        for path, files in matches.items()
    }
    listed, names = {*entries for entries in parents.values()}, _list_subdirectory_names(root)
    labels = {_normalise_name(label) for row in rows for label in row.labels}
    is_id_map = len(labels) == len(rows) and "".join(matches).isdigit()
    is_held_out = all(find_split_word(name) in ("test", "validation") for name in listed)
    if not listed or is_id_map or (is_held_out and "train" in map(find_split_word, names)):
        return []
    if options != LabelFileOptions():
        return rows
    if all(map(parse_split_name, labels)) and len(labels) > 1:
        return []
    # Integer labels that map one-to-one onto the directories are the IDs of those classes.
    pairs = {(label, name) for row in rows for label in row.labels for name in parents[row.path]}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len(listed) and listed <= names
    if is_one_to_one and "".join(labels).isdigit() and labels != names and _may_be_classes(names):
        rows = [row._replace(labels=sorted(parents[row.path]) or row.labels) for row in rows]
    elif not any(_normalise_name(name) in labels and not parse_split_name(name) for name in names):
        is_unique = sum(len(row.labels) for row in rows) == len(labels) > len(listed)
        if is_unique and _may_be_classes(names):  # checksums or captions, one for each image
            return []
        # One directory that is mostly listed, as `scans/` next to `outlines/`, is not a class.
        if len(listed) == 1 and 2 * len(rows) > len(_list_entries(os.path.join(root, *listed))):
            return rows
        if _are_storage_directories(names):
            return rows
    for row in rows:
        expected = {*map(_normalise_name, parents[row.path])}
        if expected and not expected.issuperset(map(_normalise_name, row.labels)):
            raise HolisticError(
                f"{row.file} line {row.line} labels {row.path} as {format_cells(row.labels)}, "
                f"unlike its directory; pass {row.file} to use its labels, or move it away to use "
                "the directories as classes"
            )
    return rows if any(row.split for row in rows) else []


def _normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalise_cell(name))


def _are_storage_directories(names: set[str]) -> bool:
    """Return whether `names` are numbered shards or splits, or include an image directory."""
    stems = {re.sub(r"^[\da-f]{1,2}$|\d+|[\W_][a-z]$", "", name.lower()) for name in names}
    return len(stems) < 2 or bool(stems & {"images", "imgs"}) or all(map(find_split_word, names))


def _may_be_classes(names: set[str]) -> bool:
    is_numbered = len(names) > 1 and all(map(_NUMBERED_CLASS.fullmatch, names))
    return is_numbered or not _are_storage_directories(names)


def find_mask_directories(directory: str) -> list[str]:
    """Return the subdirectories, such as `masks/`, that annotate a sibling `images/`."""
    names = {path: os.path.basename(path) for path in list_subdirectories(directory)}
    has_images = any(map(_IMAGE_DIRECTORY.fullmatch, names.values()))
    return [path for path, name in names.items() if has_images and _MASK_DIRECTORY.fullmatch(name)]


def _assign_directory_splits(root: str, rows: list[LabelRow]) -> list[LabelRow]:
    """Set each row's split from its top-level directory, unless any row already has a split."""
    paths = (Path(row.file).parent.relative_to(root) / row.path for row in rows)
    splits = [find_split_word(path.parts[0]) if len(path.parts) > 1 else None for path in paths]
    distinct_splits = {split for row, split in zip(rows, splits, strict=True) if row.path}
    if any(row.split for row in rows) or not is_train_test_partition(distinct_splits):
        return rows
    return [row._replace(split=split or "") for row, split in zip(rows, splits, strict=True)]


def check_class_directories(root: str, directories: list[str], split: str | None) -> None:
    """Raise if `directories` cannot be classes, and report if they might not be."""
    hint = _suggest_other_source(root)
    if not directories:
        advice = "put each class's images in a separate directory, or pass a CSV file"
        raise HolisticError(f"{root} contains no class directories; {advice}{hint}")
    if directory := _find_split_directory(directories, split):
        advice = f"use {_unwrap_directory(directory)}{hint}"
        raise HolisticError(f"{root} contains training and test directories, not classes; {advice}")
    if masks := find_mask_directories(root):
        raise HolisticError(f"{masks[0]} contains annotations, not a class; pass a CSV label file")
    if len(directories) == 1 and (inner := _unwrap_directory(root)) != root:
        reason = f"contains only the directory {os.path.basename(directories[0])!r}"
        if split != "test" or _infer_split(directories[0]):  # a test set may have one class
            raise HolisticError(f"{root} {reason}; use {inner}")
        report_input(root, f"{reason}, read as a class; if it is not, use {inner}", skipped=False)
    if len(directories) == 1 and split != "test" and hint:
        raise HolisticError(f"{root} contains one directory, but two classes are required{hint}")
    _report_shared_subdirectories(root, directories)
    ignored_file = next(filter(None, map(_find_metadata_file, directories)), None)
    if ignored_file and not find_label_files(root):
        report_input(ignored_file, "not read, since its sibling directories have no label file")


def _find_split_directory(directories: list[str], split: str | None) -> str | None:
    """Return the directory of `split` if `directories` are splits, or None if they are classes.

    `train` next to `car` is a class; `train` next to `test` is a split.
    """
    by_split = {_infer_split(directory): directory for directory in reversed(directories)}
    if "train" in by_split:
        are_splits = None not in by_split or bool(list_subdirectories(by_split["train"]))
    else:
        are_splits = all(parse_split_name(os.path.basename(path)) for path in directories)
    if not are_splits or len(by_split.keys() - {None}) < 2:
        return None
    return by_split.get("test" if split == "test" else "train") or by_split["validation"]


def _report_shared_subdirectories(root: str, directories: list[str]) -> None:
    """Report `a/cat` next to `b/cat`: `a` and `b` may be splits, or classes as in `cat/2023`."""
    owners: dict[str, str] = {}
    for directory in sorted(directories, key=lambda path: "train" not in Path(path).name.lower()):
        children = set() if os.path.islink(directory) else _list_subdirectory_names(directory)
        if name := min(children & owners.keys(), default=None):
            reason = f"{owners[name]} and {directory} are read as classes, but share {name!r}"
            advice = f"if they are splits that contain class directories, use {owners[name]}"
            report_input(root, f"{reason}; {advice}", skipped=False)
            return
        # A single subdirectory, or `images/` next to `labels/`, cannot be the classes.
        if len(children) > 1 and "images" not in map(normalise_cell, children):
            owners |= dict.fromkeys(children, directory)


def _unwrap_directory(directory: str) -> str:
    """Descend through directories that only wrap another, as in `seg_train/seg_train/`."""
    inner = directory
    while len(children := list_subdirectories(inner)) == 1 and not os.path.islink(children[0]):
        if _find_metadata_file(inner := children[0]):
            return inner
    return inner if len(children) > 1 else directory


def _suggest_other_source(root: str) -> str:
    """Return an error-message suffix that names a label file or an archive in `root`, or ""."""
    entries = _list_entries(root)
    if tables := [entry for entry in entries if entry.lower().endswith((".csv", ".tsv"))]:
        table = min(tables, key=lambda path: _infer_split(path) != "train")
        return f"; if {table} contains the labels, pass that"
    return next((f"; {entry} is {ARCHIVE_MESSAGE}" for entry in entries if is_archive(entry)), "")


def _find_metadata_file(directory: str) -> str | None:
    entries = _list_entries(directory)
    paths = (path for path in entries if os.path.basename(path).lower() in METADATA_FILE_NAMES)
    return next((path for path in paths if os.path.isfile(path) and os.path.getsize(path)), None)


def _infer_split(path: str) -> str | None:
    return find_split_word(os.path.basename(path))


def list_subdirectories(directory: str) -> list[str]:
    """Return the sorted paths of the visible subdirectories; [] if `directory` is unreadable."""
    return list(filter(os.path.isdir, _list_entries(directory)))


def _list_subdirectory_names(directory: str) -> set[str]:
    return set(map(os.path.basename, list_subdirectories(directory)))


def _list_entries(directory: str) -> list[str]:
    try:
        return list_visible_entries(directory)
    except OSError:  # reported when the directory is searched for images
        return []

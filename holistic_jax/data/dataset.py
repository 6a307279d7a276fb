"""Loading of image paths and labels from class directories or label files, without decoding."""

import os
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from holistic_jax.data.class_directories import EMPTY_CLASS_MESSAGE, read_class_directories
from holistic_jax.data.directories import iter_paths, report_videos
from holistic_jax.data.duplicates import compute_content_keys, merge_duplicates
from holistic_jax.data.examples import (
    Example,
    collect_classes,
    report_dropped_classes,
    resolve_rows,
)
from holistic_jax.data.label_file import LabelFileOptions
from holistic_jax.data.labels import LabelList
from holistic_jax.data.layouts import find_label_files, read_label_rows
from holistic_jax.data.sort_manifest import read_manifest
from holistic_jax.errors import HolisticError, collect_reports, format_truncated, report_input
from holistic_jax.storage.inputs import FilePath

LabelLists = list[str] | list[list[str]]


class Sources(NamedTuple):
    """The result of `load_sources`.

    Attributes
    ----------
    images : list of str
        Paths of the labelled training images.
    labels : list of str, or list of list of str
        The label or labels of each image, as `load_dataset` returns them.
    unlabelled : list of str
        Paths of the unlabelled images.
    """

    images: list[str]
    labels: LabelLists
    unlabelled: list[str]


def load_dataset(
    path: FilePath,
    split: str | None = None,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    label_separator: str | None = None,
    images: FilePath | None = None,
) -> tuple[list[str], LabelLists]:
    """Load the image paths and labels of a data set.

    Skipped files and rows, such as byte-identical duplicates, are reported as `InputReport`. In an
    output directory of `sort`, only the images that a user has moved or added are labelled.

    Parameters
    ----------
    path : str or path-like
        A directory of class directories, a label file, or a directory that contains label files.
    split : {"train", "test"}, default=None
        The rows to load, if the data set defines a split. None loads all rows.
    path_column : str, default=None
        The label file's column of image paths. None detects it from the header.
    label_column : str, default=None
        The label file's column of labels. None detects it from the header.
    label_separator : str, default=None
        The separator between several labels in one cell. None means "|".
    images : str or path-like, default=None
        The base directory of relative image paths. None means the label file's directory.

    Returns
    -------
    images : list of str
        The path of each image.
    labels : list of str, or list of list of str
        One label per image, or one list per image if any image has several labels.

    Raises
    ------
    HolisticError
        If the layout is ambiguous, no image is usable, or there is one class and `split` is not
        "test".
    """
    source, split = os.fspath(path), None if split is None else split.lower()
    if split not in (None, "train", "test"):
        raise HolisticError(f"split must be 'train', 'test' or None, not {split!r}")
    options = LabelFileOptions(path_column, label_column, label_separator, images)
    examples, training_examples = _load_examples(source, split, options)
    return _unzip_examples(source, split, _merge_copies(examples, training_examples))


def load_with_duplicates(path: FilePath, **options: Any) -> tuple[list[str], LabelLists]:
    """Load all splits as `load_dataset` does, but retain duplicates, whatever their labels."""
    examples, _ = _load_examples(source := os.fspath(path), None, LabelFileOptions(**options))
    return _unzip_examples(source, "test", examples)


def load_sources(
    paths: FilePath | Iterable[FilePath],
    *,
    names: Iterable[str] = (),
    checked: bool = False,
    **options: Any,
) -> Sources:
    """Load the training images, labels and unlabelled images of several data sets.

    In an output directory of `sort`, images in `_review` are unlabelled. So are images that remain
    in their predicted class, unless `checked`: training on a model's own predictions would inflate
    its held-out accuracy.

    Parameters
    ----------
    paths : str, path-like or iterable of them
        Data sets that `load_dataset` accepts, or output directories of `sort`.
    names : iterable of str, default=()
        Zero-shot class names, which need no labelled image.
    checked : bool, default=False
        Whether a user has verified all predictions in the class directories.
    **options
        `path_column`, `label_column`, `label_separator` and `images`, as in `load_dataset`.

    Returns
    -------
    Sources
        The named tuple `(images, labels, unlabelled)`. `unlabelled` is empty for multi-label data.
    """
    sources = list({os.path.realpath(path): path for path in iter_paths(paths)}.values())
    if not sources:
        return Sources([], [], [])
    tabular = [path for path in sources if not os.path.isdir(path) or find_label_files(path)]
    examples, unchecked, videos = list[Example](), dict[str, str | None](), list[str]()
    for source in sources:
        # If no source has a label file, `read_label_rows` receives the options and rejects them.
        file_options = LabelFileOptions(**(options if source in (tabular or sources) else {}))
        if (rows := read_label_rows(source, file_options)) is None:
            loaded, predictions = read_class_directories(source, "train", videos, checked)
        else:
            loaded, predictions = resolve_rows(source, rows, "train", file_options, videos)[0], {}
        if not loaded and not predictions:
            raise HolisticError(f"{source} contains no usable labelled image")
        examples += loaded
        unchecked |= predictions
    report_videos(videos)

    description, names = " with ".join(sources), set(names)
    classes = collect_classes(examples) | names
    if missing := sorted(set(filter(None, unchecked.values())) - classes):
        raise HolisticError(
            f"{description} has only unchecked predictions for the class "
            f"{format_truncated(map(repr, missing), 1)}; also pass the model's training images or "
            "class names, or add --checked if you have verified the class directories"
        )
    images, labels = _unzip_examples(description, "train", _merge_copies(examples, []), names)
    for source in sources:
        for directory, name in read_manifest(source).classes.items():
            if name not in classes and os.path.isdir(path := os.path.join(source, directory)):
                report_input(path, EMPTY_CLASS_MESSAGE)
    if labels and not isinstance(labels[0], str):  # multi-label fits take no unlabelled images
        _report_unchecked(description, len(unchecked))
        unchecked = {}
    return Sources(images, labels, list(unchecked))


def has_split(path: FilePath, **options: Any) -> bool:
    """Return whether the data set defines its own train/test split."""
    with collect_reports():  # `load_dataset` emits the same reports
        rows = read_label_rows(os.fspath(path), LabelFileOptions(**options))
    return any(row.split for row in rows or ())


def _load_examples(
    source: str, split: str | None, options: LabelFileOptions
) -> tuple[list[Example], list[Example]]:
    """Return the examples of `split`, and the training examples that they must not duplicate."""
    videos, training_examples = list[str](), list[Example]()
    if (rows := read_label_rows(source, options)) is None:
        examples, unchecked = read_class_directories(source, split, videos)
        _report_unchecked(source, len(unchecked))
    else:
        examples, training_examples = resolve_rows(source, rows, split, options, videos)
    report_videos(videos)
    return examples, training_examples


def _report_unchecked(source: str, image_count: int) -> None:
    if image_count:
        reason = "images left out because they are in _review or in their predicted class directory"
        report_input(source, f"{reason}: {image_count:,}", skipped=False)


def _unzip_examples(
    source: str, split: str | None, examples: list[Example], zero_shot_names: Iterable[str] = ()
) -> tuple[list[str], LabelLists]:
    """Validate the classes of `examples` and `zero_shot_names`, and return paths and labels."""
    if not (classes := collect_classes(examples).union(zero_shot_names)):
        raise HolisticError(f"{source} contains no usable labelled image")
    if len(classes) == 1 and split != "test":
        raise HolisticError(
            f"{source} contains only the class {min(classes)!r}; at least two classes are "
            "required, as image directories or as labels in a CSV file"
        )
    for _, group in groupby(sorted(sorted(classes), key=str.casefold), str.casefold):
        if len(variants := [f"'{name}'" for name in group]) > 1:
            reason = f"{' and '.join(variants)} differ only in case, but are separate classes"
            report_input(source, reason, skipped=False)
    paths = [example.path for example in examples]
    if all(len(example.labels) == 1 for example in examples):
        return paths, [example.labels[0] for example in examples]
    return paths, list[list[str]](LabelList(example.labels) for example in examples)


def _merge_copies(examples: list[Example], training_examples: list[Example]) -> list[Example]:
    """Drop byte-identical copies of `training_examples`, and merge those within `examples`."""
    keys = compute_content_keys({item.path: item.size for item in examples + training_examples})
    training_paths = {keys[example.path]: example.path for example in training_examples}
    for example in examples:
        if original := training_paths.get(keys[example.path]):
            report_input(example.path, f"duplicate of the training image {original}")
    retained = [example for example in examples if keys[example.path] not in training_paths]
    paths, labels = [item.path for item in retained], [item.labels for item in retained]
    indices, merged = merge_duplicates(paths, labels, [keys[path] for path in paths])
    report_dropped_classes(collect_classes(examples), {*names for names in merged})
    return [retained[i]._replace(labels=names) for i, names in zip(indices, merged, strict=True)]

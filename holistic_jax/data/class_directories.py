"""Loading of a data set that has one image directory per class."""

import os

from holistic_jax.data.directories import is_image_file, list_visible_entries, walk_images
from holistic_jax.data.examples import Example, collect_classes, report_dropped_classes
from holistic_jax.data.layouts import check_class_directories, find_mask_directories
from holistic_jax.data.sort_manifest import (
    REVIEW_DIRECTORY,
    normalise_directory_name,
    read_manifest,
)
from holistic_jax.errors import HolisticError, report_input
from holistic_jax.storage.inputs import describe_os_error, get_file_size

EMPTY_CLASS_MESSAGE = "a class directory with no images"

# The class that `sort` predicted for each image path; None for images in REVIEW_DIRECTORY.
UncheckedPredictions = dict[str, str | None]


def read_class_directories(
    root: str, split: str | None, videos: list[str], checked: bool = False
) -> tuple[list[Example], UncheckedPredictions]:
    """Return the labelled examples and the unchecked predictions under `root`.

    `split` only affects the errors for other layouts. If `checked`, predictions count as labels.
    """
    try:
        entries = list_visible_entries(root)
    except OSError as error:
        raise HolisticError(f"{root}: {describe_os_error(error)}") from None
    directories = list(filter(os.path.isdir, entries))
    review = [path for path in directories if os.path.basename(path).lower() == REVIEW_DIRECTORY]
    if not (manifest := read_manifest(root)).classes:  # else `sort` created them as classes
        check_class_directories(root, [path for path in directories if path not in review], split)
    for entry in entries:
        if not os.path.isdir(entry) and is_image_file(entry, videos):
            report_input(entry, "not in a class directory")

    # A directory belongs to one class, and takes precedence over a symlink to it.
    by_precedence = sorted(directories, key=os.path.islink)
    owners = {os.path.realpath(path): path for path in reversed(by_precedence)}
    examples, unchecked, classes = list[Example](), UncheckedPredictions(), set[str]()
    for directory in directories:
        if owners[real_path := os.path.realpath(directory)] != directory:
            report_input(directory, f"the same directory as {owners[real_path]}")
            continue
        visited = set(owners) - {real_path}
        for mask_directory in find_mask_directories(directory):
            if list(walk_images(mask_directory, visited, videos)):  # also marks it as visited
                report_input(mask_directory, "annotation masks, not examples of the class")
        images = list(walk_images(directory, visited, videos))
        if directory in review:
            unchecked |= dict.fromkeys(images)
            continue
        manifest_label = manifest.get_class_name(name := os.path.basename(directory))
        if not images and manifest_label is None:
            report_input(directory, EMPTY_CLASS_MESSAGE)
        label = manifest_label or normalise_directory_name(name)
        if not checked:
            unchecked |= {path: label for path, _ in manifest.match_predictions(root, name, images)}
        for path in (path for path in images if path not in unchecked):
            classes.add(label)
            try:
                examples.append(Example(path, [label], get_file_size(path)))
            except HolisticError as error:
                report_input(path, str(error))
    report_dropped_classes(classes, collect_classes(examples))
    return examples, unchecked

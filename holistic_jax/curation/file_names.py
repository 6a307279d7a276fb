"""Allocate file and directory names that are valid and unique on any file system."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from holistic_jax.data.directories import is_system_name
from holistic_jax.data.sort_manifest import REVIEW_DIRECTORY
from holistic_jax.data.text import to_nfc

SHEET_FILE_NAME = "sorted.html"
MAX_NAME_BYTES = 250  # file systems allow 255

_FORBIDDEN_CHARACTER = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f]|^[. ]|[. ]$')
_DEVICE_NAME = re.compile(r"^(?=(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[\d¹²³]) *(\.|$))", re.I)


class NameAllocator:
    """Allocates names that differ from `used_names` and from each other, ignoring case."""

    def __init__(self, used_names: Iterable[str]) -> None:
        self._used_names = set(map(_fold_case, used_names))
        self._collision_counts: Counter[str] = Counter()

    def allocate_name(self, stem: str, suffix: str = "") -> str:
        """Return a sanitised name, with a counter such as " (2)" before `suffix` if needed."""
        key = _fold_case(name := _sanitise_name(stem, suffix))
        while _fold_case(name) in self._used_names:
            self._collision_counts[key] += 1
            name = _sanitise_name(stem, f" ({self._collision_counts[key] + 1}){suffix}")
        self._used_names.add(_fold_case(name))
        return name

    def allocate_file_name(self, path: str) -> str:
        """Allocate the base name of `path`, preserving its extension."""
        stem, suffix = os.path.splitext(name := os.path.basename(path))
        has_extension = re.fullmatch(r"\.\w{1,8}", suffix)
        return self.allocate_name(stem, suffix) if has_extension else self.allocate_name(name)


def allocate_class_directories(
    root: str, classes: Iterable[str], assigned: Mapping[str, str]
) -> dict[str, str]:
    """Return {directory name: class} for the `classes` that the mapping `assigned` lacks.

    An existing directory named exactly as a class is reused, unless it is a symbolic link.
    """
    entries = {to_nfc(entry.name): entry for entry in os.scandir(root)}
    allocator = NameAllocator([REVIEW_DIRECTORY, SHEET_FILE_NAME, *assigned, *entries])
    new_classes, class_by_directory = set(classes) - set(assigned.values()), {}
    # Class names that need no sanitising are allocated first, so that they stay unchanged.
    for is_invalid, name in sorted((_sanitise_name(name) != name, name) for name in new_classes):
        is_reserved = name in assigned or _fold_case(name) == REVIEW_DIRECTORY
        entry = None if is_invalid or is_reserved else entries.get(name)
        if entry and entry.is_dir(follow_symlinks=False):
            class_by_directory[entry.name] = name
        else:
            class_by_directory[allocator.allocate_name(name)] = name
    return class_by_directory


def _sanitise_name(stem: str, suffix: str = "") -> str:
    """Return a name that is valid on Windows too, and is not a hidden or system file's."""
    while len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        stem = stem[: min(len(stem) - 1, MAX_NAME_BYTES)]
    name = _DEVICE_NAME.sub("_", _FORBIDDEN_CHARACTER.sub("_", stem + suffix))
    return f"{name}_" if is_system_name(name) else name


def _fold_case(name: str) -> str:
    return to_nfc(name).casefold()

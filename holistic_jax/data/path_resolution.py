"""Resolution of the paths in a label file, which may come from another machine or tool."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from holistic_jax.data.directories import has_image_suffix, walk_files
from holistic_jax.data.text import to_nfc
from holistic_jax.errors import HolisticError, format_truncated, report_input

MAX_SEARCHED_FILES = 1_000_000

PathParts = tuple[str, ...]
Listing = dict[str, list[str]]  # a directory's entries by case-folded name variant

_EXTERNAL_PATH = re.compile(r"[/\\]|\.\.|\w+:")  # absolute, parent-relative, a drive or a URL
# Label Studio's URLs. It prefixes an uploaded file's name with eight hexadecimal digits.
_UPLOAD_URL = re.compile(r".*/data/upload/(?:\d+/)?((?:[0-9a-f]{8}-)?([^/]+))")
_LOCAL_FILE_URL = re.compile(r".*/data/local-files/?\?d=(.+)")


def resolve_listed_paths(paths: Iterable[str], base: Path) -> dict[str, list[str]]:
    """Map each listed path to its candidate files, or to `base / path` if there are none.

    Search under `base` for unresolved paths only if they are at least half of `paths`. Otherwise
    an unresolved path is assumed to be an image that was removed on purpose.
    """
    get_listing = cache(_list_directory)
    matches = {path: _resolve_path(base, path, get_listing) for path in paths}
    missing = {path: _parse_path(path) for path, files in matches.items() if not files}
    if 2 * len(missing) < len(matches):
        missing = {}
    for path in filter(_EXTERNAL_PATH.match, missing):
        tails = ("/".join(parts[start:]) for parts in missing[path] for start in range(len(parts)))
        candidates = (_resolve_path(base, tail, get_listing) for tail in tails)
        matches[path] = next(filter(None, candidates), [])
    queries = {path: list(map(_fold_case, missing[path])) for path in missing if not matches[path]}
    files_by_tail = _search_files(base, set().union(*queries.values()))
    for path, path_tails in queries.items():
        matches[path] = next(filter(None, (files_by_tail[tail] for tail in path_tails)), [])
    # Relative paths that all resolve in a subdirectory are common. Other matches may be wrong.
    moved = [path for path in missing if len(matches[path]) == 1]
    if moved and (len(missing) < len(matches) or _EXTERNAL_PATH.match(moved[0])):
        reason = f"not found as listed; {matches[moved[0]][0]} is used for {moved[0]}"
        report_input(format_truncated(moved, 1), reason, skipped=False)
    return {path: files or [str(base / path)] for path, files in matches.items()}


def _resolve_path(base: Path, path: str, get_listing: Callable[[Path], Listing]) -> list[str]:
    """Resolve `path`, ignoring slash direction, Unicode form, case and a missing extension."""
    if os.path.isfile(literal_path := base / path):
        return [str(literal_path)]
    matches, parts = [base], Path(path.replace("\\", "/")).parts
    for depth, part in enumerate(parts):
        if len(matches) != 1:
            return []
        parent, name = matches[0], to_nfc(part)
        is_directory = depth < len(parts) - 1 and os.path.isdir(parent / part)
        entries = [part] if is_directory else get_listing(parent).get(name.casefold(), [])
        exact_entries = [entry for entry in entries if name in _list_name_variants(entry)]
        matches = [parent / entry for entry in exact_entries or entries]
    return [str(match) for match in matches if os.path.isfile(match)]


def _list_directory(directory: Path) -> Listing:
    listing: Listing = defaultdict(list)
    with suppress(OSError, ValueError):
        for entry in sorted(os.listdir(directory)):
            for variant in _list_name_variants(entry):
                listing[variant.casefold()].append(entry)
    return listing


def _parse_path(path: str) -> list[PathParts]:
    """Split a path or URL into components in each possible way, the most probable first."""
    if match := _UPLOAD_URL.fullmatch(path) or _LOCAL_FILE_URL.fullmatch(path):
        variants = list(map(unquote, match.groups()))
    else:
        variants = [unquote(path.partition("?")[0]) if "://" in path else path]
    components = (re.split(r"[/\\]", variant) for variant in variants)
    return [tuple(part for part in parts if part.strip("."))[-50:] for parts in components]


def _search_files(base: Path, tails: set[PathParts]) -> defaultdict[PathParts, list[str]]:
    """Map each of `tails` to the files under `base` whose paths end with it, in one traversal."""
    files_by_tail: defaultdict[PathParts, list[str]] = defaultdict(list)
    names = {tail[-1] for tail in tails if tail}
    for file_count, path in enumerate(walk_files(str(base), set()) if names else ()):
        if file_count == MAX_SEARCHED_FILES:
            reason = f"{base} contains over {file_count:,} files, too many to search for the images"
            raise HolisticError(f"{reason}; pass their directory as --images")
        for name in names.intersection(_fold_case(_list_name_variants(os.path.basename(path)))):
            parts = (*_fold_case(Path(os.path.abspath(path)).parts[:-1]), name)
            for tail in tails.intersection(parts[start:] for start in range(len(parts))):
                files_by_tail[tail].append(str(Path(path)))
    return files_by_tail


def _list_name_variants(file_name: str) -> tuple[str, ...]:
    """Return the NFC file name and, for an image, also its stem."""
    name = to_nfc(file_name)
    return (name, os.path.splitext(name)[0]) if has_image_suffix(name) else (name,)


def _fold_case(parts: PathParts) -> PathParts:
    return tuple(to_nfc(part).casefold() for part in parts)

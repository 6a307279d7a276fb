"""Discovery of image files in directory trees."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from holistic_jax.errors import HolisticError, format_truncated, report_input
from holistic_jax.images.headers import read_header
from holistic_jax.images.reading import MAX_FILE_BYTES
from holistic_jax.storage.inputs import MISSING_MESSAGE, FilePath, describe_os_error, open_input

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
ARCHIVE_MESSAGE = "an archive; unpack it first"
_ARCHIVE_SUFFIXES = ".7z", ".bz2", ".gz", ".rar", ".tar", ".tbz2", ".tgz", ".xz", ".zip", ".zst"
# Sidecars, notes and this library's outputs: skipped without a report, unless they are images.
_SIDECAR_SUFFIXES = frozenset(
    {".aae", ".csv", ".db", ".dop", ".holistic", ".htm", ".html", ".index", ".ini", ".ipynb"}
    | {".json", ".lnk", ".log", ".md", ".pp3", ".py", ".sqlite", ".toml", ".tsv", ".txt", ".xls"}
    | {".jsonl", ".xlsx", ".xml", ".xmp", ".yaml", ".yml", ".lrcat", ".cosessiondb"}
)
_SIDECAR_NAMES = frozenset({"copying", "license", "readme"})
# System entries of Windows, macOS, Linux and Android, then of network storage devices.
_SYSTEM_NAMES = frozenset(
    {"$recycle.bin", "desktop.ini", "ehthumbs.db", "recycler", "thevolumesettingsfolder"}
    | {"system volume information", "thumbs.db", "__macosx", "icon\r", "network trash folder"}
    | {"temporary items", "__pycache__", "lost+found", "lost.dir"}
    | {"#recycle", "#snapshot", "@__thumb", "@eadir", "@recently-snapshot", "@recycle"}
    | {"@recycle.bin", "@sharebin", "@sharesnap", "@tmp", "@transcode", "~snapshot"}
    | {"@synoresource", *(f"found.{number:03}" for number in range(1000))}
)
# Camera thumbnails, Windows download marks, and Lightroom's previews and catalog data.
_SYSTEM_SUFFIXES = ".thm", ":zone.identifier", ".lrdata", ".lrcat-data", "ipod photo cache"
# The path suffix of previews in a photo manager's package or session.
_DERIVED_ENTRY = re.compile(
    r"(\.(migrated)?(photos?library|aplibrary|cocatalog)|/iphoto library)/(?!originals$|masters$)"
    r"[^/]*$|\.lrlibrary/[^/]*/(?!originals$)[^/]*$|/captureone/(cache|settings\d+)$"
)
# Valid class names too, so ignored only next to one of these immich or PhotoPrism paths.
_CACHE_MARKERS = {
    **dict.fromkeys(["thumbs", "profile", "encoded-video"], ("encoded-video", "thumbs/.immich")),
    **dict.fromkeys(["cache", "sidecar"], ("cache/thumbnails",)),
}
_VIDEO_SUFFIX = re.compile(r"\.(3gp|avi|lrv|m2?ts|m4v|mkv|mov|mp4|mpe?g|webm|wmv)")
_VIDEO_SIGNATURE = re.compile(rb"....ftyp(qt|iso|mp4|M4V|3g)|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)


def find_images(
    paths: FilePath | Iterable[FilePath],
    excluded_directories: Iterable[FilePath] = (),
    videos: list[str] | None = None,
) -> Iterator[str]:
    """Yield each file in `paths`, and the images under each directory in sorted order.

    Videos are appended to `videos` for the caller to report, or else reported once at the end.
    """
    visited = {os.path.realpath(directory) for directory in excluded_directories}
    video_paths = [] if videos is None else videos
    for path in iter_paths(paths):
        if os.path.isdir(path):
            yield from walk_images(path, visited, video_paths)
        elif is_archive(path) or not os.path.exists(path):
            report_input(path, ARCHIVE_MESSAGE if is_archive(path) else MISSING_MESSAGE)
        elif is_image_file(path, video_paths, is_explicit=True):
            yield path
    if videos is None:
        report_videos(video_paths)


def report_videos(videos: list[str]) -> None:
    """Report all skipped videos in one message."""
    if count := len(paths := dict.fromkeys(videos)):
        report_input(format_truncated(paths, 1), f"{count:,} video{'s' * (count > 1)}, not read")


def iter_paths(paths: FilePath | Iterable[FilePath]) -> Iterator[str]:
    """Iterate over one path, or an iterable of paths, as strings."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    return (os.fspath(path) for path in paths)


def walk_images(directory: str, visited: set[str], videos: list[str]) -> Iterator[str]:
    """Yield the files of `walk_files` that `is_image_file` accepts."""
    return (path for path in walk_files(directory, visited) if is_image_file(path, videos))


def walk_files(directory: str, visited: set[str]) -> Iterator[str]:
    """Yield the files under `directory`. Skip the real paths in `visited`, and add new ones."""
    pending = [directory]
    while pending:
        path = pending.pop()
        if not os.path.isdir(path):
            yield path
        elif (real_path := os.path.realpath(path)) not in visited:
            visited.add(real_path)
            try:
                pending += reversed(list_visible_entries(path))
            except OSError as error:
                report_input(path, describe_os_error(error))


def list_visible_entries(directory: str) -> list[str]:
    """Return the sorted entries, except system files, previews and symlinks to an ancestor."""
    parent = (real_path := Path(os.path.realpath(directory))).as_posix()
    with os.scandir(directory) as entries:
        return sorted(
            entry.path
            for entry in entries
            if not is_system_name(entry.name)
            and not _DERIVED_ENTRY.search(f"{parent}/{entry.name}".lower())
            and not any((real_path / path).exists() for path in _CACHE_MARKERS.get(entry.name, ()))
            and not (entry.is_symlink() and real_path.is_relative_to(os.path.realpath(entry)))
        )


def is_image_file(path: str, videos: list[str], is_explicit: bool = False) -> bool:
    """Return whether to decode `path`, and append it to `videos` if it is a video.

    An unrecognised file is accepted if `is_explicit`, and otherwise reported, except sidecars.
    """
    name, signature = os.path.basename(path).lower(), b""
    suffix = os.path.splitext(name)[1]
    if suffix in IMAGE_SUFFIXES and os.path.isfile(path):
        return True
    try:
        with open_input(path, MAX_FILE_BYTES) as file:
            signature = file.peek(16)
            read_header(file)
    except HolisticError as error:
        if _VIDEO_SIGNATURE.match(signature) or _VIDEO_SUFFIX.fullmatch(suffix):
            videos.append(path)
            return False
        if not (is_explicit or suffix in _SIDECAR_SUFFIXES or name in _SIDECAR_NAMES):
            report_input(path, ARCHIVE_MESSAGE if is_archive(path) else str(error))
        return is_explicit
    return True


def has_image_suffix(path: str) -> bool:
    """Return whether the extension of `path`, in any case, is in IMAGE_SUFFIXES."""
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def is_archive(path: str) -> bool:
    """Return whether `path` is a file with an archive suffix."""
    return path.lower().endswith(_ARCHIVE_SUFFIXES) and os.path.isfile(path)


def is_system_name(name: str) -> bool:
    """Return whether a file or directory with this name is hidden or belongs to the system."""
    name = name.lower()
    return name.startswith(".") or name in _SYSTEM_NAMES or name.endswith(_SYSTEM_SUFFIXES)

"""Write images into the output directory of `sort`, crash-safely and without overwriting.

An image is first staged under a hidden name, then recorded in the manifest, and only then renamed
to its destination. So an entry whose staged file remains is incomplete, and an entry whose image
is missing was moved by the user.
"""

import os
import shutil
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched, filterfalse
from pathlib import Path
from sqlite3 import Connection

from msgspec.structs import replace

from holistic_jax.curation.file_names import NameAllocator, allocate_class_directories
from holistic_jax.data import sort_manifest
from holistic_jax.data.directories import walk_files
from holistic_jax.data.layouts import list_subdirectories
from holistic_jax.data.sort_manifest import REVIEW_DIRECTORY, ManifestEntry, SortManifest
from holistic_jax.errors import HolisticError, report_input
from holistic_jax.images.reading import hash_source
from holistic_jax.progress import track_progress
from holistic_jax.storage.inputs import describe_os_error

COMMIT_BATCH_SIZE = 64  # images per write to the manifest
SHEET_BYTES = 32 * 2**20  # disk space reserved for the contact sheet
FILE_OVERHEAD_BYTES = 8192  # for a file's last block and its manifest entry
_STAGING_PREFIX = f"{sort_manifest.MANIFEST_FILE_NAME}.part-"


class OutputDirectory:
    """An output directory with its locked manifest. Opening it completes an interrupted run."""

    def __init__(self, root: str, db: Connection) -> None:
        self.root, self._db = root, db
        self.manifest = sort_manifest.query_manifest(db)
        for path in Path(root).glob(f"{_STAGING_PREFIX}*"):
            if entry := self.manifest.entries.get(path.name.removeprefix(_STAGING_PREFIX)):
                self._publish_file(entry)
            else:
                path.unlink()
        self._record_renamed_directories()
        self._files = list(walk_files(root, set()))
        # Names are unique across directories, so moving a file by hand never overwrites another.
        recorded_names = (os.fsdecode(entry.name) for entry in self.manifest.entries.values())
        self._allocator = NameAllocator([*recorded_names, *map(os.path.basename, self._files)])

    def create_class_directories(self, classes: Iterable[str]) -> dict[str, str]:
        """Create the directories of new `classes`, and return {class: directory name} for all."""
        new_directories = allocate_class_directories(self.root, classes, self.manifest.classes)
        self._update_manifest([], new_directories)
        for directory in [REVIEW_DIRECTORY, *new_directories]:
            self._create_directory(directory)
        return {name: directory for directory, name in self.manifest.classes.items()}

    def count_contents(self, sizes: Container[int]) -> Counter[str]:
        """Count the files by content hash, reading only those whose size is in `sizes`."""
        files = filter(os.path.isfile, self._files)
        return Counter(_hash_content(path) for path in files if os.path.getsize(path) in sizes)

    def list_pending_review(self) -> list[ManifestEntry]:
        """List the entries that are unchanged in the review directory, and have no other copy."""
        entries = list(filterfalse(is_filed, self.manifest.entries.values()))
        counts = self.count_contents({entry.size for entry in entries})
        unique_entries = (entry for entry in entries if counts[entry.content_hash] == 1)
        return list(filter(self._is_unchanged, unique_entries))

    def assign_name(self, entry: ManifestEntry, path: str) -> ManifestEntry:
        """Return `entry` with a unique file name derived from `path`."""
        return replace(entry, name=os.fsencode(self._allocator.allocate_file_name(path)))

    def add_entries(
        self, entries: Sequence[ManifestEntry], sources: Mapping[str, str], link: bool
    ) -> Iterator[ManifestEntry]:
        """Copy or `link` each entry's source, keyed by content hash, and yield those added."""
        for batch in batched(track_progress(entries, "Filing", len(entries)), COMMIT_BATCH_SIZE):
            staged = [entry for entry in batch if self._stage_file(entry, sources, link)]
            self._update_manifest(staged, {})
            yield from filter(self._publish_file, staged)

    def reassign_entries(self, entries: Sequence[ManifestEntry]) -> Iterator[ManifestEntry]:
        """Update entries of the review directory, and move and yield those that have a class."""
        self._update_manifest(filterfalse(is_filed, entries), {})
        for batch in batched(filter(is_filed, entries), COMMIT_BATCH_SIZE):
            staged = list(map(self._resolve_collision, batch))
            for entry in staged:
                review_path = self.manifest.entries[entry.content_hash].get_path(self.root)
                os.rename(review_path, self._get_staging_path(entry))
            self._update_manifest(staged, {})
            yield from filter(self._publish_file, staged)

    def _record_renamed_directories(self) -> None:
        """Update the entries of renamed directories, before either name is assigned to a class."""
        for path in list_subdirectories(self.root):
            name = os.path.basename(path)
            if name != REVIEW_DIRECTORY and self.manifest.get_class_name(name) is None:
                matches = self.manifest.match_predictions(self.root, name, walk_files(path, set()))
                directory = sort_manifest.normalise_directory_name(name)
                entries = [replace(entry, directory=directory) for _, entry in matches]
                self._update_manifest(entries, {})

    def _is_unchanged(self, entry: ManifestEntry) -> bool:
        return _hash_content(entry.get_path(self.root)) == entry.content_hash

    def _resolve_collision(self, entry: ManifestEntry) -> ManifestEntry:
        """Rename `entry` if the user has created a file at its destination."""
        path = entry.get_path(self.root)
        return self.assign_name(entry, path) if os.path.lexists(path) else entry

    def _stage_file(self, entry: ManifestEntry, sources: Mapping[str, str], link: bool) -> bool:
        """Copy or `link` the source to its staging path. Report it and return False if missing."""
        source_path, staging_path = sources[entry.content_hash], self._get_staging_path(entry)
        try:
            status = os.stat(source_path)
        except OSError as error:
            report_input(source_path, describe_os_error(error))
            return False
        if link:
            os.symlink(os.path.realpath(source_path), staging_path)
        else:
            shutil.copyfile(source_path, staging_path)
            os.utime(staging_path, ns=(status.st_atime_ns, status.st_mtime_ns))
        return True

    def _publish_file(self, entry: ManifestEntry) -> bool:
        """Rename a staged file to its destination. Report it and return False if that exists."""
        self._create_directory(entry.directory)
        if os.path.lexists(destination := entry.get_path(self.root)):
            report_input(destination, "the destination already exists; rename it, and sort again")
            return False
        os.rename(self._get_staging_path(entry), destination)
        return True

    def _get_staging_path(self, entry: ManifestEntry) -> str:
        return os.path.join(self.root, _STAGING_PREFIX + entry.content_hash)

    def _create_directory(self, name: str) -> None:
        if os.path.islink(path := os.path.join(self.root, name)):
            raise HolisticError(f"{path} is a link, which may point outside {self.root}; remove it")
        os.makedirs(path, exist_ok=True)

    def _update_manifest(self, entries: Iterable[ManifestEntry], classes: dict[str, str]) -> None:
        changes = SortManifest({entry.content_hash: entry for entry in entries}, classes)
        sort_manifest.write_manifest(self._db, changes)
        self.manifest.entries.update(changes.entries)
        self.manifest.classes.update(classes)


@contextmanager
def open_output_directory(root: str) -> Iterator[OutputDirectory]:
    """Create and lock `root`. An `OSError` in the block is raised as `HolisticError`."""
    try:
        os.makedirs(root, exist_ok=True)
        with sort_manifest.lock_manifest(root) as db:
            yield OutputDirectory(root, db)
    except OSError as error:
        raise HolisticError(f"cannot sort into {root} ({error}); fix it, and sort again") from None


def check_disk_space(root: str, sizes: Sequence[int], link: bool) -> None:
    """Raise unless `root` has space to copy, or to `link`, files of these `sizes` in bytes."""
    required_bytes = SHEET_BYTES + FILE_OVERHEAD_BYTES * len(sizes) + (0 if link else sum(sizes))
    if required_bytes > (free_bytes := shutil.disk_usage(root).free):
        advice = "free disk space" if link else "free disk space, or link the images (--link)"
        raise HolisticError(
            f"{len(sizes):,} images require {required_bytes / 2**20:,.0f} MiB, but {root} has "
            f"{free_bytes / 2**20:,.0f} MiB free; {advice}"
        )


def is_filed(entry: ManifestEntry) -> bool:
    """Return whether `entry` is assigned to a class directory."""
    return entry.directory != REVIEW_DIRECTORY


def _hash_content(path: str) -> str:
    """Return the hexadecimal hash of a file, or "" if it is unreadable."""
    try:
        return hash_source(path).hex()
    except HolisticError:
        return ""

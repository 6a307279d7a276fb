"""Synchronise an index with the images on disk, computing only the entries that it lacks.

A file whose stamp is unchanged is not read. Any other is hashed, and encoded only if its content
id is new. File lists are held in temporary tables, so memory use does not grow with them.

A missing image is dropped if its directory is present, or if the same file is found at another
path. A directory is present while one of its indexed images is; other files and copies do not
count, so the images of an unmounted disk are retained.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched
from sqlite3 import Connection
from typing import Any, NamedTuple

from holistic_jax.data.directories import find_images, report_videos
from holistic_jax.errors import HolisticError, report_input
from holistic_jax.features.stream import map_patches
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.progress import track_progress
from holistic_jax.retrieval import directories, index_file
from holistic_jax.retrieval.directories import IMAGES_UNDER_PATH, get_stat_signature, iter_ancestors
from holistic_jax.retrieval.entries import IndexEntry, build_entry_function
from holistic_jax.retrieval.index_file import begin_model_transaction, count_rows, get_setting

COMMIT_BATCH_SIZE = 256


class Changes(NamedTuple):
    """The image counts of one update. A renamed image counts as both added and removed.

    Attributes
    ----------
    added : int
        Images at paths that were not in the index.
    changed : int
        Indexed images whose content has changed.
    unchanged : int
        Indexed images whose content is as stored.
    removed : int
        Images that were dropped from the index.
    """

    added: int = 0
    changed: int = 0
    unchanged: int = 0
    removed: int = 0


@dataclass
class PendingFile:
    """An image file to index. It is opened, and reported, by `display_path`."""

    display_path: str
    path: bytes  # absolute
    root_directory: bytes
    stamp: str = ""
    size: int | None = None
    content_id: int | None = None
    error: str = ""

    def __fspath__(self) -> str:
        return self.display_path

    def has_changed(self) -> bool:
        """Return whether the file has changed since `hash_file` read it."""
        return get_stat_signature(self.path)[0] != self.stamp


class IndexUpdate:
    """One update of the index at `index_path`. It creates temporary tables on `db`."""

    def __init__(self, db: Connection, index_path: str, pipeline: Pipeline, visual: bool) -> None:
        self.db, self.pipeline = db, pipeline
        self.directory_table = directories.DirectoryTable(db, index_path)
        self.visual = visual or bool(get_setting(db, "visual"))
        self.counts: Counter[str] = Counter()
        model_id = get_setting(db, "model")
        self._begin_transaction = partial(begin_model_transaction, db, "model", model_id)

    def run(self, paths: Sequence[str]) -> Changes:
        """Update the entries at or under `paths`."""
        db = self.db
        with self._begin_transaction():
            index_file.upgrade_index(db, self.pipeline)
            self.directory_table.record_moves()
            index_file.put_settings(db, visual=int(self.visual))
            index_file.record_weights(db, self.pipeline)
        db.create_function("is_deleted", 1, directories.is_deleted)
        db.create_function("get_file_id", 1, _get_file_id)
        self._list_files(paths)
        self._store_new_entries(self._reuse_entries(self._find_pending_files()))
        self._drop_missing("get_file_id(stamp) IN (SELECT get_file_id(stamp) FROM listed)")
        self._drop_deleted({directories.to_absolute_path(path) for path in paths})
        with index_file.begin_transaction(db):
            index_file.drop_unused_rows(db)
        if self.counts["removed"]:
            index_file.vacuum_index(db)
        return Changes(**self.counts)

    def _list_files(self, paths: Sequence[str]) -> None:
        self.db.execute("CREATE TEMP TABLE listed (path UNIQUE, name, folder, stamp)")
        rows = track_progress(_iter_file_rows(paths), "Listing images")
        for batch in batched(rows, index_file.PAGE_ROWS):
            self.db.execute("BEGIN")
            with self.db:
                self.db.executemany("INSERT OR IGNORE INTO listed VALUES (?, ?, ?, ?)", batch)

    def _find_pending_files(self) -> Iterator[PendingFile]:
        """Return the listed files that have a new stamp, or lack a required mixture."""
        statement = """CREATE TEMP TABLE pending AS
            SELECT name, path, listed.folder FROM listed LEFT JOIN photos USING (path)
            WHERE listed.stamp IS NOT photos.stamp
                OR (? AND content NOT IN (SELECT content FROM mixtures))"""
        self.db.execute(statement, [self.visual])
        self.counts["unchanged"] = count_rows(self.db, "listed") - count_rows(self.db, "pending")
        rows = index_file.iter_rows(self.db, "pending", "name, path, folder", "Reading images")
        return (PendingFile(os.fsdecode(name), path, root) for _, name, path, root in rows)

    def _reuse_entries(self, files: Iterable[PendingFile]) -> Iterator[PendingFile]:
        """Store the files whose content already has an entry, and yield the other readable ones."""
        table = "mixtures" if self.visual else "descriptions"
        for batch in batched(map_in_threads(hash_file, files), COMMIT_BATCH_SIZE):
            new_files = []
            with self._begin_transaction():
                for file in batch:
                    if file.error:
                        report_input(file.display_path, file.error)
                        self._drop_if_replaced(file)
                    elif count_rows(self.db, f"{table} WHERE content = ?", file.content_id):
                        self._store_file(file)
                    else:
                        new_files.append(file)
            yield from new_files

    def _store_new_entries(self, files: Iterable[PendingFile]) -> None:
        for batch in compute_entry_batches(self.pipeline, self.visual, files):
            with self._begin_transaction():
                for file, entry in batch:
                    if entry is None:
                        self._drop_if_replaced(file)
                    elif file.has_changed():
                        reason = "the file changed while it was read; index it again"
                        report_input(file.display_path, reason)
                    else:
                        entry.write_rows(self.db, file.content_id)
                        self._store_file(file)
                index_file.mark_revised(self.db)

    def _store_file(self, file: PendingFile) -> None:
        cursor = self.db.execute("SELECT content, folder FROM photos WHERE path = ?", [file.path])
        stored_content_id, directory_id = cursor.fetchone() or (None, None)
        if stored_content_id == file.content_id:
            self.counts["unchanged"] += 1
        else:
            self.counts["added" if stored_content_id is None else "changed"] += 1
            directory_id = self.directory_table.get_directory_id(file.root_directory)
        row = file.path, directory_id, file.content_id, file.size, file.stamp
        self.db.execute("REPLACE INTO photos VALUES (?, ?, ?, ?, ?)", row)

    def _drop_if_replaced(self, file: PendingFile) -> None:
        """Drop an unusable file only if its size or content id is known to have changed."""
        condition = "path = ? AND (size != ? OR content != ?)"
        self._drop_images(condition, file.path, file.size, file.content_id)

    def _drop_deleted(self, paths: set[bytes]) -> None:
        """Drop the deleted images under `paths`. An indexed file stands for its directory."""
        prefixes_by_ancestor = defaultdict(set)
        for path in paths:
            is_image = count_rows(self.db, "photos WHERE path = ?", path)
            prefix = os.path.dirname(path) if is_image else path
            for ancestor in iter_ancestors(prefix):
                prefixes_by_ancestor[ancestor].add(prefix)
        for id_, root in self.db.execute("SELECT id, path FROM folders").fetchall():
            is_covered = not paths.isdisjoint(iter_ancestors(root))
            for prefix in [root] if is_covered else sorted(prefixes_by_ancestor[root]):
                parameters = id_, *directories.get_path_range(prefix)
                if self.directory_table.is_present(id_, prefix):
                    self._drop_missing(IMAGES_UNDER_PATH, *parameters)
                elif count := count_rows(self.db, f"photos WHERE {IMAGES_UNDER_PATH}", *parameters):
                    reason = (
                        f"all {count:,} indexed images are missing, as on an unmounted disk, and "
                        "are retained; if they were deleted, run "
                    ) + directories.format_removal_advice(prefix)
                    report_input(directories.format_path(prefix), reason, skipped=False)

    def _drop_missing(self, condition: str, *parameters: object) -> None:
        """Drop the deleted images that meet `condition`, holding no lock during file access."""
        query = "SELECT path FROM photos WHERE path NOT IN (SELECT path FROM listed)"
        self.db.execute(f"CREATE TEMP TABLE unlisted AS {query} AND {condition}", parameters)
        self.db.execute("DELETE FROM unlisted WHERE NOT is_deleted(path)")
        self._drop_images("path IN unlisted")
        self.db.execute("DROP TABLE unlisted")

    def _drop_images(self, condition: str, *parameters: object) -> None:
        cursor = self.db.execute(f"DELETE FROM photos WHERE {condition}", parameters)
        self.counts["removed"] += cursor.rowcount


def hash_file(file: PendingFile) -> PendingFile:
    """Set the `stamp`, the `size`, and the `content_id` or `error` of `file`, and return it."""
    file.stamp, file.size = get_stat_signature(file.path)
    try:
        file.content_id = directories.compute_content_id(file.path)
    except HolisticError as error:
        file.error = str(error)
    return file


def compute_entry_batches(
    pipeline: Pipeline, visual: bool, files: Iterable[PendingFile]
) -> Iterator[Sequence[tuple[PendingFile, IndexEntry | None]]]:
    """Pair each file with its entry, or None if it is unusable, in one batch per transaction."""
    compute_entries = build_entry_function(pipeline, visual)
    pairs: Iterator[Any] = map_patches(compute_entries, pipeline.extractor, files, "Indexing")
    return batched(pairs, COMMIT_BATCH_SIZE)


def _iter_file_rows(paths: Iterable[str]) -> Iterator[tuple[bytes, bytes, bytes, str]]:
    """Yield the absolute path, display path, root directory and stamp of each image."""
    find_root_directory = lru_cache(64)(directories.find_root_directory)
    videos: list[str] = []
    for argument in paths:
        base = directories.to_absolute_path(argument)
        for display_path in map(os.fsencode, find_images(argument, videos=videos)):
            suffix = display_path.removeprefix(os.fsencode(argument)).lstrip(os.fsencode(os.sep))
            path = os.path.join(base, suffix) if suffix else base
            root = find_root_directory(os.path.dirname(path), base)
            yield path, display_path, root, get_stat_signature(path)[0]
    report_videos(videos)


def _get_file_id(stamp: str) -> str | None:
    """Return the fields of `stamp` that survive a move but not a copy, or None without an inode."""
    match stamp.split():
        case [size, mtime, _, inode] if inode != "0":
            return f"{size} {mtime} {inode}"
    return None

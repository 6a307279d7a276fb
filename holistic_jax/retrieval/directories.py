"""Resolve the stored paths of an index to current paths, and summarise an index by directory.

Each image belongs to a root directory that moves, or is unmounted, as a whole: the directory that
was passed for indexing, or a mount point or symbolic link inside it. The `folders` table stores
both its absolute path and its path relative to the index, so the index may move with or without
the images. A path has several rows if several disks have been mounted there in turn.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from holistic_jax.errors import HolisticError
from holistic_jax.images.reading import hash_source
from holistic_jax.retrieval import index_file
from holistic_jax.storage.inputs import FilePath

# Parameters: a directory id and a `get_path_range`. The `+` makes SQLite use the index on `path`.
IMAGES_UNDER_PATH = "+folder = ? AND path > ? AND path < ?"


class DirectoryTable:
    """The `folders` table of the index at `index_path`."""

    def __init__(self, db: Connection, index_path: FilePath) -> None:
        self._db = db
        self._index_directory = os.fsencode(os.path.dirname(os.path.realpath(index_path)))
        self._get_move = cache(self._detect_move)
        self._ids_by_path: defaultdict[bytes, list[int]] = defaultdict(list)
        self._assigned_rows: dict[bytes, tuple[int, bytes, bytes]] = {}

    def resolve_path(self, directory_id: int, path: bytes) -> bytes:
        """Return the current absolute path of the stored `path`."""
        old_root, new_root = self._get_move(directory_id)
        return path if old_root == new_root else _rebase_path(path, old_root, new_root)

    def record_moves(self) -> None:
        """Store the current path of every directory and image. Requires a transaction."""
        db = self._db
        moves = {id_: self._get_move(id_) for (id_,) in db.execute("SELECT id FROM folders")}
        if any(old_root != new_root for old_root, new_root in moves.values()):
            db.create_function("resolve_path", 2, self.resolve_path)
            columns = "resolve_path(folder, path), folder, content, size, stamp"
            db.execute(f"CREATE TEMP TABLE moved AS SELECT {columns} FROM photos")
            db.execute("DELETE FROM photos")
            db.execute("REPLACE INTO photos SELECT * FROM moved")
        for id_, (_, path) in moves.items():
            self._ids_by_path[path].append(id_)
            if os.path.isdir(path):
                db.execute("REPLACE INTO folders VALUES (?, ?, ?)", self._build_row(id_, path))
        self._get_move.cache_clear()

    def get_directory_id(self, path: bytes) -> int:
        """Return the directory id for a new image under `path`. Call `record_moves` first.

        A row whose images are all missing is not reused: the new image would make the directory
        count as present, and the missing images as deleted.
        """
        if path not in self._assigned_rows:
            self._assigned_rows[path] = self._select_row(path)
        row = self._assigned_rows[path]
        # Insert on every call, as another process may have dropped the row as unused.
        self._db.execute("INSERT OR IGNORE INTO folders VALUES (?, ?, ?)", row)
        return row[0]

    def is_present(self, directory_id: int, prefix: bytes, new_prefix: bytes | None = None) -> bool:
        """Return whether an image under `prefix` exists unchanged, there or under `new_prefix`."""
        for stored_path, size, stamp, content_id in self._iter_images(directory_id, prefix):
            path = _rebase_path(stored_path, prefix, new_prefix) if new_prefix else stored_path
            current_stamp, current_size = get_stat_signature(path)
            if current_stamp == stamp:
                return True
            with suppress(HolisticError):
                if current_size == size and compute_content_id(path) == content_id:
                    return True
        return False

    def _iter_images(self, id_: int, prefix: bytes) -> Iterator[tuple[bytes, int, str, int]]:
        """Yield a directory's images page by page, so that no lock is held during file access."""
        query = f"SELECT path, size, stamp, content FROM photos WHERE {IMAGES_UNDER_PATH}"
        query += " ORDER BY path LIMIT ?"
        start, stop = get_path_range(prefix)
        row_count = 1  # callers usually need only the first image
        while page := self._db.execute(query, [id_, start, stop, row_count]).fetchall():
            yield from page
            start, row_count = page[-1][0], index_file.PAGE_ROWS

    def _select_row(self, path: bytes) -> tuple[int, bytes, bytes]:
        """Return the row of the nearest ancestor with an image under `path`, or a new row."""
        for ancestor in iter_ancestors(path):
            for id_ in self._ids_by_path.get(ancestor, ()):
                if self.is_present(id_, path):
                    return self._build_row(id_, ancestor)
        max_id = index_file.fetch_value(self._db, "SELECT ifnull(max(id), 0) FROM folders")
        return self._build_row(max_id + 1, path)

    def _build_row(self, id_: int, path: bytes) -> tuple[int, bytes, bytes]:
        with suppress(ValueError):  # there is no relative path to another Windows drive
            return id_, path, os.path.relpath(path, self._index_directory)
        return id_, path, path

    def _detect_move(self, id_: int) -> tuple[bytes, bytes]:
        """Return the stored and the current path of a directory.

        It moved with the index if most of its images did, and none exists only at the old path.
        """
        query = "SELECT path, relative FROM folders WHERE id = ?"
        old_root, relative_path = self._db.execute(query, [id_]).fetchone()
        new_root = os.path.normpath(os.path.join(self._index_directory, relative_path))
        if new_root == old_root or not os.path.isdir(new_root):
            return old_root, old_root
        vote_margin = 0
        for path, size, *_ in self._iter_images(id_, old_root):
            is_moved = get_stat_signature(_rebase_path(path, old_root, new_root))[1] == size
            if not is_moved and get_stat_signature(path)[1] == size:
                return old_root, old_root
            vote_margin += 1 if is_moved else -1
        is_moved = vote_margin > 0 and self.is_present(id_, old_root, new_root)
        return old_root, new_root if is_moved else old_root


class IndexSummary(NamedTuple):
    """The model file, format version and directories of an index."""

    model: bytes  # empty if the model has a Python object
    version: int
    directories: list[tuple[str, int]]  # the current path and the image count of each


def read_index_summary(path: FilePath) -> IndexSummary:
    """Summarise the index at `path` without loading its model."""
    query = """SELECT id, folders.path, count(*) FROM folders JOIN photos ON folder = id
        GROUP BY id ORDER BY 2"""
    with index_file.open_index(path) as db:
        table = DirectoryTable(db, path)
        directories = [
            (format_path(table.resolve_path(id_, stored_path)), image_count)
            for id_, stored_path, image_count in db.execute(query).fetchall()
        ]
        model = index_file.read_model_blob(db) or b""
        return IndexSummary(model, index_file.get_pragma(db, "user_version"), directories)


def count_images(path: FilePath) -> int:
    """Count the images of the index at `path` without loading its model."""
    with index_file.open_index(path) as db:
        return index_file.count_rows(db, "photos")


def to_absolute_path(path: str) -> bytes:
    """Return the canonical absolute path. A symbolic link to a file is not resolved."""
    if os.path.isdir(path):
        return os.fsencode(os.path.realpath(path))
    directory, name = os.path.split(os.fsencode(path))
    return os.path.normpath(os.path.join(os.path.realpath(directory), name))


def get_path_aliases(path: str) -> set[bytes]:
    """Return the absolute paths under which the images of `path` may be stored.

    A symbolic link to a directory is resolved if it was passed for indexing, and is stored
    unresolved if it lies inside such a directory. It may be dangling by now.
    """
    aliases = {to_absolute_path(path), os.fsencode(Path(path).absolute())}
    return aliases if os.path.exists(path) else aliases | {os.fsencode(os.path.realpath(path))}


def find_root_directory(directory: bytes, indexed_path: bytes) -> bytes:
    """Return the nearest mount point or link above `directory`, stopping at `indexed_path`."""
    return next(
        path
        for path in iter_ancestors(directory)
        if len(path) <= len(indexed_path) or os.path.islink(path) or os.path.ismount(path)
    )


def iter_ancestors(path: bytes) -> Iterator[bytes]:
    """Yield the absolute `path`, and then each of its parents."""
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def get_path_range(directory: bytes) -> tuple[bytes, bytes]:
    """Return the lower and upper bounds, in sort order, of the paths under `directory`."""
    prefix = os.path.join(directory, b"")
    return prefix, prefix + b"\xff" * 256


def format_path(path: bytes) -> str:
    """Return `path` relative to the working directory if it lies inside, else absolute."""
    absolute_path = Path(os.fsdecode(path))
    with suppress(OSError, ValueError):
        return str(absolute_path.relative_to(Path.cwd()))
    return str(absolute_path)


def format_removal_advice(directory: bytes) -> str:
    """Return the command that removes the images under `directory` from an index."""
    argument = shlex.quote(format_path(directory))
    return f"holistic index --remove {argument} -o INDEX (or Index.remove)"


def _rebase_path(path: bytes, old_root: bytes, new_root: bytes) -> bytes:
    return os.path.join(new_root, path.removeprefix(os.path.join(old_root, b"")))


def get_stat_signature(path: bytes) -> tuple[str, int | None]:
    """Return the `stamp` and `size` columns of a file, or ("", None) if `stat` fails.

    The ctime and inode in the stamp detect a replacement that preserved the mtime.
    """
    with suppress(OSError):
        status = os.stat(path)
        fields = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        return " ".join(f"{field:x}" for field in fields), status.st_size
    return "", None


def compute_content_id(path: bytes) -> int:
    """Return the first 8 bytes of a file's SHA-256 as a signed integer."""
    return int.from_bytes(hash_source(os.fsdecode(path))[:8], signed=True)


def is_deleted(path: bytes) -> bool:
    """Return whether `path` does not exist. An inaccessible path does not count as deleted."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False

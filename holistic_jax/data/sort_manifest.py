"""The manifest that `sort` writes, which distinguishes its predictions from a user's labels."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec

from holistic_jax.data.text import to_nfc
from holistic_jax.errors import HolisticError
from holistic_jax.images.reading import hash_source
from holistic_jax.storage.database import connect_database
from holistic_jax.storage.stored_names import STORED_NAMES

REVIEW_DIRECTORY = "_review"
MANIFEST_FILE_NAME = ".holistic-sorted"
LOCK_TIMEOUT_SECONDS = 2
_TABLE_SCHEMAS = (
    "photos (content TEXT PRIMARY KEY, entry BLOB NOT NULL)",
    "classes (folder TEXT PRIMARY KEY, name TEXT NOT NULL)",
)


class ManifestEntry(msgspec.Struct, frozen=True, rename=STORED_NAMES):
    """One sorted image. The entry persists even if the file is moved or deleted.

    It omits the source path, because the output directory may be shared with others.
    """

    content_hash: str  # of the file's bytes
    size: int
    directory: str  # with `name`, the destination relative to the output directory
    name: bytes
    model_id: str  # the last model to classify the image; the next fields are its prediction
    label: str
    probability: float
    unfamiliar: bool

    @property
    def status(self) -> str:
        """The status: "filed" in a class directory, else "unfamiliar" or "doubtful"."""
        if self.directory != REVIEW_DIRECTORY:
            return "filed"
        return "unfamiliar" if self.unfamiliar else "doubtful"

    def get_path(self, root: str) -> str:
        """Return the path under `root` to which `sort` wrote the image."""
        return os.path.join(root, self.directory, os.fsdecode(self.name))


class SortManifest(NamedTuple):
    """The entries and the class directories of one output directory of `sort`."""

    entries: dict[str, ManifestEntry]  # by content hash
    classes: dict[str, str]  # by directory name, since a class name may not be a valid file name

    def get_class_name(self, directory: str) -> str | None:
        """Return the class that `sort` assigned to `directory`, or None."""
        return self.classes.get(directory, self.classes.get(normalise_directory_name(directory)))

    def match_predictions(
        self, root: str, directory: str, paths: Iterable[str]
    ) -> Iterator[tuple[str, ManifestEntry]]:
        """Yield the `paths` that `sort` wrote to `directory`, even if renamed or edited.

        An unknown directory may be a renamed class directory, whose images remain unchecked.
        """
        name = normalise_directory_name(directory)
        siblings = {*map(normalise_directory_name, [REVIEW_DIRECTORY, *os.listdir(root)])} - {name}
        stored = {entry.directory for entry in self.entries.values()}
        if self.get_class_name(directory) is None:
            origins = {path for path in stored if normalise_directory_name(path) not in siblings}
        else:
            origins = {path for path in stored if normalise_directory_name(path) == name}
        by_hash = {key: entry for key, entry in self.entries.items() if entry.directory in origins}
        by_name = {os.fsdecode(entry.name): entry for entry in by_hash.values()}
        sizes = {entry.size for entry in by_hash.values()}
        for path in paths:
            with suppress(HolisticError, OSError):  # an unreadable file is reported elsewhere
                entry = by_name.get(os.path.basename(path))
                if not entry and os.path.getsize(path) in sizes:
                    entry = by_hash.get(hash_source(path).hex())
                if entry:
                    yield path, entry


def normalise_directory_name(directory: str) -> str:
    """Return the name as NFC text, with undecodable bytes escaped."""
    return to_nfc(os.fsencode(directory).decode("utf-8", "backslashreplace"))


def read_manifest(root: str) -> SortManifest:
    """Return the manifest of `root`, or an empty one if it has none."""
    if not os.path.exists(os.path.join(root, MANIFEST_FILE_NAME)):
        return SortManifest({}, {})
    with _connect_manifest(root) as db:
        return query_manifest(db)


@contextmanager
def lock_manifest(root: str) -> Iterator[sqlite3.Connection]:
    """Open or create the manifest database of `root`, and hold an exclusive lock on it."""
    with _connect_manifest(root) as db:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        for table in _TABLE_SCHEMAS:
            db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        db.execute("COMMIT")
        yield db


def query_manifest(db: sqlite3.Connection) -> SortManifest:
    """Read the whole manifest. Raise if a stored name would escape the output directory."""
    rows = db.execute("SELECT entry FROM photos ORDER BY content")
    entries = [msgspec.json.decode(blob, type=ManifestEntry) for (blob,) in rows]
    classes = dict(db.execute("SELECT folder, name FROM classes"))
    path_parts = [*classes, *(part for entry in entries for part in (entry.directory, entry.name))]
    for name in [*map(os.fsdecode, path_parts), *(entry.content_hash for entry in entries)]:
        if name != os.path.basename(name) or name in ("", os.curdir, os.pardir):
            raise sqlite3.DatabaseError("it contains a path outside the directory")
    return SortManifest({entry.content_hash: entry for entry in entries}, classes)


def write_manifest(db: sqlite3.Connection, manifest: SortManifest) -> None:
    """Insert or replace the entries and classes of `manifest` in one transaction."""
    rows = ((key, msgspec.json.encode(entry)) for key, entry in manifest.entries.items())
    db.execute("BEGIN")
    with db:
        db.executemany("REPLACE INTO photos VALUES (?, ?)", rows)
        db.executemany("REPLACE INTO classes VALUES (?, ?)", manifest.classes.items())


@contextmanager
def _connect_manifest(root: str) -> Iterator[sqlite3.Connection]:
    path = os.path.join(root, MANIFEST_FILE_NAME)
    try:
        with connect_database(os.path.abspath(path), LOCK_TIMEOUT_SECONDS) as db:
            yield db
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            raise HolisticError(f"{root} is being sorted now; retry afterwards") from None
        reason = f"the sort manifest {path} cannot be used ({error})"
        raise HolisticError(f"{reason}; without it, predictions would count as labels") from None

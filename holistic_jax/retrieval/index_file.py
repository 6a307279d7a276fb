"""The SQLite file of an index: its schema, connections, transactions and array encoding.

The file uses the rollback journal, so it can be copied alone or read from a read-only disk.
Transactions are short, so that searches can interleave with an update.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from sqlite3 import Connection
from typing import Any

import msgspec
import numpy as np

from holistic_jax.errors import HolisticError, prefix_errors
from holistic_jax.features.patches import FeatureExtractor
from holistic_jax.pipeline import serialisation
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.progress import track_progress
from holistic_jax.storage.database import connect_database
from holistic_jax.storage.inputs import FilePath, get_file_size
from holistic_jax.storage.migrations import INDEX_MIGRATIONS
from holistic_jax.storage.outputs import check_output

APPLICATION_ID = int.from_bytes(b"HOLI")
FORMAT_VERSION = 2
LOCK_TIMEOUT_SECONDS = 60  # maximum wait for another process's transaction
PAGE_ROWS = 4096
FLOAT32, FLOAT16 = "<f4", "<f2"
STAGING_PREFIX = "next_"  # of the entry tables of a model replacement in progress
# The columns of the tables that hold model outputs, keyed by content id.
ENTRY_TABLES = {
    "descriptions": "log_smn BLOB NOT NULL, log_cmn BLOB NOT NULL, log_words BLOB, vector BLOB",
    "means": "mean BLOB NOT NULL",
    "mixtures": "mixture BLOB NOT NULL",
}

_NOT_AN_INDEX = "not a holistic index; create one with 'holistic index'"
_SCHEMA = f"""
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE settings (name TEXT PRIMARY KEY, value NOT NULL);
    CREATE TABLE model (file BLOB NOT NULL);
    CREATE TABLE folders (id INTEGER PRIMARY KEY, path BLOB NOT NULL, relative BLOB NOT NULL);
    CREATE TABLE photos (
        path BLOB PRIMARY KEY, folder INTEGER NOT NULL, content INTEGER NOT NULL,
        size INTEGER NOT NULL, stamp TEXT NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX photos_by_content ON photos (content);
    CREATE INDEX photos_by_folder ON photos (folder, content)
"""


# Connections and transactions


@contextmanager
def open_index(path: FilePath) -> Iterator[Connection]:
    """Connect to an index of any supported format; read-only if the file is not writable."""
    with prefix_errors(path):
        get_file_size(path)
    with _connect_file(path) as db:
        if get_pragma(db, "application_id") != APPLICATION_ID:
            raise HolisticError(f"{path}: {_NOT_AN_INDEX}")
        if not 1 <= (version := get_pragma(db, "user_version")) <= FORMAT_VERSION:
            raise HolisticError(
                f"{path}: an index of format {version}, but this release reads up to format "
                f"{FORMAT_VERSION}; upgrade holistic-jax to open a newer one"
            )
        yield db


@contextmanager
def _connect_file(path: FilePath) -> Iterator[Connection]:
    try:
        # Pass a path, as SQLite rejects the URIs of network shares.
        with connect_database(os.path.realpath(path), LOCK_TIMEOUT_SECONDS) as db:
            yield db
    except sqlite3.DatabaseError as error:
        raise HolisticError(f"{path}: {_describe_error(error)}") from error


def _describe_error(error: sqlite3.Error) -> str:
    match getattr(error, "sqlite_errorname", ""):
        case "SQLITE_NOTADB":
            return _NOT_AN_INDEX
        case "SQLITE_BUSY":
            return f"another process has locked the index for {LOCK_TIMEOUT_SECONDS} s; try again"
        case "SQLITE_TOOBIG":
            return "the model is larger than the 1 GB that an index can hold"
    # sqlite3 raises the base class only for corruption. After other errors the file may be intact.
    if type(error) is sqlite3.DatabaseError or str(error).startswith("no such table"):
        return "the index is truncated or damaged; delete it and index the images again"
    return f"the index cannot be used ({error})"


@contextmanager
def begin_transaction(db: Connection) -> Iterator[None]:
    """Run the block in a write transaction, and roll back if it raises."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield
        db.execute("COMMIT")  # unlike the implicit commit, this retries


@contextmanager
def begin_model_transaction(db: Connection, setting: str, model_id: str) -> Iterator[None]:
    """Begin a transaction, and raise unless `setting` ("model" or "next model") is `model_id`."""
    with begin_transaction(db):
        if get_setting(db, setting) != model_id:
            raise HolisticError("another process has replaced the index's model meanwhile")
        yield


# Creation and maintenance


def check_index_output(path: FilePath, inputs: Iterable[FilePath] = ()) -> None:
    """Raise unless `path` is writable, is none of `inputs`, and is new, empty or an index."""
    check_output(path, "an index", _is_index_or_empty, inputs)


def _is_index_or_empty(path: FilePath) -> bool:
    if not os.path.getsize(path):
        return True
    try:
        with _connect_file(path) as db:
            # The first read rolls back an interrupted creation, which empties the file.
            return get_pragma(db, "application_id") == APPLICATION_ID or not os.path.getsize(path)
    except HolisticError as error:
        if getattr(error.__cause__, "sqlite_errorname", "") == "SQLITE_NOTADB":
            return False
        raise


def create_if_new(path: FilePath, pipeline: Pipeline) -> None:
    """Create an empty index of `pipeline` at `path`, unless `path` is already an index."""
    if os.path.isfile(path) and _is_index_or_empty(path) and os.path.getsize(path):
        return
    check_index_output(path)
    model_blob = _to_model_blob(pipeline)
    with _connect_file(path) as db, begin_transaction(db):
        if get_pragma(db, "application_id") == APPLICATION_ID:  # another process created it
            return
        for statement in _SCHEMA.split(";"):
            db.execute(statement)
        _create_entry_tables(db, "")
        put_settings(db, visual=0)
        _store_model(db, pipeline, model_blob)


def upgrade_index(db: Connection, pipeline: Pipeline) -> None:
    """Migrate the index to `FORMAT_VERSION`, which only writers need. Requires a transaction."""
    for version in range(get_pragma(db, "user_version"), FORMAT_VERSION):
        INDEX_MIGRATIONS[version - 1](db, serialisation.serialise_model(pipeline))
        db.execute(f"PRAGMA user_version = {version + 1}")


def create_staging_tables(db: Connection, model_id: str) -> None:
    """Create empty entry tables for the model `model_id`. Requires a transaction."""
    _drop_staging_tables(db)
    _create_entry_tables(db, STAGING_PREFIX)
    put_settings(db, **{"next model": model_id})


def promote_staging_tables(db: Connection, tables: Iterable[str], pipeline: Pipeline) -> None:
    """Replace `tables` by their staging tables, and store `pipeline`. Requires a transaction."""
    for table in tables:
        db.execute(f"DROP TABLE IF EXISTS {table}")
        db.execute(f"ALTER TABLE {STAGING_PREFIX}{table} RENAME TO {table}")
    _drop_staging_tables(db)
    db.execute("DELETE FROM settings WHERE name = 'next model'")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    _store_model(db, pipeline, _to_model_blob(pipeline))


def _create_entry_tables(db: Connection, prefix: str) -> None:
    for table, columns in ENTRY_TABLES.items():
        db.execute(f"CREATE TABLE {prefix}{table} (content INTEGER PRIMARY KEY, {columns})")


def _drop_staging_tables(db: Connection) -> None:
    for table in ENTRY_TABLES:
        db.execute(f"DROP TABLE IF EXISTS {STAGING_PREFIX}{table}")


def drop_unused_rows(db: Connection) -> None:
    """Delete the directories and entries that no image references. Requires a transaction."""
    db.execute("DELETE FROM folders WHERE id NOT IN (SELECT folder FROM photos)")
    for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        delete = f"DELETE FROM {table} WHERE content NOT IN (SELECT content FROM photos)"
        if table.removeprefix(STAGING_PREFIX) in ENTRY_TABLES and db.execute(delete).rowcount:
            mark_revised(db)


def vacuum_index(db: Connection) -> None:
    """Rewrite the file, as even `secure_delete` leaves copies of rows in unused parts of pages."""
    db.execute("VACUUM")


# The stored model


def read_model_blob(db: Connection) -> Any:
    """Return the model file's bytes: empty if the model has a Python object, None if damaged."""
    return fetch_value(db, "SELECT max(file) FROM model")


def load_stored_model(path: FilePath, weights: FilePath | None) -> tuple[Pipeline, str]:
    """Return the model of the index at `path`, and its id. `weights` overrides the stored path."""
    with open_index(path) as db:
        model_blob, model_id = read_model_blob(db), get_setting(db, "model")
        stored_weights = get_setting(db, "weights")
    if model_blob == b"":
        raise HolisticError(
            f"{path}: its model has a Python object, so it is not stored; "
            "pass that model, as in Index(path, model)"
        )
    with prefix_errors(path):
        return serialisation.deserialise_model(model_blob or b"", weights, stored_weights), model_id


def _to_model_blob(pipeline: Pipeline) -> bytes:
    has_python_objects = serialisation.list_python_settings(pipeline)
    return b"" if has_python_objects else serialisation.serialise_model(pipeline)


def _store_model(db: Connection, pipeline: Pipeline, model_blob: bytes) -> None:
    db.execute("DELETE FROM model")
    db.execute("INSERT INTO model VALUES (?)", [model_blob])
    put_settings(db, model=serialisation.compute_model_id(pipeline))
    record_weights(db, pipeline)
    mark_revised(db)


def record_weights(db: Connection, pipeline: Pipeline) -> None:
    """Store the path of the pretrained weights, and the id of the extractor of `means`."""
    put_settings(db, weights=pipeline.recipe.weights or "", features=_get_extractor_id(pipeline))


def has_compatible_means(db: Connection, pipeline: Pipeline) -> bool:
    """Return whether `pipeline` would compute the stored mean descriptors.

    The stored model is authoritative, because the `features` setting may omit `bfloat16`.
    """
    if stored_id := get_setting(db, "features"):
        with suppress(HolisticError):  # a model with a Python object is not stored
            extractor = serialisation.read_model_summary(read_model_blob(db)).recipe.extractor
            stored_id = _format_extractor_id(stored_id.split()[0], extractor)
    return bool(stored_id == _get_extractor_id(pipeline))


def _get_extractor_id(pipeline: Pipeline) -> str:
    return _format_extractor_id(pipeline.extractor.load_weights(), pipeline.extractor)


def _format_extractor_id(network_hash: str, extractor: FeatureExtractor) -> str:
    """Join `network_hash` and the non-default settings of `extractor`; empty without a network."""
    return network_hash and network_hash + "".join(
        f" {field.name}={value}"
        for field in msgspec.structs.fields(extractor)
        if field.name != "weights" and (value := getattr(extractor, field.name)) != field.default
    )


# Rows and values


def fetch_value(db: Connection, query: str, *parameters: object) -> Any:
    """Return the first column of the first row of `query`."""
    return db.execute(query, parameters).fetchone()[0]


def count_rows(db: Connection, source: str, *parameters: object) -> int:
    """Count the rows of `source`: a table name, with an optional WHERE clause."""
    return int(fetch_value(db, f"SELECT count(*) FROM {source}", *parameters))


def get_pragma(db: Connection, name: str) -> int:
    """Return the value of an integer pragma."""
    return int(fetch_value(db, f"PRAGMA {name}"))


def get_setting(db: Connection, name: str) -> Any:
    """Return a value of the `settings` table, or None if it is not set."""
    return fetch_value(db, "SELECT max(value) FROM settings WHERE name = ?", name)


def put_settings(db: Connection, **values: str | int) -> None:
    """Insert or replace values of the `settings` table."""
    db.executemany("REPLACE INTO settings VALUES (?, ?)", values.items())


def mark_revised(db: Connection) -> None:
    """Change the `revision` setting, which invalidates the table cache of every open `Index`."""
    put_settings(db, revision=secrets.token_hex(8))


def iter_pages(db: Connection, table: str, columns: str) -> Iterator[list[tuple[Any, ...]]]:
    """Yield pages of (rowid, *columns) in rowid order, holding no lock between pages."""
    query = f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {PAGE_ROWS}"
    last_rowid = -np.inf
    while page := db.execute(query, [last_rowid]).fetchall():
        yield page
        last_rowid = page[-1][0]


def iter_rows(db: Connection, table: str, columns: str, label: str) -> Iterator[tuple[Any, ...]]:
    """Iterate over the rows of `iter_pages`, with a progress bar titled `label`."""
    rows = chain.from_iterable(iter_pages(db, table, columns))
    return track_progress(rows, label, count_rows(db, table))


def to_blob(array: np.ndarray, dtype: str = FLOAT32) -> bytes:
    """Encode `array` as the raw bytes of `dtype`."""
    return np.asarray(array, dtype).tobytes()


def from_blobs(blobs: Sequence[bytes], *shape: int, dtype: str = FLOAT32) -> np.ndarray:
    """Decode `blobs` into one array of shape (len(blobs), *shape)."""
    try:
        return np.frombuffer(b"".join(blobs), dtype).reshape(len(blobs), *shape)
    except TypeError, ValueError:
        raise sqlite3.DatabaseError(f"a blob is not an array of shape {shape}") from None

"""Replace the model of an index.

The new entries are written to staging tables, which one transaction then promotes. Until then the
index serves searches with the old model, and an interrupted replacement can be resumed.
"""

import os
from collections.abc import Iterator
from functools import partial
from itertools import batched
from sqlite3 import Connection

from holistic_jax.errors import HolisticError, warn
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.pipeline.serialisation import compute_model_id
from holistic_jax.retrieval import directories, index_file
from holistic_jax.retrieval.directories import DirectoryTable, format_path, is_deleted
from holistic_jax.retrieval.entries import compute_entries_from_means
from holistic_jax.retrieval.index_file import ENTRY_TABLES, begin_model_transaction, get_setting
from holistic_jax.retrieval.updating import PendingFile, compute_entry_batches, hash_file

_UNSTAGED_IMAGES = "photos WHERE content NOT IN (SELECT content FROM next_descriptions)"


class ModelReplacement:
    """One replacement of the model of the index at `index_path`. It creates temporary tables."""

    def __init__(self, db: Connection, index_path: str, pipeline: Pipeline) -> None:
        self.db, self.pipeline = db, pipeline
        self.directory_table = DirectoryTable(db, index_path)
        self.model_id = compute_model_id(pipeline)
        self.visual = bool(get_setting(db, "visual"))
        self.staged_tables = list(ENTRY_TABLES)
        if index_file.has_compatible_means(db, pipeline):
            self.staged_tables.remove("means")
        self._begin_transaction = partial(begin_model_transaction, db, "next model", self.model_id)

    def run(self) -> None:
        """Stage an entry for every image, and then promote the staging tables."""
        db, recipe = self.db, self.pipeline.recipe
        with index_file.begin_transaction(db):
            self.directory_table.record_moves()
            if get_setting(db, "next model") != self.model_id:
                index_file.create_staging_tables(db, self.model_id)
        needs_patches = self.visual or recipe.pooling.needs_patch_scores
        uses_means = recipe.appearance_config.uses_mean_descriptor_only and not needs_patches
        if uses_means and "means" not in self.staged_tables:
            self._stage_from_means()
        db.execute(f"CREATE TEMP TABLE unstaged AS SELECT * FROM {_UNSTAGED_IMAGES}")
        db.execute("CREATE TEMP TABLE stale (path)")  # deleted or changed since it was indexed
        self._check_directories()
        self._stage_from_images()
        self._check_directories()  # a disk may have been unmounted meanwhile
        with self._begin_transaction():
            dropped_count = db.execute(f"DELETE FROM {_UNSTAGED_IMAGES} AND path IN stale").rowcount
            if rows := db.execute(f"SELECT path FROM {_UNSTAGED_IMAGES}").fetchall():
                raise HolisticError(
                    f"{len(rows):,} images, such as {format_path(rows[0][0])}, are unreadable, so "
                    "the model was not replaced; repair them or update the index, and try again"
                )
            index_file.promote_staging_tables(db, self.staged_tables, self.pipeline)
            index_file.drop_unused_rows(db)
        index_file.vacuum_index(db)
        if dropped_count:
            warn(
                f"{dropped_count:,} images were deleted, moved or changed since they were indexed, "
                "and were dropped; update their directories to add those that still exist"
            )

    def _stage_from_means(self) -> None:
        width = sum(self.pipeline.extractor.group_widths.values())
        rows = index_file.iter_rows(self.db, "means", "mean", "Describing")
        for page in batched(rows, index_file.PAGE_ROWS):
            content_ids, blobs = zip(*page, strict=True)
            means = index_file.from_blobs(blobs, width, dtype=index_file.FLOAT16)
            entries = list(compute_entries_from_means(self.pipeline, means))
            with self._begin_transaction():
                for content_id, entry in zip(content_ids, entries, strict=True):
                    entry.write_rows(self.db, content_id, self.staged_tables)

    def _check_directories(self) -> None:
        """Raise if all the images of a required directory are missing, as on an unmounted disk."""
        query = f"SELECT id, path FROM folders WHERE id IN (SELECT folder FROM {_UNSTAGED_IMAGES})"
        for id_, path in self.db.execute(query).fetchall():
            if not self.directory_table.is_present(id_, path):
                raise HolisticError(
                    f"the new model must read the images, but all those in {format_path(path)} are "
                    "missing, so the model was not replaced; mount their disk, or run "
                    + directories.format_removal_advice(path)
                )

    def _stage_from_images(self) -> None:
        files = self._iter_unchanged_files()
        for batch in compute_entry_batches(self.pipeline, self.visual, files):
            with self._begin_transaction():
                for file, entry in batch:
                    if entry is not None and not file.has_changed():
                        entry.write_rows(self.db, file.content_id, self.staged_tables)

    def _iter_unchanged_files(self) -> Iterator[PendingFile]:
        """Yield the unstaged files whose content is as indexed, and record the stale ones."""

        def hash_row(row: tuple[int, bytes, int, int]) -> tuple[PendingFile, int, int]:
            _, path, content_id, size = row
            file = PendingFile(format_path(path), path, os.path.dirname(path))
            return hash_file(file), content_id, size

        rows = index_file.iter_rows(self.db, "unstaged", "path, content, size", "Reading images")
        for file, content_id, size in map_in_threads(hash_row, rows):
            if file.content_id == content_id:
                yield file
            elif not file.error or is_deleted(file.path) or file.size not in (size, None):
                self.db.execute("INSERT INTO stale VALUES (?)", [file.path])

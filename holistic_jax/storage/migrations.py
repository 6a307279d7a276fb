"""Migration of files from earlier formats. No other module depends on those formats."""

import hashlib
import json
from sqlite3 import Connection
from typing import NamedTuple

import msgspec
import numpy as np


class ModelContents(NamedTuple):
    """The named arrays and text metadata of a model file."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, str]

    def add_metadata(self, **entries: str) -> ModelContents:
        """Return a copy with `entries` added to the metadata."""
        return ModelContents(self.arrays, self.metadata | entries)

    def compute_checksum(self) -> str:
        """Return the SHA-256 of the metadata and of each array's name, dtype, shape and values."""
        digest = hashlib.sha256(json.dumps(self.metadata, sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


_RENAMED_IN_2 = {"whitening.": "appearance.whitening.", "context.mixtures.": "context.density."}


def migrate_model_from_v1(old: ModelContents) -> ModelContents:
    """Convert a model from format 1 to format 2."""
    recipe = dict(json.loads(old.metadata["recipe"]))
    # Existing indexes identify the model by this hash.
    portable_recipe = msgspec.json.encode(recipe | {"weights": ""}).decode()
    identity = old.add_metadata(recipe=portable_recipe).compute_checksum()
    is_generative = recipe["appearance"] in ("direct", "hierarchical")
    recipe |= {"validate": not (is_generative and recipe["dirichlets"]), "top_down": False}
    recipe["prior"] = "equal"
    arrays = dict(old.arrays)
    for old_prefix, new_prefix in _RENAMED_IN_2.items():
        for name in [name for name in arrays if name.startswith(old_prefix)]:
            arrays[new_prefix + name.removeprefix(old_prefix)] = arrays.pop(name)
    entries = {"recipe": json.dumps(recipe), "parameters": "{}", "identity": identity}
    return ModelContents(arrays, old.metadata | entries)


def migrate_index_from_v1(db: Connection, model: bytes) -> None:
    """Convert an index from format 1 to format 2. `model` is its model, already migrated."""
    db.execute("UPDATE model SET file = ?", [model])
    db.execute("ALTER TABLE descriptions ADD COLUMN log_words BLOB")
    db.execute("ALTER TABLE descriptions ADD COLUMN vector BLOB")
    db.execute("CREATE TABLE means (content INTEGER PRIMARY KEY, mean BLOB NOT NULL)")


# Entry i converts format i + 1 to format i + 2.
MODEL_MIGRATIONS = (migrate_model_from_v1,)
INDEX_MIGRATIONS = (migrate_index_from_v1,)

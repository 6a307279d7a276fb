"""A vocabulary of general concepts (HCM § IV-B), scored by a text encoder's embeddings.

`python -m holistic_jax.appearance.vocabulary` regenerates the embeddings that ship with the
package. Shapes: V concepts, D dimensions.
"""

import hashlib
import json
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8, UInt8
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from holistic_jax.appearance.sketched_pca import quantise_int8
from holistic_jax.data.class_names import normalise_class_name, normalise_to_text, read_names
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import FeatureExtractor
from holistic_jax.features.siglip import Siglip
from holistic_jax.storage.outputs import get_cache_directory, write_atomically

BUILT_IN_FILE = Path(__file__).with_name("vocabulary.toml")
MAX_CONCEPTS = 50_000
PROMPT = "this is a photo of {}."  # only one, since each takes ten CPU minutes


class Vocabulary(NamedTuple):
    """Concept names and their quantised text embeddings, as arrays that a model file stores."""

    encoded_names: UInt8[np.ndarray, " bytes"]  # a JSON list
    quantised: Int8[np.ndarray, "V D"]
    steps: Float[np.ndarray, " V"]

    @property
    def names(self) -> list[str]:
        """The concept names."""
        return list(json.loads(np.asarray(self.encoded_names).tobytes()))

    @property
    def embeddings(self) -> Float[np.ndarray, "V D"]:
        """The vectors whose dot products with a mean descriptor are the concepts' logits."""
        embeddings: np.ndarray = self.quantised * self.steps[:, None]
        return embeddings

    def find_nearest(self, vectors: Float[np.ndarray, "n D"]) -> Int[np.ndarray, " n"]:
        """Return the index of the concept that is most similar to each text embedding."""
        return np.asarray(np.argmax(vectors @ self.embeddings.T, 1))

    def find_descendants(self, indices: Iterable[int]) -> Bool[np.ndarray, " V"]:
        """Return the mask of the built-in concepts that imply one of those at `indices`."""
        hierarchy, names = read_hierarchy(), self.names
        descendants, parents = set[str](), {names[index] for index in indices}
        while parents := {child for name in parents for child in hierarchy.get(name, ())}:
            descendants |= parents
        return np.array([name in descendants for name in names])


def read_hierarchy() -> dict[str, list[str]]:
    """Map each broader built-in concept to the concepts that directly imply it."""
    return tomllib.loads(BUILT_IN_FILE.read_text("utf-8"))


def read_concepts(source: str | Sequence[str] = "") -> list[str]:
    """Return the distinct concepts of a file or a list, or the built-in ones for ""."""
    if source == "":
        return sorted(set(hierarchy := read_hierarchy()).union(*hierarchy.values()))
    names = read_names(source) if isinstance(source, str) else map(normalise_class_name, source)
    distinct: dict[str, str] = {}
    for name in names:
        if text := normalise_to_text(name):
            distinct.setdefault(text, name)
    if not 2 <= len(distinct) <= MAX_CONCEPTS:
        raise HolisticError(
            f"vocabulary must have from 2 to {MAX_CONCEPTS:,} concepts; got {len(distinct):,}"
        )
    return list(distinct.values())


def load_vocabulary(
    extractor: FeatureExtractor, source: str | Sequence[str] = "", cache: Path | None = None
) -> Vocabulary:
    """Embed the concepts of `source`, unless the package or the `cache` directory has them."""
    names = read_concepts(source)
    encoded_names = np.frombuffer(json.dumps(names).encode(), np.uint8)
    texts = [PROMPT.format(normalise_to_text(name)) for name in names]
    key = hashlib.sha256(json.dumps([extractor.hash_text_encoder(), texts]).encode())
    path = (cache or get_cache_directory()) / f"vocabulary-{key.hexdigest()[:16]}.safetensors"
    for candidate in BUILT_IN_FILE.with_name(path.name), path:
        with suppress(OSError, SafetensorError):
            return Vocabulary(encoded_names, **load_file(candidate))
    quantised, steps = quantise_int8(extractor.embed_text(texts))
    with suppress(OSError, HolisticError):  # an unwritable cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary:
            temporary.write_bytes(save({"quantised": quantised, "steps": steps}))
    return Vocabulary(encoded_names, quantised, steps)


if __name__ == "__main__":
    for outdated in BUILT_IN_FILE.parent.glob("vocabulary-*.safetensors"):
        outdated.unlink()
    load_vocabulary(Siglip(), cache=BUILT_IN_FILE.parent)

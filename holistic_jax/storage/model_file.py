"""The model file: named arrays and text metadata in safetensors format. Nothing is unpickled."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec
import safetensors.numpy
from safetensors import SafetensorError

from holistic_jax.errors import HolisticError
from holistic_jax.storage.inputs import FilePath, open_input
from holistic_jax.storage.migrations import MODEL_MIGRATIONS, ModelContents
from holistic_jax.storage.outputs import check_output

FORMAT = "holistic-model"
FORMAT_VERSION = 2
MAX_BYTES = 4 * 2**30
_MAX_HEADER_BYTES = 100 * 2**20


def pack_model(contents: ModelContents) -> bytes:
    """Serialise `contents` deterministically, with the format version and a checksum."""
    versioned = contents.add_metadata(format=FORMAT, format_version=str(FORMAT_VERSION))
    packed = safetensors.numpy.save(*versioned.add_metadata(checksum=versioned.compute_checksum()))
    if len(packed) > MAX_BYTES:
        raise HolisticError(f"the model is larger than the limit of {MAX_BYTES >> 30} GiB")
    # safetensors writes the metadata in a random order.
    end = 8 + int.from_bytes(packed[:8], "little")
    header = msgspec.json.encode(json.loads(packed[8:end]), order="sorted")
    return b"".join([packed[:8], header.ljust(end - 8), memoryview(packed)[end:]])


def unpack_model(packed: bytes) -> ModelContents:
    """Verify a model of any released format, and migrate it. Error messages omit the path."""
    metadata = _read_metadata(io.BytesIO(packed))
    version = _parse_version(metadata)
    try:
        contents = ModelContents(safetensors.numpy.load(packed), metadata)
    except SafetensorError, KeyError, TypeError, ValueError:
        raise HolisticError("the model is truncated or damaged; copy or fit it again") from None
    if metadata.pop("checksum", None) != contents.compute_checksum():
        raise HolisticError("the model is damaged (its checksum differs); copy or fit it again")
    for migrate in MODEL_MIGRATIONS[version - 1 :]:
        contents = migrate(contents)
    return contents


def read_model_bytes(path: FilePath) -> bytes:
    """Read a model file, after validating its header."""
    with open_input(path, MAX_BYTES) as file:
        _parse_version(_read_metadata(file))  # avoids reading a large file of another type
        file.seek(0)
        return file.read()


def check_model_output(path: FilePath, *inputs: FilePath) -> None:
    """Raise unless `path` is writable, is none of `inputs`, and is absent, empty or a model."""

    def is_model(existing: Path) -> bool:
        with existing.open("rb") as file:
            return _read_metadata(file).get("format") == FORMAT

    check_output(path, "a model", is_model, inputs)


def _parse_version(metadata: Mapping[str, str]) -> int:
    version = metadata.get("format_version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise HolisticError("not a holistic model, or its header is damaged")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise HolisticError(
            f"a model of format {version:.10}, but this release reads up to format "
            f"{FORMAT_VERSION}; upgrade holistic-jax to open a newer one"
        )
    return int(version)


def _read_metadata(file: BinaryIO) -> dict[str, str]:
    """Parse the header. safetensors requires a path, but an index stores its model as bytes."""
    length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
    try:
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        return msgspec.json.decode(header["__metadata__"], type=dict[str, str])
    except KeyError, RecursionError, ValueError:
        return {}

"""Reads a path, a stream or an array as upright uint8 RGB pixels at the working size."""

import hashlib
import io
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import IO, Any, Literal

import cv2
import numpy as np
from PIL import Image

from holistic_jax.errors import HolisticError
from holistic_jax.images.decoders import REDUCTIONS, decode_image
from holistic_jax.images.headers import RAW_MESSAGE, Header, read_header
from holistic_jax.images.pixels import Decoded, convert_to_srgb, from_pillow, to_rgb
from holistic_jax.images.pixels import Pixels as Pixels
from holistic_jax.parallel.threads import MemoryBudget
from holistic_jax.storage.inputs import check_file_size, open_input

ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray | Image.Image
WorkingSize = Callable[[int, int], tuple[int, int]]
Interpolation = Literal["area", "bilinear"]

MIN_SIDE = 16
MAX_PIXELS = 500_000_000
MAX_FILE_BYTES = 2000 * 2**20
MAX_DECODING_BYTES = 2 * 2**30  # for all threads together
FLAT_TOLERANCE = 2  # grey levels that lossy compression may add to a uniform image

# `read_header` recognises RAW files by content. These suffixes also cover undocumented layouts.
RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".srw")

_BYTES_PER_PIXEL = 8  # two copies of 8-bit RGBA
_memory_budget = MemoryBudget(MAX_DECODING_BYTES)
# Striped locks: a stream or a Pillow image has one file position, so reads must not overlap.
_source_locks = [threading.Lock() for _ in range(61)]
# Maps `id(source)` to its index in the caller's list, while sublists of that list are read.
original_indices: ContextVar[dict[int, int]] = ContextVar("original_indices")


def read_image(source: ImageSource, working_size: WorkingSize | None = None) -> Pixels:
    """Return upright sRGB pixels (H, W, 3) at `working_size(height, width)`. Thread-safe.

    Alpha is composited on white. A `HolisticError` gives only the reason; the caller adds the name.
    """
    pixels, icc_profile = read_source_pixels(source, working_size)
    return convert_to_srgb(pixels, icc_profile)


def read_source_pixels(source: ImageSource, working_size: WorkingSize | None) -> Decoded:
    """Return the pixels before conversion to sRGB, which models hash, and the ICC profile."""
    if _is_encoded(source):
        with _open_source(source) as file:
            return _read_file(file, get_source_name(source, 0), working_size)
    array, icc_profile = _to_array(source)
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (1, 3, 4)):
        expected = "(height, width) or (height, width, 1, 3 or 4)"
        raise HolisticError(f"an array of shape {array.shape}; expected {expected}")
    height, width = compute_target_size(array.shape[0], array.shape[1], working_size)
    with _memory_budget.reserve_bytes(2 * array.nbytes):
        return resize_image(to_rgb(array), height, width, working_size), icc_profile


def resize_image(
    pixels: np.ndarray, height: int, width: int, working_size: WorkingSize | None = None
) -> np.ndarray:
    """Resample by `working_size.interpolation`. "bilinear" is Pillow's antialiased filter.

    "area", the default, averages along an axis that shrinks and interpolates along one that grows.
    """
    if getattr(working_size, "interpolation", "area") == "bilinear":
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
    if pixels.dtype == np.uint8 and (height > pixels.shape[0] or width > pixels.shape[1]):
        # OpenCV's integer interpolation differs from `resize_batch` by 1 in one pixel of eight.
        return np.asarray(resize_image(pixels.astype(np.float32), height, width) + 0.5, np.uint8)
    reduced_size = min(height, pixels.shape[0]), min(width, pixels.shape[1])
    for size, method in ((reduced_size, cv2.INTER_AREA), ((height, width), cv2.INTER_LINEAR)):
        if pixels.shape[:2] != size:
            pixels = cv2.resize(pixels, size[::-1], interpolation=method)
    return pixels


def is_flat(pixels: Pixels) -> bool:
    """Return whether the image has one colour. A subsample, tested first, rejects most images."""
    colour, samples = pixels[0, 0].astype(np.int16), (pixels[::8, ::8], pixels)
    return all(np.abs(sample - colour).max() <= FLAT_TOLERANCE for sample in samples)


def hash_source(source: ImageSource) -> bytes:
    """Return a 16-byte hash of an encoded image's bytes, or of an array's shape and values."""
    if _is_encoded(source):
        with _open_source(source) as file:
            return hashlib.file_digest(file, "sha256").digest()[:16]
    array, icc_profile = _to_array(source)
    hasher = hashlib.sha256(f"{array.shape}{array.dtype.str}".encode() + icc_profile)
    hasher.update(array.tobytes())
    return hasher.digest()[:16]


def get_source_name(source: ImageSource, index: int) -> str:
    """Return the image's name in reports: its path if it has one, and otherwise its index."""
    index = original_indices.get({}).get(id(source), index)
    name = getattr(source, "name", None) if isinstance(source, io.IOBase) else source
    return os.fspath(name) if isinstance(name, str | os.PathLike) else f"image {index}"


def compute_target_size(
    height: int, width: int, working_size: WorkingSize | None
) -> tuple[int, int]:
    """Validate an image's size, and return the height and width to which it is resized."""
    size = f"{width} × {height} pixels"
    if min(height, width) < MIN_SIDE:
        raise HolisticError(f"too small: {size}, the minimum is {MIN_SIDE} × {MIN_SIDE}")
    if height * width > MAX_PIXELS:
        raise HolisticError(f"too large: {size}, the limit is {MAX_PIXELS // 10**6} megapixels")
    return (height, width) if working_size is None else working_size(height, width)


def _read_file(file: IO[bytes], name: str, working_size: WorkingSize | None) -> Decoded:
    header = read_header(file)
    if header.format == "TIFF" and name.lower().endswith(RAW_SUFFIXES):
        raise HolisticError(RAW_MESSAGE)
    height, width = compute_target_size(header.height, header.width, working_size)
    reduction = _select_reduction(header, height, width)
    bytes_per_pixel = _BYTES_PER_PIXEL / reduction**2 + header.extra_bytes
    pixel_bytes = int(header.height * header.width * bytes_per_pixel)
    with _memory_budget.reserve_bytes(2 * file.seek(0, os.SEEK_END) + pixel_bytes):
        file.seek(0)
        pixels, icc_profile = decode_image(header, file.read(), reduction)
        if (pixels.shape[0] > pixels.shape[1]) != (header.height > header.width):
            height, width = width, height  # the orientation metadata transposed the image
        return resize_image(to_rgb(pixels), height, width, working_size), icc_profile


def _select_reduction(header: Header, height: int, width: int) -> int:
    """Return the largest JPEG reduction that leaves twice the target `height` and `width`."""
    for factor in REDUCTIONS if header.format == "JPEG" else ():
        is_sufficient = header.height >= 2 * factor * height and header.width >= 2 * factor * width
        # `_read_file` detects a transposition by which side of the reduced image is longer.
        keeps_longer_side = not 0 < abs(header.height - header.width) < factor
        if is_sufficient and keeps_longer_side:
            return factor
    return 1


def _is_encoded(source: object) -> bool:
    is_buffer = isinstance(source, memoryview) and source.ndim == 1
    is_path_or_bytes = isinstance(source, str | os.PathLike | bytes | bytearray)
    return is_path_or_bytes or is_buffer or hasattr(source, "read")


def _open_source(source: Any) -> AbstractContextManager[io.BufferedReader | io.BytesIO]:
    """Open a path, or copy a stream's bytes to a private buffer and restore its position."""
    if isinstance(source, str | os.PathLike):
        return open_input(source, MAX_FILE_BYTES)
    stream = source if hasattr(source, "read") else io.BytesIO(source)
    try:
        with _get_source_lock(stream), ExitStack() as cleanup:
            cleanup.callback(stream.seek, stream.tell())
            stream.seek(0, os.SEEK_END)
            check_file_size(size := stream.tell(), MAX_FILE_BYTES)
            stream.seek(0)
            return io.BytesIO(stream.read(size))
    except HolisticError:
        raise
    except AttributeError, OSError, TypeError, ValueError:
        message = "a stream that is closed, not binary or not seekable; pass its bytes"
        raise HolisticError(message) from None


def _get_source_lock(source: object) -> threading.Lock:
    return _source_locks[id(source) % len(_source_locks)]


def _to_array(source: object) -> Decoded:
    """Return the values and the ICC profile of a Pillow image or an array-like."""
    if isinstance(source, Image.Image):
        height, width = compute_target_size(source.height, source.width, None)
        required_bytes = 2 * _BYTES_PER_PIXEL * height * width
        with _memory_budget.reserve_bytes(required_bytes), _get_source_lock(source):
            try:
                return from_pillow(source)
            except Exception as error:  # Pillow raises many types, including AssertionError
                cause = str(error) if isinstance(error, OSError) else "it or its file is closed"
                raise HolisticError(f"a Pillow image that cannot be loaded: {cause}") from None
    try:
        array = np.asarray(source)
    except (OSError, TypeError, ValueError) as error:
        raise HolisticError(f"not a path or an array of pixels ({error})") from None
    if array.dtype.kind not in "buif":
        raise HolisticError(f"not a path or an array of pixels, but {type(source).__name__}")
    return array, b""

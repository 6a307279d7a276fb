"""Reads the format and size of an image file from its header, without decoding it.

`PIL.Image.open` is unsuitable. It enforces a process-wide pixel limit, which belongs to the host
program and excludes 200-megapixel images, and it rejects some PNGs and JPEGs for their metadata.
"""

import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pillow_heif
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.GifImagePlugin import GifImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from holistic_jax.errors import HolisticError

# Returns the height, width and extra_bytes of a `Header`.
SizeReader = Callable[[IO[bytes]], tuple[int, ...]]

CONVERSION_HINT = "if it opens elsewhere, convert it to JPEG or PNG"
UNSUPPORTED_MESSAGE = "not an image, or in an unsupported format; convert it to JPEG or PNG"
RAW_MESSAGE = "a camera RAW file; convert it to JPEG or PNG"

# CR2 and IIQ at offset 8, where a plain TIFF can have pixels; then ORF, RW2, RAF and CR3.
_RAW_SIGNATURE = (
    rb"(II\*\0|MM\0\*)....(CR\x02\0|IIII.waR|MMMMRaw)|IIR[OS]|MMOR|IIU\0|FUJIFILM|....ftypcrx"
)
_RAW_PHOTOMETRICS = (32803, 34892)  # colour filter array, linear raw
_JPEG_SOF_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)


class Header(NamedTuple):
    """A file's format and stored size, which its orientation metadata may transpose."""

    format: str
    height: int
    width: int
    extra_bytes: int = 0  # decoder memory per pixel, beyond that of a baseline 8-bit image


def read_header(file: IO[bytes]) -> Header:
    """Identify the format of `file` by its signature, and read the image's size."""
    prefix = file.read(64)
    if re.match(_RAW_SIGNATURE, prefix, re.DOTALL):
        raise HolisticError(RAW_MESSAGE)
    for name, (signature, read_size) in _FORMATS.items():
        if re.match(signature, prefix, re.DOTALL):
            file.seek(0)
            try:
                return Header(name, *read_size(file))
            except HolisticError:
                raise
            except Exception:  # the readers raise many exception types
                raise build_decode_error(name) from None
    raise HolisticError(UNSUPPORTED_MESSAGE)


def build_decode_error(format: str) -> HolisticError:
    """Return the error for a failed decode. It says "damaged" only for fully supported formats."""
    is_fully_supported = format in ("JPEG", "PNG", "GIF", "WebP", "PPM")
    cause = "damaged" if is_fully_supported else f"a variant of {format} that cannot be decoded"
    return HolisticError(f"truncated or {cause}; {CONVERSION_HINT}")


def read_tiff_tags(file: IO[bytes], offset: int | None = None) -> ImageFileDirectory_v2:
    """Return the tags of the image file directory (IFD) at `offset`, by default the first."""
    file.seek(0)
    prefix = file.read(16)
    tags = ImageFileDirectory_v2(prefix if b"+" in prefix[2:4] else prefix[:8])
    file.seek(offset or tags.next)
    tags.load(file)
    return tags


def read_jpeg_segments(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each segment's marker and payload, up to the first scan. Stray bytes are skipped."""
    while len(window := file.read(4096)) > 3:
        match = _JPEG_MARKER.search(window)
        file.seek(match.end() - len(window) if match else -3, os.SEEK_CUR)  # windows overlap
        if match and match[1] == b"\xda":
            return
        if match:
            yield ord(match[1]), file.read(max(int.from_bytes(match[2]) - 2, 0))


def _read_jpeg_size(file: IO[bytes]) -> tuple[int, ...]:
    marker, frame = next(pair for pair in read_jpeg_segments(file) if pair[0] in _JPEG_SOF_MARKERS)
    bits, height, width = struct.unpack_from(">BHH", frame)
    if bits != 8:
        raise HolisticError(f"a {bits}-bit JPEG, which cannot be decoded; {CONVERSION_HINT}")
    return height, width, 6 * (marker == 0xC2)  # progressive decoding buffers the whole image


def _read_png_size(file: IO[bytes]) -> tuple[int, ...]:
    width, height, bits = struct.unpack(">16xIIB", file.read(25))
    return height, width, 8 * (bits > 8)


def _read_webp_size(file: IO[bytes]) -> tuple[int, ...]:
    chunk_type, fields = struct.unpack("12x4s4x10s", file.read(30))
    # The width's byte offset, the height's bit shift, the bits in each, and the bias added to each.
    layouts = {b"VP8 ": (6, 16, 14, 0), b"VP8L": (1, 14, 14, 1), b"VP8X": (4, 24, 24, 1)}
    byte_offset, height_shift, bits, size_bias = layouts[chunk_type]
    packed_size = int.from_bytes(fields[byte_offset:], "little")
    height, width = (packed_size >> height_shift) % 2**bits, packed_size % 2**bits
    return height + size_bias, width + size_bias, 4


def _read_tiff_size(file: IO[bytes]) -> tuple[int, ...]:
    if _is_camera_raw(file, tags := read_tiff_tags(file)):
        raise HolisticError(RAW_MESSAGE)
    is_high_depth = max(tags.get(Tag.BitsPerSample, [1])) > 8
    return int(tags[Tag.ImageLength]), int(tags[Tag.ImageWidth]), 4 + 8 * is_high_depth


def _is_camera_raw(file: IO[bytes], tags: ImageFileDirectory_v2) -> bool:
    """Return whether a TIFF has sensor data, or its first IFD is only a camera's thumbnail."""
    offsets = [tags.next, *np.atleast_1d(tags.get(Tag.SubIFDs, 0))[:8].tolist()]
    directories = [tags, *(read_tiff_tags(file, offset) for offset in offsets if offset)]
    is_thumbnail = tags.get(Tag.NewSubfileType, 0) & 1 and (Tag.Make in tags or Tag.SubIFDs in tags)
    return is_thumbnail or any(
        Tag.DNGVersion in ifd or ifd.get(Tag.PhotometricInterpretation) in _RAW_PHOTOMETRICS
        for ifd in directories
    )


def _build_size_reader(open_image: Callable[[IO[bytes]], Any], extra_bytes: int) -> SizeReader:
    return lambda file: (*open_image(file).size[::-1], extra_bytes)


_FORMATS: dict[str, tuple[bytes, SizeReader]] = {
    "JPEG": (rb"\xff\xd8\xff", _read_jpeg_size),
    "PNG": (rb"\x89PNG\r\n\x1a\n", _read_png_size),
    "GIF": (rb"GIF8[79]a", _build_size_reader(GifImageFile, 8)),
    "WebP": (rb"RIFF....WEBP", _read_webp_size),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", _read_tiff_size),
    "BMP": (rb"BM.{13}\0\0\0", _build_size_reader(BmpImageFile, 0)),
    "PPM": (rb"P[1-6]\s+[\d#]", _build_size_reader(PpmImageFile, 8)),
    "AVIF": (rb"....ftyp(....)*avi[fs]", _build_size_reader(AvifImageFile, 12)),
    "HEIC": (rb"....ftyp(he[iv][cxms]|m[is]f1)", _build_size_reader(pillow_heif.open_heif, 8)),
}

"""Decodes a file's bytes to upright grey, RGB or RGBA values and their ICC profile.

Models store pixel hashes of their training images, so an opaque image's pixels must never change.
Pillow is not the only decoder: it drops the low byte of 16-bit colour, ignores libjpeg's warnings,
and applies the host program's pixel limit to JPEG, TIFF and WebP.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from itertools import product
from typing import Any

import cv2
import numpy as np
import pillow_heif
import simplejpeg
from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, Image, PngImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from holistic_jax.errors import HolisticError
from holistic_jax.images.headers import (
    Header,
    build_decode_error,
    read_jpeg_segments,
    read_tiff_tags,
)
from holistic_jax.images.pixels import (
    Decoded,
    apply_colour_key,
    from_pillow,
    get_icc_profile,
    to_uint8,
)

# Despite their names, these flags hold only the scale; the colour flag is added to them.
REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
# The chunks that determine pixels. OpenCV rejects a file if any other chunk is large.
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"acTL", b"fcTL", b"IDAT", b"fdAT", b"IEND")
_PNG_PROFILE_CHUNKS = (b"iCCP", b"sRGB", b"cICP")
_PILLOW_TIFF_CODECS = (34925, 50000, 50001)  # LZMA, Zstandard, WebP
# Pillow's name for each type of metadata, and the prefix of its JPEG segments.
_JPEG_METADATA = {
    "exif": rb"Exif\0.",
    "xmp": rb"http://ns.adobe.com/xap/1.0/\0",
    "icc_profile": rb"ICC_PROFILE\0..",
}


def decode_image(header: Header, content: bytes, reduction: int = 1) -> Decoded:
    """Decode the first frame. `reduction`, 1 or a key of `REDUCTIONS`, applies only to a JPEG."""
    try:
        if header.format == "JPEG":
            return _decode_jpeg(content, header, reduction)
        return _DECODERS[header.format](content)
    except cv2.error as error:
        raise HolisticError(f"the decoder rejected it ({' '.join(error.err.split())})") from None
    except Image.DecompressionBombError:
        raise HolisticError("too large for Pillow; increase PIL.Image.MAX_IMAGE_PIXELS") from None
    except MemoryError:
        raise HolisticError("not enough memory to decode it") from None
    except Exception:  # the libraries raise many exception types
        raise build_decode_error(header.format) from None


def _decode_as_rgb(content: bytes, flags: int = 0) -> np.ndarray:
    """Decode with OpenCV's conversion to upright 8-bit RGB, which drops alpha."""
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB | flags)
    if pixels is None:
        raise ValueError
    return pixels


def _decode_unchanged(content: bytes) -> tuple[np.ndarray, dict[int, bytes]]:
    """Return values with the file's depth and alpha, and metadata by type. Only TIFF is rotated."""
    encoded = np.frombuffer(content, np.uint8)
    values, metadata_types, metadata = cv2.imdecodeWithMetadata(encoded, cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError
    if values.ndim == 3:
        conversion = cv2.COLOR_BGR2RGB if values.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
        values = cv2.cvtColor(values, conversion)
    return np.atleast_3d(values), dict(zip(metadata_types, map(bytes, metadata), strict=True))


def _apply_metadata(values: np.ndarray, info: dict[Any, Any]) -> Decoded:
    """Apply the EXIF or XMP orientation in `info`, which has the keys of Pillow's `Image.info`."""
    orientation, image = 1, Image.Image()
    image.info = info
    with suppress(Exception):  # missing or invalid EXIF data is ignored
        orientation = int(image.getexif()[Tag.Orientation])
    if orientation in (5, 6, 7, 8):
        values = cv2.transpose(values)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return values if flip is None else cv2.flip(values, flip), get_icc_profile(info)


def _decode_jpeg(content: bytes, header: Header, reduction: int) -> Decoded:
    """Decode strictly. OpenCV decodes CMYK, rare subsampling and files with harmless warnings."""
    file, info, warning = BytesIO(content), dict.fromkeys(_JPEG_METADATA, b""), ""
    segments = list(read_jpeg_segments(file))
    for (_, payload), (key, prefix) in product(segments, _JPEG_METADATA.items()):
        if match := re.match(prefix, payload, re.DOTALL):
            info[key] += payload[match.end() :]
    height, width = -(-header.height // reduction), -(-header.width // reduction)
    try:
        values = simplejpeg.decode_jpeg(content, min_height=height, min_width=width)
    except ValueError as error:
        warning = str(error)
    if _is_corrupt_jpeg(segments, content[file.tell() :], warning):
        raise ValueError(warning)
    if warning or simplejpeg.decode_jpeg_header(content)[2] in ("CMYK", "YCCK"):
        flags = cv2.IMREAD_IGNORE_ORIENTATION | REDUCTIONS.get(reduction, 0)
        values = _decode_as_rgb(content, flags)
    return _apply_metadata(values, info)


def _is_corrupt_jpeg(segments: list[tuple[int, bytes]], scans: bytes, warning: str) -> bool:
    """Return whether libjpeg's `warning` implies lost data, or `scans` has a zero-filled block."""
    data, eoi, _ = scans.partition(b"\xff\xd9")
    if not eoi or re.search(r"[Pp]remature end|bad \w+ code|of RST|marker type|structure", warning):
        return True
    is_multiscan = b"\xff\xda" in data  # a DC or chroma scan can code a flat area as zeros
    extraneous = re.search(r"(\d+) extraneous bytes before marker 0x(c4|d[0-79a])", warning)
    if not extraneous:  # only the first warning is reported, and it can mask one about padding
        data = data.rstrip(b"\0") if warning else data
    elif extraneous[2] == "d9" and not is_multiscan:  # otherwise, the bytes can replace later scans
        data = data[: -int(extraneous[1])]
    # Zeros can code a flat area only if the first symbol of each AC table is end-of-block (0).
    tables = b"".join(payload for marker, payload in segments if marker == 0xC4)
    while tables and not (tables[0] >> 4 and tables[17]):
        tables = tables[17 + sum(tables[1:17]) :]
    return bytes(64) in data and bool(extraneous or (tables and not is_multiscan))


def _decode_png(content: bytes) -> Decoded:
    file, chunks, chunk_types = BytesIO(content), [memoryview(content)[:8]], set[bytes]()
    stream, start = PngImagePlugin.PngStream(file), 8
    while b"IEND" not in chunk_types and file.seek(start) < len(content):
        chunk_type, offset, length = stream.read()
        with suppress(Exception):  # oversized or invalid metadata is skipped
            stream.call(chunk_type, offset, length)
        if chunk_type in _PNG_PIXEL_CHUNKS:
            chunks.append(memoryview(content)[start : start + length + 12])
        chunk_types.add(chunk_type)
        start += length + 12
    values, _ = _decode_unchanged(b"".join(chunks))
    if b"tRNS" in chunk_types and values.shape[2] == 1:  # OpenCV ignores tRNS in a grey file
        values = apply_colour_key(values, stream.im_info["transparency"])
    has_profile = not chunk_types.isdisjoint(_PNG_PROFILE_CHUNKS)
    return _apply_metadata(to_uint8(values, has_profile), stream.im_info)


def _decode_webp(content: bytes) -> Decoded:
    """Use Pillow for an animation: OpenCV is faster, but omits the transparent canvas."""
    if content[12:16] == b"VP8X" and content[20] & 2:
        return from_pillow(WebPImageFile(BytesIO(content)))
    values, metadata = _decode_unchanged(content)
    keys = "exif", "xmp", "icc_profile"  # in the order of cv2.IMAGE_METADATA_*
    return _apply_metadata(values, {key: metadata.get(index) for index, key in enumerate(keys)})


def _decode_bmp(content: bytes) -> Decoded:
    """Treat a fourth channel as padding, unless the header declares it as alpha."""
    has_alpha = BmpImagePlugin.BmpImageFile(BytesIO(content)).mode == "RGBA"
    return _decode_unchanged(content)[0] if has_alpha else _decode_as_rgb(content), b""


def _decode_ppm(content: bytes) -> Decoded:
    """OpenCV ignores `maxval`, and Pillow rescales binary samples in a slow Python loop."""
    image = PpmImageFile(BytesIO(content))
    codec, _, _, arguments = image.tile[0]
    maxval = arguments[-1] if isinstance(arguments, tuple) else None
    if maxval in (None, 255, 65535):
        return _decode_unchanged(content)[0], b""
    if codec == "ppm_plain":
        return from_pillow(image)
    return cv2.convertScaleAbs(_decode_unchanged(content)[0], alpha=255 / maxval), b""


def _decode_tiff(content: bytes) -> Decoded:
    tags = read_tiff_tags(BytesIO(content))
    photometric = tags.get(Tag.PhotometricInterpretation)  # 0: inverted grey, 1: grey, 2: RGB
    sample_count = tags.get(Tag.SamplesPerPixel, 1)
    # 0: not alpha, 1: premultiplied alpha, 2: straight alpha
    extra_sample = tags.get(Tag.ExtraSamples, [None])[0]
    is_untagged_rgba = (extra_sample, photometric, sample_count) == (None, 2, 4)
    has_alpha = extra_sample in (1, 2) or is_untagged_rgba
    is_16_bit = 8 < max(tags.get(Tag.BitsPerSample, [1])) <= 16 and photometric in (0, 1, 2)
    # OpenCV decodes alpha only with RGB, and lacks these codecs.
    if (has_alpha and photometric != 2) or tags.get(Tag.Compression) in _PILLOW_TIFF_CODECS:
        return from_pillow(TiffImageFile(BytesIO(content)))
    xmp = None if Tag.Orientation in tags else tags.get(Tag.XMLPacket)
    info = {"xmp": xmp, "icc_profile": tags.get(Tag.InterColorProfile)}
    # IMREAD_UNCHANGED misreads planar 16-bit channels.
    is_planar = sample_count > 1 and tags.get(Tag.PlanarConfiguration) == 2
    if not (has_alpha or is_16_bit) or (is_16_bit and is_planar):
        return _apply_metadata(_decode_as_rgb(content), info)
    values = _decode_unchanged(content)[0][..., : 3 + has_alpha]
    values = values.view(np.uint16) if values.dtype == np.int16 else values
    # libtiff rounds RGB but truncates grey, and premultiplies the alpha of 8-bit data.
    pixels = to_uint8(values, Tag.InterColorProfile in tags, rounded=photometric == 2)
    if extra_sample == 1 or (extra_sample == 2 and not is_16_bit):
        pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_mRGBA2RGBA), np.uint8)
    return _apply_metadata(255 - pixels if photometric == 0 else pixels, info)


def _decode_avif(content: bytes) -> Decoded:
    image = AvifImagePlugin.AvifImageFile(BytesIO(content))
    try:
        return from_pillow(image)
    except RuntimeError:  # also raised for a tile of over half of MAX_IMAGE_PIXELS
        if 2 * image.height * image.width > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError from None
        raise


def _decode_heic(content: bytes) -> Decoded:
    """Decode the primary image. libheif assembles its tiles, rotates it and converts to 8 bits."""
    file = pillow_heif.open_heif(BytesIO(content))
    values = np.array(file)
    if file.premultiplied_alpha:
        values = cv2.cvtColor(values, cv2.COLOR_mRGBA2RGBA)
    return values, get_icc_profile(file.info)


_DECODERS: dict[str, Callable[[bytes], Decoded]] = {
    "PNG": _decode_png,
    "GIF": lambda content: from_pillow(GifImagePlugin.GifImageFile(BytesIO(content))),
    "WebP": _decode_webp,
    "TIFF": _decode_tiff,
    "BMP": _decode_bmp,
    "PPM": _decode_ppm,
    "AVIF": _decode_avif,
    "HEIC": _decode_heic,
}

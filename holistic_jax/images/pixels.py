"""Converts grey or colour pixels of any bit depth, with or without alpha, to 8-bit RGB."""

from functools import lru_cache
from io import BytesIO
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps

from holistic_jax.errors import HolisticError

Pixels = NDArray[np.uint8]
type Decoded = tuple[np.ndarray, bytes]  # values, and their ICC profile or b""

BIT_DEPTHS = (8, 10, 12, 14, 16)  # bits that cameras and scanners put in a 16-bit value
_STRIP_ROWS = 64  # composited at a time, so that a large image is not copied in 16 bits


def to_rgb(values: np.ndarray) -> Pixels:
    """Convert grey, RGB or RGBA values to 8-bit RGB, composited on white."""
    pixels = to_uint8(np.atleast_3d(values))
    if pixels.shape[2] == 1:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB))
    if pixels.shape[2] == 3:
        return np.ascontiguousarray(pixels)
    rgb = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), np.uint8)
    for top in range(0, len(rgb), _STRIP_ROWS):
        strip = pixels[top : top + _STRIP_ROWS]
        if strip[..., 3].min() < 255:
            rgb[top : top + _STRIP_ROWS] = composite_on_white(strip)
    return rgb


def composite_on_white(rgba: Any) -> Any:
    """Composite 8-bit RGBA, in NumPy or JAX. An opaque pixel keeps its values exactly."""
    darkness = (255 - rgba[..., :3]).astype(np.uint16) * rgba[..., 3:]
    return 255 - ((darkness + 127) // 255).astype(np.uint8)


def to_uint8(values: np.ndarray, has_profile: bool = False, rounded: bool = False) -> Pixels:
    """Convert (H, W, channels) values to 8 bits. 16-bit values are truncated, unless `rounded`.

    The bit depth in use is detected, unless `has_profile`: a profile defines 65,535 as white.
    """
    dtype_kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
    if dtype_kind == "b":
        return np.where(values, np.uint8(255), np.uint8(0))
    if dtype_kind == "u" and values.itemsize == 2:
        depths = np.array([16] if has_profile else _detect_channel_depths(values), np.uint16)
        if rounded and depths[0] == 16:
            return np.asarray(cv2.convertScaleAbs(values, alpha=1 / 257))
        pixels = np.empty(values.shape, np.uint8)
        np.right_shift(values, depths - 8, out=pixels, casting="unsafe")
        return pixels
    minimum, maximum = values.min(), values.max()
    if not (np.isfinite(minimum) and np.isfinite(maximum)):
        raise HolisticError("the array contains NaN or infinite values")
    # The tolerance allows for the overshoot of resampling.
    if dtype_kind == "f" and minimum >= -1e-3 and maximum <= 1 + 1e-3:
        return np.asarray(np.rint(values.astype(np.float32) * 255), np.uint8)
    raise HolisticError(
        f"the range of {values.dtype} values from {minimum:g} to {maximum:g} is ambiguous; "
        "pass uint8 in 0–255, uint16 in 0–65535 or floats in 0–1"
    )


def _detect_channel_depths(values: np.ndarray) -> list[int]:
    """Return each channel's depth, ignoring transparent pixels. Alpha's is never below RGB's."""
    if values.shape[2] < 4:
        return [_detect_bit_depth(values)] * values.shape[2]
    depth = _detect_bit_depth(values[..., :3], is_visible=values[..., 3:] > 0)
    return [depth] * 3 + [max(depth, _detect_bit_depth(values[..., 3]))]


def _detect_bit_depth(values: np.ndarray, is_visible: np.ndarray | bool = True) -> int:
    """Return the smallest of `BIT_DEPTHS` that fits `values`, or 16 for upscaled 8-bit values."""
    maximum = values.max(where=is_visible, initial=0)
    depth = next(depth for depth in BIT_DEPTHS if maximum < 2**depth)
    has_remainders = ((values % step).any(where=is_visible) for step in (256, 257))
    is_upscaled = depth < 16 and not all(has_remainders)
    return 16 if is_upscaled and maximum else depth


def apply_colour_key(grey: np.ndarray, colour_key: int) -> np.ndarray:
    """Convert grey values to RGBA, in which the pixels equal to `colour_key` are transparent."""
    alpha = np.full_like(grey, np.iinfo(grey.dtype).max)
    alpha[grey == colour_key] = 0
    return np.dstack([grey, grey, grey, alpha])


def from_pillow(image: Image.Image) -> Decoded:
    """Return a Pillow image's upright grey, RGB or RGBA values, and its ICC profile."""
    upright = ImageOps.exif_transpose(image)
    key, icc_profile = upright.info.get("transparency"), get_icc_profile(upright.info)
    if (image.format, image.mode) == ("PPM", "I"):  # Pillow rescales `maxval` to 65,535
        return cv2.convertScaleAbs(np.asarray(upright), alpha=1 / 257), icc_profile
    if upright.mode.startswith(("I", "F")):  # which Pillow would clip to 8 bits
        values = np.asarray(upright)
        return values if key is None else apply_colour_key(values, key), icc_profile
    # Other modes store palette indices, ink coverage or another colour space.
    is_direct_colour = upright.mode in ("RGB", "RGBA", "L") and key is None
    return np.asarray(upright if is_direct_colour else upright.convert("RGBA")), icc_profile


def get_icc_profile(info: dict[Any, Any]) -> bytes:
    """Return the ICC profile in Pillow's `Image.info`, or empty bytes."""
    return profile if isinstance(profile := info.get("icc_profile"), bytes) else b""


def convert_to_srgb(pixels: Pixels, icc_profile: bytes) -> Pixels:
    """Convert `pixels` from `icc_profile` to sRGB. An unusable profile leaves them unchanged."""
    transform = _build_srgb_transform(icc_profile)
    return pixels if transform is None else np.array(transform.apply(Image.fromarray(pixels)))


@lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is invalid, is not RGB, or equals sRGB up to rounding."""
    srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # threads share it
    try:
        transform = ImageCms.buildTransform(BytesIO(icc_profile), srgb, "RGB", "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
    colours = np.mgrid[:256:51, :256:51, :256:51].T.reshape(1, -1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(colours.astype(np.uint8))))
    return transform if np.abs(converted - colours).mean() > 1 else None

import io
import struct
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from holistic_jax import ContextModel
from holistic_jax.errors import HolisticError
from holistic_jax.evaluation import evaluate
from holistic_jax.features.cache import cached_features
from holistic_jax.features.stream import load_image
from holistic_jax.images.reading import hash_source, read_image

ROWS, COLUMNS = np.indices((48, 64))
GRADIENT = np.dstack([5 * ROWS, 4 * COLUMNS, 250 - 2 * ROWS - 2 * COLUMNS]).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(96, 160, (160, 240, 3), dtype=np.uint8)
JPEG_OPTIONS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encode_image(pixels, file_format, **options):
    buffer = io.BytesIO()
    image = Image.fromarray(pixels)
    if file_format == "HEIC":
        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_tiff(first_options, second_options):
    """Return a TIFF with an RGB IFD, and then a larger 16-bit IFD."""
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(GRADIENT, **first_options)
        writer.write(NOISE[..., 0].astype(np.uint16), **second_options)
    return buffer.getvalue()


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


def insert_signature(signature):
    """Return a TIFF thumbnail with `signature` at offset 8, in place of its relocated IFD."""
    content = encode_image(GRADIENT, "TIFF")
    ifd = content[8 : 14 + 12 * content[8]]
    prefix = content[:4] + struct.pack("<I", len(content)) + signature
    return prefix + content[len(prefix) :] + ifd


RAW_FILES = {
    "sensor-subifd": lambda: encode_tiff({"subifds": 1}, {"photometric": "cfa"}),
    "sensor-second-ifd": lambda: encode_tiff({}, {"photometric": "cfa"}),
    "thumbnail-with-subifd": lambda: encode_tiff({"subifds": 1, "subfiletype": 1}, {}),
    "camera-thumbnail": lambda: encode_image(GRADIENT, "TIFF", tiffinfo={254: 1, 271: "Leaf"}),
    "dng": lambda: encode_image(GRADIENT, "TIFF", tiffinfo={50706: b"\1\4\0\0"}),
    "iiq": lambda: insert_signature(b"IIIICwaR"),
    "cr2": lambda: insert_signature(b"CR\2\0"),
    "cr3": lambda: b"\0\0\0\x18ftypcrx " + bytes(100),
}


@pytest.mark.parametrize("build_file", RAW_FILES.values(), ids=RAW_FILES)
def test_raw_file_is_recognised_by_content(tmp_path, build_file):
    (tmp_path / "a.TIF").write_bytes(content := build_file())
    for source in (content, tmp_path / "a.TIF"):
        with pytest.raises(HolisticError, match="camera RAW"):
            read_image(source)


def test_multipage_pyramidal_and_camera_tiffs_are_not_raw():
    for content in (
        encode_tiff({}, {}),
        encode_tiff({"subifds": 1}, {"subfiletype": 1}),
        encode_image(GRADIENT, "TIFF", tiffinfo={271: "Nikon"}),
        insert_signature(b"none"),
    ):
        np.testing.assert_array_equal(read_image(content), GRADIENT)


@pytest.mark.parametrize("value", b"IM")
def test_tiff_whose_first_pixels_equal_byte_order_mark_is_not_raw(value):
    pixels = np.pad(GRADIENT, ((1, 0), (0, 0), (0, 0)), constant_values=value)
    content = cv2.imencode(".tif", pixels, [cv2.IMWRITE_TIFF_COMPRESSION, 1])[1].tobytes()
    assert content[8:16] == bytes([value] * 8)
    np.testing.assert_array_equal(read_image(content), pixels[..., ::-1])


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@settings(max_examples=20)
@given(fraction=st.floats(0.2, 0.95), fill=st.sampled_from([b"\0", b"\xff", b"\x55"]))
def test_jpeg_with_overwritten_tail_is_reported_as_damaged(options, fraction, fill):
    content = encode_image(NOISE, "JPEG", quality=98, **options)
    with pytest.raises(HolisticError, match="damaged"):
        read_image(content[: int(fraction * len(content))].ljust(len(content), fill))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_jpeg_with_zero_filled_block_is_reported_as_damaged(options):
    content = encode_image(NOISE, "JPEG", quality=90, **options)
    # Later progressive scans refine only the lowest bits, where zeros can be valid.
    end = len(content) // 2 if "progressive" in options else len(content) - 1024
    for offset in range(1024, end, 512):
        damaged = content[:offset] + bytes(512) + content[offset + 512 :]
        for trailer in (b"", content):
            with pytest.raises(HolisticError, match="damaged"):
                read_image(damaged + trailer, lambda height, width: (16, 24))


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_valid_jpeg_with_zero_bytes_or_trailer_matches_pillow(options):
    flat = np.pad(GRADIENT, ((0, 400), (0, 400), (0, 0)), constant_values=128)
    assert bytes(64) in encode_image(flat, "JPEG", optimize=True)
    for pixels in (NOISE, flat):
        content = encode_image(pixels, "JPEG", **options)
        expected = np.asarray(Image.open(io.BytesIO(content)))
        for trailer in (b"", bytes(4096), b"\0\0\0\x18ftypmp42" + bytes(99) + NOISE.tobytes()):
            np.testing.assert_array_equal(read_image(content + trailer), expected)


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_jpeg_with_header_warning_and_zero_bytes_matches_pillow(options):
    pixels = np.pad(GRADIENT, ((400, 0), (400, 0), (0, 0)), constant_values=255)
    content = encode_image(pixels, "JPEG", **options)
    expected = np.asarray(Image.open(io.BytesIO(content)))
    stray_bytes, unknown_version = content[:20] + b"\0\0", content[:11] + b"\2" + content[12:20]
    for header in (stray_bytes, unknown_version):
        for padding in (b"", bytes(300)):
            actual = read_image(header + content[20:-2] + padding + content[-2:])
            np.testing.assert_array_equal(actual, expected)


def test_non_interleaved_jpeg_with_flat_chroma_matches_pillow():
    """The standard chroma tables code a flat block as 4 zero bits; `NOISE` has 600 blocks."""
    header = encode_image(NOISE, "JPEG", subsampling=0).partition(b"\xff\xda")[0]
    grey = encode_image(NOISE[..., 0], "JPEG")
    chroma_scans = (b"\xff\xda\0\x08\x01%c\x11\0\x3f\0" % index + bytes(300) for index in (2, 3))
    content = b"".join([header, grey[grey.index(b"\xff\xda") : -2], *chroma_scans, b"\xff\xd9"])
    expected = np.asarray(Image.open(io.BytesIO(grey)).convert("RGB"))
    np.testing.assert_array_equal(read_image(content), expected)


@pytest.mark.parametrize("padding", [bytes(300), b"\x12" * 30, b"\xff" * 300], ids=len)
def test_padding_before_jpeg_end_marker_is_ignored(padding):
    content = encode_image(NOISE, "JPEG")
    padded = content[:-2] + padding + content[-2:]
    np.testing.assert_array_equal(read_image(padded), read_image(content))


@pytest.mark.parametrize("maxval", [15, 100, 256, 1100, 4095, 40000])
@pytest.mark.parametrize("magic", [b"P2", b"P3", b"P5", b"P6"])
def test_netpbm_samples_are_scaled_by_maxval(magic, maxval):
    pixels = GRADIENT if magic in (b"P3", b"P6") else GRADIENT[..., :1]
    samples = (pixels.astype(int) * maxval // 1500).astype(">u2" if maxval > 255 else "u1")
    body = samples.tobytes() if magic > b"P3" else " ".join(map(str, samples.flat)).encode()
    content = b"%s 64 48 %d\n%s\n" % (magic, maxval, body)
    for source in (content, Image.open(io.BytesIO(content))):
        assert np.abs(read_image(source) - samples / maxval * 255).max() < 0.51


@pytest.mark.parametrize("compression", ["lzma", "zstd"])
def test_lzma_and_zstandard_tiffs_are_decoded(compression):
    content = encode_image(GRADIENT, "TIFF", compression=compression)
    np.testing.assert_array_equal(read_image(content), GRADIENT)


def test_gif_without_trailer_matches_pillow():
    content = encode_image(GRADIENT, "GIF")
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    for byte_count in (1, 2):
        np.testing.assert_array_equal(read_image(content[:-byte_count]), expected)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    "xmp", [b'<a tiff:Orientation="6"/>', b"<tiff:Orientation>6</tiff:Orientation>"]
)
def test_xmp_orientation_applies_unless_exif_has_one(file_format, xmp):
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_itxt("XML:com.adobe.xmp", xmp.decode())
    options = {"xmp": xmp, "pnginfo": text, "tiffinfo": {700: xmp}, "lossless": True}
    content = encode_image(np.rot90(GRADIENT), file_format, **options)
    assert compute_mean_error(read_image(content), GRADIENT) < 2
    exif[274] = options["tiffinfo"][274] = 1
    content = encode_image(GRADIENT, file_format, exif=exif, **options)
    assert compute_mean_error(read_image(content), GRADIENT) < 2


def build_display_p3_profile():
    """Display P3 has sRGB's transfer function, and these D50-adapted primaries."""
    primaries = {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }
    profile = bytearray(SRGB_PROFILE)
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def convert_to_display_p3(pixels):
    values = pixels / 255
    linear = np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)
    linear @= np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]).T
    values = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return np.rint(255 * values).astype(np.uint8)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_display_p3_is_converted_to_srgb(file_format):
    pixels = convert_to_display_p3(GRADIENT)
    assert compute_mean_error(pixels, GRADIENT) > 8
    options = {"icc_profile": build_display_p3_profile(), "lossless": True}
    options |= {} if file_format == "TIFF" else {"quality": 98}
    content = encode_image(pixels, file_format, **options)
    assert compute_mean_error(read_image(content), GRADIENT) < 3
    if file_format != "HEIC":
        image = Image.open(io.BytesIO(content))
        np.testing.assert_array_equal(read_image(image), read_image(content))


def test_hash_of_pillow_image_depends_on_icc_profile():
    image = Image.fromarray(GRADIENT)
    image.info["icc_profile"] = build_display_p3_profile()
    assert hash_source(image) != hash_source(GRADIENT)


@pytest.mark.parametrize("profile", [SRGB_PROFILE, SRGB_PROFILE[:200], b"text"], ids=len)
def test_srgb_or_invalid_profile_changes_no_pixel(profile):
    content = encode_image(GRADIENT, "PNG", icc_profile=profile)
    np.testing.assert_array_equal(read_image(content), GRADIENT)


@pytest.mark.filterwarnings("ignore::holistic_jax.errors.HolisticWarning")
def test_format_1_model_recognises_training_image_with_icc_profile(tiny_scenes):
    model = ContextModel.load(Path(__file__).parents[1] / "fixtures/format-1/kernel.holistic")
    pixels, label = tiny_scenes[0][0], tiny_scenes[1][0]
    content = encode_image(pixels, "PNG", icc_profile=build_display_p3_profile())
    with pytest.raises(HolisticError, match="1 used in training"):
        evaluate(model, [content], [label])
    extractor = model.pipeline_.extractor
    expected = read_image(content, extractor.working_size)
    assert not np.array_equal(expected, read_image(pixels, extractor.working_size))
    with cached_features():
        for _ in range(2):
            np.testing.assert_array_equal(load_image(extractor, content).pixels, expected)

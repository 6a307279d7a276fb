import io
import os
import struct
import tempfile
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from holistic_jax.errors import HolisticError
from holistic_jax.features.resizing import resize_batch
from holistic_jax.images import reading
from holistic_jax.images.reading import get_source_name, hash_source, is_flat, read_image

ROWS, COLUMNS = np.indices((48, 64))
GRADIENT = np.dstack([5 * ROWS, 4 * COLUMNS, 250 - 2 * ROWS - 2 * COLUMNS]).astype(np.uint8)
GREY = GRADIENT[:, :, 1]
ALPHA = np.clip(8 * COLUMNS - 128, 0, 255).astype(np.uint8)  # transparent, translucent, then opaque
RGBA = np.dstack([GRADIENT, ALPHA])


def encode_image(image, file_format, **options):
    buffer = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if file_format == "HEIC":
        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, file_format, **options)
    return buffer.getvalue()


def encode_with_opencv(values, suffix, *options):
    ordered = values[..., [2, 1, 0, 3][: values.shape[2]]] if values.ndim == 3 else values
    return cv2.imencode(suffix, ordered, options)[1].tobytes()


def encode_tiff(values, photometric="rgb", **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, photometric=photometric, **options)
    return buffer.getvalue()


def encode_heic(values, mode, **options):
    buffer = io.BytesIO()
    pillow_heif.encode(mode, values.shape[1::-1], values.tobytes(), buffer, quality=95, **options)
    return buffer.getvalue()


def to_uint16(pixels):
    return pixels.astype(np.uint16) * 257


def composite_on_white(colours, alpha):
    opacity = alpha[..., None] / 255
    return np.rint(np.atleast_3d(colours) * opacity + np.full(3, 255) * (1 - opacity))


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


def build_png_with_header_size(width, height):
    content = bytearray(encode_image(GRADIENT, "PNG"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def insert_png_chunk(png, chunk_type, data):
    chunk = len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)
    return png[:33] + chunk + png[33:]


def build_working_size(side):
    return lambda height, width: tuple(n * side // max(height, width) for n in (height, width))


@pytest.fixture
def read_content(tmp_path):
    """Return a function that reads bytes through a `.jpg` file, regardless of their format."""

    def read_from_file(content, working_size=None, name="猫 1.jpg"):
        (tmp_path / name).write_bytes(content)
        return read_image(tmp_path / name, working_size)

    return read_from_file


@pytest.mark.parametrize(
    ("file_format", "modes", "tolerance"),
    [
        ("JPEG", "RGB L CMYK", 2),
        ("PNG", "RGB L P RGBA LA 1", 0),
        ("WEBP", "RGB RGBA", 0),
        ("TIFF", "RGB L P RGBA CMYK", 0),
        ("GIF", "P L", 0),
        ("BMP", "RGB L P", 0),
        ("PPM", "RGB L", 0),
    ],
)
def test_every_format_and_mode_decodes_to_rgb(read_content, file_format, modes, tolerance):
    for mode in modes.split():
        image = Image.fromarray(GRADIENT).convert(mode)
        pixels = read_content(encode_image(image, file_format, lossless=True))
        assert pixels.dtype == np.uint8
        assert compute_mean_error(pixels, np.asarray(image.convert("RGB"))) <= tolerance, mode


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(read_content, file_format, orientation):
    stored = Image.fromarray(RGBA)
    stored.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse
    stored = np.asarray(ImageOps.exif_transpose(stored))
    cases = [(stored[..., :3], GRADIENT), (stored, composite_on_white(GRADIENT, ALPHA))]
    for values, expected in cases[: 1 if file_format == "JPEG" else 2]:
        content = encode_image(
            values, file_format, exif=build_exif(orientation).tobytes(), quality=95
        )
        assert compute_mean_error(read_content(content), expected) < 3
        assert read_content(content, build_working_size(32)).shape == (24, 32, 3)


def test_tiled_and_10_bit_heic_and_avif_are_decoded(read_content):
    large = cv2.resize(GRADIENT, (200, 150))
    rotated = encode_heic(np.rot90(large), "RGB", tile_size=64, exif=build_exif(6).tobytes())
    assert b"grid" in rotated
    assert compute_mean_error(read_content(rotated), large) < 3
    assert (
        compute_mean_error(read_content(encode_heic(to_uint16(GRADIENT), "RGB;16")), GRADIENT) < 3
    )
    assert compute_mean_error(read_content(encode_heic(GREY, "L")), np.dstack([GREY] * 3)) < 3
    if cv2.haveImageWriter(".avif"):
        content = encode_with_opencv(to_uint16(GRADIENT) >> 6, ".avif", cv2.IMWRITE_AVIF_DEPTH, 10)
        assert compute_mean_error(read_content(content), GRADIENT) < 3


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pixels", [GRADIENT, GRADIENT[..., 0], RGBA], ids=["rgb", "grey", "rgba"])
def test_16_bit_values_are_scaled_by_detected_depth(read_content, pixels, bits):
    values, expected = to_uint16(pixels) >> (16 - bits), read_image(pixels)
    suffixes = [".png", ".tif"] if pixels is RGBA else [".png", ".tif", ".pnm"]
    for suffix in suffixes:
        np.testing.assert_array_equal(
            read_content(encode_with_opencv(values, suffix)), expected, suffix
        )
    for array in (values, values.astype(">u2")):
        np.testing.assert_array_equal(read_image(array), expected)


def test_depth_detection_ignores_transparent_pixels():
    values = np.dstack([to_uint16(GRADIENT) >> 4, to_uint16(ALPHA)])
    values[ALPHA == 0, :3] = 65535
    np.testing.assert_array_equal(read_image(values), composite_on_white(GRADIENT, ALPHA))


@pytest.mark.parametrize("step", [256, 257])
def test_dark_image_upscaled_from_8_bits_is_not_brightened(step):
    dark = GRADIENT // 8
    np.testing.assert_array_equal(read_image(dark.astype(np.uint16) * step), dark)


def test_icc_profile_disables_depth_detection(read_content):
    values = to_uint16(GRADIENT) // 20
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    png = insert_png_chunk(
        encode_with_opencv(values, ".png"), b"iCCP", b"sRGB\0\0" + zlib.compress(profile)
    )
    np.testing.assert_array_equal(read_content(png), values >> 8)
    np.testing.assert_array_equal(
        read_content(encode_tiff(values, iccprofile=profile)), np.rint(values / 257)
    )


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_opaque_pixels_match_opencv_for_stable_hashes(read_content, mode):
    noise = np.random.default_rng(0).integers(2**16, size=(48, 64, 4), dtype=np.uint16)
    noise[..., 3] = 65535
    values = {"L": noise[..., 0], "RGB": noise[..., :3], "RGBA": noise}[mode]
    files = [encode_with_opencv(values, suffix) for suffix in (".png", ".tif")]
    files += [
        encode_tiff(noise[..., 0], "miniswhite"),
        encode_tiff(noise[..., 0].view(np.int16), "minisblack"),
    ]
    files += [encode_tiff(noise[..., :3].transpose(2, 0, 1), planarconfig="separate")]
    for file_format in ("PNG", "WEBP", "TIFF", "GIF", "BMP"):
        files.append(encode_image((values >> 8).astype(np.uint8), file_format, exif=build_exif(7)))
    for content in files:
        expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
        np.testing.assert_array_equal(read_content(content), expected)


def test_animation_decodes_to_first_frame(read_content):
    content = encode_image(GREY, "GIF", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    np.testing.assert_array_equal(read_content(content)[:, :, 0], GREY)


PREMULTIPLIED = np.dstack([np.rint(GRADIENT * (ALPHA[..., None] / 255)).astype(np.uint8), ALPHA])
TRANSLUCENT_FILES = {
    "png": (lambda: encode_image(RGBA, "PNG"), 0),
    "png-16": (lambda: encode_with_opencv(to_uint16(RGBA), ".png"), 0),
    "png-animated": (lambda: encode_image(RGBA, "PNG", append_images=[Image.fromarray(~RGBA)]), 0),
    "webp": (lambda: encode_image(RGBA, "WEBP", lossless=True, exact=True), 0),
    "bmp": (lambda: encode_image(RGBA, "BMP"), 0),
    "tiff": (lambda: encode_image(RGBA, "TIFF"), 0.5),
    "tiff-untagged": (lambda: encode_with_opencv(RGBA, ".tif"), 0),
    "tiff-16": (lambda: encode_tiff(to_uint16(RGBA), extrasamples=[2]), 0),
    "tiff-premultiplied": (lambda: encode_tiff(PREMULTIPLIED, extrasamples=[1]), 0.5),
    "tiff-16-premultiplied": (lambda: encode_tiff(to_uint16(PREMULTIPLIED), extrasamples=[1]), 0.5),
    "avif": (lambda: encode_image(RGBA, "AVIF", quality=95), 2),
    "heic": (lambda: encode_heic(RGBA, "RGBA"), 2),
    "heic-premultiplied": (lambda: encode_heic(PREMULTIPLIED, "RGBa"), 2),
}


@pytest.mark.parametrize(
    ("build_file", "tolerance"), TRANSLUCENT_FILES.values(), ids=TRANSLUCENT_FILES
)
def test_translucent_file_is_composited_on_white(read_content, build_file, tolerance):
    assert (
        compute_mean_error(read_content(build_file()), composite_on_white(GRADIENT, ALPHA))
        <= tolerance
    )


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_grey_with_alpha_is_composited_on_white(read_content, file_format):
    content = encode_image(np.dstack([GREY, ALPHA]), file_format)
    for pixels in (read_content(content), read_image(Image.open(io.BytesIO(content)))):
        np.testing.assert_array_equal(pixels, composite_on_white(GREY, ALPHA))


@pytest.mark.parametrize(
    ("file_format", "mode", "key"),
    [
        ("PNG", "1", 0),
        ("PNG", "L", 8),
        ("PNG", "I;16", 8 * 257),
        ("PNG", "P", 8),
        ("PNG", "RGB", (8, 8, 8)),
        ("GIF", "P", 8),
    ],
)
def test_colour_key_is_composited_on_white(read_content, file_format, mode, key):
    image = (
        Image.fromarray(to_uint16(GREY)) if mode == "I;16" else Image.fromarray(GREY).convert(mode)
    )
    content = encode_image(image, file_format, transparency=key)
    expected = np.dstack([np.where((GREY == 8) | (mode == "1"), 255, GREY)] * 3)
    for pixels in (read_content(content), read_image(Image.open(io.BytesIO(content)))):
        np.testing.assert_array_equal(pixels, expected)


def test_animation_canvas_is_composited_on_white(read_content):
    alpha = np.where(COLUMNS < 32, 0, 255).astype(np.uint8)
    later_frames = [Image.fromarray(GRADIENT).convert("RGBA")]
    content = encode_image(
        np.dstack([GRADIENT, alpha]), "WEBP", save_all=True, append_images=later_frames
    )
    assert compute_mean_error(read_content(content), composite_on_white(GRADIENT, alpha)) < 3


def test_arrays_and_batches_are_composited_on_white():
    expected = composite_on_white(GRADIENT, ALPHA)
    for source in (RGBA, RGBA / 255, Image.fromarray(RGBA)):
        np.testing.assert_array_equal(read_image(source), expected)
    batch, _ = resize_batch(RGBA[None], build_working_size(32))
    assert compute_mean_error(np.asarray(batch[0]), read_image(RGBA, build_working_size(32))) < 0.1


def test_non_alpha_fourth_channel_is_ignored(read_content):
    rows = np.dstack([GRADIENT[::-1, :, ::-1], 0 * GREY]).tobytes()
    padded = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(rows), 54, 40, 64, 48, 1, 32) + rows
    masks = struct.pack("<I20x3I", 3, 0xFF0000, 0xFF00, 0xFF)
    masked = struct.pack("<2sI4xIIiiHH", b"BM", 66 + len(rows), 66, 40, 64, 48, 1, 32) + masks
    masked += np.dstack([GRADIENT[::-1, :, ::-1], ALPHA]).tobytes()
    for content in (
        padded,
        masked,
        encode_tiff(RGBA, extrasamples=[0]),
        encode_tiff(to_uint16(RGBA), extrasamples=[0]),
    ):
        np.testing.assert_array_equal(read_content(content), GRADIENT)


@pytest.mark.parametrize(("mebibytes", "compressed"), [(2, True), (9, True), (9, False)])
def test_png_with_large_metadata_is_decoded(read_content, capfd, mebibytes, compressed):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * (mebibytes << 20), zip=compressed)
    content = encode_image(GRADIENT, "PNG", pnginfo=text, icc_profile=bytes(2**21))
    np.testing.assert_array_equal(read_content(content), GRADIENT)
    assert capfd.readouterr().err == ""


def test_large_png_exif_chunk_sets_orientation(read_content):
    exif = build_exif(6).tobytes().removeprefix(b"Exif\0\0") + bytes(9 << 20)
    content = insert_png_chunk(encode_image(np.rot90(GRADIENT), "PNG"), b"eXIf", exif)
    np.testing.assert_array_equal(read_content(content), GRADIENT)


def test_jpeg_header_parser_skips_thumbnail_and_stray_bytes(read_content):
    content = encode_image(GRADIENT, "JPEG", comment=encode_image(GRADIENT[:8, :8], "JPEG"))
    for stray_count in (0, 3, 4094, 4095, 9000):
        assert (
            compute_mean_error(
                read_content(content[:20] + bytes(stray_count) + content[20:]), GRADIENT
            )
            < 2
        )


def test_unsupported_variant_is_not_reported_as_damaged(read_content):
    twelve_bits = encode_image(GRADIENT, "JPEG").replace(b"\xc0\0\x11\x08", b"\xc1\0\x11\x0c")
    for content in (
        encode_tiff(to_uint16(RGBA), "separated"),
        encode_tiff(GRADIENT / 255),
        twelve_bits,
    ):
        with pytest.raises(HolisticError, match="cannot be decoded") as exception_info:
            read_content(content)
        assert "damaged" not in str(exception_info.value)


def test_is_flat_detects_single_different_pixel(read_content):
    pixels = read_content(encode_image(Image.new("RGB", (50, 30), (200, 30, 90)), "JPEG"))
    assert is_flat(pixels)
    pixels[3, 5] = 0
    assert not is_flat(pixels)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + bytes(100), "not an image"),
        (encode_image(GRADIENT[:5, :5], "PNG"), "5 × 5 pixels, the minimum is 16 × 16"),
        (
            encode_image(np.zeros((500, 1), np.uint8), "PNG"),
            "1 × 500 pixels, the minimum is 16 × 16",
        ),
        (
            build_png_with_header_size(60_000, 50_000),
            "60000 × 50000 pixels, the limit is 500 megapixels",
        ),
    ],
    ids=["empty", "html", "video", "tiny", "thin", "huge"],
)
def test_invalid_file_raises_with_reason(read_content, content, reason):
    with pytest.raises(HolisticError, match=reason):
        read_content(content)


@pytest.mark.parametrize(
    "file_format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIC"]
)
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_truncated_file_raises(read_content, file_format):
    content = encode_image(GRADIENT, file_format)
    with pytest.raises(HolisticError, match="truncated"):
        read_content(content[: len(content) * 4 // 5])
    for length in range(1, 200, 9):
        with pytest.raises(HolisticError):
            read_content(content[: min(length, len(content) // 2)])


def test_tiff_with_raw_suffix_raises(read_content):
    with pytest.raises(HolisticError, match="RAW"):
        read_content(encode_image(GRADIENT, "TIFF"), name="a.NEF")


def test_invalid_path_raises_with_reason(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "oversized", "wb") as file:
        file.truncate(2001 * 2**20)
    reasons = {
        "no": "no such",
        "": "a directory",
        "pipe": "regular",
        "oversized": "large",
        "\0": "name",
    }
    for name, reason in reasons.items():
        with pytest.raises(HolisticError, match=reason):
            read_image(tmp_path / name)


def test_48_megapixel_jpeg_matches_smaller_copy(read_content):
    large, small = (
        read_content(encode_image(cv2.resize(GREY, size), "JPEG"), build_working_size(400))
        for size in [(8000, 6000), (2000, 1500)]
    )
    assert large.shape == (300, 400, 3)
    assert compute_mean_error(large, small) < 1


@pytest.mark.parametrize("size", [(640, 480), (641, 643), (640, 640)])
def test_reduced_rotated_jpeg_matches_upright_array(read_content, size):
    upright = cv2.resize(GRADIENT, size)
    content = encode_image(np.rot90(upright), "JPEG", exif=build_exif(6), quality=95)
    assert (
        compute_mean_error(
            read_content(content, build_working_size(32)),
            read_image(upright, build_working_size(32)),
        )
        < 2
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "HEIC"])
def test_global_library_settings_are_ignored_and_unchanged(read_content, monkeypatch, file_format):
    class ReadOnlyModule(type(Image)):
        def __setattr__(self, name, value):
            assert name == "__class__", f"PIL.Image.{name} was set"
            super().__setattr__(name, value)

    content, plugins = encode_image(GREY, file_format), list(Image.ID)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(Image, "__class__", ReadOnlyModule)
    monkeypatch.setattr(cv2.utils.logging, "setLogLevel", pytest.fail)
    assert compute_mean_error(read_content(content), np.dstack([GREY] * 3)) < 3
    assert plugins == Image.ID


def test_reading_heic_registers_no_pillow_plugin(run_python, tmp_path):
    """Use a new process, because `skimage.data` registers the HEIF plugin in this one."""
    (tmp_path / "a.heic").write_bytes(encode_image(GREY, "HEIC"))
    program = """
        import sys
        from PIL import Image
        from holistic_jax.images.reading import read_image

        read_image(sys.argv[1])
        print("HEIF" in Image.ID)
    """
    assert run_python(program, tmp_path / "a.heic").stdout.strip() == "False"


def test_avif_over_pillow_pixel_limit_raises(read_content, monkeypatch):
    content = encode_image(GRADIENT, "AVIF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(HolisticError, match="MAX_IMAGE_PIXELS"):
        read_content(content)


@pytest.mark.parametrize(("side", "is_concurrent"), [(64, True), (22_000, False)])
def test_memory_budget_limits_concurrent_decoding(tmp_path, monkeypatch, side, is_concurrent):
    barrier = threading.Barrier(2, timeout=60 if is_concurrent else 0.3)

    def wait_and_raise(*_):
        with suppress(threading.BrokenBarrierError):
            barrier.wait()
        raise HolisticError("decode failure")

    monkeypatch.setattr(reading, "decode_image", wait_and_raise)
    with ThreadPoolExecutor(2) as pool:
        for future in [
            pool.submit(read_image, build_png_with_header_size(side, side)) for _ in range(2)
        ]:
            assert "decode failure" in str(future.exception())
    assert barrier.broken != is_concurrent


def test_stream_read_is_thread_safe_and_restores_position(tmp_path):
    path, content = tmp_path / "a.png", encode_image(GRADIENT, "PNG")
    path.write_bytes(content)
    with open(path, "rb") as file, tempfile.SpooledTemporaryFile() as spooled:
        spooled.write(content)
        file.seek(5)
        uploads = [content, bytearray(content), memoryview(content), io.BytesIO(content)]
        for upload in [*uploads, file, spooled]:
            with ThreadPoolExecutor(4) as pool:
                for pixels in pool.map(read_image, [upload] * 20):
                    np.testing.assert_array_equal(pixels, GRADIENT)
            assert hash_source(upload) == hash_source(path)
            assert get_source_name(upload, 3) == (str(path) if upload is file else "image 3")
        assert (uploads[-1].tell(), file.tell(), spooled.tell()) == (0, 5, len(content))


def test_invalid_stream_or_pillow_image_raises_with_reason(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(GRADIENT, "PNG"))
    with open(tmp_path / "a.png", "rb") as file, Image.open(tmp_path / "a.png") as never_loaded:
        closed = Image.fromarray(GRADIENT)
        closed.close()
    reasons = [(file, "closed"), (never_loaded, "closed"), (closed, "closed"), (b"", "empty")]
    for source, reason in [*reasons, (io.StringIO("text"), "not binary")]:
        for function in (read_image, hash_source):
            with pytest.raises(HolisticError, match=reason):
                function(source)


@pytest.mark.parametrize(
    "convert",
    [
        lambda pixels: pixels,
        lambda pixels: pixels / 255,
        lambda pixels: (pixels / 255).astype(np.float16),
        lambda pixels: pixels.astype(np.uint16) * 257,
        np.asfortranarray,
        Image.fromarray,
    ],
)
@pytest.mark.parametrize("pixels", [GRADIENT, GREY], ids=["rgb", "grey"])
def test_array_and_file_decode_to_same_pixels(read_content, pixels, convert):
    for size in (None, build_working_size(32), build_working_size(128)):
        expected = read_content(encode_image(pixels, "PNG"), size)
        np.testing.assert_array_equal(read_image(convert(pixels), size), expected)


def test_pillow_palette_image_is_converted_to_rgb():
    image = Image.fromarray(GRADIENT).quantize()
    np.testing.assert_array_equal(read_image(image), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (GRADIENT.astype(float), "ambiguous"),
        (GRADIENT / 127.5 - 1, "ambiguous"),
        (GRADIENT.astype(np.int64), "ambiguous"),
        (np.full((20, 20), np.nan), "NaN"),
        (GRADIENT.transpose(2, 0, 1), "shape"),
        (GRADIENT[None], "shape"),
        (GRADIENT[:0], "too small"),
        (None, "not a path or an array"),
        ([[1, 2], [3]], "not a path or an array"),
    ],
)
def test_invalid_array_raises_with_reason(source, reason):
    with pytest.raises(HolisticError, match=reason):
        read_image(source)


def test_hash_depends_on_content_not_name(tmp_path):
    for name, content in {"a": b"one", "b": b"one", "c": b"two"}.items():
        (tmp_path / name).write_bytes(content)
    assert hash_source(tmp_path / "a") == hash_source(tmp_path / "b") != hash_source(tmp_path / "c")
    assert (
        hash_source(GREY)
        == hash_source(np.asfortranarray(GREY))
        != hash_source(GREY.reshape(64, 48))
    )


def test_source_name_is_path_or_index(tmp_path):
    assert (get_source_name(tmp_path, 3), get_source_name(GREY, 3)) == (str(tmp_path), "image 3")


@pytest.mark.parametrize("name", ["Landscape", "Portrait"])
def test_real_images_match_in_all_eight_orientations(real_data, name):
    upright, *others = (
        read_image(real_data / f"formats/exif/{name}_{orientation}.jpg", build_working_size(96))
        for orientation in range(1, 9)
    )
    assert (upright.shape[1] > upright.shape[0]) == (name == "Landscape")
    assert (
        max(compute_mean_error(other, upright) for other in others) < 4
    )  # each shows a different digit


def test_pngsuite_matches_pillow(real_data):
    paths = sorted(real_data.glob("formats/pngsuite/*.png"))
    assert len(paths) > 100
    for path in paths:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if min(image.size) < 16:
            with pytest.raises(HolisticError, match="too small"):
                read_image(path)
            continue
        if image.mode == "I;16":
            values = np.asarray(image)
            alpha = np.where(values == image.info.get("transparency"), 0, 255)
            expected = composite_on_white(values >> 8, alpha)
        else:
            values = np.asarray(image.convert("RGBA"))
            expected = composite_on_white(values[..., :3], values[..., 3])
        assert compute_mean_error(read_image(path), expected) <= 1, path.name

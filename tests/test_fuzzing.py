"""Bounded, seeded fuzzing of the library's readers, and size limits under resource limits.

Any input loads or raises `HolisticError`. Generated label files are in test_label_file.py.
"""

import io
import json
import sys
from contextlib import suppress

import numpy as np
import pillow_heif
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from holistic_jax import ContextModel, HolisticError, collect_reports, load_dataset
from holistic_jax.images.reading import read_image
from holistic_jax.pipeline.serialisation import deserialise_model, serialise_model
from holistic_jax.recipes import load_recipe, parse_setting, recipe
from holistic_jax.recipes.loading import RECIPE_DIRECTORY
from holistic_jax.storage.migrations import ModelContents
from holistic_jax.storage.model_file import unpack_model

KEYS = st.sampled_from([*recipe.KEYS, "base", "", "a.b"])
STRINGS = st.sampled_from(["dct", "direct", "map", "hcm", "1e999", "-0", "\0", "\udce9", "²"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | STRINGS
VALUES = SCALARS | st.lists(SCALARS, max_size=7) | st.dictionaries(KEYS, SCALARS, max_size=2)
# An edit is an offset as a fraction of the length, a byte count, and the replacement bytes.
REPLACEMENTS = st.binary(max_size=3) | st.sampled_from([b'"', b"[", b"\n", b",", b"-", b"9" * 30])
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 9), REPLACEMENTS), min_size=1, max_size=3
)


def apply_edits(content, edits):
    for fraction, length, replacement in edits:
        offset = int(fraction * len(content))
        content = content[:offset] + replacement + content[offset + length :]
    return content


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


@pytest.fixture(scope="module", autouse=True)
def disabled_hub():
    """Prevent the download of any weights that a mutated model names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "huggingface_hub", None)
        yield


@settings(max_examples=150)
@given(edits=EDITS)
def test_mutated_label_file_loads_or_raises(directory, edits):
    for name in "abc":
        (directory / name).write_text(name)
    content = b'path;labels;split\r\na;sky|sea;train\r\n"b";"caf\xc3\xa9";train\r\nc;sky;test\r\n'
    (directory / "labels.csv").write_bytes(apply_edits(content, edits))
    with collect_reports(), suppress(HolisticError):
        images, labels = load_dataset(directory / "labels.csv", "train")
        assert len(images) == len(labels) > 0


@pytest.fixture(
    scope="module", params=["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "AVIF", "HEIC"]
)
def encoded_image(request):
    image, buffer = Image.linear_gradient("L").resize((24, 20)).convert("RGB"), io.BytesIO()
    if request.param == "HEIC":
        pillow_heif.from_pillow(image).save(buffer)
    else:
        image.save(buffer, request.param)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@settings(max_examples=30)
@given(edits=EDITS)
def test_mutated_image_loads_or_raises(encoded_image, edits):
    with suppress(HolisticError):
        pixels = read_image(apply_edits(encoded_image, edits), lambda height, width: (16, 16))
        assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)


@settings(max_examples=150)
@given(edits=EDITS)
def test_mutated_recipe_loads_or_raises(directory, edits):
    (directory / "recipe.toml").write_bytes(
        apply_edits((RECIPE_DIRECTORY / "hcm.toml").read_bytes(), edits)
    )
    with suppress(HolisticError):
        assert load_recipe(directory / "recipe.toml").gaussians >= 1


@settings(max_examples=250)
@given(key=KEYS, value=VALUES, is_command_line=st.booleans())
def test_arbitrary_setting_round_trips_or_raises(key, value, is_command_line):
    with suppress(HolisticError):
        recipe = load_recipe(
            **dict([parse_setting(f"{key}={value}") if is_command_line else (key, value)])
        )
        assert load_recipe(**{key: getattr(recipe, key)}) == recipe


@settings(max_examples=150)
@given(edits=EDITS, keep_length=st.booleans())
def test_mutated_model_header_loads_or_raises(tiny_hcm, edits, keep_length):
    content = serialise_model(tiny_hcm.pipeline_)
    end = 8 + int.from_bytes(content[:8], "little")
    header = apply_edits(content[8:end], edits)
    length = content[:8] if keep_length else len(header).to_bytes(8, "little")
    with suppress(HolisticError):
        pipeline = deserialise_model(length + header + content[end:])
        assert pipeline.classes == tiny_hcm.classes_.tolist()


def serialise_with_checksum(arrays, metadata):
    return safetensors.numpy.save(
        arrays, metadata | {"checksum": ModelContents(arrays, metadata).compute_checksum()}
    )


@settings(max_examples=100)
@given(
    key=st.sampled_from(
        ["format_version", "recipe", "parameters", "concepts", "classes", "weights_sha256"]
    ),
    text=VALUES.map(json.dumps) | st.text(max_size=5) | st.just("[" * 100_000),
)
def test_arbitrary_metadata_with_valid_checksum_loads_or_raises(tiny_hcm, key, text):
    arrays, metadata = unpack_model(serialise_model(tiny_hcm.pipeline_))
    with suppress(HolisticError):
        pipeline = deserialise_model(serialise_with_checksum(arrays, metadata | {key: text}))
        assert len(set(pipeline.concepts)) == len(set(pipeline.classes)) == 6


@settings(max_examples=40)
@given(key=KEYS, value=VALUES)
def test_arbitrary_stored_setting_loads_or_raises(tiny_hcm, key, value):
    arrays, metadata = unpack_model(serialise_model(tiny_hcm.pipeline_))
    metadata["recipe"] = json.dumps(json.loads(metadata["recipe"]) | {key: value})
    with suppress(HolisticError):
        assert deserialise_model(serialise_with_checksum(arrays, metadata)).recipe.gaussians >= 1


@settings(max_examples=15)
@given(data=st.data(), change=st.sampled_from(["missing", "shorter", "nested", "nan"]))
def test_corrupted_array_with_valid_checksum_loads_or_raises(tiny_hcm, tiny_unseen, data, change):
    arrays, metadata = unpack_model(serialise_model(tiny_hcm.pipeline_))
    name = data.draw(st.sampled_from(sorted(arrays)))
    array = np.atleast_1d(arrays.pop(name))
    corrupted = {
        "shorter": array[..., 1:].copy(),
        "nested": np.stack([array] * 2),
        "nan": array * np.nan,
    }
    if change != "missing":
        arrays[name] = corrupted[change]
    with suppress(HolisticError):
        model = ContextModel.from_pipeline(
            deserialise_model(serialise_with_checksum(arrays, metadata))
        )
        assert model.cmn(tiny_unseen[0][:1]).sum() == pytest.approx(1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads its own size from /proc")
def test_oversized_inputs_raise_within_memory_and_cpu_limits(run_python, tmp_path):
    program = """
        import os, resource, sys, time
        from holistic_jax import ContextModel, HolisticError, load_dataset
        from holistic_jax.images.reading import read_image

        def write_sparse_file(mebibytes, start=b""):
            with open(path := os.path.join(sys.argv[1], "large"), "wb") as sparse:
                sparse.write(start)
                sparse.truncate(mebibytes * 2**20 or None)
            return path

        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**29,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60,) * 2)
        for operation in (
            lambda: ContextModel.load(write_sparse_file(5000)),
            lambda: ContextModel.load(write_sparse_file(3000, b"\\xff" * 8)),
            lambda: read_image(write_sparse_file(2001)),
            lambda: read_image(write_sparse_file(1900)),
            lambda: read_image(write_sparse_file(1900, b"P5 40000 40000 255 ")),
            lambda: load_dataset(write_sparse_file(1000)),
            lambda: ContextModel.from_recipe(write_sparse_file(1000)),
            lambda: ContextModel.from_recipe(write_sparse_file(0, b"a." * 100_000 + b"a = 1")),
            lambda: ContextModel.from_recipe("default", size=1024, step=2),
            lambda: ContextModel().fit(["a.jpg"] * 2001, range(2001)),
            lambda: ContextModel().fit(["a.jpg"] * 200_002, [0, 1] * 100_001),
        ):
            try:
                operation()
            except HolisticError as error:
                print(error)
    """
    expected_messages = ["limit is 4,096", "not a holistic model", "limit is 2,000", "not an image"]
    expected_messages += ["500 megapixels", "limit is 256", "16 KiB", "16 KiB", "50,000 patches"]
    expected_messages += ["2,001 classes; the limit is 2,000", "limit is 200,000"]
    for expected_message, line in zip(
        expected_messages, run_python(program, tmp_path).stdout.splitlines(), strict=True
    ):
        assert expected_message in line

import hashlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from holistic_jax.errors import HolisticError
from holistic_jax.features.dinov2 import CHECKPOINT, compute_tokens, load_network
from holistic_jax.recipes import load_recipe

# `Dinov2Model(...).last_hidden_state` of transformers 5.27.1 on torch 2.13.0, for seed 0.
TOKENS, CHANNELS = [0, 1, 16, 120, 241, 256], [0, 100, 200, 383]
EXPECTED_TOKENS = [
    [-1.4206, -0.7076, -0.3916, 3.0357],
    [-0.6947, 0.5136, 1.2596, -0.1439],
    [-1.2335, -0.1288, 0.8366, 0.0479],
    [-2.0539, 0.0516, -0.7469, 2.9324],
    [-1.1860, 0.4871, 0.2123, 0.8136],
    [-1.3685, 0.9058, -0.2440, -2.3774],
]
# Its first and last patch tokens for that mosaic's corner of 168 × 168 pixels.
EXPECTED_AT_168 = [[-1.164, 0.3595, 0.966, -0.255], [-0.9438, -0.1279, 0.6127, -1.9561]]


def generate_mosaic(seed):
    """Return squares of random colour. `RandomState` is stable across NumPy versions."""
    colours = np.random.RandomState(seed).randint(0, 256, (28, 28, 3), dtype=np.uint8)
    return colours.repeat(8, 0).repeat(8, 1)


def get_error_message(source):
    with pytest.raises(HolisticError) as exception_info:
        load_network(str(source))
    message = str(exception_info.value)
    assert "\n" not in message
    assert f"huggingface.co/{CHECKPOINT.name}" in message
    return message


@pytest.fixture(autouse=True)
def empty_network_cache():
    load_network.cache_clear()
    yield
    load_network.cache_clear()  # a test may have loaded another dtype


@pytest.fixture(scope="module")
def hub():
    return pytest.importorskip("huggingface_hub")


@pytest.fixture(scope="module")
def weights_file(hub):
    try:
        cached_path = hub.try_to_load_from_cache(CHECKPOINT.name, "model.safetensors")
        return Path(cached_path or hub.hf_hub_download(CHECKPOINT.name, "model.safetensors"))
    except Exception as error:
        pytest.skip(f"{CHECKPOINT.name} cannot be fetched: {type(error).__name__}")


@pytest.fixture
def unreachable_hub(hub, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route\nto the hub")

    monkeypatch.setattr(hub, "hf_hub_download", raise_connection_error)


@pytest.fixture
def missing_hub_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)


def test_tokens_match_transformers_at_any_batch_size(weights_file):
    network, _ = load_network()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        batch = np.asarray(
            compute_tokens(network, np.stack([generate_mosaic(1), generate_mosaic(0)]))
        )
    single = np.asarray(compute_tokens(network, generate_mosaic(0)[None]))
    assert (batch.shape, batch.dtype) == ((2, 257, 384), np.float32)
    np.testing.assert_allclose(single[0][np.ix_(TOKENS, CHANNELS)], EXPECTED_TOKENS, atol=3e-4)
    np.testing.assert_allclose(batch[1], single[0], atol=3e-4)


@pytest.mark.parametrize("fast_dtype", ["bfloat16", "float32"])
def test_reduced_resolution_in_bfloat16_matches_transformers(weights_file, monkeypatch, fast_dtype):
    for module in ("inference.precision", "features.checkpoints"):
        monkeypatch.setattr(f"holistic_jax.{module}.get_fast_dtype", lambda: np.dtype(fast_dtype))
    extractor = load_recipe("dinov2", resolution=0.75).extractor
    side, kernel = extractor.working_size.side, np.asarray(extractor.network.patch_embedding.kernel)
    descriptors = np.asarray(extractor([generate_mosaic(0)[:side, :side]]).descriptors)
    assert (side, descriptors.shape, kernel.dtype) == (168, (1, 144, 768), fast_dtype)
    np.testing.assert_array_equal(kernel, kernel.astype("bfloat16"))
    np.testing.assert_allclose(
        descriptors[0][np.ix_([0, 143], CHANNELS)], EXPECTED_AT_168, atol=0.05
    )


def test_local_directory_loads_without_hub_client(weights_file, missing_hub_client):
    _, digest = load_network(str(weights_file.parent))
    assert digest == hashlib.sha256(weights_file.read_bytes()).hexdigest()


def test_cached_weights_load_once_without_download(weights_file, unreachable_hub):
    assert load_network() is load_network()


def test_network_loaded_during_tracing_has_no_tracers(weights_file):
    jax.eval_shape(
        lambda p: compute_tokens(load_network()[0], p), np.zeros((1, 224, 224, 3), np.uint8)
    )
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(load_network()))


def test_missing_extra_error_gives_install_command(missing_hub_client):
    assert "pip install '.[dinov2]'" in get_error_message(CHECKPOINT.name)


def test_failed_download_is_reported(unreachable_hub):
    assert "nobody/nothing is not a directory, and its download failed" in get_error_message(
        "nobody/nothing"
    )


@pytest.mark.parametrize("subdirectory", ["", "absent"])
def test_missing_weights_error_names_path(tmp_path, subdirectory):
    assert f"cannot read {tmp_path / subdirectory / 'model.safetensors'}" in get_error_message(
        tmp_path / subdirectory
    )


@pytest.mark.parametrize("length", [0, 20, -1])
def test_truncated_file_raises(tmp_path, length):
    path = tmp_path / "model.safetensors"
    save_file({"layernorm.weight": np.ones(384, np.float32)}, path)
    path.write_bytes(path.read_bytes()[:length])
    assert "damaged" in get_error_message(tmp_path)


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("classifier.weight", np.zeros((10, 384)), "missing tensor embeddings"),
        (
            "embeddings.patch_embeddings.projection.weight",
            np.zeros((768, 3, 14, 14)),
            "missing tensor embeddings",
        ),
        (
            "embeddings.patch_embeddings.projection.weight",
            np.full((384, 3, 14, 14), np.nan),
            "not finite",
        ),
    ],
)
def test_missing_or_non_finite_tensor_raises(tmp_path, name, values, reason):
    save_file({name: values}, tmp_path / "model.safetensors")
    assert reason in get_error_message(tmp_path)


def test_checkpoint_with_register_tokens_raises(weights_file, tmp_path):
    registers = {"embeddings.register_tokens": np.zeros((1, 4, 384), np.float32)}
    save_file(load_file(weights_file) | registers, tmp_path / "model.safetensors")
    assert "register_tokens" in get_error_message(tmp_path)

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import ndtr, softmax

from holistic_jax.errors import HolisticError
from holistic_jax.features.dinov2 import Dinov2
from holistic_jax.features.siglip import Siglip

EXTRACTORS = {"dinov2": Dinov2, "siglip": Siglip}
PIXELS = np.random.default_rng(0).integers(0, 256, (70, 70, 3), dtype=np.uint8)


class ReferenceNetwork:
    """The layers of `transformers` in float64 NumPy, for the tensors whose names have `prefix`."""

    def __init__(self, directory, prefix, num_attention_heads, layer_norm_eps=1e-6):
        self.head_count, self.epsilon = num_attention_heads, layer_norm_eps
        self.tensors = {
            name.removeprefix(prefix): values.astype(float)
            for name, values in load_file(f"{directory}/model.safetensors").items()
        }

    def apply_dense(self, x, name):
        bias = self.tensors[f"{name}.bias"]
        return x @ self.tensors[f"{name}.weight"].reshape(len(bias), -1).T + bias

    def apply_norm(self, x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + self.epsilon)
        return x * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"]

    def apply_mlp(self, x, block, norm):
        hidden = self.apply_dense(self.apply_norm(x, f"{block}.{norm}"), f"{block}.mlp.fc1")
        return self.apply_dense(hidden * ndtr(hidden), f"{block}.mlp.fc2")

    def apply_attention(self, *projections):
        heads = zip(*(np.hsplit(rows, self.head_count) for rows in projections), strict=True)
        return np.hstack([softmax(q @ k.T / np.sqrt(q.shape[1]), 1) @ v for q, k, v in heads])

    def apply_siglip_encoder(self, x, final_norm):
        x, block = x + self.tensors["embeddings.position_embedding.weight"], "encoder.layers.0"
        normalised = self.apply_norm(x, f"{block}.layer_norm1")
        projections = (self.apply_dense(normalised, f"{block}.self_attn.{p}_proj") for p in "qkv")
        x = x + self.apply_dense(self.apply_attention(*projections), f"{block}.self_attn.out_proj")
        return self.apply_norm(x + self.apply_mlp(x, block, "layer_norm2"), final_norm)


def split_patches(image, side):
    grid_size = len(image) // side
    return (
        image.reshape(grid_size, side, grid_size, side, 3)
        .transpose(0, 2, 4, 1, 3)
        .reshape(grid_size**2, -1)
    )


@pytest.fixture
def copy_network(tiny_network, tmp_path):
    def copy_with_config(name, config):
        directory = shutil.copytree(tiny_network(name), tmp_path / name)
        text = config if isinstance(config, str) else json.dumps(config)
        (directory / "config.json").write_text(text)
        return str(directory)

    return copy_with_config


@pytest.mark.parametrize(
    "config", [{"num_attention_heads": 4}, {"num_attention_heads": 1, "layer_norm_eps": 0.5}]
)
def test_dinov2_tokens_follow_config(copy_network, config):
    directory = copy_network("dinov2", {"model_type": "dinov2", "hidden_size": 64, **config})
    network, block = ReferenceNetwork(directory, "", **config), "encoder.layer.0"
    tensors = network.tensors
    patches = split_patches((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 14)
    x = network.apply_dense(patches, "embeddings.patch_embeddings.projection")
    x = np.vstack([tensors["embeddings.cls_token"][0], x])
    x += tensors["embeddings.position_embeddings"][0]
    projections = (
        network.apply_dense(
            network.apply_norm(x, f"{block}.norm1"), f"{block}.attention.attention.{part}"
        )
        for part in ("query", "key", "value")
    )
    attention = network.apply_attention(*projections)
    x += (
        network.apply_dense(attention, f"{block}.attention.output.dense")
        * tensors[f"{block}.layer_scale1.lambda1"]
    )
    x += network.apply_mlp(x, block, "norm2") * tensors[f"{block}.layer_scale2.lambda1"]
    expected = network.apply_norm(x, "layernorm")[1:]

    descriptors = Dinov2(directory, resolution=5 / 16)([PIXELS]).descriptors
    np.testing.assert_allclose(descriptors[0, :, :64], expected, atol=1e-4)


def test_each_siglip_tower_follows_its_config_section(copy_network):
    vision_config = {"num_attention_heads": 4, "layer_norm_eps": 0.5}
    text_config = {"num_attention_heads": 8, "layer_norm_eps": 0.1}
    directory = copy_network("siglip", {"vision_config": vision_config, "text_config": text_config})
    extractor, pixels = Siglip(directory), PIXELS[:64, :64]

    network = ReferenceNetwork(directory, "vision_model.", **vision_config)
    x = network.apply_dense(split_patches(pixels / 127.5 - 1, 8), "embeddings.patch_embedding")
    x = network.apply_siglip_encoder(x, "post_layernorm")
    weight, bias = (network.tensors[f"head.attention.in_proj_{n}"] for n in ("weight", "bias"))
    query = np.hsplit(network.tensors["head.probe"][0] @ weight.T + bias, 3)[0]
    _, key, value = np.hsplit(x @ weight.T + bias, 3)
    x = network.apply_dense(network.apply_attention(query, key, value), "head.attention.out_proj")
    expected = (x + network.apply_mlp(x, "head", "layernorm"))[0]
    embedding = np.mean(extractor([pixels]).descriptors[0], 0)
    np.testing.assert_allclose(embedding, expected / np.linalg.norm(expected), atol=5e-3)

    network = ReferenceNetwork(directory, "text_model.", **text_config)
    x = network.tensors["embeddings.token_embedding.weight"][[2, 3] + [0] * 14]
    expected = network.apply_dense(network.apply_siglip_encoder(x, "final_layer_norm"), "head")[-1]
    embedding = extractor.embed_text(["b c"])[0] / np.exp(network.tensors["logit_scale"])
    np.testing.assert_allclose(embedding, expected / np.linalg.norm(expected), atol=5e-3)


@pytest.mark.parametrize(
    ("name", "config", "expected_message"),
    [
        ("dinov2", {"hidden_act": "relu"}, r"'relu'.*hidden_act"),
        ("siglip", {"vision_config": {"hidden_act": "quick_gelu"}}, r"'quick_gelu'.*hidden_act"),
        ("siglip", {"model_type": "siglip2"}, "model_type='siglip2' is unsupported"),
        ("dinov2", {"hidden_size": 768}, "hidden_size=768, but the weights have hidden_size=64"),
        ("dinov2", {"num_hidden_layers": 2}, "the weights have num_hidden_layers=1"),
        ("dinov2", {"num_attention_heads": 5}, "num_attention_heads=5 does not divide"),
        ("dinov2", {"hidden_size": 64}, "num_attention_heads=12 does not divide"),
        ("dinov2", {"num_attention_heads": 0}, "invalid.*num_attention_heads"),
        ("dinov2", '{"num_attention_heads": ', "invalid"),
    ],
)
def test_unsupported_or_inconsistent_config_raises(copy_network, name, config, expected_message):
    with pytest.raises(HolisticError, match=rf"config\.json.*{expected_message}"):
        EXTRACTORS[name](copy_network(name, config)).load_weights()


@pytest.mark.parametrize("name", EXTRACTORS)
@pytest.mark.parametrize("head_count", [1, 2])
def test_hash_changes_only_if_config_changes_embeddings(
    copy_network, tiny_network, name, head_count
):
    tower_config = {"num_attention_heads": head_count}
    directory = copy_network(name, tower_config | {"vision_config": tower_config})
    hashes = {EXTRACTORS[name](source).load_weights() for source in (directory, tiny_network(name))}
    assert len(hashes) == head_count


@pytest.mark.parametrize(
    ("projection_shape", "expected_message"),
    [
        ((1152, 3, 14, 14), r"hidden_size=1152 requires num_attention_heads in .*config\.json"),
        ((96, 3, 14, 14), "hidden_size=96 requires num_attention_heads"),
        ((64, 3, 16, 16), "only patch_size=14"),
    ],
)
def test_nonstandard_shape_without_config_raises(tmp_path, projection_shape, expected_message):
    name = "embeddings.patch_embeddings.projection"
    weight = np.zeros(projection_shape, np.float32)
    tensors = {f"{name}.weight": weight, f"{name}.bias": np.zeros(len(weight), np.float32)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(HolisticError, match=expected_message):
        Dinov2(str(tmp_path)).load_weights()


def test_vision_only_siglip_config_has_top_level_keys(copy_network):
    config = {"model_type": "siglip_vision_model", "num_attention_heads": 4}
    tower = EXTRACTORS["siglip"](copy_network("siglip", config)).tower
    assert tower.transformer.config.head_width == 16

"""Random checkpoints with one block and one head, and the published tensor names."""

import json
import string
import zlib

import numpy as np
from safetensors.numpy import save_file

WIDTH, MAX_TOKENS = 64, 16


def build_layer_shapes(prefix, dense=(), norms=()):
    shapes = {f"{prefix}{name}.weight": (WIDTH, WIDTH) for name in dense}
    shapes |= {f"{prefix}{name}.weight": (WIDTH,) for name in norms}
    return shapes | {f"{prefix}{name}.bias": (WIDTH,) for name in (*dense, *norms)}


def build_dinov2_shapes():
    prefix, projection = "encoder.layer.0.", "embeddings.patch_embeddings.projection"
    attention = [f"attention.attention.{part}" for part in ("query", "key", "value")]
    return {
        **build_layer_shapes(
            prefix, [*attention, "attention.output.dense", "mlp.fc1", "mlp.fc2"], ["norm1", "norm2"]
        ),
        **build_layer_shapes("", [projection], ["layernorm"]),
        **{f"{prefix}layer_scale{index}.lambda1": (WIDTH,) for index in (1, 2)},
        f"{projection}.weight": (WIDTH, 3, 14, 14),
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 26, WIDTH),
    }


def build_siglip_shapes():
    dense = [f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")] + ["mlp.fc1", "mlp.fc2"]
    block = dense, ["layer_norm1", "layer_norm2"]
    return {
        **build_layer_shapes("vision_model.encoder.layers.0.", *block),
        **build_layer_shapes("vision_model.", ["embeddings.patch_embedding"], ["post_layernorm"]),
        **build_layer_shapes(
            "vision_model.head.", ["attention.out_proj", "mlp.fc1", "mlp.fc2"], ["layernorm"]
        ),
        **build_layer_shapes("text_model.encoder.layers.0.", *block),
        **build_layer_shapes("text_model.", ["head"], ["final_layer_norm"]),
        "vision_model.embeddings.patch_embedding.weight": (WIDTH, 3, 8, 8),
        "vision_model.embeddings.position_embedding.weight": (64, WIDTH),
        "vision_model.head.probe": (1, 1, WIDTH),
        "vision_model.head.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        "vision_model.head.attention.in_proj_bias": (3 * WIDTH,),
        "text_model.embeddings.token_embedding.weight": (64, WIDTH),
        "text_model.embeddings.position_embedding.weight": (MAX_TOKENS, WIDTH),
        "logit_scale": (1,),
        "logit_bias": (1,),
    }


def build_tokenizer_config():
    """Return a tokenizer configuration that encodes each word as its first letter."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", *string.ascii_lowercase])}
    padding = {"strategy": {"Fixed": MAX_TOKENS}, "direction": "Right", "pad_to_multiple_of": None}
    return {
        "version": "1.0",
        "padding": padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"},
        "added_tokens": [],
        "normalizer": {"type": "Replace", "pattern": {"Regex": r"\B\w"}, "content": ""},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<pad>"},
    }


def write_network(directory):
    """Write a SigLIP if `directory.name` is "siglip", else a DINOv2. The name seeds the weights."""
    rng = np.random.default_rng(zlib.crc32(directory.name.encode()))
    tensors = {}
    for name, shape in (
        build_siglip_shapes() if directory.name == "siglip" else build_dinov2_shapes()
    ).items():
        is_gain = len(shape) == 1 and "bias" not in name
        tensors[name] = (is_gain + rng.normal(size=shape) / 8).astype(np.float32)
    directory.mkdir(parents=True)
    save_file(tensors, directory / "model.safetensors")
    (directory / "tokenizer.json").write_text(json.dumps(build_tokenizer_config()))

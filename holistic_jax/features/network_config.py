"""Reads the `config.json` beside a checkpoint, and validates it against the tensors."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from holistic_jax.errors import HolisticError
from holistic_jax.features.transformer import LayerConfig

CONFIG_FILE = "config.json"
DEFAULT_HEAD_COUNT = 12  # `transformers` may omit this value when it writes the file
MAX_STANDARD_WIDTH = 1024  # ViT-L; wider published SigLIPs have heads of 72 or 96 channels


class TowerConfig(msgspec.Struct, frozen=True):
    """The keys that determine a transformer's output. The GELU variants differ by under 0.0005."""

    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    num_attention_heads: Annotated[int, msgspec.Meta(ge=1)] | None = None
    layer_norm_eps: Annotated[float, msgspec.Meta(gt=0)] = 1e-6
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"


class NetworkConfig(TowerConfig, frozen=True):
    """DINOv2 has its keys at the top level, and SigLIP has a section for each tower."""

    model_type: str | None = None
    vision_config: TowerConfig = TowerConfig()
    text_config: TowerConfig = TowerConfig()


def read_layer_config(
    path: Path, model_type: str, section: str | None, width: int, layer_count: int
) -> LayerConfig:
    """Return the hyperparameters of a tower with `layer_count` layers of `width` channels.

    Without sizes in `path`, or without the file, a standard ViT has heads of 64 channels.
    """
    try:
        config = msgspec.json.decode(path.read_text("utf-8-sig"), type=NetworkConfig)
    except FileNotFoundError:
        config = NetworkConfig()
    except (OSError, ValueError) as error:
        raise HolisticError(f"{path} is invalid or unsupported: {error}") from error
    if config.model_type == f"{model_type}_vision_model":  # one tower, with top-level keys
        section = None
    elif config.model_type not in (None, model_type):
        raise HolisticError(
            f"{path}: model_type={config.model_type!r:.50} is unsupported; expected {model_type!r}"
        )
    tower: TowerConfig = getattr(config, section) if section else config
    for key, actual in (("hidden_size", width), ("num_hidden_layers", layer_count)):
        if (value := getattr(tower, key)) not in (None, actual):
            raise HolisticError(f"{path} has {key}={value}, but the weights have {key}={actual}")
    if tower.num_attention_heads or tower.hidden_size:
        head_count = tower.num_attention_heads or DEFAULT_HEAD_COUNT
        if width % head_count:
            raise HolisticError(
                f"{path}: num_attention_heads={head_count} does not divide hidden_size={width}"
            )
        return LayerConfig(width // head_count, tower.layer_norm_eps)
    if width > MAX_STANDARD_WIDTH or width % LayerConfig.head_width:
        raise HolisticError(
            f"a network with hidden_size={width} requires num_attention_heads in {path}; "
            "download that file from the same repository as the weights"
        )
    return LayerConfig(epsilon=tower.layer_norm_eps)

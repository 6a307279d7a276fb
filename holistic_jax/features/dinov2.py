"""DINOv2-small (Oquab et al., 2023) in JAX, run from the published safetensors weights.

Shapes: B images, T tokens, D channels.
"""

import hashlib
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from holistic_jax.features import checkpoints, transformer
from holistic_jax.features.network_config import read_layer_config
from holistic_jax.features.patches import DescriptorGroup, FeatureExtractor, Patches, SquareSize
from holistic_jax.features.transformer import Block, Dense, Resolution, Transformer

CHECKPOINT = checkpoints.PretrainedCheckpoint(
    "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", "dinov2", "88 MB"
)
PATCH_SIZE = 14  # in pixels
DEFAULT_GRID_SIZE = 16  # patches along each side at resolution=1

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class Dinov2(FeatureExtractor, frozen=True, tag="dinov2"):
    """Describes each patch by its token, concatenated with the class token."""

    weights: str = CHECKPOINT.name
    resolution: Resolution = 1.0
    bfloat16: bool = False

    is_expensive = True

    @property
    def grid_size(self) -> int:
        """The number of patches along each side."""
        return round(self.resolution * DEFAULT_GRID_SIZE)

    @property
    def network(self) -> Dinov2Network:
        """The network, loaded on first use."""
        return load_network(self.weights, self.grid_size, self.bfloat16)[0]

    @property
    def group_widths(self) -> dict[DescriptorGroup, int]:
        """The widths of the patch token and the class token."""
        width = self.network.class_token.size
        return {DescriptorGroup.SHAPE: width, DescriptorGroup.WHOLE: width}

    @property
    def working_size(self) -> SquareSize:
        """The network's input size."""
        return SquareSize(self.grid_size * PATCH_SIZE)

    def extract_batch(self, pixels: UInt8[Array, "B S S 3"]) -> Patches:
        """Return the patches of a batch. JAX can trace this method."""
        tokens = compute_tokens(self.network, pixels)
        return transformer.build_grid_patches(_append_class_token(tokens))

    def load_weights(self, allow_download: bool = True) -> str:
        """Load the network, and return its hash."""
        CHECKPOINT.locate_file(self.weights, allow_download)
        return load_network(self.weights, self.grid_size, self.bfloat16)[1]


@jax.jit
def _append_class_token(tokens: Float[Array, "B T D"]) -> Float[Array, "B T-1 2*D"]:
    return jnp.concatenate(jnp.broadcast_arrays(tokens[:, 1:], tokens[:, :1]), 2)


class Dinov2Network(NamedTuple):
    """DINOv2's parameters, for one grid size."""

    patch_embedding: Dense
    class_token: Float[Array, "1 D"]
    transformer: Transformer


@jax.jit
def compute_tokens(
    network: Dinov2Network, pixels: UInt8[Array | np.ndarray, "B S S 3"]
) -> Float[Array, "B T D"]:
    """Return the last layer's tokens: the class token, then the patches in row-major order."""
    mean, std = (jnp.array([[values]], jnp.float32) for values in (_IMAGENET_MEAN, _IMAGENET_STD))

    def encode_image(pixels: UInt8[Array, "S S 3"]) -> Float[Array, "T D"]:
        image = (pixels.astype(jnp.float32) / 255 - mean) / std
        tokens = transformer.embed_patches(network.patch_embedding, image)
        return network.transformer(jnp.concatenate([network.class_token, tokens]))

    return jax.vmap(encode_image)(jnp.asarray(pixels))


@cache
def load_network(
    source: str = CHECKPOINT.name, grid_size: int = DEFAULT_GRID_SIZE, bfloat16: bool = False
) -> tuple[Dinov2Network, str]:
    """Return the network and the hash of its file. `source` is a hub repository or a local path."""
    with CHECKPOINT.open_reader(source, bfloat16) as reader:
        network = _read_network(reader, grid_size)
        if unexpected_names := reader.unread_names - {"embeddings.mask_token"}:
            raise ValueError(f"unexpected tensor {min(unexpected_names)}")
    with CHECKPOINT.locate_file(source).open("rb") as file:
        file_hash = hashlib.file_digest(file, "sha256").hexdigest()
    return network, checkpoints.compute_network_hash(file_hash, network.transformer.config)


def _read_network(reader: checkpoints.CheckpointReader, grid_size: int) -> Dinov2Network:
    def read_block(prefix: str) -> Block:
        projections = [f"{prefix}.attention.attention.{name}" for name in ("query", "key", "value")]
        attention_scale, mlp_scale = (f"{prefix}.layer_scale{index}.lambda1" for index in (1, 2))
        query_key_value = reader.read_dense(*projections, norm=f"{prefix}.norm1")
        output = reader.read_dense(f"{prefix}.attention.output.dense", scale=attention_scale)
        mlp = reader.read_mlp(prefix, "norm2", config, mlp_scale)
        return Block(query_key_value, output, mlp, config)

    patch_embedding = reader.read_dense("embeddings.patch_embeddings.projection")
    if len(patch_embedding.kernel) != 3 * PATCH_SIZE**2:
        raise ValueError(f"only patch_size={PATCH_SIZE} with num_channels=3 is supported")
    prefixes, width = reader.list_layer_prefixes("encoder.layer"), len(patch_embedding.bias)
    config = read_layer_config(reader.config_path, "dinov2", None, width, len(prefixes))
    positions = reader.read_tensor("embeddings.position_embeddings")[0]  # the class token's first
    patch_positions = checkpoints.interpolate_position_embeddings(positions[1:], grid_size)
    positions = np.concatenate([positions[:1], patch_positions])
    encoder = reader.read_transformer(positions, map(read_block, prefixes), "layernorm", config)
    class_token = checkpoints.to_device(reader.read_tensor("embeddings.cls_token")[0])
    return Dinov2Network(patch_embedding, class_token, encoder)

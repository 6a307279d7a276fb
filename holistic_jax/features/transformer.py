"""The transformer of every pretrained network: DINOv2, and SigLIP's two towers.

Sizes come from the weights and `LayerConfig`. A layer multiplies in the precision of its kernel.
Shapes: B images, T tokens, Q queries, D channels, in H heads of d.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from holistic_jax.features.patches import Patches
from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.precision import fast_matmul

Resolution = Annotated[float, Meta(ge=0.25, le=2)]  # input size relative to the default


@jax.tree_util.register_static
@dataclass(frozen=True)
class LayerConfig:
    """Hyperparameters that tensor shapes do not determine. The pinned networks use the defaults."""

    head_width: int = 64
    epsilon: float = 1e-6  # of the layer norms


class Dense(NamedTuple):
    """An affine layer."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        """Return x @ kernel + bias."""
        multiply = matmul if self.kernel.dtype == np.float32 else fast_matmul
        return multiply(x, self.kernel) + self.bias[None]


class MlpBlock(NamedTuple):
    """A pre-norm residual MLP. The norm's gain and bias are folded into `expand`."""

    expand: Dense
    contract: Dense
    config: LayerConfig

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        """Return x plus the MLP's output."""
        return x + self.contract(apply_gelu(self.expand(apply_layer_norm(x, self.config))))


class Block(NamedTuple):
    """A pre-norm block; its norms' gains and any layer scales are folded into the kernels."""

    query_key_value: Dense
    attention_output: Dense
    mlp: MlpBlock
    config: LayerConfig

    @jax.jit  # so that it is traced once for all blocks
    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        """Apply self-attention and then the MLP, each with a residual connection."""
        projected = split_heads(self.query_key_value(apply_layer_norm(x, self.config)), self.config)
        return self.mlp(x + self.attention_output(apply_attention(*jnp.split(projected, 3))))


class Transformer(NamedTuple):
    """Position embeddings, a stack of blocks and a final layer norm."""

    positions: Float[Array, "T D"]
    blocks: tuple[Block, ...]
    final_gain: Float[Array, " D"]
    final_bias: Float[Array, " D"]
    config: LayerConfig

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        """Encode one sequence of token embeddings."""
        x += self.positions
        for block in self.blocks:  # unrolled: a scan would copy each block's weights
            x = block(x)
        return apply_layer_norm(x, self.config) * self.final_gain[None] + self.final_bias[None]


def split_heads(x: Float[Array, "T D"], config: LayerConfig) -> Float[Array, "H T d"]:
    """Split the channels of `x` into heads, along a new first axis."""
    return x.reshape(len(x), -1, config.head_width).swapaxes(0, 1)


def apply_attention(
    query: Float[Array, "H Q d"], key: Float[Array, "H T d"], value: Float[Array, "H T d"]
) -> Float[Array, "Q D"]:
    """Return softmax(q kᵀ / √d) v, with the heads concatenated. Dividing last saves a pass."""
    logits = jnp.einsum("hqd,htd->hqt", query * key.shape[-1] ** -0.5, key, precision="highest")
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    output = matmul(weights, value) / weights.sum(-1, keepdims=True)
    return output.swapaxes(0, 1).reshape(query.shape[1], -1)


def apply_gelu(x: Array) -> Array:
    """Compute GELU by erf, twice as fast as `jax.nn.gelu`. SigLIP's tanh form is within 0.0005."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


def apply_layer_norm(x: Float[Array, "T D"], config: LayerConfig) -> Float[Array, "T D"]:
    """Standardise each token, without a gain or a bias."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + config.epsilon)


def embed_patches(embedding: Dense, image: Float[Array, "S S 3"]) -> Float[Array, "T D"]:
    """Return one token for each square patch, in row-major order."""
    patch_size = math.isqrt(len(embedding.kernel) // 3)
    grid_size = len(image) // patch_size
    patches = image.reshape(grid_size, patch_size, grid_size, -1).swapaxes(1, 2)
    return embedding(patches.reshape(grid_size**2, -1))


def build_grid_patches(descriptors: Float[Array, "B T D"]) -> Patches:
    """Return `Patches` for descriptors that lie on a square grid in row-major order."""
    grid_size = math.isqrt(descriptors.shape[1])
    centres = (np.indices((grid_size, grid_size), np.float32).reshape(2, -1).T + 0.5) / grid_size
    positions = np.tile(centres, (len(descriptors), 1, 1))
    return Patches(descriptors, positions, np.ones(positions.shape[:2], bool))

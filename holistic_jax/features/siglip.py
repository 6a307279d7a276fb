"""SigLIP 2 (Tschannen et al., 2025) in JAX: a joint embedding of images and text.

Shapes: B images or texts, T tokens, D channels.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import batched, chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
lazy import tokenizers

from holistic_jax.errors import HolisticError
from holistic_jax.features import checkpoints, transformer
from holistic_jax.features.network_config import read_layer_config
from holistic_jax.features.patches import DescriptorGroup, FeatureExtractor, Patches, SquareSize
from holistic_jax.features.transformer import Block, Dense, MlpBlock, Resolution, Transformer
from holistic_jax.images.reading import Interpolation
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.progress import track_progress

TOKENIZER_FILE = "tokenizer.json"
CHECKPOINT = checkpoints.PretrainedCheckpoint(
    "google/siglip2-base-patch16-224",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    extra="siglip",
    download_size="1.5 GB",
    files=(checkpoints.WEIGHTS_FILE, TOKENIZER_FILE),
    required_modules=("tokenizers",),
)
TEXT_BATCH_SIZE = 3  # a single text is too short to amortise a pass over the weights


class Siglip(FeatureExtractor, frozen=True, tag="siglip"):
    """Describes each patch by a vector in the text embedding space."""

    weights: str = CHECKPOINT.name
    resolution: Resolution = 1.0
    interpolation: Interpolation = "area"

    is_expensive = has_text_encoder = True

    @property
    def tower(self) -> VisionTower:
        """The vision tower, loaded on first use."""
        return load_vision_tower(self.weights, self.resolution)[0]

    @property
    def group_widths(self) -> dict[DescriptorGroup, int]:
        """The embedding's width, as one group."""
        return {DescriptorGroup.SHAPE: self.tower.probe.size}

    @property
    def working_size(self) -> SquareSize:
        """The vision tower's input size."""
        tower = self.tower
        pixel_count = len(tower.transformer.positions) * len(tower.patch_embedding.kernel) // 3
        return SquareSize(math.isqrt(pixel_count), self.interpolation)

    def extract_batch(self, pixels: UInt8[Array, "B S S 3"]) -> Patches:
        """Return the patches of a batch. JAX can trace this method."""
        return transformer.build_grid_patches(compute_patch_embeddings(self.tower, pixels))

    def load_weights(self, allow_download: bool = True) -> str:
        """Load the vision tower, and return its hash."""
        CHECKPOINT.locate_file(self.weights, allow_download)
        return load_vision_tower(self.weights, self.resolution)[1]

    def check_text_encoder(self) -> None:
        """Raise `HolisticError` if `tokenizers` is not installed."""
        CHECKPOINT.require_module("tokenizers", "encoding text")

    def hash_text_encoder(self) -> str:
        """Hash the text tower's output layer and position embeddings, and the logit scale."""
        with CHECKPOINT.open_reader(self.weights, bfloat16=False) as reader:
            for name in "head.weight", "embeddings.position_embedding.weight":
                reader.read_tensor(f"text_model.{name}")
            reader.read_tensor("logit_scale")
            return str(reader.digest.hexdigest())

    def embed_text(self, texts: Sequence[str]) -> Float[np.ndarray, "texts D"]:
        """Return unit embeddings times the logit scale. The text tower is loaded on each call."""
        self.check_text_encoder()
        batches = batched(_tokenise_texts(self.weights, texts), TEXT_BATCH_SIZE)
        with CHECKPOINT.open_reader(self.weights, bfloat16=True) as reader:
            encoder = _read_transformer(reader, "text_model", "final_layer_norm")
            head = reader.read_dense("text_model.head")
            table = reader.file.get_slice("text_model.embeddings.token_embedding.weight")

            def embed_batch(batch: tuple[list[int], ...]) -> np.ndarray:
                padded = (batch * TEXT_BATCH_SIZE)[:TEXT_BATCH_SIZE]
                x = np.array([[table[token_id] for token_id in ids] for ids in padded], np.float32)
                return np.asarray(_encode_texts(encoder, head, x))[: len(batch)]

            rows = chain.from_iterable(map_in_threads(embed_batch, batches))
            embeddings = list(track_progress(rows, "Encoding text", len(texts)))
            return np.asarray(np.exp(reader.read_tensor("logit_scale")) * embeddings)


class VisionTower(NamedTuple):
    """The image encoder and its attention-pooling head."""

    patch_embedding: Dense
    transformer: Transformer
    probe: Float[Array, "1 D"]  # the query that pools the patches
    key_value: Dense
    pooled_output: Dense
    mlp: MlpBlock


@jax.jit
def compute_patch_embeddings(
    tower: VisionTower, pixels: UInt8[Array | np.ndarray, "B S S 3"]
) -> Float[Array, "B T D"]:
    """Return patch embeddings in row-major order, whose mean is the image's unit embedding.

    A patch's offset from the mean is that of its projected attention value (Zhou et al., 2022).
    """
    split_heads = partial(transformer.split_heads, config=tower.transformer.config)

    def encode_image(pixels: UInt8[Array, "S S 3"]) -> Float[Array, "T D"]:
        x = transformer.embed_patches(tower.patch_embedding, pixels.astype(jnp.float32) / 127.5 - 1)
        key, value = jnp.split(tower.key_value(tower.transformer(x)), 2, axis=1)
        pooled = transformer.apply_attention(*map(split_heads, (tower.probe, key, value)))
        embedding, outputs = tower.mlp(tower.pooled_output(pooled)), tower.pooled_output(value)
        return jnp.divide(embedding + outputs - outputs.mean(0)[None], jnp.linalg.norm(embedding))

    return jax.vmap(encode_image)(jnp.asarray(pixels))


@cache
def load_vision_tower(source: str, resolution: float) -> tuple[VisionTower, str]:
    """Return the tower and its tensors' hash. `source` is a hub repository or a local path."""
    with CHECKPOINT.open_reader(source, bfloat16=True) as reader:
        patch_embedding = reader.read_dense("vision_model.embeddings.patch_embedding")
        head = "vision_model.head"
        kernel = reader.read_tensor(f"{head}.attention.in_proj_weight").T
        bias, width = reader.read_tensor(f"{head}.attention.in_proj_bias"), len(kernel)
        encoder = _read_transformer(reader, "vision_model", "post_layernorm")
        grid_size = round(resolution * math.sqrt(len(encoder.positions)))
        positions = np.asarray(encoder.positions)
        positions = checkpoints.interpolate_position_embeddings(positions, grid_size)
        probe = reader.read_tensor(f"{head}.probe")[0] @ kernel[:, :width] + bias[:width]
        tower = VisionTower(
            patch_embedding,
            encoder._replace(positions=checkpoints.to_device(positions)),
            checkpoints.to_device(probe),
            reader.build_dense(kernel[:, width:], bias[width:]),
            reader.read_dense(f"{head}.attention.out_proj"),
            reader.read_mlp(head, "layernorm", encoder.config),
        )
        return tower, checkpoints.compute_network_hash(reader.digest.hexdigest(), encoder.config)


@jax.jit
def _encode_texts(encoder: Transformer, head: Dense, x: Float[Array, "B T D"]) -> Array:
    """Return the unit embedding, of shape (B, D), of each sequence of token embeddings."""
    embeddings = head(jax.vmap(encoder.__call__)(x)[:, -1])
    return jnp.divide(embeddings, jnp.linalg.norm(embeddings, axis=1, keepdims=True))


def _tokenise_texts(source: str, texts: Sequence[str]) -> list[list[int]]:
    """Return the padded token IDs of `texts`, which are lower-cased as in SigLIP's training."""
    path = CHECKPOINT.locate_file(source, file=TOKENIZER_FILE)
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(path)).compile()
    except Exception as error:  # `tokenizers` has no narrower exception type
        raise CHECKPOINT.build_error(f"{path} is missing or damaged") from error
    max_length = len(tokenizer.encode("").ids)
    # Drop the surrogate escapes that a directory name can contain.
    valid_texts = (text.lower().encode(errors="ignore").decode() for text in texts)
    token_ids = [list(tokenizer.encode(text).ids) for text in valid_texts]
    for text, ids in zip(texts, token_ids, strict=True):
        if len(ids) > max_length:
            raise HolisticError(f"{text!r:.50}… is too long: SigLIP's limit is {max_length} tokens")
    return token_ids


def _read_transformer(reader: checkpoints.CheckpointReader, tower: str, norm: str) -> Transformer:
    """Read `tower` ("vision_model" or "text_model"), whose final layer norm is named `norm`."""

    def read_block(prefix: str) -> Block:
        projections = [f"{prefix}.self_attn.{name}_proj" for name in "qkv"]
        query_key_value = reader.read_dense(*projections, norm=f"{prefix}.layer_norm1")
        output = reader.read_dense(f"{prefix}.self_attn.out_proj")
        mlp = reader.read_mlp(prefix, "layer_norm2", config)
        return Block(query_key_value, output, mlp, config)

    positions = reader.read_tensor(f"{tower}.embeddings.position_embedding.weight")
    prefixes = reader.list_layer_prefixes(f"{tower}.encoder.layers")
    section, width = tower.replace("model", "config"), positions.shape[1]
    config = read_layer_config(reader.config_path, "siglip", section, width, len(prefixes))
    return reader.read_transformer(positions, map(read_block, prefixes), f"{tower}.{norm}", config)

"""A stub of SigLIP, and images whose embeddings are clustered around the texts of given names.

Every text has an independent random embedding, so "beagle" and "dog" are orthogonal on average.
"""

import zlib

import jax.numpy as jnp
import numpy as np

from holistic_jax.features.patches import DescriptorGroup, Patches, SquareSize
from holistic_jax.features.siglip import Siglip

SIZE, WIDTH = 32, 64  # the red channel of an image's first two rows holds its embedding
# As with the pinned weights, a matching text has a logit near 16, and others 0 ± 2.5.
LOGIT_SCALE, LOGIT_BIAS, NOISE_NORM = 20, -16.8, 0.7


def embed_text(text):
    name = text.removeprefix("this is ").removeprefix("a photo of ").removeprefix("a ").rstrip(".")
    vector = np.random.default_rng(zlib.crc32(ascii(name).encode())).normal(size=WIDTH)
    return np.float32(vector / np.linalg.norm(vector))


def generate_images(sizes, seed=0):
    """Return images and their names, from a map of names to image counts."""
    rng, names = np.random.default_rng(seed), np.repeat(list(sizes), list(sizes.values()))
    images = rng.integers(0, 256, (len(names), SIZE, SIZE, 3), np.uint8)
    noise = rng.normal(0, NOISE_NORM / WIDTH**0.5, (len(names), WIDTH))
    vectors = np.array([*map(embed_text, names.tolist())]) + noise
    images[:, :2, :, 0] = np.rint(128 + 127 * vectors.clip(-1, 1)).reshape(-1, 2, SIZE)
    return list(images), names


def extract_batch(self, pixels):
    x = pixels[:, :2, :, 0].reshape(-1, 1, WIDTH).astype(np.float32) - 128
    x /= jnp.linalg.norm(x, axis=-1, keepdims=True)
    return Patches(x, x[..., :2] * 0, np.ones((len(x), 1), bool))


def patch_siglip(monkeypatch):
    """Replace both towers, so that the recipe siglip needs no weights."""
    attributes = {
        "is_expensive": False,
        "group_widths": {DescriptorGroup.SHAPE: WIDTH},
        "working_size": SquareSize(SIZE),
        "extract_batch": extract_batch,
        "load_weights": lambda self, allow_download=True: "stub",
        "hash_text_encoder": lambda self: "stub",
        "read_logit_bias": lambda self: LOGIT_BIAS,
        "embed_text": lambda self, texts: LOGIT_SCALE * np.array([*map(embed_text, texts)]),
    }
    for name, value in attributes.items():
        monkeypatch.setattr(Siglip, name, value)

"""Small synthetic scenes for the demo, whose classes differ only in texture co-occurrence.

Every texture occurs in several classes, but each pair of textures in only one. A single patch is
therefore ambiguous, and its context is discriminative.
"""

from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from holistic_jax.data.textures import TEXTURES, Shade, Size, generate_noise
from holistic_jax.errors import HolisticError
from holistic_jax.images.reading import MIN_SIDE, Pixels
from holistic_jax.storage.inputs import FilePath

# The (background, foreground) pairings of each class, under a strip of sky.
SCENES = {
    "city": [("windows", "waves"), ("windows", "cobbles"), ("bricks", "fence")],
    "coast": [("rock", "waves"), ("waves", "cobbles"), ("grass", "cobbles")],
    "farm": [("grass", "fence"), ("bricks", "cobbles")],
    "lake": [("foliage", "waves"), ("waves", "grass"), ("waves", "fence")],
    "mountain": [("rock", "grass"), ("rock", "foliage"), ("rock", "cobbles")],
    "park": [("windows", "grass"), ("foliage", "cobbles"), ("foliage", "fence")],
}
_GROUND_TEXTURES = [name for name in TEXTURES if name != "sky"]
_CLUTTER_PROBABILITY = 0.5


def synthetic_scenes(
    per_class: int = 40, seed: int = 0, size: Size = (128, 160)
) -> tuple[list[Pixels], list[str]]:
    """Generate labelled synthetic scenes in six classes.

    Parameters
    ----------
    per_class : int, default=40
        Number of images per class.
    seed : int, default=0
        Non-negative random seed. An image does not depend on `per_class`.
    size : tuple of int, default=(128, 160)
        Image height and width in pixels.

    Returns
    -------
    images : list of ndarray of shape (height, width, 3)
        `6 * per_class` RGB images of dtype uint8, ordered by class.
    labels : list of str
        The class name of each image.
    """
    if per_class < 1 or seed < 0 or min(size) < MIN_SIDE:
        expected = f"per_class ≥ 1, seed ≥ 0 and sides ≥ {MIN_SIDE}"
        raise HolisticError(f"synthetic scenes need {expected}, not {per_class}, {seed} and {size}")
    images = []
    for class_index, pairings in enumerate(SCENES.values()):
        for index in range(per_class):
            rng = np.random.default_rng([seed, class_index, index])
            images.append(_draw_scene(rng, size, *pairings[index % len(pairings)]))
    return images, [name for name in SCENES for _ in range(per_class)]


def write_scenes(folder: FilePath, per_class: int = 40, seed: int = 0) -> None:
    """Write the images of `synthetic_scenes` as PNG files, in one directory per class.

    Parameters
    ----------
    folder : str or path-like
        Output directory, created if necessary. Files with the same names are overwritten.
    per_class : int, default=40
        Number of images per class.
    seed : int, default=0
        Non-negative random seed.
    """
    images, labels = synthetic_scenes(per_class, seed)
    for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        path = Path(folder, label, f"{label}_{index % per_class:03}.png")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, compress_level=1)
        except OSError as error:
            raise HolisticError(f"{path} cannot be written ({error.strerror})") from None


def _draw_scene(rng: Generator, size: Size, background: str, foreground: str) -> Pixels:
    height, width = size
    horizon = rng.uniform(0.14, 0.28)
    boundary = horizon + (1 - horizon) * rng.uniform(0.3, 0.7)
    canvas = np.zeros((height, width, 3), np.float32)
    _paint_texture(rng, canvas, "sky", -1)
    _paint_texture(rng, canvas, background, horizon, outline_scale=1)
    _paint_texture(rng, canvas, foreground, boundary)
    if rng.random() < _CLUTTER_PROBABILITY:
        # A third texture, rising from one of the lower corners.
        clutter = str(rng.choice(_GROUND_TEXTURES))
        from_corner = np.linspace(0, 1, width)[:: rng.choice([-1, 1])] / rng.uniform(0.3, 0.6)
        top = rng.uniform(0.55, 0.8) + 0.45 * from_corner**3
        _paint_texture(rng, canvas, clutter, top)
    illumination = rng.uniform(0.88, 1.08) + rng.uniform(-0.06, 0.08) * np.array([1, 0, -1])
    image = cv2.GaussianBlur(canvas, (3, 3), 0.6) * illumination
    return np.asarray(np.clip(image + 2 * rng.standard_normal((*size, 1)), 0, 255), np.uint8)


def _paint_texture(
    rng: Generator, canvas: np.ndarray, name: str, top: float | Shade, outline_scale: float = 0.5
) -> None:
    """Paint a texture from `top`, a fraction of the height, to the bottom of `canvas`."""
    texture, (height, width, _) = TEXTURES[name], canvas.shape
    edge = top + outline_scale * _generate_outline(rng, width, texture.outline)
    region = np.arange(height)[:, None] / height > edge
    shade = np.clip(texture.draw(rng, (height, width)), 0, 1)
    tint = rng.uniform(0.93, 1.07, 3)
    palette = (np.linspace(texture.dark, texture.light, 256) * tint).astype(np.float32)
    np.copyto(canvas, palette.take((255 * shade).astype(int), axis=0), where=region[:, :, None])


def _generate_outline(rng: Generator, width: int, outline: str) -> Shade:
    """Return the offset of a texture's upper edge per column, as a fraction of the height."""
    columns = np.arange(width)
    match outline:
        case "peaks":
            ridge = np.cumsum(rng.uniform(0.3, 1, 8) * np.resize([1, -1], 8))
            profile = np.interp(columns, np.linspace(-20, width + 20, 8), ridge - ridge.mean())
            return np.asarray(0.16 * profile)
        case "bushy":
            return np.asarray(0.04 - 0.08 * np.abs(generate_noise(rng, (1, width), 1, 14)[0]))
        case "roofs":
            return np.asarray(rng.uniform(-0.09, 0.09, width)[columns // rng.integers(22, 40)])
        case _:
            return np.zeros(width)

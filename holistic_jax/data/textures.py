"""Procedural textures for the synthetic scenes, all distinguishable in greyscale."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Size = tuple[int, int]
Shade = NDArray[np.floating]  # [H, W], from 0 (the dark colour) to 1 (the light one)
Colour = tuple[int, int, int]


class Texture(NamedTuple):
    """A shade generator, the colours at shades 0 and 1, and the shape of the upper edge."""

    draw: Callable[[Generator, Size], Shade]
    dark: Colour
    light: Colour
    outline: str  # "level", "bushy", "peaks" or "roofs"


def generate_noise(rng: Generator, size: Size, cell_height: float, cell_width: float) -> Shade:
    """Return smooth noise of about unit variance, with features the size of a cell."""
    height, width = size
    coarse_shape = int(height / cell_height) + 2, int(width / cell_width) + 2
    coarse = rng.standard_normal(coarse_shape, np.float32)
    return np.asarray(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC))


def _sample_grid(rng: Generator, size: Size) -> tuple[Shade, Shade]:
    """Return row and column coordinates at a random scale and offset."""
    rows, columns = np.indices(size, dtype=np.float32) * rng.uniform(0.85, 1.15)
    return rows + rng.uniform(0, 50), columns + rng.uniform(0, 50)


def _sample_cell_values(rng: Generator, rows: Shade, columns: Shade) -> Shade:
    """Return one uniform random value in [0, 1) per unit cell."""
    values = rng.random((64, 64), np.float32)
    return np.asarray(values[rows.astype(int) % 64, columns.astype(int) % 64])


def _draw_sky(rng: Generator, size: Size) -> Shade:
    haze = np.linspace(0, 1.2, size[0], dtype=np.float32)[:, None]
    clouds = generate_noise(rng, size, 16, 44) + 0.35 * generate_noise(rng, size, 6, 12)
    return np.asarray(haze + 0.7 * np.clip(clouds - 0.2, 0, 1))


def _draw_waves(rng: Generator, size: Size) -> Shade:
    ripples = generate_noise(rng, size, 2.2, 16)
    return np.asarray(0.35 + 0.16 * ripples + 0.5 * np.clip(ripples - 1, 0, 1))


def _draw_foliage(rng: Generator, size: Size) -> Shade:
    clumps, leaves = generate_noise(rng, size, 9, 9), generate_noise(rng, size, 2.5, 2.5)
    return np.asarray(0.45 + 0.2 * clumps + 0.2 * leaves)


def _draw_grass(rng: Generator, size: Size) -> Shade:
    blades, patches = generate_noise(rng, size, 7, 1.5), generate_noise(rng, size, 14, 40)
    return np.asarray(0.55 + 0.2 * blades + 0.1 * patches)


def _draw_rock(rng: Generator, size: Size) -> Shade:
    rows, columns = _sample_grid(rng, size)
    strata = (rows + 0.9 * columns) / 11 + 0.3 * generate_noise(rng, size, 14, 14)
    return np.asarray(0.25 + 0.5 * (strata % 1) + 0.13 * generate_noise(rng, size, 20, 20))


def _draw_cobbles(rng: Generator, size: Size) -> Shade:
    rows, columns = _sample_grid(rng, size)
    rows = rows / 8 + 0.12 * generate_noise(rng, size, 8, 8) + 1
    columns = columns / 10 + 0.5 * np.floor(rows)
    dome = np.sqrt(np.abs(np.sin(np.pi * rows) * np.sin(np.pi * columns)))
    return np.asarray(dome * (0.6 + 0.4 * _sample_cell_values(rng, rows, columns)))


def _draw_bricks(rng: Generator, size: Size) -> Shade:
    rows, columns = _sample_grid(rng, size)
    rows = rows / 6
    columns = columns / 13 + 0.5 * np.floor(rows)
    mortar = (rows % 1 < 0.2) | (columns % 1 < 0.1)
    return np.where(mortar, 0.85, 0.35 * _sample_cell_values(rng, rows, columns))


def _draw_windows(rng: Generator, size: Size) -> Shade:
    rows, columns = _sample_grid(rng, size)
    rows, columns = rows / 13, columns / 10
    pane = (rows % 1 < 0.58) & (columns % 1 < 0.55)
    wall = 0.7 + 0.3 * _sample_cell_values(rng, 0 * rows, columns / 3 + 0.07)
    return np.where(pane, 0.4 * _sample_cell_values(rng, rows, columns), wall)


def _draw_fence(rng: Generator, size: Size) -> Shade:
    rows, columns = _sample_grid(rng, size)
    columns = columns / 9
    plank = 0.6 + 0.3 * _sample_cell_values(rng, 0 * rows, columns)
    return np.where(columns % 1 < 0.22, 0.05, plank + 0.05 * generate_noise(rng, size, 24, 2))


TEXTURES = {
    "sky": Texture(_draw_sky, (96, 156, 222), (244, 246, 250), "level"),
    "waves": Texture(_draw_waves, (10, 66, 122), (170, 222, 238), "level"),
    "foliage": Texture(_draw_foliage, (14, 50, 30), (122, 176, 78), "bushy"),
    "grass": Texture(_draw_grass, (52, 104, 38), (198, 218, 104), "level"),
    "rock": Texture(_draw_rock, (66, 60, 70), (212, 198, 184), "peaks"),
    "cobbles": Texture(_draw_cobbles, (78, 68, 60), (226, 212, 188), "level"),
    "bricks": Texture(_draw_bricks, (146, 58, 42), (236, 210, 188), "roofs"),
    "windows": Texture(_draw_windows, (30, 48, 78), (232, 224, 208), "roofs"),
    "fence": Texture(_draw_fence, (66, 42, 26), (216, 170, 112), "level"),
}

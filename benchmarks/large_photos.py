"""`holistic classify` of a directory of large JPEGs, against only decoding them with OpenCV."""

# mypy: allow-untyped-calls

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from skimage import data

from benchmarks.datasets import write_jpeg
from benchmarks.table import Row, format_memory, format_speedup
from benchmarks.timing import create_temporary_directory, run_holistic, run_python
from holistic_jax.data.synthetic import write_scenes

IMAGES = 200
HEIGHT, WIDTH, TILE = 3000, 4000, 250
DECODE = "import sys, cv2\nfor path in sys.argv[1:]: assert cv2.imread(path) is not None"


def write_mosaics(directory: Path) -> list[Path]:
    """Tiled from real images at their own resolution: an enlarged one would decode too easily."""
    rng = np.random.default_rng(0)
    originals = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    paths = [directory / f"{number}.jpg" for number in range(IMAGES)]
    mosaic = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    for path in paths:
        for row, column in TILE * np.argwhere(np.ones((HEIGHT // TILE, WIDTH // TILE))):
            original = originals[rng.integers(len(originals))]
            top, left = rng.integers(np.subtract(original.shape[:2], TILE))
            tile = original[top : top + TILE, left : left + TILE]
            mosaic[row : row + TILE, column : column + TILE] = tile[:, :, ::-1]
        write_jpeg(path, mosaic)
    return paths


def measure_rows() -> Iterator[Row]:
    scenes = create_temporary_directory()
    directory = create_temporary_directory()
    cache = create_temporary_directory()
    model = create_temporary_directory() / "model.holistic"
    write_scenes(scenes)  # in colour, which costs a model more than Scene-15's grey
    run_holistic("fit", scenes, "-o", model)
    paths = write_mosaics(directory)
    megabytes = np.mean([path.stat().st_size for path in paths]) / 1e6
    peer = run_python("-c", DECODE, *paths)
    cold, warm = (run_holistic("classify", model, directory, cache=cache) for _ in range(2))
    description = f"`classify` of {IMAGES} files of {megabytes:.1f} MB, against `cv2.imread`"
    yield format_speedup(f"{description}: empty cache", cold.seconds, peer.seconds, "1×")
    yield format_speedup(f"{description}: warm cache", warm.seconds, peer.seconds, "1×")
    yield format_memory("Peak memory", cold.gib)

"""Finds the data sets, and makes directories of images from them."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from benchmarks.timing import create_temporary_directory
from holistic_jax.images.reading import read_image


class MissingDataError(Exception):
    """A data set is not on this machine."""


def get_data_path(name: str) -> Path:
    root = os.environ.get("HOLISTIC_DATA")
    if not root or not Path(root, name).exists():
        raise MissingDataError(f"set `HOLISTIC_DATA` to the directory that holds `{name}`")
    return Path(root, name).resolve()


def list_scene_paths() -> list[Path]:
    return sorted(get_data_path("scene15").glob("*/*.jpg"))


def write_augmented_scenes(count: int) -> Path:
    """Class directories of Scene-15 images, each cropped, mirrored and darkened at random."""
    rng = np.random.default_rng(0)
    directory = create_temporary_directory()
    originals = list_scene_paths()
    for number, index in enumerate(np.resize(rng.permutation(len(originals)), count)):
        top, bottom, left, right = rng.integers(1, 12, 4)
        cropped = read_image(originals[index])[top:-bottom, left:-right, 0]
        altered = cropped[:, :: rng.choice([-1, 1])] * rng.uniform(0.8, 1)
        path = directory / originals[index].parent.name / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        write_jpeg(path, altered.astype(np.uint8))
    return directory


def write_label_file(rows: Iterable[tuple[object, ...]], *columns: str) -> Path:
    """A CSV file of paths, labels and any further columns."""
    path = create_temporary_directory() / "labels.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label", *columns), *rows])
    return path


def write_jpeg(path: Path, pixels: np.ndarray) -> None:
    if not cv2.imwrite(str(path), pixels, [cv2.IMWRITE_JPEG_QUALITY, 92]):
        raise OSError(f"{path} cannot be written")

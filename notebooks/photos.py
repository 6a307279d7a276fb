"""The notebooks' photos: real ones if HOLISTIC_DATA is set, and else a few synthetic scenes."""

import os
import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from holistic_jax import collect_reports, load_dataset
from holistic_jax.data.synthetic import synthetic_scenes

Photos = tuple[list, np.ndarray]

DATA = os.environ.get("HOLISTIC_DATA")
SYNTHETIC_PER_CLASS, SYNTHETIC_SIZE = 12, (64, 64)

# Settings that shrink the recipes: to half a minute on real photos, and to seconds without them.
HCM = {"gaussians": 128, "max_patches": 30_000, "subsets": 200, "dirichlets": 12}
FAST, SIGLIP = {}, {}
STEPS = 1000 if DATA else 20  # of SVI, or draws of NUTS
if not DATA:
    HCM = {"size": 64, "gaussians": 16, "max_patches": 1000, "subsets": 40, "dirichlets": 3}
    FAST = {"size": 64, "gaussians": 8, "max_patches": 4000}

scratch = TemporaryDirectory()


def draw(collection: str, *sizes: int) -> list[Photos]:
    """Sets of paths and classes that share no photo, each with so many photos of every class."""
    sizes = sizes if DATA else (SYNTHETIC_PER_CLASS,) * len(sizes)
    directory = Path(DATA, collection) if DATA else write_synthetic_directory(sum(sizes))
    with collect_reports():  # quietly leaves out the duplicate files
        paths, labels = load_dataset(directory)
    classes = np.array([re.sub("^(MIT|CAL|PAR)", "", name).lower() for name in labels])
    rng = np.random.default_rng(0)
    members = [rng.permutation(np.flatnonzero(classes == name)) for name in np.unique(classes)]
    parts = zip(*(np.split(indices, np.cumsum(sizes))[:-1] for indices in members), strict=True)
    return [
        ([paths[index] for index in part], classes[part]) for part in map(np.concatenate, parts)
    ]


def write_synthetic_directory(per_class: int) -> Path:
    directory = Path(scratch.name, str(per_class))
    scenes, names = synthetic_scenes(per_class, size=SYNTHETIC_SIZE)
    for number, (pixels, name) in enumerate(zip(scenes, names, strict=True)):
        (directory / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name / f"{number}.png")
    return directory


def captioned(split: str, n_words: int) -> tuple[list, list[list[str]]]:
    """Corel5k's photos of a split that have any of its commonest words, with those words."""
    if not DATA:
        scenes, names = synthetic_scenes(SYNTHETIC_PER_CLASS, int(split == "test"), SYNTHETIC_SIZE)
        neighbour = dict(zip(names, np.roll(names, SYNTHETIC_PER_CLASS).tolist(), strict=True))
        return scenes, [[name, neighbour[name]] for name in names]
    with collect_reports():
        training = load_dataset(Path(DATA, "corel5k/captions.csv"), "train")[1]
        paths, captions = load_dataset(Path(DATA, "corel5k/captions.csv"), split)
    common = dict(Counter(word for caption in training for word in caption).most_common(n_words))
    captions = [[word for word in caption if word in common] for caption in captions]
    retained_indices = [index for index, caption in enumerate(captions) if caption]
    return [paths[index] for index in retained_indices], [
        captions[index] for index in retained_indices
    ]

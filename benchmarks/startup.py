"""Small jobs, in which starting and compiling are most of the time."""

from collections.abc import Iterator

import numpy as np

from benchmarks.datasets import list_scene_paths, write_augmented_scenes, write_label_file
from benchmarks.splits import load_collection
from benchmarks.table import Row, format_duration
from benchmarks.timing import (
    create_temporary_directory,
    measure_min_seconds,
    run_holistic,
    run_python,
)

TRAINING_IMAGES = 300
ROUNDS = 5
FIT = "import sys, holistic_jax as h; h.ContextModel().fit(*h.load_dataset(sys.argv[1]))"
FIRST_PREDICT = """
import sys, time, holistic_jax
model, start = holistic_jax.ContextModel.load(sys.argv[1]), time.process_time()
model.predict(sys.argv[2:])
print(time.process_time() - start)
"""


def measure_rows() -> Iterator[Row]:
    yield from measure_single_image()
    yield from measure_small_fit()


def measure_small_fit() -> Iterator[Row]:
    """Ten colour images of each of five classes. Each figure is the least of three."""
    corel = load_collection("C50")
    training, test = corel.select_images(
        np.flatnonzero(corel.labels <= np.unique(corel.labels)[4])
    ).split_per_class(10, 0)
    labels = write_label_file(zip(*training, strict=True))
    model = create_temporary_directory() / "model.holistic"
    for description, seconds in {
        "`fit` of 50 images: command line": lambda: run_holistic("fit", labels, "-o", model).cpu,
        "`fit` of 50 images: Python": lambda: run_python("-c", FIT, labels).cpu,
        "The first `predict` after `load`": lambda: float(
            run_python("-c", FIRST_PREDICT, model, test.images[0]).output
        ),
    }.items():
        yield Row(f"{description}, CPU time", f"{min(seconds() for _ in range(3)):.2f} s")


def measure_single_image() -> Iterator[Row]:
    """Against the least that a JAX program on images can do."""
    model = create_temporary_directory() / "model.holistic"
    image = list_scene_paths()[0]
    cache = create_temporary_directory()
    run_holistic("fit", write_augmented_scenes(TRAINING_IMAGES), "-o", model)
    cold, warm, peer = measure_min_seconds(
        lambda: run_holistic("classify", model, image),
        lambda: run_holistic("classify", model, image, cache=cache),  # the first round fills it
        lambda: run_python("-c", "import cv2, jax.numpy as jnp; jnp.zeros(1).block_until_ready()"),
        rounds=ROUNDS,
    )
    description = "`classify` against importing OpenCV and making one JAX array"
    yield format_duration(f"{description}: empty cache", cold, peer, "at most 3×")
    yield format_duration(f"{description}: warm cache", warm, peer, "at most 3×")

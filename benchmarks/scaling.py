"""How the commands' time and memory grow with ten times the images, or the classes."""

from collections.abc import Iterator

import numpy as np

from benchmarks.datasets import write_augmented_scenes, write_label_file
from benchmarks.splits import load_collection
from benchmarks.table import Row, format_duration, format_memory
from benchmarks.timing import create_temporary_directory, run_holistic

IMAGES = 3000
MEMORY_TARGETS = {"fit": "under 3 GiB", "classify": "at most 1.25×"}


def measure_rows() -> Iterator[Row]:
    yield from measure_image_scaling()
    yield from measure_class_scaling()


def measure_class_scaling() -> Iterator[Row]:
    """The same 5,000 images of Places, in its 100 classes and in ten groups of those."""
    images, labels = load_collection("Places")
    classes = np.unique(labels, return_inverse=True)[1]
    few, many = (
        run_holistic(
            "fit",
            write_label_file(zip(images, names, strict=True)),
            "-o",
            create_temporary_directory() / "model",
        )
        for names in (classes // 10, classes)
    )
    yield format_duration(
        "`fit`, 100 classes against 10: time", many.seconds, few.seconds, "at most 1.3×"
    )


def measure_image_scaling() -> Iterator[Row]:
    directories = [write_augmented_scenes(IMAGES // 10), write_augmented_scenes(IMAGES)]
    model = create_temporary_directory() / "model"
    for command, memory_target in MEMORY_TARGETS.items():
        few, many = (
            run_holistic(command, directory, "-o", model)
            if command == "fit"
            else run_holistic(
                command, model, directory, "-o", create_temporary_directory() / command
            )
            for directory in directories
        )
        description = f"`{command}`, {IMAGES:,} images against {IMAGES // 10:,}"
        yield format_duration(f"{description}: time", many.seconds, few.seconds, "at most 11×")
        yield format_memory(f"{description}: peak memory", many.gib, few.gib, memory_target)

"""Whether memory stays flat on a large collection."""

from collections.abc import Iterator

from benchmarks.datasets import write_augmented_scenes
from benchmarks.table import Row, format_memory
from benchmarks.timing import create_temporary_directory, run_holistic

IMAGES = 45_000


def measure_rows() -> Iterator[Row]:
    few = write_augmented_scenes(IMAGES // 10)
    many = write_augmented_scenes(IMAGES)
    model = create_temporary_directory() / "model"
    fit = run_holistic("fit", many, "-o", model)
    yield format_memory(f"`fit` of {IMAGES:,} images with `default`", fit.gib, target="under 6 GiB")
    run_holistic("fit", few, "-o", model, "--recipe", "fast")  # every recipe streams alike
    for command in ("classify", "index"):
        runs = (
            run_holistic(command, model, directory, "-o", create_temporary_directory() / "out")
            for directory in (many, few)
        )
        description = f"`{command}` with `fast`, {IMAGES:,} images against {IMAGES // 10:,}"
        yield format_memory(description, *(run.gib for run in runs), target="flat")

"""`default` and `fast` against what a user assembles from stock libraries, on Scene-15."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.scene_split import SceneSplit
from benchmarks.table import Row, format_memory, format_score, format_speedup
from benchmarks.timing import create_temporary_directory, run_python

JOBS = Path(__file__).parent / "jobs"


def measure_rows() -> Iterator[Row]:
    split = SceneSplit()
    yield from compare_pipelines(split, "default", "fisher", "Fisher vectors", "6×", "89.5")
    yield from compare_pipelines(split, "fast", "words", "bag of words", "3×", "82.5")


def compare_pipelines(
    split: SceneSplit, recipe: str, stock: str, name: str, speed_target: str, accuracy_target: str
) -> Iterator[Row]:
    peer, cache = run_python(JOBS / "stock.py", stock, split.file), create_temporary_directory()
    cold, warm = split.run_command_line(recipe, cache), split.run_command_line(recipe, cache)
    script = run_python(JOBS / "ours.py", recipe, split.file)
    description = f"`{recipe}` against {name}"
    yield format_speedup(
        f"{description}: command line, empty cache", cold.seconds, peer.seconds, speed_target
    )
    yield format_speedup(f"{description}: command line, warm cache", warm.seconds, peer.seconds)
    yield format_speedup(
        f"{description}: Python, no cache", script.seconds, peer.seconds, speed_target
    )
    for interface, run in {"command line": cold, "Python": script}.items():
        yield format_score(
            f"{description}: {interface}, accuracy",
            split.compute_accuracy(run),
            split.compute_accuracy(peer),
            accuracy_target,
            1,
        )
        yield format_memory(f"{description}: {interface}, peak memory", run.gib, peer.gib)

"""`dinov2` and `siglip` against their own weights in stock runtimes, on a subset of Scene-15.

The peers are no dependencies; see README.md. Exporting a network for them is not timed.
"""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.scene_split import SceneSplit
from benchmarks.table import Row, format_memory, format_score, format_speedup
from benchmarks.timing import create_temporary_directory, run_python

JOBS = Path(__file__).parent / "jobs"
SUBSAMPLING_STEPS = {"dinov2": 2, "siglip": 4}  # so that each run takes under a minute
TARGETS = {"dinov2": "1×", "siglip": "0.9×"}


def measure_rows() -> Iterator[Row]:
    for peer in ("openvino", "onnxruntime"):
        if find_spec(peer) is None:
            raise ModuleNotFoundError(name=peer)
    for recipe, step in SUBSAMPLING_STEPS.items():
        yield from compare_runtimes(recipe, step)


def export_network(recipe: str, suffix: str) -> Path:
    path = Path(os.environ.get("HOLISTIC_KEPT", "benchmarks/kept"), recipe + suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        run_python(JOBS / "export.py", recipe, path.parent)
    return path


def compare_runtimes(recipe: str, step: int) -> Iterator[Row]:
    split = SceneSplit(step)
    openvino, onnx = (
        run_python(JOBS / "runtime.py", export_network(recipe, suffix), split.file)
        for suffix in (".xml", ".onnx")
    )
    command = split.run_command_line(recipe, create_temporary_directory())
    script = run_python(JOBS / "ours.py", recipe, split.file)
    for peer_name, ours, peer in (
        ("OpenVINO: command line, empty cache", command, openvino),
        ("OpenVINO: Python, no cache", script, openvino),
        ("ONNX Runtime with int8: Python, no cache", script, onnx),
    ):
        description = f"`{recipe}` on 1/{step} of the images, against {peer_name}"
        yield format_speedup(
            description, ours.seconds, peer.seconds, TARGETS[recipe] * (peer is openvino)
        )
        yield format_score(
            "Its accuracy", split.compute_accuracy(ours), split.compute_accuracy(peer), digits=1
        )
        yield format_memory("Its peak memory", ours.gib, peer.gib)

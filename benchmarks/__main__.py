"""Runs benchmarks, each in its own process, and prints their tables as Markdown."""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import get_default_environment, run_python

TITLES = {
    "recipes": "Every recipe on every collection",
    "pipelines": "Scene-15 from files to labels, against stock pipelines",
    "networks": "Pretrained networks from files to labels, against stock runtimes",
    "hcm": "Scene-15 from files to labels, by the recipe hcm",
    "startup": "Small jobs in a new process",
    "large_photos": "12-megapixel JPEGs",
    "scaling": "Ten times the images, or the classes",
    "commands": "Each command and method, on 200 images and on 2,000",
    "captions": "Corel5k's words against its CDs",
    "search": "Search",
    "mixtures": "Gaussian and Dirichlet mixtures",
    "variational": "The variational rule",
    "lda": "LDA",
    "lda_svi": "Fig. 8c by SVI against EM",
    "contexts": "Context models",
    "many_photos": "45,000 images",
    "many_shapes": "500 data sets of different shapes in one process",
    "accuracy": "`default` and `fast`",
    "pretrained": "`dinov2`",
    "few_photos": "Few training images, against Fisher vectors",
    "calibration": "Mean confidence less accuracy",
    "trust": "Novel classes, greyscale images and near-duplicates",
    "duplicates": "Mirrored and rotated copies, and large duplicate groups",
    "curation": "Sorting and auditing",
    "names": "`siglip`: names, labels and unlabelled images",
    "interpolation": "`siglip`: area against bilinear resizing",
    "unlabelled": "`default`: five labels a class, and unlabelled images",
    "many_unlabelled": "100,000 unlabelled images",
    "open_world": "Discovered classes, and images of no class",
    "many_discovered": "Discovery in 100,000 embedded images",
    "new_classes": "Search among classes that the model never saw",
    "text_search": "Search by text",
    "ablation": "What each part of `default` adds",
}
ONLY_IF_NAMED = {
    "recipes",
    "curation",
    "duplicates",
    "text_search",
    "many_photos",
    "many_shapes",
    "lda_svi",
    "contexts",
    "accuracy",
    "pretrained",
    "few_photos",
    "new_classes",
    "ablation",
    "open_world",
    "many_discovered",
}
ONLY_IF_NAMED |= {"trust", "calibration", "names", "unlabelled", "many_unlabelled", "interpolation"}
LIBRARIES = ["holistic-jax", "jax", "numpy", "opencv-python-headless", "scikit-learn"]


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    program = "import cv2, jax; print(cv2.getNumberOfCPUs(), jax.devices()[0].device_kind)"
    cores, device = run_python("-c", program).output.strip().split(maxsplit=1)
    return (
        f"{model[1] if model else platform.machine()}, {cores} cores, {gib:.0f} GiB, "
        f"{platform.system()}; JAX's device: {device}. Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    )


def run_benchmark(name: str) -> bool:
    print(f"\n### {TITLES[name]}\n\n`python -m benchmarks {name}`\n", flush=True)
    with TemporaryDirectory() as temporary_directory:
        status = subprocess.call(
            [sys.executable, "-m", "benchmarks.worker", name],
            env=get_default_environment() | {"TMPDIR": temporary_directory},
        )
    if status:
        print(f"\nFailed with status {status}.", flush=True)
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TITLES))
    names = parser.parse_args().names or [name for name in TITLES if name not in ONLY_IF_NAMED]
    if unknown := [name for name in names if name not in TITLES]:
        parser.error(f"no benchmark {unknown[0]!r}; choose from {', '.join(TITLES)}")
    print(f"{describe_machine()}.")
    successes = [run_benchmark(name) for name in names]
    return 0 if all(successes) else 1


if __name__ == "__main__":
    sys.exit(main())

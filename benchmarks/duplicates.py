"""Mirrored and rotated near-duplicates, and the memory that a large duplicate group takes."""

from collections.abc import Iterator

import cv2
import numpy as np

from benchmarks.datasets import get_data_path
from benchmarks.splits import format_percent, load_collection
from benchmarks.table import Row
from benchmarks.timing import run_python
from holistic_jax import ContextModel, audit
from holistic_jax.data.near_duplicates import compute_perceptual_hash, group_near_duplicates
from holistic_jax.evaluation import evaluate
from holistic_jax.images.reading import read_image
from holistic_jax.recipes import load_recipe

COLLECTIONS = "scene15", "corel5k", "aerial7", "places100", "pets37"
GROUP_SIZES = 3000, 6000, 12_000
AUGMENTATIONS = {"no copies": [0], "a mirrored and a rotated copy": [0, 4, 1]}
AUGMENTATIONS |= {"all eight symmetries": list(range(8))}
IMAGES_PER_CLASS, MISLABELLED_COUNT = 20, 15


def measure_rows() -> Iterator[Row]:
    # First, because a child process's peak memory starts at its parent's.
    yield from map(measure_memory, GROUP_SIZES)
    yield from map(count_duplicates, COLLECTIONS)
    yield from map(measure_augmentation, AUGMENTATIONS)


def measure_memory(group_size: int) -> Row:
    run = run_python(
        "-c", f"import benchmarks.duplicates as b; b.process_large_group({group_size})"
    )
    description = (
        f"fit, audit and evaluate with {group_size:,} near-duplicates: peak memory; CPU time"
    )
    return Row(description, f"{run.gib:.2f} GiB; {run.cpu:.0f} s", target="linear")


def process_large_group(group_size: int) -> None:
    """Fit, audit and evaluate 40 Scene-15 images at 64 × 64 pixels, and noisy copies of one."""
    paths = [
        sorted(get_data_path(f"scene15/{name}").iterdir())[:21] for name in ("Coast", "Forest")
    ]
    images = [cv2.resize(read_image(path), (64, 64))[..., 0] for path in np.ravel(paths, "F")]
    rng = np.random.default_rng(0)
    images += [images[-1] ^ rng.integers(0, 4, (64, 64), np.uint8) for _ in range(group_size)]
    labels = 21 * ["Coast", "Forest"] + group_size * ["Forest"]
    model = ContextModel("fast", size=64).fit(images[2:], labels[2:])
    audit(images[2:], labels[2:], "fast", size=64)
    evaluate(model, images, labels)


def count_duplicates(collection: str) -> Row:
    """The peer is the same hash compared in one orientation only."""
    size = load_recipe("default").extractor.working_size
    paths = sorted(get_data_path(collection).rglob("*.jp*g"))
    hashes = np.stack([compute_perceptual_hash(read_image(path, size)) for path in paths])
    ours, peer = (
        len(paths) - 1 - group_near_duplicates(hashes, flag).max() for flag in (True, False)
    )
    return Row(f"{collection}: duplicates among {len(paths):,} images", str(ours), str(peer))


def measure_augmentation(name: str) -> Row:
    """Held-out accuracy with the true labels, and the changed labels that `audit` finds."""
    training = load_collection("N15").split_per_class(IMAGES_PER_CLASS, 0)[0]
    rng = np.random.default_rng(0)
    symmetries, classes = AUGMENTATIONS[name], np.unique(training.labels)
    originals = [read_image(path) for path in training.images]
    images = [
        np.ascontiguousarray(np.rot90(image[:, ::-1] if symmetry > 3 else image, symmetry))
        for symmetry in symmetries
        for image in originals
    ]
    model = ContextModel("fast").fit(images, np.tile(training.labels, len(symmetries)))
    labels = training.labels.copy()
    mislabelled = rng.choice(len(labels), MISLABELLED_COUNT, replace=False)
    for index in mislabelled:
        labels[index] = rng.choice(classes[classes != labels[index]])
    issues = audit(images, np.tile(labels, len(symmetries)), "fast")
    flagged = {issue.position % len(labels) for issue in issues if issue.problem == "label"}
    return Row(
        f"N15 with {name}: held-out accuracy; wrong labels found of {MISLABELLED_COUNT}; flagged",
        f"{format_percent([model.held_out_accuracy_])}; "
        f"{len(flagged & {*mislabelled})}; {len(flagged)}",
        target="within 5; as many",
    )

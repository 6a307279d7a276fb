"""`sort` with 10% of the images out of distribution, and `audit` with 5% of labels changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues

from benchmarks.datasets import list_scene_paths
from benchmarks.splits import SEEDS, Subset, format_percent
from benchmarks.table import Row
from benchmarks.timing import create_temporary_directory
from holistic_jax import audit, cached_features, load_sources, sort
from holistic_jax.features.dinov2 import Dinov2
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.images.reading import hash_source, read_image
from holistic_jax.pipeline.fitting import fit_pipeline
from holistic_jax.pipeline.novelty import summarise_descriptors
from holistic_jax.recipes import Recipe, load_recipe
from holistic_jax.training.training_set import scan_images

COLUMNS = "What", "Right, or found", "Filed, or listed", "Expected", "Target"
POOL_IMAGES_PER_CLASS = 100
CORRECTION_COUNT = 60  # images of `_review` that are moved to their class or deleted in a round
LABELS, UNLABELLED_COUNTS = {"dinov2": 8, "default": 30}, {"dinov2": 600, "default": 400}

_summaries: dict[bytes, np.ndarray] = {}


def list_pool_paths() -> list[Path]:
    rng = np.random.default_rng(0)
    directories = sorted({path.parent for path in list_scene_paths()})
    return [
        path
        for directory in directories
        for path in rng.permutation(sorted(directory.iterdir()))[:POOL_IMAGES_PER_CLASS]
    ]


@cache
def load_pool() -> Subset:
    """The images that draws take from. DINOv2 describes each of them once."""
    paths, features = list_pool_paths(), load_recipe("dinov2").extractor
    for path, row in map_patches(compile_batched(summarise_descriptors), features, paths, ""):
        _summaries[hash_source(read_image(path, features.working_size))] = row
    return Subset([str(path) for path in paths], np.array([path.parent.name for path in paths]))


class CachedDinov2(Dinov2, frozen=True, tag="dinov2"):
    """Two patches with an image's descriptor mean and deviation, all that the recipe reads."""

    is_expensive = False

    def __call__(self, images: Sequence[np.ndarray]) -> Patches:
        rows = np.stack([_summaries[hash_source(pixels)] for pixels in images])
        mean, log_std = np.split(rows[:, None], 2, -1)
        descriptors = mean + np.float32([[1], [-1]]) * np.exp(log_std)
        return Patches(descriptors, 0 * descriptors[..., :2], np.ones((len(images), 2), bool))


def build_recipe(name: str) -> Recipe:
    recipe = load_recipe(name)
    if name == "dinov2":
        return replace(recipe, extractor=CachedDinov2(resolution=recipe.settings["resolution"]))
    return recipe


def draw_collection(name: str, seed: int) -> tuple[Subset, Subset]:
    """Labelled images of 80% of the classes, and unsorted images with 10% from the others."""
    rng = np.random.default_rng([17, seed])
    labelled, remainder = load_pool().split_per_class(LABELS[name], seed)
    classes = rng.permutation(np.unique(remainder.labels))
    novel_classes = classes[: round(len(classes) / 5)]
    is_novel = np.isin(remainder.labels, novel_classes)
    known = rng.permutation(np.flatnonzero(~is_novel))[: UNLABELLED_COUNTS[name] * 9 // 10]
    novel = rng.permutation(np.flatnonzero(is_novel))[: len(known) // 9]
    labelled_indices = np.flatnonzero(~np.isin(labelled.labels, novel_classes))
    unsorted = remainder.select_images(np.concatenate([known, novel]))
    return labelled.select_images(labelled_indices), unsorted


def corrupt_labels(subset: Subset, seed: int) -> tuple[Subset, np.ndarray]:
    rng, (classes, codes) = np.random.default_rng([5, seed]), np.unique(subset.labels, False, True)
    changed = rng.permutation(len(codes))[: len(codes) // 20]
    codes[changed] = (codes[changed] + rng.integers(1, len(classes), len(changed))) % len(classes)
    return Subset(subset.images, classes[codes]), changed


def measure_sorting(name: str, seed: int, rounds: int) -> list[tuple[float, float, float]]:
    """For each round: precision, cumulative coverage and expected precision."""
    (labelled, unsorted), directory = draw_collection(name, seed), create_temporary_directory()
    y_true = dict(zip(*unsorted, strict=True))
    model = fit_pipeline(build_recipe(name), *labelled, seed)[0]
    is_correct, metrics = [], []
    while True:
        result = sort(model, unsorted.images, directory, link=True)
        is_correct += [
            entry.label == y_true[entry.path] for entry in result.placed if entry.status == "filed"
        ]
        metrics.append(
            (
                np.mean(is_correct),
                len(is_correct) / UNLABELLED_COUNTS[name],
                result.expected_precision,
            )
        )
        if len(metrics) == rounds:
            return metrics
        pending = [placement for placement in result.placed if placement.status != "filed"]
        for index in np.random.default_rng(seed).permutation(len(pending))[:CORRECTION_COUNT]:
            copy, label = Path(pending[index].destination), y_true[pending[index].path]
            if label in labelled.labels:
                copy.rename(directory / label / copy.name)
            else:
                copy.unlink()
        images, labels, unlabelled = load_sources(directory, names=labelled.labels)
        both = labelled.images + images, [*labelled.labels, *labels]
        model = fit_pipeline(build_recipe(name), *both, seed, unlabelled=unlabelled)[0]


def measure_auditing(name: str, seed: int) -> list[tuple[float, float]]:
    """Ours, then cleanlab's: the fraction of k changed labels in the first 1.25 k issues, and
    the number of issues over k. Both read the same held-out probabilities.
    """
    subset, changed = corrupt_labels(load_pool(), seed)
    model = fit_pipeline(build_recipe(name), *subset, seed)[0]
    ours = [issue.position for issue in audit(*subset, model=model) if issue.problem == "label"]
    pixel_hashes, targets, logs, _ = model.training_metadata.held_out_predictions
    image_index = {
        metadata.pixel_hash: index
        for index, metadata in enumerate(scan_images(model.extractor, subset.images))
    }
    rows = find_label_issues(
        targets.argmax(1), np.exp(logs), return_indices_ranked_by="self_confidence", n_jobs=1
    )
    peer, k = [image_index[key] for key in pixel_hashes[rows].tolist()], len(changed)
    return [(np.isin(changed, s[: round(1.25 * k)]).mean(), len(s) / k) for s in (ours, peer)]


def _format_cells(draws: list[list[tuple[float, ...]]]) -> list[list[str]]:
    return [[format_percent(list(values)) for values in row] for row in np.moveaxis(draws, 0, -1)]


def build_sorting_rows(name: str, rounds: int, target: str) -> Iterator[Row]:
    first, *later = _format_cells([measure_sorting(name, seed, rounds) for seed in SEEDS])
    yield Row(f"`sort`, `{name}`, {LABELS[name]} labels a class", *first, target)
    for precision, coverage, _ in later:
        yield Row("The same after a second round", precision, coverage)


def build_auditing_rows(name: str) -> Iterator[Row]:
    ours, peer = _format_cells([measure_auditing(name, seed) for seed in SEEDS])
    yield Row(f"`audit`, `{name}`", *ours, "", "90; at most 200")
    yield Row("cleanlab on the same probabilities", *peer)


def measure_rows() -> Iterator[Row]:
    with cached_features():
        yield from build_sorting_rows("dinov2", 2, "95; 70")
        yield from build_sorting_rows("default", 1, "93; 45")
        yield from build_auditing_rows("dinov2")

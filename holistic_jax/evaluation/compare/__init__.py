"""Compares recipes, baselines and other image classifiers on the same seeded splits."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import stats
from sklearn.base import clone
from sklearn.pipeline import Pipeline
lazy from matplotlib.figure import Figure

from holistic_jax.data.labels import Labels
from holistic_jax.errors import HolisticError, check_count, collect_reports, resolve_seed
from holistic_jax.estimators.base import Images
from holistic_jax.evaluation.compare.methods import Job, SplitResult, fit_and_test, run_jobs
from holistic_jax.evaluation.compare.specification import build_method, is_estimator
from holistic_jax.evaluation.labelled_images import LabelledImages, Split, build_usable_splits
from holistic_jax.features.cache import cached_features
from holistic_jax.features.patches import FeatureExtractor
from holistic_jax.features.stream import map_patches
from holistic_jax.progress import track_progress
from holistic_jax.training.training_set import ImageMetadata, adapt_extractor
lazy from holistic_jax.plots import plot_comparison

DEFAULT_METHODS = ("default", "fast", "hcm", "BagOfWords", "SpatialPyramid", "PLSA", "ClassLDA")
MAX_METHODS = 40
MAX_SPLITS = 100
CONFIDENCE_LEVEL = 0.95


class MethodResult(NamedTuple):
    """One row of a comparison. Accuracies are in [0, 1], and an undefined value is None.

    Attributes
    ----------
    method : str
        The name of the method.
    accuracy, spread : float
        The mean and the standard deviation of the accuracy over splits.
    mean_class_accuracy : float
        The mean over splits of the balanced accuracy.
    difference, low, high : float
        The accuracy minus that of the best method, and its paired 95% confidence interval.
    dimension : int
        The dimension of the space in which the method classifies.
    seconds : float
        The time of the fastest split, plus that of feature extraction.
    error : str
        The error message, if the method failed.
    """

    method: str
    accuracy: float | None = None
    spread: float | None = None
    mean_class_accuracy: float | None = None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    dimension: int | None = None
    seconds: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    rows : list of MethodResult
        In descending order of accuracy, with failed methods last.
    accuracies : dict of str to list of float
        The accuracy of each successful method on each split.
    """

    rows: list[MethodResult]
    accuracies: dict[str, list[float]]

    def plot(self) -> Figure:
        """Plot the accuracy of each method on each split.

        Returns
        -------
        matplotlib.figure.Figure
        """
        series = {row.method: self.accuracies.get(row.method, []) for row in self.rows}
        return plot_comparison(series)


def compare(
    images: Images,
    labels: Labels,
    methods: Iterable[Any] | Mapping[str, Any] = DEFAULT_METHODS,
    *,
    train_per_class: int | None = None,
    splits: int = 3,
    seed: int = 0,
) -> Comparison:
    """Fit and test several methods on the same random splits.

    A method that fails gets a row with its error message, and the others still run.

    Parameters
    ----------
    images : iterable of path, bytes, file object, PIL image or ndarray
        The images to split. Unreadable images and duplicates are reported and skipped.
    labels : sequence of length n_images
        One label, or a list of labels, for each image.
    methods : iterable, or mapping from name to method, default=DEFAULT_METHODS
        At most 40 methods. A specification, such as "hcm gaussians=64", "PLSA" or "module:name",
        gets the seed of each split. An estimator is cloned with its own `random_state`.
    train_per_class : int, default=None
        Training images per class. None means 100, or two thirds of the class if that is fewer.
    splits : int, default=3
        The number of splits, at most 100.
    seed : int, default=0
        Split `i` uses the seed `seed + i`.

    Returns
    -------
    Comparison
    """
    check_count("splits", splits, 1, MAX_SPLITS)
    seeds = range(seed := resolve_seed(seed), resolve_seed(seed + splits - 1) + 1)
    named = _name_methods(methods)
    # Building the estimators validates their settings before any image is read.
    estimators = {name: build_method(m) if _is_text(m) else m for name, m in named.items()}
    dataset = LabelledImages.from_inputs(images, labels)
    dataset, scans, partitions = build_usable_splits(dataset, train_per_class, seeds)

    def run_method(name: str, feature_seconds: float) -> list[SplitResult]:
        method, runs = named[name], []
        for split_seed, split in track_progress(zip(seeds, partitions, strict=True), name, splits):
            estimator = build_method(method, split_seed) if _is_text(method) else clone(method)
            run = fit_and_test(estimator, *map(dataset.select_images, split))
            runs.append(run._replace(seconds=run.seconds + feature_seconds))
        return runs

    jobs = [
        Job(name, _get_extractor(estimator, scans), partial(run_method, name))
        for name, estimator in estimators.items()
    ]
    outcomes = list(run_jobs(jobs, partial(_cache_features, dataset)))
    results = {name: runs for name, runs, error in outcomes if not error}
    failures = [MethodResult(name, error=error) for name, _, error in outcomes if error]
    return _build_comparison(results, failures, partitions)


def compute_paired_interval(
    differences: Sequence[Float[np.ndarray, " _n"]], test_indices: Sequence[Int[np.ndarray, " _n"]]
) -> tuple[float, float]:
    """Return a confidence interval for a difference in accuracy, when the test sets overlap.

    For each split, `differences` holds 1, 0 or −1 for each image in `test_indices`: whether one
    method is correct, minus whether the other is.

    The variance has two terms. The term for sampling the images counts an image once, however many
    splits test it, so more splits never remove it. The term for sampling the training sets is the
    variance of the mean over splits, which requires two splits. The degrees of freedom are
    Satterthwaite's.
    """
    means = np.array([split.mean() for split in differences])
    indices = np.concatenate(test_indices)
    n_splits, n_images = len(means), len(np.unique(indices))
    residuals = [(split - means.mean()) / (n_splits * len(split)) for split in differences]
    influence = np.bincount(indices, np.concatenate(residuals))
    # Half a pseudo-count of disagreement each way keeps the interval wide for few images.
    variances, dofs = [influence @ influence + 1 / n_images**2], [max(1, n_images - 1)]
    if n_splits > 1:
        variances.append(means.var(ddof=1) / n_splits)
        dofs.append(n_splits - 1)
    dof = sum(variances) ** 2 / np.sum(np.square(variances) / dofs)
    low, high = stats.t.interval(CONFIDENCE_LEVEL, dof, means.mean(), np.sqrt(sum(variances)))
    return max(-1.0, float(low)), min(1.0, float(high))


def _is_text(method: object) -> bool:
    """Return whether `method` is a specification to parse, and not an estimator."""
    return isinstance(method, str | os.PathLike)


def _name_methods(methods: Iterable[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Validate `methods`, and return them by name."""
    if isinstance(methods, Mapping):
        named = {str(name): method for name, method in methods.items()}
    else:
        named = {}
        for method in [methods] if _is_text(methods) or hasattr(methods, "fit") else methods:
            if (name := " ".join(str(method).split())) in named:
                raise HolisticError(f"methods contains {name} twice")
            named[name] = method
    for name, method in named.items():
        if not (_is_text(method) or is_estimator(method)):
            raise HolisticError(f"{name} is neither a method specification nor an estimator object")
    if not 1 <= len(named) <= MAX_METHODS:
        raise HolisticError(f"methods must have from 1 to {MAX_METHODS} items, not {len(named)}")
    return named


def _get_extractor(estimator: Any, scans: list[ImageMetadata]) -> FeatureExtractor | None:
    """Return the extractor that an estimator of this library will use, and None for any other."""
    if isinstance(estimator, Pipeline):
        estimator = estimator[0]
    if not hasattr(estimator, "resolve_recipe"):
        return None
    return adapt_extractor(estimator.resolve_recipe().extractor, scans)


@contextmanager
def _cache_features(dataset: LabelledImages, extractor: FeatureExtractor | None) -> Iterator[float]:
    """Fill the feature cache, and yield the seconds to add to each method that reads it."""
    with cached_features(), collect_reports():
        start = perf_counter()
        if extractor is not None:
            deque(map_patches(lambda batch: batch.valid, extractor, dataset.images, "Features"), 0)
        yield perf_counter() - start


def _build_comparison(
    results: dict[str, list[SplitResult]], failures: list[MethodResult], splits: list[Split]
) -> Comparison:
    accuracies = {name: [float(run.correct.mean()) for run in results[name]] for name in results}
    rows: list[MethodResult] = []
    for name in sorted(results, key=lambda name: -float(np.mean(accuracies[name]))):
        runs, scores = results[name], accuracies[name]
        row = MethodResult(
            name,
            accuracy=float(np.mean(scores)),
            spread=float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
            mean_class_accuracy=float(np.mean([run.mean_class_accuracy for run in runs])),
            dimension=runs[0].dimension,
            seconds=min(run.seconds for run in runs),
        )
        if rows:  # the first row is the best method
            pairs = zip(runs, results[rows[0].method], strict=True)
            differences = [run.correct.astype(float) - best.correct for run, best in pairs]
            low, high = compute_paired_interval(differences, [test for _, test in splits])
            difference = float(np.mean(scores) - np.mean(accuracies[rows[0].method]))
            row = row._replace(difference=difference, low=low, high=high)
        rows.append(row)
    return Comparison(rows + failures, accuracies)

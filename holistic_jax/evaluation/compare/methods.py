"""Runs experiments with any image classifier."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from holistic_jax.data.labels import build_indicators
from holistic_jax.errors import HolisticError, warn
from holistic_jax.estimators.context_model import ContextModel
from holistic_jax.evaluation.labelled_images import LabelledImages
from holistic_jax.evaluation.metrics import mean_class_accuracy
from holistic_jax.progress import track_progress


class SplitResult(NamedTuple):
    """The test results of one method on one split."""

    correct: Bool[np.ndarray, " images"]
    mean_class_accuracy: float
    dimension: int | None  # of the space in which it classifies
    seconds: float  # to fit and to predict


class Job(NamedTuple):
    """A named unit of work. `run` receives the resource that is opened for `setup`."""

    name: str
    setup: Hashable  # jobs with equal values run consecutively, and share one resource
    run: Callable[[Any], Any]


def run_jobs(
    jobs: Iterable[Job], open_resource: Callable[[Any], AbstractContextManager[Any]]
) -> Iterator[tuple[str, Any, str]]:
    """Yield the name, result and error message of each job. A failure does not stop the others."""
    groups: defaultdict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.setup].append(job)
    for setup, group in track_progress(groups.items(), "Experiments", len(groups)):
        with open_resource(setup) as resource:
            for job in group:
                try:
                    result, message = job.run(resource), ""
                except Exception as error:
                    result, message = None, format_error(error)
                    warn(f"{job.name} failed: {message}")
                yield job.name, result, message


def format_error(error: BaseException) -> str:
    """Format an exception as one line."""
    prefix = "" if isinstance(error, HolisticError) else f"{type(error).__name__}: "
    return " ".join(f"{prefix}{error}".split())


def fit_and_test(estimator: Any, training: LabelledImages, test: LabelledImages) -> SplitResult:
    """Fit `estimator` in place and test it. A prediction is correct if it is among the labels."""
    start = perf_counter()
    estimator.fit(training.images, training.sklearn_labels)
    predicted = np.asarray(estimator.predict(test.images)).tolist()
    seconds = perf_counter() - start
    classes = sorted({*training.flat_labels, *test.flat_labels})
    y_pred = build_indicators([[name] for name in predicted], classes)
    y_true = build_indicators(test.labels, classes)
    scores = np.where(y_pred.any(1, keepdims=True), y_pred, np.nan)  # NaN for an unknown class
    correct, dimension = (y_pred & y_true).any(1), _get_dimension(estimator)
    return SplitResult(correct, mean_class_accuracy(scores, y_true), dimension, seconds)


def _get_dimension(estimator: Any) -> int | None:
    if isinstance(estimator, ContextModel):
        return len(estimator.concepts_)
    return getattr(estimator, "dimension_", None)

"""The public mixtures against their peers: time an iteration, scoring time and likelihood.

Both sides run the same number of iterations from their own k-means start, which is not timed.
Likelihoods are means over the rows, both computed by the peer in float64.
"""

# mypy: disable-error-code="import-untyped"

import inspect
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import nongaussian_mixtures
import numpy as np
import sklearn.mixture
from scipy.special import softmax
from sklearn.base import clone
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning

from benchmarks.datasets import list_scene_paths
from benchmarks.table import Row, format_score, format_speedup
from benchmarks.timing import measure_min_seconds
from holistic_jax.estimators.mixtures import INITIALISATION, DirichletMixture, GaussianMixture
from holistic_jax.images.reading import read_image
from holistic_jax.recipes import load_recipe

GAUSSIAN_ITERATIONS = 10
DIRICHLET_ITERATIONS = 30
SEEDS = 8
# At its default of 1e-6, scikit-learn's float32 variances of flat patches can turn negative.
VARIANCE_FLOOR = 1e-3


def sample_sift_descriptors(count: int) -> np.ndarray:
    """Standardised, so that our relative floor and the peer's absolute one are the same."""
    paths = list_scene_paths()
    rng, extractor, rows = np.random.default_rng(0), load_recipe("hcm", size=256).extractor, []
    for index in rng.choice(len(paths), count // 500, replace=False):
        patches = extractor([read_image(paths[index], extractor.working_size)])
        rows.append(np.asarray(patches.descriptors)[np.asarray(patches.valid), :128])
    x = rng.permutation(np.concatenate(rows))[:count]
    return np.asarray((x - x.mean(0, float)) / x.std(0, float), np.float32)


def generate_smns(count: int, concepts: int = 15, images: int = 100) -> np.ndarray:
    """Like one class's training SMNs: many noisy subsets of each of 100 images."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(images, concepts))[rng.integers(images, size=count)]
    return np.asarray(softmax(logits + 0.4 * rng.normal(size=logits.shape), 1))


@contextmanager
def record_call_times(owner: Any, name: str) -> Iterator[list[float]]:
    """When each call of `owner.name` began."""
    original, times = getattr(owner, name), []

    def record_call(*args: Any, **kwargs: Any) -> Any:
        times.append(time.perf_counter())
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, record_call):
        yield times


def measure_iteration_seconds(
    ours: Any, peer: Any, m_step_owner: Any, x: np.ndarray
) -> tuple[float, float]:
    """Fit both. Ours is timed as a whole fit less a fit of one iteration, after compiling."""
    single = clone(ours).set_params(max_iter=1).fit(x)
    start, whole = measure_min_seconds(lambda: single.fit(x), lambda: ours.fit(x), rounds=2)
    with record_call_times(m_step_owner, "_m_step") as times, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        peer.fit(x)
    return (whole - start) / (ours.n_iter_ - 1), float(np.median(np.diff(times)))


def measure_gaussians(rows: int = 100_000, components: int = 512) -> Iterator[Row]:
    x = sample_sift_descriptors(rows)
    shared: dict[str, Any] = {"max_iter": GAUSSIAN_ITERATIONS, "tol": 0.0, "random_state": 0}
    ours = GaussianMixture(components, variance_floor=VARIANCE_FLOOR, **shared)
    peer = sklearn.mixture.GaussianMixture(
        components, covariance_type="diag", reg_covar=VARIANCE_FLOOR, **shared
    )
    # Left alone, the peer's k-means takes minutes. It gets as many seed rows and steps as ours.
    seeds, _ = kmeans_plusplus(x[: 16 * components].astype(float), components, random_state=0)
    with mock.patch(
        "sklearn.cluster.KMeans", partial(KMeans, init=seeds, max_iter=INITIALISATION.lloyd_steps)
    ):
        iterations = measure_iteration_seconds(ours, peer, type(peer), x)
    scoring, peer_scoring = measure_min_seconds(
        lambda: ours.score_samples(x), lambda: peer.score_samples(x)
    )

    def compute_likelihood(fitted: Any) -> float:
        scorer = clone(peer)
        scorer.weights_, scorer.means_ = fitted.weights_.astype(float), fitted.means_.astype(float)
        scorer.precisions_cholesky_ = fitted.covariances_.astype(float) ** -0.5
        return float(np.mean([scorer.score(part.astype(float)) for part in np.split(x, 50)]))

    description = f"{components} Gaussians, {len(x):,} SIFT descriptors"
    yield format_speedup(f"{description}: an iteration against scikit-learn", *iterations, "5×")
    yield format_speedup(f"{description}: scoring", scoring, peer_scoring, "6×")
    yield format_score(
        f"{description}: log likelihood",
        compute_likelihood(ours),
        compute_likelihood(peer),
        "no worse",
    )


def measure_dirichlets(rows: int = 80_000, components: int = 42) -> Iterator[Row]:
    p = generate_smns(rows)
    shared: dict[str, Any] = {"max_iter": DIRICHLET_ITERATIONS, "tol": 0.0, "random_state": 0}
    ours = DirichletMixture(components, **shared)
    peer = nongaussian_mixtures.DirichletMixture(components, **shared)
    iterations = measure_iteration_seconds(ours, peer, inspect.getmodule(type(peer)), p)
    peer_likelihoods, likelihoods = [], []
    for seed in range(SEEDS):  # the local optimum varies with the start, for the peer as much
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            peer_likelihoods.append(peer.set_params(random_state=seed).fit(p).score(p))
        ours.set_params(random_state=seed).fit(p)
        peer.weights_, peer.alphas_ = ours.weights_, ours.alpha_
        likelihoods.append(peer.score(p))
    description = f"{components} Dirichlets, {rows:,} SMNs"
    yield format_speedup(
        f"{description}: an iteration against nongaussian-mixtures", *iterations, "15×"
    )
    summary = f"mean of {SEEDS} starts (deviation {np.std(likelihoods, ddof=1):.3f})"
    mean, peer_likelihood = float(np.mean(likelihoods)), float(np.mean(peer_likelihoods))
    yield format_score(
        f"{description}: log likelihood, {summary}", mean, peer_likelihood, "no worse"
    )


def measure_rows() -> Iterator[Row]:
    yield from measure_gaussians()
    yield from measure_dirichlets()

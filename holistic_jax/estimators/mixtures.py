"""Gaussian and Dirichlet mixtures with scikit-learn's conventions.

Input is validated on the host and prepared in float64; EM and scoring run in JAX.
Shapes: N rows, D columns, K components.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.cluster import kmeans_plusplus
from sklearn.utils.validation import check_non_negative

from holistic_jax.errors import HolisticError, check_positive, warn
from holistic_jax.estimators.mixture_base import EmRun, MixtureEstimator, MixtureScorer
from holistic_jax.estimators.mixture_rows import Matrix, Prepare, iter_chunks, prepare_padded_rows
from holistic_jax.inference import dirichlet, mixed_precision_gaussian
from holistic_jax.inference.dirichlet import Dirichlets, compute_log_joint, dirichlet_log_density
from holistic_jax.inference.gaussian import Gaussians, update_gaussians
from holistic_jax.inference.kmeans import compute_cluster_moments
from holistic_jax.inference.mixed_precision_gaussian import (
    find_ill_conditioned_components,
    run_em_step,
    split_by_precision,
)
lazy from holistic_jax.models.distributions import build_dirichlet_mixture, build_gaussian_mixture

MAX_Z_SCORE = 1e12  # the square of a much larger one overflows float32


@dataclass(frozen=True)
class InitialisationParameters:
    """Tuned constants of the k-means initialisation, which the `mixtures` benchmark measures.

    It is more thorough than the pipeline's, so that a single mixture misses fewer clusters. On SIFT
    descriptors, plain k-means++ gave a log likelihood about 0.5 per row below scikit-learn's. No
    measurement of the individual values is recorded.
    """

    n_local_trials: int = 40  # candidate rows for each k-means++ centre
    lloyd_steps: int = 10  # k-means iterations before EM


INITIALISATION = InitialisationParameters()


@dataclass(eq=False, repr=False, kw_only=True)
class GaussianMixture(MixtureEstimator):
    """Mixture of Gaussians with diagonal covariances, fitted by EM.

    Log densities match float64's to about 0.02, or to seven digits, provided that each component
    lies within a million of its own standard deviations from the data's mean.

    Parameters
    ----------
    n_components : int, default=1
        The number of components. With fewer rows, `fit` warns and uses one component per row.
    max_iter : int, default=100
        The maximum number of EM iterations.
    tol : float, default=1e-3
        EM stops when the mean log likelihood changes by less. 0 runs exactly `max_iter` iterations.
    n_init : int, default=1
        The number of initialisations. The run with the highest objective is kept.
    random_state : int, RandomState or None, default=None
        Seed of the initialisation and of `sample`.
    variance_floor : float, default=1e-6
        The minimum variance, as a fraction of the column's variance (of 1, if it is constant).

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        Mixture weights, which sum to 1.
    means_, covariances_ : ndarray of shape (n_components, n_features)
        Means and diagonal variances, in the data's units.
    lower_bounds_ : ndarray of shape (n_iter_,)
        The mean log likelihood before each update.
    lower_bound_ : float
        The last entry of `lower_bounds_`.
    n_iter_ : int
        The number of iterations run.
    converged_ : bool
        Whether EM converged.
    stop_reason_ : {"converged", "iteration_limit", "not_finite"}
        Why EM stopped.
    """

    variance_floor: float = 1e-6

    _parameters_per_column = 2

    def distribution(self) -> Any:
        """Convert the fitted mixture to a NumPyro distribution, for use in a program.

        Returns
        -------
        numpyro.distributions.Distribution
            Its event shape is (n_features,).
        """
        return build_gaussian_mixture(self._compute_log_weights(), self.means_, self.covariances_)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_positive("variance_floor", self.variance_floor)

    def _run_em(self, rng: RandomState, x: Matrix, weights: np.ndarray, count: int) -> EmRun:
        mean, std = _compute_column_moments(x, weights)
        prepare, floor = partial(_standardise_rows, mean, std), float(self.variance_floor)
        rows, row_weights = prepare_padded_rows(x, weights, prepare, x.dtype)
        centres = _select_centres(rng, x, weights, count, prepare)

        def run_step(old: Gaussians) -> Any:
            return run_em_step(old, find_ill_conditioned_components(old), rows, row_weights, floor)

        run = self._iterate_em(run_step, _initialise_gaussians(centres, rows, row_weights, floor))
        log_weights, means, variances = run.params
        mixture = Gaussians(log_weights, mean + std * means, std**2 * variances)
        return EmRun(mixture, run.objectives - np.log(std).sum(), run.stop_reason)

    def _set_components(self, params: Any) -> None:
        _, self.means_, self.covariances_ = params

    def _compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of each column under the mixture."""
        mean = self.weights_ @ self.means_
        return mean, np.sqrt(self.weights_ @ (self.covariances_ + (self.means_ - mean) ** 2))

    def _build_scorer(self) -> MixtureScorer:
        mean, std = self._compute_moments()
        arrays = self._compute_log_weights(), (self.means_ - mean) / std, self.covariances_ / std**2
        mixture = Gaussians(*map(jnp.asarray, arrays))
        form = split_by_precision(mixture, find_ill_conditioned_components(mixture))
        params = jax.device_put((mean, std, form))
        return MixtureScorer(params, np.asarray, _gaussian_log_joint, _gaussian_log_density)

    def _compute_log_jacobian(self) -> float:
        return -float(np.log(self._compute_moments()[1]).sum())

    def _sample_rows(self, rng: np.random.Generator, components: np.ndarray) -> Matrix:
        stds = np.sqrt(self.covariances_[components])
        return np.asarray(rng.normal(self.means_[components], stds))


@dataclass(eq=False, repr=False, kw_only=True)
class DirichletMixture(MixtureEstimator):
    """Mixture of Dirichlets over probability vectors, fitted by generalised EM.

    Rows must be non-negative, with at least two columns. Each row is divided by its sum.

    Parameters
    ----------
    n_components : int, default=1
        The number of components. With fewer rows, `fit` warns and uses one component per row.
    max_iter : int, default=100
        The maximum number of generalised EM iterations.
    tol : float, default=1e-3
        EM stops when the objective changes by less. 0 runs exactly `max_iter` iterations.
    n_init : int, default=1
        The number of initialisations. The run with the highest objective is kept.
    random_state : int, RandomState or None, default=None
        Seed of the initialisation and of `sample`.
    smoothing : float, default=1e-10
        Added to every probability, in fitting and in scoring, so that zeros have a finite density.
    max_concentration : float, default=1e4
        A penalty keeps each component's Σα near or below this. `fit` warns if the penalty
        determines a component's concentration more than the data does.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        Mixture weights, which sum to 1.
    alpha_ : ndarray of shape (n_components, n_features)
        Concentration parameters.
    lower_bounds_ : ndarray of shape (n_iter_,)
        The objective, the mean log likelihood minus the penalty, before each update.
    lower_bound_ : float
        The last entry of `lower_bounds_`.
    n_iter_ : int
        The number of iterations run.
    converged_ : bool
        Whether EM converged.
    stop_reason_ : {"converged", "iteration_limit", "not_finite"}
        Why EM stopped.
    """

    smoothing: float = 1e-10
    max_concentration: float = dirichlet.MAX_CONCENTRATION

    _parameters_per_column = 1

    def distribution(self) -> Any:
        """Convert the fitted mixture to a NumPyro distribution, for use in a program.

        Returns
        -------
        numpyro.distributions.Distribution
            A distribution on the simplex, with the event shape (n_features,).
        """
        return build_dirichlet_mixture(self._compute_log_weights(), self.alpha_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _check_settings(self) -> None:
        super()._check_settings()
        check_positive("smoothing", self.smoothing)
        check_positive("max_concentration", self.max_concentration)

    def _validate_rows(self, X: ArrayLike, reset: bool) -> Matrix:
        p = super()._validate_rows(X, reset)
        check_non_negative(p, "DirichletMixture, which takes probabilities")
        if p.shape[1] < 2:
            raise HolisticError("a Dirichlet requires at least 2 columns, but X has 1 feature(s)")
        if zero_count := len(p) - np.count_nonzero(p.any(1)):
            warn(f"{zero_count} of {len(p)} rows are all zeros, and are treated as uniform")
        return p

    def _run_em(self, rng: RandomState, x: Matrix, weights: np.ndarray, count: int) -> EmRun:
        prepare, cap = self._compute_logs, float(self.max_concentration)
        log_p, row_weights = prepare_padded_rows(x, weights, prepare, np.float32)
        centres = _select_centres(rng, x, weights, count, lambda p: np.exp(prepare(p) / 2))
        return self._iterate_em(
            lambda old: dirichlet.fit_dirichlets(old, log_p, row_weights, 1, max_concentration=cap),
            _initialise_dirichlets(centres, log_p, row_weights, cap),
        )

    def _compute_logs(self, x: Matrix) -> Matrix:
        totals = x.sum(1, keepdims=True, dtype=float)
        p = x / np.where(totals > 0, totals, 1) + self.smoothing
        return np.asarray(np.log(p / p.sum(1, keepdims=True)), np.float32)

    def _set_components(self, params: Any) -> None:
        self.alpha_ = np.asarray(params.alpha, float)
        # The penalty gives 1/Σα = 1/cap + 1/(the unpenalised Σα), so it dominates above cap/2.
        if capped_count := np.count_nonzero(self.alpha_.sum(1) > self.max_concentration / 2):
            warn(
                f"{capped_count} of {len(self.alpha_)} components cover nearly identical rows: "
                f"their concentration is capped near max_concentration={self.max_concentration:g}"
            )

    def _build_scorer(self) -> MixtureScorer:
        mixture = Dirichlets(jnp.float32(self._compute_log_weights()), jnp.float32(self.alpha_))
        return MixtureScorer(mixture, self._compute_logs, compute_log_joint, dirichlet_log_density)

    def _sample_rows(self, rng: np.random.Generator, components: np.ndarray) -> Matrix:
        rows = np.empty((len(components), self.alpha_.shape[1]))
        for component, count in zip(*np.unique(components, return_counts=True), strict=True):
            rows[components == component] = rng.dirichlet(self.alpha_[component], count)
        return rows


def _select_centres(
    rng: RandomState, x: Matrix, weights: np.ndarray, count: int, prepare: Prepare
) -> Matrix:
    """Select `count` centres by greedy k-means++ from a random sample of the prepared rows."""
    indices = rng.permutation(len(x))[: max(4096, 16 * count)]
    rows, trials = prepare(x[indices]).astype(float), INITIALISATION.n_local_trials
    centres, _ = kmeans_plusplus(
        rows, count, sample_weight=weights[indices], random_state=rng, n_local_trials=trials
    )
    return np.asarray(centres, np.float32)


@jax.jit
def _initialise_gaussians(centres: Array, x: Array, weights: Array, floor: float) -> Gaussians:
    points = x.astype(centres.dtype)
    stats = compute_cluster_moments(centres, points, x, weights, INITIALISATION.lloyd_steps)
    fallback = Gaussians(jnp.zeros(len(centres)), centres, jnp.full(centres.shape, 1 + floor))
    return Gaussians(*(array.astype(float) for array in update_gaussians(fallback, stats, floor)))


@jax.jit
def _initialise_dirichlets(centres: Array, log_p: Array, weights: Array, cap: float) -> Dirichlets:
    """Cluster the square roots of the probabilities, in which a Dirichlet is nearly isotropic."""
    roots, p = jnp.exp(log_p / 2), jnp.exp(log_p)
    stats = compute_cluster_moments(centres, roots, p, weights, INITIALISATION.lloyd_steps)
    return dirichlet.match_cluster_moments(stats, cap)


def _compute_column_moments(x: Matrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted mean and standard deviation, which is 1 if it is constant."""
    weights = weights / weights.sum()
    origin = x[0].astype(float)  # makes the variance of a constant column exactly 0
    with np.errstate(over="ignore", invalid="ignore"):
        mean = origin + sum(weights[chunk] @ (x[chunk] - origin) for chunk in iter_chunks(len(x)))
        variance = sum(weights[chunk] @ (x[chunk] - mean) ** 2 for chunk in iter_chunks(len(x)))
    if not np.isfinite(variance).all():
        raise HolisticError("the variance of X overflows float64: rescale it")
    return mean, np.sqrt(np.where(variance > 0, variance, 1))


def _standardise_rows(mean: Any, std: Any, x: Any) -> Any:
    """Return clipped z-scores: on the host for EM, and fused into the JAX function for scoring."""
    return ((x - mean) * (1 / std)).clip(-MAX_Z_SCORE, MAX_Z_SCORE)


def _score_standardised(score: Callable[..., Array], params: Any, x: Array) -> Array:
    mean, std, form = params
    return score(form, _standardise_rows(mean, std, x))


# Module-level objects, so that `jit` caches by them.
_gaussian_log_joint = partial(_score_standardised, mixed_precision_gaussian.compute_log_joint)
_gaussian_log_density = partial(_score_standardised, mixed_precision_gaussian.compute_log_density)

"""Base class of the public mixtures: scikit-learn's methods, and input validation.

JAX runs here with x64 enabled and explicit dtypes, so the caller's setting has no effect.
Shapes: N rows, D columns, K components.
"""

# mypy: allow-subclassing-any

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from holistic_jax.errors import HolisticError, check_count, warn
from holistic_jax.estimators.mixture_rows import Matrix, Prepare, map_rows
from holistic_jax.estimators.targets import normalise_sample_weight
from holistic_jax.inference.arrays import map_blocks
from holistic_jax.inference.em import EmResult, StopReason

MAX_COUNT = 2**31 - 1


class MixtureScorer(NamedTuple):
    """A fitted mixture in the form that the inference functions take."""

    params: Any
    prepare: Prepare  # runs on the host
    log_joint: Callable[..., Array]  # of `params` and prepared rows
    log_density: Callable[..., Array]


class EmRun(NamedTuple):
    """The result of one EM run, with the objective before each update."""

    params: Any
    objectives: Float[np.ndarray, " iterations"]
    stop_reason: StopReason


@dataclass(eq=False, repr=False)
class MixtureParameters:
    """The constructor parameters that all mixtures share."""

    n_components: int = 1
    _: KW_ONLY
    max_iter: int = 100
    tol: float = 1e-3
    n_init: int = 1
    random_state: int | RandomState | None = None


class MixtureEstimator(MixtureParameters, DensityMixin, BaseEstimator, ABC):
    """Base of mixtures that are fitted by EM."""

    weights_: Float[np.ndarray, " K"]
    _parameters_per_column: int  # of one component

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Run EM from `n_init` k-means initialisations, and keep the best result.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : ignored
            Present for scikit-learn's API.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. A row of weight 2 counts as two rows of weight 1.

        Returns
        -------
        self
        """
        self._check_settings()
        x = self._validate_rows(X, reset=True)
        weights = normalise_sample_weight(sample_weight, len(x))
        if not weights.all():
            x, weights = x[weights > 0], weights[weights > 0]
        if len(x) < self.n_components:
            warn(f"{len(x)} rows are too few for {self.n_components} components: fitting {len(x)}")
        rng, count = check_random_state(self.random_state), min(int(self.n_components), len(x))
        with jax.enable_x64(True):
            runs = (self._run_em(rng, x, weights, count) for _ in range(self.n_init))
            best = max(runs, key=lambda run: np.nan_to_num(run.objectives[-1], nan=-np.inf))
        self.weights_ = np.exp(np.asarray(best.params.log_weights, float))
        self.weights_ /= self.weights_.sum()
        self._set_components(best.params)
        self._record_convergence(best)
        return self

    def fit_predict(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Int[np.ndarray, " N"]:
        """Fit, then predict the component of each training row.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        ndarray of int of shape (n_samples,)
        """
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def score_samples(self, X: ArrayLike) -> Float[np.ndarray, " N"]:
        """Compute the log density of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return np.asarray(self._score_rows(X).astype(float) + self._compute_log_jacobian())

    def score(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the weighted mean log density of the rows.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
        """
        densities = self.score_samples(X)
        weights = normalise_sample_weight(sample_weight, len(densities))
        return float(np.average(densities, weights=weights))

    def bic(self, X: ArrayLike) -> float:
        """Compute the Bayesian information criterion. Lower is better.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        float
        """
        densities = self.score_samples(X)
        per_component = self._parameters_per_column * self.n_features_in_ + 1
        n_parameters = len(self.weights_) * per_component - 1
        return float(n_parameters * np.log(len(densities)) - 2 * densities.sum())

    def predict(self, X: ArrayLike) -> Int[np.ndarray, " N"]:
        """Predict the index of each row's most probable component.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of int of shape (n_samples,)
        """
        return self._score_rows(X, _argmax_rows).astype(np.intp)

    def predict_proba(self, X: ArrayLike) -> Float[np.ndarray, "N K"]:
        """Compute each row's posterior over the components.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        posterior = self._score_rows(X, jax.nn.softmax).astype(float)
        posterior /= posterior.sum(1, keepdims=True)
        return posterior

    def sample(self, n_samples: int = 1) -> tuple[Matrix, Int[np.ndarray, " N"]]:
        """Draw random rows. With an integer `random_state`, every call returns the same rows.

        Parameters
        ----------
        n_samples : int, default=1
            The number of rows.

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
        components : ndarray of int of shape (n_samples,)
            The component that generated each row.
        """
        check_is_fitted(self, "weights_")
        check_count("n_samples", n_samples, 1, MAX_COUNT)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        components = rng.choice(len(self.weights_), n_samples, p=self.weights_)
        return self._sample_rows(rng, components), components

    @abstractmethod
    def _run_em(self, rng: RandomState, x: Matrix, weights: np.ndarray, count: int) -> EmRun:
        """Fit `count` components from one initialisation. The result is in the data's units."""

    @abstractmethod
    def _set_components(self, params: Any) -> None:
        """Set the fitted attributes that describe the components."""

    @abstractmethod
    def _build_scorer(self) -> MixtureScorer: ...

    @abstractmethod
    def _sample_rows(self, rng: np.random.Generator, components: np.ndarray) -> Matrix: ...

    def _check_settings(self) -> None:
        for name in ("n_components", "max_iter", "n_init"):
            check_count(name, getattr(self, name), 1, MAX_COUNT)
        if not (isinstance(self.tol, Real) and self.tol >= 0):
            raise HolisticError(f"tol must be a non-negative number, not {self.tol!r}")

    def _validate_rows(self, X: ArrayLike, reset: bool) -> Matrix:
        return np.asarray(validate_data(self, X, reset=reset, dtype=[np.float64, np.float32]))

    def _iterate_em(self, run_step: Callable[[Any], EmResult[Any]], params: Any) -> EmRun:
        """Loop on the host, so that each step may be compiled for its own parameters."""
        objectives, stop_reason = [-np.inf], StopReason.ITERATION_LIMIT
        while stop_reason is StopReason.ITERATION_LIMIT and len(objectives) <= self.max_iter:
            result = run_step(params)
            params, stop_reason = result.params, StopReason(int(result.stop_reason))
            objectives.append(float(result.objective))
            change = abs(objectives[-1] - objectives[-2])
            if stop_reason is not StopReason.NOT_FINITE and change < self.tol:
                stop_reason = StopReason.CONVERGED
        return EmRun(jax.device_get(params), np.array(objectives[1:]), stop_reason)

    def _record_convergence(self, run: EmRun) -> None:
        self.lower_bounds_, self.lower_bound_ = run.objectives, float(run.objectives[-1])
        self.n_iter_, self.stop_reason_ = len(run.objectives), run.stop_reason.name.lower()
        self.converged_ = run.stop_reason is StopReason.CONVERGED
        if run.stop_reason is StopReason.NOT_FINITE:
            problem = f"iteration {self.n_iter_} was not finite; keeping the previous parameters"
        elif run.stop_reason is StopReason.ITERATION_LIMIT and self.tol > 0:
            problem = f"it reached max_iter={self.max_iter}; increase max_iter or tol"
        else:
            return
        warnings.warn(f"EM did not converge: {problem}", ConvergenceWarning, stacklevel=3)

    def _score_rows(self, X: ArrayLike, reduce: Callable[..., Array] | None = None) -> np.ndarray:
        """Return `reduce` of the rows' log joints or, without it, their log densities."""
        check_is_fitted(self, "weights_")
        x = self._validate_rows(X, reset=False)
        with jax.enable_x64(True):
            params, prepare, log_joint, log_density = self._build_scorer()
        score = log_joint if reduce else log_density
        return map_rows(partial(_score_blocks, score, reduce or jnp.asarray, params), x, prepare)

    def _compute_log_jacobian(self) -> float:
        """Return the term that converts a prepared row's log density to the data's units."""
        return 0.0

    def _compute_log_weights(self) -> Float[np.ndarray, " K"]:
        check_is_fitted(self, "weights_")
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.weights_))


_argmax_rows = partial(jnp.argmax, axis=1)  # one object, so that `jit` caches by it


@partial(jax.jit, static_argnums=(0, 1))
def _score_blocks(
    score: Callable[..., Array], reduce: Callable[..., Array], params: Any, rows: Array
) -> Array:
    return map_blocks(lambda block: reduce(score(params, block)), rows)

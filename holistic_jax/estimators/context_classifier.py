"""The context layer as a scikit-learn classifier of arbitrary probability vectors."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from holistic_jax.context.layer import ContextLayer
from holistic_jax.context.model_selection import fit_context
from holistic_jax.context.semi_supervised import fit_semi_supervised_context
from holistic_jax.errors import HolisticError, resolve_seed
from holistic_jax.estimators.mixture_rows import map_rows
from holistic_jax.estimators.targets import find_unlabelled, normalise_sample_weight
from holistic_jax.inference.calibration import estimate_logit_scale
from holistic_jax.recipes import load_recipe
from holistic_jax.training.training_set import MAX_CLASSES

SUM_TOLERANCE = 0.02  # rows may have been rounded, or stored in half precision


@dataclass(frozen=True)
class PreprocessingParameters:
    """Tuned constants for interpreting rows of probabilities. No benchmark set them."""

    min_floor: float = 1e-12  # every probability is raised to at least this
    max_floor: float = 1e-3  # the largest value that replaces a zero
    # With no labels, rows are sharpened until mean(max log p − mean log p) ≥ this × log(n_columns).
    min_margin: float = 1.25
    alignment_prior_odds: float = 10  # that column i is class i, as in `predict_proba`


PREPROCESSING = PreprocessingParameters()


@dataclass(eq=False, repr=False)
class ContextClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Classifier that fits a density to each class's probability vectors and applies Bayes' rule.

    The rows may be SMNs or another model's softmax. Fit it to rows that the other model was not
    trained on, such as those of `cross_val_predict`.

    Parameters
    ----------
    context : {"dirichlet", "logistic-normal"} or callable, default="dirichlet"
        The class-conditional density, or a NumPyro program `program(log_smns, y, n_classes)`.
    inference : {"auto", "em", "svi", "nuts"}, default="auto"
        "auto" selects EM if the context supports it, and otherwise SVI.
    prior : {"training", "equal"}, default="training"
        The class prior: the training frequencies, or uniform.
    svi_steps : int, default=2000
        The number of SVI steps.
    draws : int, default=500
        The number of posterior draws from SVI, or from each of the two NUTS chains.
    random_state : int or None, default=0
        Seed of every random choice. None draws a seed.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_features_in_ : int
        The number of columns.
    floor_ : float
        The value that replaces a zero: half the smallest positive training probability, clipped
        to [1e-12, 1e-3].
    posterior_ : ArviZ data or None
        The posterior of the context's parameters after "svi" or "nuts"; None after "em".
    """

    context: str | Callable[..., Any] = "dirichlet"
    inference: str = "auto"
    _: KW_ONLY
    prior: str = "training"
    svi_steps: int = 2000
    draws: int = 500
    random_state: int | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit the class densities and calibrate the probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_columns)
            Non-negative rows that sum to 1, within 0.02.
        y : array-like of shape (n_samples,), default=None
            Class labels. None, NaN or -1 marks a row as unlabelled, and its class is then latent.
            With no labels at all, column i is class i.

        Returns
        -------
        self : ContextClassifier
        """
        settings = self.get_params(deep=False)
        seed = resolve_seed(settings.pop("random_state"))
        config = load_recipe(**settings, softening=0).context_config
        p = self._validate_rows(X, ensure_min_features=2)
        classes, targets = _encode_targets([None] * len(p) if y is None else y, *p.shape)
        if (count := max(len(classes), p.shape[1])) > MAX_CLASSES:
            raise HolisticError(f"{count:,} classes or columns; the limit is {MAX_CLASSES:,}")
        config.check_dimensions(p.shape[1], len(classes))
        floor = p[p > 0].min() / 2
        self.floor_ = float(np.clip(floor, PREPROCESSING.min_floor, PREPROCESSING.max_floor))
        log_p, is_labelled = self._compute_logs(p), targets.any(1)
        aligned = not is_labelled.any() or _are_columns_classes(log_p, targets)
        power = 1.0 if is_labelled.any() else _compute_sharpening_power(log_p)
        fit = fit_context if is_labelled.all() else fit_semi_supervised_context
        rows = log_softmax(power * log_p, -1)[:, None, None]
        layer, self.diagnostics_, *_ = fit(config, rows, targets, classes.tolist(), aligned, seed)
        self.layer_, self.classes_ = layer._replace(softening=power * layer.softening), classes
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_columns)
            Rows of probabilities.

        Returns
        -------
        ndarray of shape (n_samples,)
            Entries of `classes_`.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[class_indices])

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on the labelled rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_columns)
            Rows of probabilities.
        y : array-like of shape (n_samples,)
            True labels. Rows that are marked as unlabelled are excluded.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. None weights all rows equally.

        Returns
        -------
        float
        """
        y_pred, y_true = self.predict(X), column_or_1d(np.asarray(y, object))
        check_consistent_length(y_pred, y_true)
        mask = ~find_unlabelled(y_true, classes=self.classes_.tolist())
        weights = normalise_sample_weight(sample_weight, len(y_true))[mask]
        return float(accuracy_score(y_true[mask].tolist(), y_pred[mask], sample_weight=weights))

    def predict_proba(self, X: ArrayLike) -> Float[np.ndarray, "rows classes"]:
        """Predict calibrated class probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_columns)
            Rows of probabilities.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Rows that sum to 1, with columns in the order of `classes_`.
        """
        check_is_fitted(self, "classes_")
        p, layer = self._validate_rows(X, reset=False), jax.device_put(self.layer_)
        log_cmns = map_rows(partial(_compute_log_cmns, layer), p, self._compute_logs)
        return np.asarray(softmax(log_cmns.astype(float), 1))

    def sample_proba(self, X: ArrayLike) -> Float[np.ndarray, "draws rows classes"]:
        """Predict class probabilities under each posterior draw, after "svi" or "nuts".

        The draws cover only the uncertainty of the context's parameters: not that of the model
        that produced the rows, of the calibration, or of the choice of context.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_columns)
            Rows of probabilities.

        Returns
        -------
        ndarray of shape (n_draws, n_samples, n_classes)
        """
        check_is_fitted(self, "classes_")
        log_p, layer = self._compute_logs(self._validate_rows(X, reset=False)), self.layer_
        if not self.diagnostics_.posteriors:
            raise HolisticError("EM gives no draws; fit with inference='svi' or 'nuts'")
        softened = log_softmax(float(layer.softening) * log_p, -1)
        scores = self.diagnostics_.posteriors[0].compute_log_densities(softened)
        return np.asarray(softmax(layer.scale * scores.astype(float) + layer.log_prior, 2))

    @property
    def posterior_(self) -> Any:
        """ArviZ data after "svi" or "nuts"; None after "em"."""
        check_is_fitted(self, "classes_")
        columns = getattr(self, "feature_names_in_", range(self.n_features_in_))
        return self.diagnostics_.to_arviz(list(columns), self.classes_.tolist())

    def _validate_rows(self, X: ArrayLike, **options: Any) -> Float[np.ndarray, "rows columns"]:
        p: np.ndarray = validate_data(self, X, dtype=float, **options)
        if (is_invalid := (p.min(1) < 0) | (np.abs(p.sum(1) - 1) > SUM_TOLERANCE)).any():
            index = is_invalid.argmax()
            raise HolisticError(
                f"row {index} is not probabilities: its minimum is {p[index].min():.3g} and its "
                f"sum is {p[index].sum():.3g}; apply softmax to logits, or normalise counts"
            )
        return p

    def _compute_logs(self, p: np.ndarray) -> Float[np.ndarray, "rows columns"]:
        smoothed = np.where(p > 0, np.maximum(p, PREPROCESSING.min_floor), self.floor_)
        return np.asarray(log_softmax(np.log(smoothed), -1), np.float32)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        tags.target_tags.required = False
        return tags


@jax.jit
def _compute_log_cmns(layer: ContextLayer, log_p: jax.Array) -> jax.Array:
    return jax.vmap(layer.log_cmn)(log_p[:, None, None])


def _are_columns_classes(log_p: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether column i is the probability of class i.

    It is if, for most classes, their own column is the most above its mean. A few labels often fail
    that test by chance, so it also is if they are more probable under their rows than uniformly.
    """
    if log_p.shape != targets.shape:
        return False
    excess = targets.T @ (log_p - log_p[targets.any(1)].mean(0))
    calibrated = log_softmax(estimate_logit_scale(log_p) * log_p, -1)
    log_ratio = np.sum(calibrated[targets] + np.log(len(excess)))
    log_odds = log_ratio + np.log(PREPROCESSING.alignment_prior_odds)
    return bool(np.mean(excess.argmax(1) == np.arange(len(excess))) > 0.5 or log_odds > 0)


def _encode_targets(y: Any, n_rows: int, n_columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes and a rows × classes indicator matrix, all False in an unlabelled row."""
    column = column_or_1d(y, warn=True)
    if len(column) != n_rows:
        raise HolisticError(f"X has {n_rows} rows, but y has {len(column)} labels")
    is_labelled = ~find_unlabelled(np.asarray(y, object), n_columns)  # `column` has "nan" for NaN
    if not is_labelled.any():
        if column.dtype.kind == "f":  # reject a `y` that is all NaN
            assert_all_finite(column, input_name="y")
        return np.arange(n_columns), np.zeros((n_rows, n_columns), bool)
    labels = column if is_labelled.all() else np.array(column[is_labelled].tolist())
    assert_all_finite(labels, input_name="y")
    check_classification_targets(labels)
    classes, class_indices = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise HolisticError("y has only one class; at least two are required")
    targets = np.zeros((n_rows, len(classes)), bool)
    targets[is_labelled, class_indices] = True
    return classes, targets


def _compute_sharpening_power(log_p: np.ndarray) -> float:
    """Return the power ≥ 1 that sharpens nearly uniform rows, in which EM finds no classes."""
    margin = np.mean(log_p.max(1) - log_p.mean(1))
    return float(max(1, PREPROCESSING.min_margin * np.log(log_p.shape[1]) / (margin + 1e-6)))

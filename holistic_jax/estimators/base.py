"""Base classes that give image estimators scikit-learn's conventions."""

# mypy: allow-subclassing-any

import inspect
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.metrics import make_scorer
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from holistic_jax.data.labels import Labels, build_indicators, normalise_labels
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError, report_input
from holistic_jax.estimators.targets import clear_unlabelled, normalise_sample_weight
from holistic_jax.features.cache import cached_features
from holistic_jax.images.reading import ImageSource

Images = Iterable[ImageSource]
_SKLEARN_METHODS = {"fit", "fit_transform", "transform", "predict", "predict_proba", "score"}
_KEYWORD_ALIASES = {"images": "X", "labels": "y"}


class ImageInputMixin:
    """Declares that `X` holds images, and accepts `images` and `labels` for `X` and `y`.

    The signatures must use `X` and `y`: metadata routing treats any other parameter as metadata.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Wrap after `set_output` has, because its wrapper accepts only `X`.
        super().__init_subclass__(**kwargs)
        for name, method in vars(cls).copy().items():
            if inspect.isfunction(method) and name in _SKLEARN_METHODS:
                setattr(cls, name, _add_keyword_aliases(method))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.two_d_array = False
        tags.input_tags.string = True
        return tags


def _add_keyword_aliases(method: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(method, annotation_format=Format.FORWARDREF).parameters
    aliases = {alias: name for alias, name in _KEYWORD_ALIASES.items() if name in parameters}

    @wraps(method)
    def call_method(*args: Any, **kwargs: Any) -> Any:
        renamed = {name: kwargs.pop(alias) for alias, name in aliases.items() if alias in kwargs}
        return method(*args, **kwargs, **renamed)

    return call_method


class ImageTransformer(
    ImageInputMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator
):
    """Base of image transformers. A subclass defines `transform` and `_n_features_out`."""

    def fit_transform(self, X: Images, y: Labels | None = None, **fit_params: Any) -> Any:
        """Fit, then transform the same images. Expensive features are extracted once.

        Parameters
        ----------
        X : iterable of images
            Training images. Also accepted as `images`.
        y : iterable of length n_images, default=None
            Labels, as in `fit`. Also accepted as `labels`.
        **fit_params
            Passed to `fit`.

        Returns
        -------
        ndarray of shape (n_images, n_features_out)
            The result of `transform`; a data frame after `set_output(transform="pandas")`.
        """
        X = to_image_list(X) if isinstance(X, Iterator) else X  # a Series keeps its index
        with cached_features(all_patches=False):
            return self.fit(X, y, **fit_params).transform(X)


class ImageClassifier(ImageInputMixin, ClassifierMixin, BaseEstimator):
    """Base of image classifiers. A subclass defines `fit`, `classes_` and `class_scores`.

    Results have one row per input image. A skipped image has NaN scores and the label None.
    """

    classes_: np.ndarray

    def class_scores(self, images: Images) -> Float[np.ndarray, "images classes"]:
        """Return a score for each class in `classes_`. The predicted class has the highest."""
        raise NotImplementedError

    def predict(self, X: Images) -> np.ndarray:
        """Predict the class with the highest score.

        Parameters
        ----------
        X : iterable of images
            Images to classify. Also accepted as `images`.

        Returns
        -------
        ndarray of shape (n_images,)
            Entries of `classes_`. If an image is skipped, this is a masked array in which its
            entry reads as None; scikit-learn's metrics count it as incorrect.
        """
        scores = self.class_scores(X)
        if len(self.classes_) == 2:  # multiclass metrics accept the sentinel label of `Predictions`
            scores = fill_skipped_rows(scores.astype(float), self.classes_)
        return Predictions.from_scores(scores, self.classes_)

    def score(self, X: Images, y: Labels, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on the readable, labelled images.

        Parameters
        ----------
        X : iterable of images
            Test images. Also accepted as `images`.
        y : iterable of length n_images
            One label, or one list of labels, per image. Also accepted as `labels`.
        sample_weight : array-like of shape (n_images,), default=None
            Non-negative weights. None weights all images equally.

        Returns
        -------
        float
            The weighted fraction of images whose predicted class is among their labels.
        """
        check_is_fitted(self)
        images, classes = to_image_list(X), self.classes_.tolist()
        y, is_unlabelled = clear_unlabelled(y, classes)
        captions = normalise_labels(y, len(images))
        weights = normalise_sample_weight(sample_weight, len(images)) * ~is_unlabelled
        scores = self.class_scores(images)
        labels = {str(label) for caption in captions for label in caption}
        reason = "not seen in training, so never predicted"
        for label in sorted(labels - set(map(str, classes))):
            report_input(f"class '{label}'", reason, skipped=False)
        weights[np.isnan(scores).any(1)] = 0
        if not weights.any():
            raise HolisticError("no usable image to score")
        is_correct = build_indicators(captions, classes)[range(len(images)), scores.argmax(1)]
        return float(np.average(is_correct, weights=weights))


class Predictions(np.ma.MaskedArray):
    """Predicted labels in which the entry of a skipped image is masked, and reads as None.

    scikit-learn's metrics cannot sort None among labels. They ignore the mask and read a sentinel
    label that is not a class, so a skipped image counts as incorrect.
    """

    @classmethod
    def from_scores(cls, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return each row's highest-scoring class, as a plain array if no row is NaN."""
        labels, is_skipped = classes[scores.argmax(1)], np.isnan(scores).any(1)
        if not is_skipped.any():
            return np.asarray(labels)
        sentinel = "" if classes.dtype.kind == "U" else min(0, int(classes.min())) - 1
        return cls(np.where(is_skipped, sentinel, labels), is_skipped)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.unique:  # metrics such as F1 must find the sentinel among the labels
            return np.unique(np.asarray(self), *args[1:], **kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        entry = super().__getitem__(index)
        return None if entry is np.ma.masked else entry

    def __eq__(self, other: object) -> Any:
        return np.array(self.tolist(), object) == other

    def __ne__(self, other: object) -> Any:
        return ~(self == other)


def fill_skipped_rows(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Under a scikit-learn scorer, replace NaN rows by uniform ones that rank the true class last.

    Metrics reject NaN, and binary ones a third label. A scorer calls the same methods as a user,
    who must get NaN and None, and cannot exclude a sample. Only its stack frame identifies it, and
    only its `y_true` tells which label is incorrect. Without that frame, `scores` is unchanged.
    """
    is_skipped = np.isnan(scores).any(1, keepdims=True)
    for frame, _ in traceback.walk_stack(None) if is_skipped.any() else ():
        if frame.f_globals.get("__name__") == make_scorer.__module__ and "y_true" in frame.f_locals:
            labels = normalise_labels(frame.f_locals["y_true"], len(scores))
            is_true = build_indicators(labels, classes.tolist())
            is_filled = is_skipped & is_true.any(1, keepdims=True)
            return np.where(is_filled, 1 / len(classes) - 1e-12 * is_true, scores)
    return scores

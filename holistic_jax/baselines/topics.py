"""Topic models of visual words: LDA with a class variable, and pLSA with an SVM.

Shapes: N images, V visual words, K topics, C classes.
"""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from sklearn.utils.validation import check_is_fitted

from holistic_jax.baselines.base import BATCH_SIZE, Vectors
from holistic_jax.baselines.svm import build_radial_kernels, fit_svm
from holistic_jax.baselines.visual_words import WordBaseline
from holistic_jax.errors import HolisticError, check_count
from holistic_jax.estimators.base import Images, ImageTransformer
from holistic_jax.inference.arrays import compute_padded_size, pad_rows
from holistic_jax.inference.lda import (
    Lda,
    class_posteriors,
    fit_lda,
    initialise_topics,
    normalise_topics,
)
from holistic_jax.inference.plsa import fit_plsa, fold_in
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.progress import track_progress

Variant = Literal["shared", "topic-supervised", "class-specific"]


@dataclass(frozen=True)
class TopicParameters:
    """Tuned constants of the topic baselines.

    They were cross-validated on the training images of one N15 split, with SIFT on a grid.
    """

    prior_iterations: int = 10  # LDA iterations that also fit α, after those that fit only topics
    fold_in_steps: int = 10  # of pLSA; early stopping smooths the proportions, which helps the SVM


TOPIC_PARAMETERS = TopicParameters()


class TopicBaseline(ImageTransformer, WordBaseline):
    """Base of the topic models, which are both classifiers and transformers."""

    n_topics: int
    max_iter: int
    topics_: Float[np.ndarray, "*C K V"]

    def transform(self, X: Images) -> Float[np.ndarray, "images dimension"]:
        """Infer each image's topic proportions.

        Parameters
        ----------
        X : iterable of path, bytes, file object, PIL image or ndarray
            Images to transform. Also accepted as `images`.

        Returns
        -------
        ndarray of shape (n_images, dimension_)
            Rows that sum to 1; NaN for a skipped image. `ClassLDA` returns the posterior mean
            under the predicted class.
        """
        check_is_fitted(self, "classes_")
        return self._map_vectors(self._infer_proportions, X, self.dimension_)

    @property
    def _n_features_out(self) -> int:
        return self.dimension_

    def check_settings(self) -> None:
        """Also validate `n_topics` and `max_iter`."""
        super().check_settings()
        check_count("n_topics", self.n_topics, 1, 1024)
        check_count("max_iter", self.max_iter, 1, 100_000)

    def _infer_proportions(self, counts: Vectors) -> Float[np.ndarray, "N dimension"]:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class ClassLDA(TopicBaseline):
    """LDA with one Dirichlet prior over topics per class (HCM Fig. 8c).

    It predicts the class with the highest ELBO.

    Parameters
    ----------
    n_topics : int, default=40
        The number of topics, from 1 to 1024.
    variant : {"shared", "topic-supervised", "class-specific"}, default="shared"
        - "shared": all classes share `n_topics` topics.
        - "topic-supervised": each class's word histogram is one topic; `n_topics` is ignored.
        - "class-specific": each class has its own `n_topics` topics.
    n_words : int, default=400
        The vocabulary size, from 2 to 8192.
    max_iter : int, default=30
        The maximum number of variational EM iterations that fit the topics, before at most 10 that
        also fit the priors. With "topic-supervised", they fit only the priors.
    recipe : str, path-like or Recipe, default="hcm"
        The recipe that defines the patch features.
    random_state : int or None, default=0
        Seed of every random choice. None draws a seed.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    words_ : VisualWords
        The fitted vocabulary.
    topics_ : ndarray of shape (n_topics, n_words)
        Each topic's word distribution. The shape is (n_classes, n_words) for "topic-supervised",
        and (n_classes, n_topics, n_words) for "class-specific".
    alpha_ : ndarray of shape (n_classes, n_topics)
        Each class's Dirichlet prior; (n_classes, n_classes) for "topic-supervised".
    dimension_ : int
        The total number of topics, which is the width of `transform`.
    """

    n_topics: int = 40
    _: KW_ONLY
    variant: Variant = "shared"
    n_words: int = 400
    max_iter: int = 30

    _has_svm = False

    def check_settings(self) -> None:
        """Also validate `variant`."""
        super().check_settings()
        if self.variant not in (variants := get_args(Variant)):
            raise HolisticError(f"unknown variant {self.variant!r}; choose {', '.join(variants)}")

    def _fit_classifier(self, vectors: Vectors, targets: np.ndarray, seed: int) -> None:
        key, n_classes = jax.random.key(seed), targets.shape[1]

        def fit_class(index: int) -> Lda:
            counts = vectors[targets[:, index]]
            return self._fit_lda(jax.random.fold_in(key, index), counts, np.zeros(len(counts), int))

        if self.variant == "class-specific":
            results = map_in_threads(fit_class, range(n_classes))
            models = track_progress(results, "Fitting topics", n_classes)
            alpha, topics = map(np.stack, zip(*models, strict=True))
            self.alpha_, self.topics_ = alpha[:, 0], topics
        else:
            indices, classes = np.nonzero(targets)  # a captioned image trains each of its labels
            self.alpha_, self.topics_ = map(np.array, self._fit_lda(key, vectors[indices], classes))
        self.dimension_ = self.topics_[..., 0].size

    def _fit_lda(self, key: PRNGKeyArray, counts: Vectors, classes: Int[np.ndarray, " N"]) -> Lda:
        n_classes, is_supervised = classes.max() + 1, self.variant == "topic-supervised"
        counts = _pad_counts(counts)
        classes = np.pad(classes, (0, len(counts) - len(classes)))
        if is_supervised:
            topics = normalise_topics(jax.ops.segment_sum(counts, classes, n_classes))
        else:
            topics = initialise_topics(key, counts, int(self.n_topics))
        model = Lda(jnp.ones((n_classes, len(topics)), np.float32), topics)
        fit = partial(fit_lda, counts=counts, classes=classes, learn_topics=not is_supervised)
        if not is_supervised:
            model = fit(model, max_iter=int(self.max_iter), learn_alpha=False).params
        iterations = int(self.max_iter) if is_supervised else TOPIC_PARAMETERS.prior_iterations
        return Lda(*jax.device_get(fit(model, max_iter=iterations, learn_alpha=True).params))

    def _infer_posteriors(self, counts: Vectors) -> tuple[np.ndarray, np.ndarray]:
        """Return the variational Dirichlet (N × C × K) and the ELBO (N × C) under each class."""
        topics = self.topics_.reshape(-1, *self.topics_.shape[-2:])
        gamma, elbo = class_posteriors(self.alpha_, topics, pad_rows(counts, BATCH_SIZE)[0])
        return np.asarray(gamma)[: len(counts)], np.asarray(elbo)[: len(counts)]

    def _score_vectors(self, vectors: Vectors) -> Float[np.ndarray, "N C"]:
        return self._infer_posteriors(vectors)[1]

    def _infer_proportions(self, counts: Vectors) -> Float[np.ndarray, "N dimension"]:
        gamma, elbo = self._infer_posteriors(counts)
        is_predicted = np.arange(elbo.shape[1]) == elbo.argmax(1)[:, None]
        means = is_predicted[..., None] * gamma / gamma.sum(2, keepdims=True)
        return np.asarray(means.reshape(len(counts), -1, self.dimension_).sum(1))


@dataclass(eq=False, repr=False)
class PLSA(TopicBaseline):
    """One-vs-rest SVM on topic proportions from pLSA, which is fitted without the labels.

    Cross-validation selects the width of a radial kernel on the square roots of the proportions.

    Parameters
    ----------
    n_topics : int, default=40
        The number of topics, from 1 to 1024.
    n_words : int, default=400
        The vocabulary size, from 2 to 8192.
    max_iter : int, default=300
        The maximum number of EM iterations.
    cost : float or None, default=None
        The SVM's C. None selects 1, 10 or 100 by cross-validation.
    recipe : str, path-like or Recipe, default="hcm"
        The recipe that defines the patch features.
    random_state : int or None, default=0
        Seed of every random choice. None draws a seed.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    words_ : VisualWords
        The fitted vocabulary.
    topics_ : ndarray of shape (n_topics, n_words)
        Each topic's word distribution.
    dimension_ : int
        `n_topics`, the width of `transform`.
    """

    n_topics: int = 40
    _: KW_ONLY
    n_words: int = 400
    max_iter: int = 300
    cost: float | None = None

    def _fit_classifier(self, vectors: Vectors, targets: np.ndarray, seed: int) -> None:
        counts = _pad_counts(vectors)
        topics = initialise_topics(jax.random.key(seed), counts, int(self.n_topics))
        self.topics_ = np.array(fit_plsa(topics, counts, int(self.max_iter)).params.topics)
        self.dimension_ = len(self.topics_)
        # Fold the training images in again, so that their proportions match those of test images.
        x = self._infer_proportions(vectors)
        self.svm_ = fit_svm(x, targets, build_radial_kernels(x, [0.5]), self.cost)

    def _score_vectors(self, vectors: Vectors) -> Float[np.ndarray, "N C"]:
        return self.svm_(self._infer_proportions(vectors))

    def _infer_proportions(self, counts: Vectors) -> Float[np.ndarray, "N K"]:
        padded, steps = _pad_counts(counts, BATCH_SIZE), TOPIC_PARAMETERS.fold_in_steps
        return np.asarray(fold_in(self.topics_, padded, steps))[: len(counts)]


def _pad_counts(counts: Vectors, min_size: int = 32) -> Vectors:
    """Append rows of zeros up to a power of two, so that few shapes are compiled."""
    return pad_rows(counts, compute_padded_size(len(counts), min_size))[0]

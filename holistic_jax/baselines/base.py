"""Base classes of the baselines that read patches: the fitting steps and batched prediction."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from sklearn.utils.validation import check_is_fitted

from holistic_jax.appearance.layer import WhiteningConfig
from holistic_jax.baselines.svm import check_training_size
from holistic_jax.data.labels import Labels
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import check_positive, resolve_seed
from holistic_jax.estimators.base import ImageClassifier, Images
from holistic_jax.estimators.targets import clear_unlabelled
from holistic_jax.features.patches import DescriptorGroup, FeatureExtractor, compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.recipes import Recipe, load_recipe
from holistic_jax.recipes.recipe import Stage
from holistic_jax.storage.inputs import FilePath
from holistic_jax.training.training_set import PatchSample, TrainingSet, fit_with_retry

SAMPLE_PATCHES = 2**16  # the maximum number of patches for fitting an encoder
SAMPLE_IMAGES = 512  # the maximum number of images that they are drawn from
BATCH_SIZE = 256  # images whose vectors are in memory at once during prediction

Vectors = Float[np.ndarray, "images length"]
type Encoder = Callable[..., Any]  # maps one image's patches to a vector


# A dataclass constructor only stores, as scikit-learn requires. `==` and `repr` stay sklearn's.
@dataclass(eq=False, repr=False, kw_only=True)
class PatchReaderParameters:
    """The constructor parameters that all patch readers share."""

    recipe: FilePath | Recipe = "hcm"
    random_state: int | None = 0


class PatchReader(PatchReaderParameters):
    """Base of estimators that encode the patches of each image as one vector."""

    features_: FeatureExtractor
    encoder_: Encoder

    def resolve_recipe(self) -> Recipe:
        """Return the recipe that defines the patch features."""
        return self.recipe if isinstance(self.recipe, Recipe) else load_recipe(self.recipe)

    def check_settings(self) -> None:
        """Raise `HolisticError` for an invalid parameter, without reading an image."""
        self.resolve_recipe()

    def _map_vectors(
        self, function: Callable[[Vectors], np.ndarray], images: Images, width: int
    ) -> Float[np.ndarray, "images width"]:
        """Apply `function` to batches of encoded images. A skipped image gets a row of NaN."""
        images = to_image_list(images)
        results = np.full((len(images), width), np.nan)
        rows = map_patches(compile_batched(self.encoder_), self.features_, images, "Scoring images")
        usable = ((index, vector) for index, (_, vector) in enumerate(rows) if vector is not None)
        for batch in itertools.batched(usable, BATCH_SIZE):
            indices, vectors = zip(*batch, strict=True)
            results[list(indices)] = function(np.stack(vectors))
        return results


class PatchBaseline(PatchReader, ImageClassifier):
    """Base of classifiers that fit an image encoder, and then a classifier of its vectors."""

    cost: float | None
    dimension_: int
    _has_svm = True

    def fit(self, X: Images, y: Labels) -> Self:
        """Fit the encoder and the classifier.

        Parameters
        ----------
        X : iterable of path, bytes, file object, PIL image or ndarray
            Training images, at most 20,000 for an SVM. Unreadable ones are skipped and reported.
            Also accepted as `images`.
        y : iterable of length n_images
            One label, or one list of labels, per image. An image trains each of its labels; an
            unlabelled one is skipped and reported. Also accepted as `labels`.

        Returns
        -------
        self
        """
        recipe = self.resolve_recipe()
        return self._fit(X, y, recipe.extractor, partial(self._encode, recipe))

    def _fit(
        self,
        images: Images,
        labels: Labels,
        extractor: FeatureExtractor,
        encode: Callable[[TrainingSet, int], tuple[Encoder, Vectors]],
        keep_features: bool = False,
    ) -> Self:
        self.check_settings()
        seed = resolve_seed(self.random_state)

        def fit_training_set(training: TrainingSet) -> None:
            if self._has_svm:
                check_training_size(len(training.images))
            encoder, vectors = encode(training, seed)
            self._fit_classifier(vectors, training.targets, seed)
            self.features_, self.encoder_ = training.extractor, encoder
            self.classes_ = np.array(training.classes)

        labels, _ = clear_unlabelled(labels)
        fit_with_retry(fit_training_set, extractor, images, labels, keep_features)
        return self

    def class_scores(self, images: Images) -> Float[np.ndarray, "images classes"]:
        """Score each image under each class. The predicted class has the highest score.

        Parameters
        ----------
        images : iterable of path, bytes, file object, PIL image or ndarray
            Images to score.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            SVM margins, or ELBOs for `ClassLDA`, in the order of `classes_`. NaN if skipped.
        """
        check_is_fitted(self, "classes_")
        return self._map_vectors(self._score_vectors, images, len(self.classes_))

    def check_settings(self) -> None:
        """Also validate `cost`."""
        super().check_settings()
        if self._has_svm and self.cost is not None:
            check_positive("cost", self.cost)

    def _encode(self, recipe: Recipe, training: TrainingSet, seed: int) -> tuple[Encoder, Vectors]:
        """Return a fitted encoder and the training images' vectors."""
        encoder = self._fit_encoder(recipe, training, seed)
        return encoder, encode_training_set(training, encoder)

    def _fit_encoder(self, recipe: Recipe, training: TrainingSet, seed: int) -> Encoder:
        raise NotImplementedError

    def _fit_classifier(self, vectors: Vectors, targets: np.ndarray, seed: int) -> None:
        raise NotImplementedError

    def _score_vectors(self, vectors: Vectors) -> Float[np.ndarray, "images classes"]:
        raise NotImplementedError


def encode_training_set(training: TrainingSet, encoder: Encoder, **options: Any) -> Vectors:
    """Return one vector per training image. `options` go to `TrainingSet.map_patches`."""
    vectors = training.map_patches(compile_batched(encoder), "Encoding images", **options)
    return np.stack(list(vectors))


def sample_unlabelled_patches(training: TrainingSet, seed: int) -> PatchSample:
    """Sample at most `SAMPLE_PATCHES` patches from random images, ignoring their labels."""
    indices = np.random.default_rng(seed).permutation(len(training.images))[:SAMPLE_IMAGES]
    return np.concatenate(training.sample_patches(SAMPLE_PATCHES // len(indices), seed, indices))


def get_retained_dimensions(recipe: Recipe, **changes: Any) -> dict[DescriptorGroup, int]:
    """Return the whitened dimensions per descriptor group, even if the recipe does not whiten."""
    settings = recipe.request.changes | recipe.settings | changes
    return dict(Stage([WhiteningConfig]).build_config(settings).retained_dimensions)

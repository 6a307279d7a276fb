"""The holistic context model as a scikit-learn classifier."""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float, UInt8
from sklearn.utils.validation import check_is_fitted

from holistic_jax.data.class_names import validate_names
from holistic_jax.data.labels import Label, Labels, list_label_entries, normalise_labels
from holistic_jax.data.sources import expand_unlabelled_sources, to_image_list
from holistic_jax.errors import HolisticError
from holistic_jax.estimators.base import (
    ImageClassifier,
    Images,
    ImageTransformer,
    fill_skipped_rows,
)
from holistic_jax.estimators.targets import clear_unlabelled
from holistic_jax.images.reading import ImageSource, original_indices
from holistic_jax.pipeline.concepts import ConceptScorer
from holistic_jax.pipeline.fitting import fit_pipeline
from holistic_jax.pipeline.pipeline import Description, Pipeline, Prediction, embed_images
from holistic_jax.pipeline.serialisation import load_model, save_model
from holistic_jax.recipes import Recipe, load_recipe
from holistic_jax.recipes.loading import normalise_setting_name
from holistic_jax.recipes.recipe import KEYS
from holistic_jax.storage.inputs import FilePath
lazy from holistic_jax.models import proportions_posterior

_APPEARANCE_PREFIX = "appearance__"  # of the nested parameters of a patch classifier


class ContextModel(ImageTransformer, ImageClassifier):
    """Image classifier that learns concepts from weak labels, and classes from co-occurrence.

    The appearance layer maps an image to concept probabilities, the semantic multinomial (SMN).
    The context layer maps SMNs to class probabilities, the contextual multinomial (CMN).

    An image is a path, bytes, a binary file object, a PIL image, or an array of shape
    (height, width) or (height, width, channels). Methods that take several images return one row
    per image; an unreadable image is skipped and reported, and its row is NaN.

    Parameters
    ----------
    recipe : str or path-like, default="default"
        A built-in recipe, such as "default", "fast", "hcm", "dinov2" or "siglip", or a TOML file.
    random_state : int or None, default=0
        Seed of every random choice. None draws a seed.
    **settings
        Overrides of the recipe's settings (see docs/formats.md), as in
        `ContextModel("hcm", gaussians=64)`. Every setting is also an attribute, and can be set
        by `set_params` and `GridSearchCV`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, in the column order of a CMN.
    concepts_ : ndarray of shape (n_concepts,)
        The concept labels, in the column order of an SMN. They equal `classes_` unless an
        appearance layer is reused.
    discovered_classes_ : list of str
        With the recipe "siglip", the classes that were found among unlabelled images, largest
        first. Without labels or names they are `classes_`; otherwise their images are unfamiliar.
    class_concepts_ : dict of {label: list of str}
        With the recipe "siglip", the five most characteristic concepts of each class, named or
        discovered.
    recipe_ : Recipe
        The effective settings of the fit.
    held_out_accuracy_ : float
        Accuracy on the labelled training images, each held out in turn; NaN if not measured.
    context_posterior_ : ArviZ data, list of ArviZ data, or None
        The context layer's posterior after `inference="svi"` or `"nuts"`, one per region if there
        are several. None after EM, and in a loaded model.
    stops_ : dict
        For each layer, the number of mixtures by stop reason. A loaded model lacks it.
    """

    pipeline_: Pipeline

    def __init__(
        self, recipe: FilePath = "default", *, random_state: int | None = 0, **settings: Any
    ) -> None:
        self.recipe, self.random_state = recipe, random_state
        self._setting_names = set(settings)
        for key, value in settings.items():
            setattr(self, key, value)

    def __getattr__(self, key: str) -> Any:
        """Return the recipe's value of a setting that is not overridden."""
        if key not in KEYS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {key!r}")
        return getattr(self.resolve_recipe(), key)

    def resolve_recipe(self) -> Recipe:
        """Load the recipe and apply the overridden settings."""
        return load_recipe(self.recipe, **self._get_overrides())

    def _get_overrides(self) -> dict[str, Any]:
        names = {key for key in vars(self) if normalise_setting_name(key) in KEYS}
        names |= self._setting_names  # includes misspelt ones, for `load_recipe` to reject
        return {key: value for key, value in vars(self).items() if key in names}

    @classmethod
    def from_recipe(
        cls, recipe: FilePath, *, random_state: int | None = 0, **settings: Any
    ) -> Self:
        """Construct a model, and validate the recipe and settings now instead of in `fit`.

        Parameters
        ----------
        recipe : str or path-like
            A built-in recipe's name, or a TOML file.
        random_state : int or None, default=0
            Seed of every random choice.
        **settings
            Overrides of the recipe's settings.

        Returns
        -------
        ContextModel
            An unfitted model.
        """
        load_recipe(recipe, **settings)
        return cls(recipe, random_state=random_state, **settings)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return `recipe`, `random_state` and the overridden settings.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include the parameters of a patch classifier, as `appearance__<name>`.

        Returns
        -------
        dict
        """
        params = {"recipe": self.recipe, "random_state": self.random_state, **self._get_overrides()}
        classifier: Any = params.get("appearance")
        if deep and hasattr(classifier, "get_params"):
            params |= {_APPEARANCE_PREFIX + k: v for k, v in classifier.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Validate and set parameters.

        Parameters
        ----------
        **params
            `recipe`, `random_state`, any setting, or `appearance__<name>` for a patch classifier.

        Returns
        -------
        self : ContextModel
        """
        settings = self.get_params(deep=False) | params
        recipe, random_state = settings.pop("recipe"), settings.pop("random_state")
        if hasattr(settings.get("appearance"), "set_params"):
            keys = [key for key in params if key.startswith(_APPEARANCE_PREFIX)]
            nested = {key.removeprefix(_APPEARANCE_PREFIX): settings.pop(key) for key in keys}
            settings["appearance"].set_params(**nested)
        load_recipe(recipe, **settings)
        ContextModel.__init__(self, recipe, random_state=random_state, **settings)
        return self

    def fit(
        self,
        X: Images = (),
        y: Labels | None = None,
        # Quoted, because metadata routing evaluates annotations before the class exists.
        appearance: "ContextModel | None" = None,
        *,
        names: Iterable[str] = (),
        unlabelled: Images | FilePath | None = None,
    ) -> Self:
        """Fit the appearance layer and the context layer.

        Parameters
        ----------
        X : iterable of images, default=()
            Training images. Unreadable ones are skipped and reported. Also accepted as `images`.
        y : iterable of length n_images, default=None
            One label (str or int) per image, one list of labels (a caption) per image, or a 0/1
            indicator matrix. None, NaN or -1 marks an image as unlabelled. Also accepted as
            `labels`.
        appearance : ContextModel, default=None
            A fitted model whose features and concepts are reused. Only the context layer is then
            fitted, with this recipe's semantic and context settings.
        names : iterable of str, default=()
            Zero-shot class names, which need no images. Requires the recipe "siglip".
        unlabelled : path-like, or iterable of images and directories, default=None
            Unlabelled images, for semi-supervised fitting. Cannot be combined with captions.
            Without labels or names, the recipe "siglip" discovers their classes.

        Returns
        -------
        self : ContextModel
        """
        recipe = self.resolve_recipe()
        if not isinstance(appearance, ContextModel | None):
            raise HolisticError(
                f"appearance must be a fitted ContextModel, not a {type(appearance).__name__}; "
                "read a file with ContextModel.load, or pass a classifier to the constructor"
            )
        base = None if appearance is None else appearance.get_pipeline()
        images, unlabelled = to_image_list(X), expand_unlabelled_sources(unlabelled)
        y = () if y is None else list(y) if isinstance(y, Iterator) else y
        labels, is_unlabelled = clear_unlabelled(y)
        indices = {}
        if is_unlabelled.any():
            indices = {id(image): index for index, image in enumerate(images)}
            labels = list(compress(normalise_labels(labels, len(images)), ~is_unlabelled))
            if not (names := validate_names(names)) and len(set().union(*labels)) < 2:
                marker = list_label_entries(y)[is_unlabelled.argmax()]
                raise HolisticError(
                    f"the label {marker!r} marks an unlabelled image, and the other labels have "
                    "fewer than two classes; label more images, or pass names"
                )
            unlabelled += compress(images, is_unlabelled)
            images = list(compress(images, ~is_unlabelled))
        with original_indices.set(indices):
            self.pipeline_, self.stops_ = fit_pipeline(
                recipe, images, labels, self.random_state, base, names, unlabelled
            )
        return self

    @property
    def classes_(self) -> np.ndarray:  # type: ignore[override]
        """The class labels, in the column order of a CMN."""
        return np.array(self.get_pipeline().classes)

    @property
    def concepts_(self) -> np.ndarray:
        """The concept labels, in the column order of an SMN."""
        return np.array(self.get_pipeline().concepts)

    @property
    def discovered_classes_(self) -> list[str]:
        """The names of the classes that were found among unlabelled images, largest first."""
        return list(self.get_pipeline().training_metadata.profiles.discovered_sizes)

    @property
    def class_concepts_(self) -> dict[Label, list[str]]:
        """The characteristic concepts of each class, named or discovered."""
        pipeline = self.get_pipeline()
        return pipeline.training_metadata.profiles.get_class_concepts(pipeline.classes)

    @property
    def recipe_(self) -> Recipe:
        """The effective settings of the fit."""
        return self.get_pipeline().recipe

    @property
    def context_posterior_(self) -> Any:
        """ArviZ data after the inference "svi" or "nuts"; None after EM, and in a loaded model."""
        pipeline = self.get_pipeline()
        return pipeline.diagnostics.to_arviz(pipeline.concepts, pipeline.classes)

    @property
    def held_out_accuracy_(self) -> float:
        """Accuracy on the labelled training images, each held out in turn; NaN if not measured."""
        predictions = self.get_pipeline().training_metadata.held_out_predictions
        return np.nan if predictions is None else predictions.accuracy

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        """Return the constructor call and, if fitted, a summary of the fit."""
        call = str(super().__repr__(N_CHAR_MAX))
        if not hasattr(self, "pipeline_"):
            return call
        classes, metadata = self.pipeline_.classes, self.pipeline_.training_metadata
        summary = f"{len(classes):,} classes {reprlib.repr(classes)}"
        summary += f", {len(metadata.pixel_hashes):,} labelled images"
        if metadata.n_unlabelled:
            summary += f", {metadata.n_unlabelled:,} unlabelled"
        if not np.isnan(self.held_out_accuracy_):
            summary += f", held-out accuracy {self.held_out_accuracy_:.0%}"
        return f"<{call}: {summary}>"

    def describe(self, images: Images) -> Description:
        """Compute the log SMN, the log CMN and the novelty flag in one pass over the images.

        Parameters
        ----------
        images : iterable of images
            Paths, bytes, file objects, PIL images or arrays.

        Returns
        -------
        Description
            A named tuple of `log_smn` (n_images, n_concepts), `log_cmn` (n_images, n_classes)
            and the boolean `unfamiliar` (n_images,).
        """
        prediction = self._run_pipeline(images)
        return Description(prediction.log_smn, prediction.log_cmn, prediction.unfamiliar)

    def _run_pipeline(self, images: Images) -> Prediction:
        return self.get_pipeline().predict_all(to_image_list(images))

    def smn(self, images: Images) -> Float[np.ndarray, "images concepts"]:
        """Compute semantic multinomials: concept probabilities from appearance alone.

        Parameters
        ----------
        images : iterable of images
            Paths, bytes, file objects, PIL images or arrays.

        Returns
        -------
        ndarray of shape (n_images, n_concepts)
            Rows that sum to 1, with columns in the order of `concepts_`.
        """
        return _to_probabilities(self.describe(images).log_smn)

    def cmn(self, images: Images) -> Float[np.ndarray, "images classes"]:
        """Compute contextual multinomials: class probabilities in context (HCM Eq. 7).

        Parameters
        ----------
        images : iterable of images
            Paths, bytes, file objects, PIL images or arrays.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            Rows that sum to 1, with columns in the order of `classes_`.
        """
        return _to_probabilities(self.describe(images).log_cmn)

    def transform(self, X: Images) -> Float[np.ndarray, "images dimensions"]:
        """Embed images as unit vectors whose dot products measure visual similarity.

        Parameters
        ----------
        X : iterable of images
            Paths, bytes, file objects, PIL images or arrays. Also accepted as `images`.

        Returns
        -------
        ndarray of shape (n_images, n_features_out)
            The width depends on the appearance layer; see `get_feature_names_out`.
        """
        return embed_images(self.get_pipeline(), to_image_list(X))

    @property
    def _n_features_out(self) -> int:
        return int(embed_images(self.get_pipeline(), []).shape[1])

    def predict_proba(self, X: Images) -> Float[np.ndarray, "images classes"]:
        """Predict the probability of each class.

        Parameters
        ----------
        X : iterable of images
            Paths, bytes, file objects, PIL images or arrays. Also accepted as `images`.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            The CMN. After a fit on captions, each tag's marginal probability instead, so that a
            row need not sum to 1.
        """
        prediction = self._run_pipeline(X)
        if prediction.log_tag_probabilities is None:
            probabilities = _to_probabilities(prediction.log_cmn)
        else:
            probabilities = np.exp(prediction.log_tag_probabilities, dtype=float)
        return fill_skipped_rows(probabilities, self.classes_)

    def class_scores(self, images: Images) -> Float[np.ndarray, "images classes"]:
        """Compute the logarithm of `predict_proba`.

        Parameters
        ----------
        images : iterable of images
            Paths, bytes, file objects, PIL images or arrays.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
        """
        return self._run_pipeline(images).log_probabilities

    def tags(self, images: Images) -> list[list[Label]]:
        """Predict the tags that apply to each image. Requires a fit on captions.

        Parameters
        ----------
        images : iterable of images
            Paths, bytes, file objects, PIL images or arrays.

        Returns
        -------
        list of n_images lists of labels
            Tags in descending order of probability. A skipped image has none.
        """
        classes, select_tags = self.get_pipeline().classes, self.get_pipeline().get_tag_selector()
        return [[classes[index] for index in select_tags(row)] for row in self.class_scores(images)]

    def predict_concepts(self, images: Images) -> list[list[str]]:
        """Predict the vocabulary's concepts that apply. Requires a text encoder, but no fit.

        Parameters
        ----------
        images : iterable of images
            Paths, bytes, file objects, PIL images or arrays.

        Returns
        -------
        list of n_images lists of str
            Concepts in descending order of match score. A skipped image has none.
        """
        scorer = ConceptScorer(getattr(self, "pipeline_", None) or self.resolve_recipe())
        return [list(scores or ()) for _, scores in scorer.iter_concepts(to_image_list(images))]

    def unfamiliar(self, images: Images) -> np.ndarray:
        """Detect images that are outside the training distribution.

        Parameters
        ----------
        images : iterable of images
            Paths, bytes, file objects, PIL images or arrays.

        Returns
        -------
        ndarray of bool of shape (n_images,)
            True for an image that appears to belong to none of the classes, or is skipped.
        """
        return self.describe(images).unfamiliar

    def patch_scores(self, image: ImageSource) -> Float[np.ndarray, "patches concepts"]:
        """Score each patch of one image under each concept.

        Parameters
        ----------
        image : image
            An unreadable image raises `HolisticError`.

        Returns
        -------
        ndarray of shape (n_patches, n_concepts)
            A[n, i], the log score of patch n under concept i, as the semantic rule receives it.
        """
        return self.get_pipeline().explain_image(image).scores

    def posterior(self, image: ImageSource, **options: Any) -> Any:
        """Sample the posterior of one image's concept proportions (HCM Fig. 8b).

        Requires an appearance layer whose patch scores are likelihoods, as in the recipe "hcm".

        Parameters
        ----------
        image : image
            An unreadable image raises `HolisticError`.
        **options
            Passed to `holistic_jax.models.proportions_posterior`: `method` ("nuts" by default, or
            "svi"), `draws` (1000), `chains` (4), `alpha` (the recipe's), `seed` (0) and others.

        Returns
        -------
        ArviZ data
            Its `posterior["pi"]` has the shape (n_chains, n_draws, n_concepts).
        """
        self.recipe_.appearance_config.require_likelihoods("a posterior")
        # The mixtures generate the patches of the posterior predictive.
        mixtures = getattr(self.pipeline_.layers.appearance, "mixtures", None)
        options = {"alpha": self.recipe_.alpha, "appearance": mixtures} | options
        return proportions_posterior(self.patch_scores(image), self.concepts_.tolist(), **options)

    def scorer(self) -> Callable[[UInt8[Array, "*batch H W 3"]], Float[Array, "*batch classes"]]:
        """Build a pure JAX function from pixels to log CMNs, for `jit`, `vmap` and `grad`.

        Returns
        -------
        callable
            Maps an array of shape (*batch, height, width, 3), of uint8 or of floats in [0, 1],
            to log CMNs of shape (*batch, n_classes). Each new input shape is compiled once.
        """
        return self.get_pipeline().build_scorer()

    def save(self, path: FilePath) -> None:
        """Write the fitted model to one safetensors file.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing model file is replaced.

        Raises
        ------
        HolisticError
            If `path` exists and is not a model file, or if a setting is a Python object.
        """
        save_model(self.get_pipeline(), path)

    @classmethod
    def load(cls, path: FilePath, *, weights: FilePath | None = None) -> Self:
        """Read a model file.

        Parameters
        ----------
        path : str or path-like
            A file that `save` or `holistic fit` wrote.
        weights : str or path-like, default=None
            The directory of the model's pretrained weights, if they have moved.

        Returns
        -------
        ContextModel
            A fitted model.
        """
        return cls.from_pipeline(load_model(path, weights))

    @classmethod
    def from_pipeline(cls, pipeline: Pipeline) -> Self:
        """Wrap a fitted pipeline, with the parameters that it was fitted with."""
        request = pipeline.recipe.request
        model = cls(request.base, random_state=pipeline.random_state, **request.changes)
        model.pipeline_ = pipeline
        return model

    def get_pipeline(self) -> Pipeline:
        """Return `pipeline_`, or raise scikit-learn's `NotFittedError`."""
        check_is_fitted(self, "pipeline_")
        return self.pipeline_


def _to_probabilities(log_p: np.ndarray) -> np.ndarray:
    """Exponentiate and normalise in float64, so that small probabilities do not underflow."""
    probabilities = np.exp(log_p, dtype=float)
    return np.asarray(probabilities / probabilities.sum(1, keepdims=True))

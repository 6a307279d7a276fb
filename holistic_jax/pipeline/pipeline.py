"""A fitted model, and the forward pass of an image.

image → patches → A[n, i] → log SMNs of subsets → log CMN

Shapes: B images, N patches, L concepts, C classes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from holistic_jax.appearance.layer import AppearanceLayer, VectorLayer
from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.appearance.vocabulary import Vocabulary, load_vocabulary
from holistic_jax.context.layer import ContextLayer
from holistic_jax.context.model_selection import ContextDiagnostics
from holistic_jax.context.open_set import OpenSetDetector
from holistic_jax.context.tagging import TagClassifier
from holistic_jax.data.labels import Label
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import FeatureExtractor, Patches, compile_batched
from holistic_jax.features.pixel_statistics import compute_pixel_statistics, sample_thumbnail
from holistic_jax.features.resizing import is_in_range, resize_batch
from holistic_jax.features.stream import apply_to_image, map_patches
from holistic_jax.images.reading import ImageSource
from holistic_jax.inference.semantic import floor_patches
from holistic_jax.pipeline.novelty import NoveltyDetector
from holistic_jax.pipeline.training_metadata import TrainingMetadata
from holistic_jax.recipes import Recipe


class Description(NamedTuple):
    """The result of `ContextModel.describe`, which callers may unpack into three values.

    Attributes
    ----------
    log_smn : ndarray of shape (n_images, n_concepts)
        Log concept probabilities under the appearance layer. NaN for a skipped image.
    log_cmn : ndarray of shape (n_images, n_classes)
        Log class probabilities under the context layer. NaN for a skipped image.
    unfamiliar : ndarray of shape (n_images,), dtype=bool
        Whether each image is out of distribution, or was skipped.
    """

    log_smn: Float[np.ndarray, "*B L"]
    log_cmn: Float[np.ndarray, "*B C"]
    unfamiliar: Bool[np.ndarray, "*B"]


class Prediction(NamedTuple):
    """The fields of `Description`, and tag probabilities if the model has a tag classifier."""

    log_smn: Float[np.ndarray, "*B L"]
    log_cmn: Float[np.ndarray, "*B C"]
    unfamiliar: Bool[np.ndarray, "*B"]
    log_tag_probabilities: Float[np.ndarray, "*B C"] | None = None

    @property
    def log_probabilities(self) -> Float[np.ndarray, "*B C"]:
        """The log probability that each label applies."""
        return self.log_cmn if self.log_tag_probabilities is None else self.log_tag_probabilities


class Explanation(NamedTuple):
    """One image's prediction, with the scores of its patches."""

    prediction: Prediction
    positions: Float[np.ndarray, "N 2"]  # centres (row, column), from 0 to 1
    scores: Float[np.ndarray, "N L"]  # the input of the semantic rule


class Layers(NamedTuple):
    """All fitted parameters, as one pytree."""

    appearance: AppearanceLayer
    context: ContextLayer
    novelty_detector: NoveltyDetector | None = None  # absent if there were too few images
    tag_classifier: TagClassifier | None = None  # present if fitted to captions
    # With a zero-shot appearance layer: the built-in concepts, the detector that uses them in place
    # of `novelty_detector`, and any concepts of the user's.
    general_vocabulary: Vocabulary | None = None
    open_set_detector: OpenSetDetector | None = None
    vocabulary: Vocabulary | None = None

    def predict_image(self, pooling: SmnPooling, patches: Patches) -> Prediction:
        """Run the forward pass on one image."""
        smns, detector = pooling.pool_patches(self.appearance, patches), self.novelty_detector
        unfamiliar: Any = np.False_
        if self.open_set_detector and self.general_vocabulary:
            concepts = self.general_vocabulary.embeddings
            unfamiliar = self.open_set_detector.is_novel(patches.mean_descriptor, concepts)
        elif detector:
            unfamiliar = detector.is_novel(patches, smns.subsets)
        log_tags = self.tag_classifier and self.tag_classifier.predict_log_proba(smns.scores)
        log_cmn = pooling.compute_log_cmn(self.context, smns)
        return Prediction._make((smns.whole_image, log_cmn, unfamiliar, log_tags))

    def explain_image(self, pooling: SmnPooling, patches: Patches) -> tuple[object, ...]:
        """Return the padded fields of `Explanation`, and the mask of valid patches."""
        scores = self.appearance.patch_scores(patches)
        scores = floor_patches(scores, pooling.patch_floor) if pooling.patch_floor else scores
        return self.predict_image(pooling, patches), patches.positions, scores, patches.valid


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A recipe with its fitted layers, label names and training metadata."""

    recipe: Recipe
    concepts: list[Label]  # the outputs of the appearance layer
    classes: list[Label]  # the outputs of the context layer
    layers: Layers
    training_metadata: TrainingMetadata
    random_state: int | None
    identity: str = ""  # the model ID in the file that it was loaded from
    diagnostics: ContextDiagnostics = field(default_factory=ContextDiagnostics)  # not saved
    # The layers fitted without unlabelled images. Self-training makes a model overconfident, so
    # these are used to estimate whether a prediction is correct.
    supervised_layers: Layers | None = None

    @property
    def extractor(self) -> FeatureExtractor:
        """The recipe's feature extractor."""
        return self.recipe.extractor

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The general concepts that the model stores, or else the built-in ones."""
        stored = self.layers.vocabulary or self.layers.general_vocabulary
        return stored or load_vocabulary(self.extractor)

    @cached_property
    def predict_batch(self) -> Callable[[Patches], Prediction]:
        """The compiled forward pass for a batch of images."""
        return compile_batched(Layers.predict_image, self.layers, self.recipe.pooling)

    def iter_predictions(
        self, images: Iterable[ImageSource], **options: Any
    ) -> Iterator[tuple[ImageSource, Prediction | None]]:
        """Yield (image, prediction or None if skipped). `options` go to `map_patches`."""
        return map_patches(self.predict_batch, self.extractor, images, "Classifying", **options)

    def predict_all(self, images: Iterable[ImageSource], **options: Any) -> Prediction:
        """Stack the predictions. A skipped image has NaN probabilities, and is unfamiliar."""
        nan_smn = np.full(len(self.concepts), np.nan, np.float32)
        nan_cmn = np.full(len(self.classes), np.nan, np.float32)
        nan_tags = nan_cmn if self.layers.tag_classifier else None
        skipped = Prediction(nan_smn, nan_cmn, np.array(True), nan_tags)
        return _stack_rows(self.iter_predictions(images, **options), skipped)

    def get_tag_selector(self) -> Callable[[Float[np.ndarray, " C"]], Int[np.ndarray, " tags"]]:
        """Return a function from log probabilities to tag indices, by decreasing probability."""
        if (classifier := self.layers.tag_classifier) is None:
            raise HolisticError(
                "this model has no tags; fit one on captions, where an image has several labels"
            )

        def select_tags(log_probabilities: np.ndarray) -> np.ndarray:
            order = np.argsort(-log_probabilities, kind="stable")
            return np.compress((log_probabilities >= classifier.log_thresholds)[order], order)

        return select_tags

    def explain_image(self, image: ImageSource) -> Explanation:
        """Return one image's prediction and patch scores."""
        explain = compile_batched(Layers.explain_image, self.layers, self.recipe.pooling)
        prediction, positions, scores, valid = apply_to_image(explain, self.extractor, image)
        return Explanation(prediction, positions[valid], scores[valid])

    def build_scorer(self) -> Callable[[Shaped[Array, "*B H W 3"]], Float[Array, "*B C"]]:
        """Return a jitted, differentiable function from pixels to log CMNs."""
        predict_batch, extractor = self.predict_batch, self.extractor

        def compute_log_cmns(pixels: Shaped[Array, "*B H W 3"]) -> Float[Array, "*B C"]:
            batch, batch_shape = resize_batch(pixels, extractor.working_size)
            statistics = compute_pixel_statistics(sample_thumbnail(batch))
            patches = extractor.extract_batch(batch)._replace(pixel_statistics=statistics)
            is_valid = is_in_range(pixels, len(batch))
            log_cmns = jnp.where(is_valid, predict_batch(patches).log_cmn.T, np.nan)
            return log_cmns.T.reshape(*batch_shape, -1)

        return jax.jit(compute_log_cmns)

    def infer_output_shapes(self, function: Callable[[Patches], Any]) -> Any:
        """Trace a batched `function` on dummy patches of one image, without computing it."""
        descriptors = np.ones((1, 256, sum(self.extractor.group_widths.values())), np.float32)
        patches = Patches(descriptors, descriptors[..., :2], descriptors[..., 0] > 0)
        return jax.eval_shape(function, patches)

    def __getstate__(self) -> dict[str, object]:
        return vars(replace(self))  # omits the cached `predict_batch` and its device arrays


def compute_embedding(
    layer: AppearanceLayer, patches: Patches, log_smn: Float[Array | np.ndarray, " L"]
) -> Float[Array, " d"]:
    """Normalise the layer's embedding of one image, or the centred `log_smn` if it has none."""
    embedding = layer.embed_image(patches) if isinstance(layer, VectorLayer) else None
    vector = log_smn - log_smn.mean() if embedding is None else embedding
    return vector * jax.lax.rsqrt(jnp.sum(vector**2) + 1e-12)


def embed_images(pipeline: Pipeline, images: Iterable[ImageSource]) -> Float[np.ndarray, "n d"]:
    """Return each image's unit embedding, or NaN for a skipped image."""
    embed = compile_batched(_embed_image, pipeline.layers.appearance, pipeline.recipe.pooling)
    skipped = np.full(pipeline.infer_output_shapes(embed).shape[1], np.nan, np.float32)
    return _stack_rows(map_patches(embed, pipeline.extractor, images, "Describing"), skipped)


def _embed_image(layer: AppearanceLayer, pooling: SmnPooling, patches: Patches) -> Array:
    return compute_embedding(layer, patches, pooling.pool_patches(layer, patches).whole_image)


def _stack_rows[Row](results: Iterable[tuple[ImageSource, Row | None]], skipped: Row) -> Row:
    """Stack pytrees, with `skipped` in place of None. It also gives an empty stack its shape."""
    rows = (skipped if row is None else row for _, row in results)
    stack: Row = jax.tree.map(lambda *leaves: np.stack(leaves)[1:], skipped, *rows)
    return stack

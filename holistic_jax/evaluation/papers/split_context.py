"""One recipe on one split, and the fits shared by its experiments."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from holistic_jax.appearance.layer import AppearanceFit, AppearanceLayer
from holistic_jax.appearance.pooling import PooledSmns, SmnPooling
from holistic_jax.errors import collect_reports
from holistic_jax.estimators.context_model import ContextModel
from holistic_jax.evaluation.labelled_images import LabelledImages
from holistic_jax.evaluation.papers.datasets import Dataset
from holistic_jax.features.cache import cached_features, get_or_compute
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.features.stream import apply_to_image
from holistic_jax.images.reading import ImageSource, hash_source, read_image
from holistic_jax.inference.semantic import centre_scores
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.pipeline.fitting import fit_appearance, fit_supervised
from holistic_jax.pipeline.held_out import HeldOutScores, gather_subsets
from holistic_jax.pipeline.pipeline import Pipeline, Prediction
from holistic_jax.pytrees import stack_trees
from holistic_jax.recipes import Recipe
from holistic_jax.training.training_set import TrainingSet, build_training_set, scan_images


class SplitContext:
    """Lazily fits one appearance layer, and variants of the semantic rule and context on it.

    Each image's patch scores are computed once, and cached for all variants.
    """

    def __init__(
        self, training: LabelledImages, test: LabelledImages, recipe: Recipe, seed: int
    ) -> None:
        self.training, self.test, self.recipe, self.seed = training, test, recipe, seed
        self._variants: dict[Recipe, Pipeline] = {}

    @cached_property
    def training_set(self) -> TrainingSet:
        """The scanned training images."""
        return build_training_set(self.recipe.extractor, *self.training)

    @cached_property
    def appearance(self) -> AppearanceFit:
        """The appearance layer that all variants share."""
        return fit_appearance(self.recipe, self.training_set, self.seed)[0]

    @property
    def fitted(self) -> Pipeline:
        """The variant with the recipe's own settings."""
        return self.fit_variant()

    def fit_variant(self, **settings: Any) -> Pipeline:
        """Fit a context layer with `settings` on the shared appearance layer, or reuse that fit."""
        recipe = self.recipe.replace_settings(**settings)
        if recipe not in self._variants:
            training, bias = self.training_set, self.appearance.in_sample_bias
            smns = self.compute_smns(recipe.pooling, training.images, bias)
            log_smns = gather_subsets(recipe.pooling, smns, *bias.shape)
            scores = HeldOutScores(
                appearance=self.appearance,
                concepts=training.classes,
                log_smns=log_smns[training.representative_indices],
            )
            self._variants[recipe] = fit_supervised(recipe, training, scores, self.seed)
        return self._variants[recipe]

    def build_model(self, **settings: Any) -> ContextModel:
        """Wrap the result of `fit_variant` in an estimator."""
        return ContextModel.from_pipeline(self.fit_variant(**settings))

    def describe(self, variant: Pipeline, images: Sequence[ImageSource]) -> Prediction:
        """Compute `variant.predict_all` from cached scores, with `unfamiliar` always False."""
        context, pooling = jax.device_put(variant.layers.context), variant.recipe.pooling
        log_smns, log_cmns = stack_trees(
            (smns.whole_image, _compute_log_cmn(pooling, context, smns))
            for smns in self.compute_smns(pooling, images)
        )
        return Prediction(np.asarray(log_smns), log_cmns, np.zeros(len(images), bool))

    def compute_smns(
        self, pooling: SmnPooling, images: Sequence[ImageSource], in_sample_bias: Any = None
    ) -> Iterator[PooledSmns]:
        """Pool each image's cached patch scores, minus its row of `in_sample_bias`."""
        score = compile_batched(_compute_packed_scores, self.appearance.layer)
        extractor = self.training_set.extractor

        def process_image(index: int) -> Any:
            key = self, hash_source(images[index])
            packed = get_or_compute(key, lambda: apply_to_image(score, extractor, images[index]))
            bias = 0 if in_sample_bias is None else in_sample_bias[index]
            return jax.device_get(_pool_packed_scores(pooling, packed, bias))

        return map_in_threads(process_image, range(len(images)))


def _compute_packed_scores(layer: AppearanceLayer, patches: Patches) -> Float[Array, "N L+3"]:
    """Pack scores, positions and mask as float16. Centring keeps precision and changes no SMN."""
    scores = jnp.maximum(centre_scores(layer.patch_scores(patches)), np.finfo(np.float16).min)
    return jnp.concatenate([scores, patches.positions, patches.valid[:, None]], 1, dtype=np.float16)


@jax.jit
def _pool_packed_scores(pooling: SmnPooling, packed: Array, bias: Array) -> PooledSmns:
    rows = packed.astype(np.float32)
    return pooling.pool_patch_scores(rows[:, :-3] - bias, rows[:, -3:-1], rows[:, -1] > 0)


_compute_log_cmn = jax.jit(SmnPooling.compute_log_cmn)


@contextmanager
def open_split_context(
    data: Dataset, recipe: Recipe, seed: int, all_patches: bool
) -> Iterator[SplitContext]:
    """Split the readable images and open a feature cache. Unreadable images are reported once."""
    with cached_features(all_patches=all_patches), tempfile.TemporaryDirectory() as directory:
        metadata = scan_images(recipe.extractor, data.labelled_images.images)
        training, test = (
            data.labelled_images.select_images([index for index in indices if metadata[index]])
            for indices in data.split_indices(seed)
        )
        if data.jpeg_quality is not None:
            training = _encode_jpegs(training, data.jpeg_quality, Path(directory, "training"))
            test = _encode_jpegs(test, data.jpeg_quality, Path(directory, "test"))
        with collect_reports():
            yield SplitContext(training, test, recipe, seed)


def _encode_jpegs(dataset: LabelledImages, quality: int, stem: Path) -> LabelledImages:
    def encode_image(index: int) -> str:
        path = f"{stem}-{index}.jpg"
        Image.fromarray(read_image(dataset.images[index])).save(path, quality=quality)
        return path

    return dataset._replace(images=list(map_in_threads(encode_image, range(len(dataset.images)))))

"""An SVM in the semantic space: the appearance layer's SMNs, classified with no context model."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from holistic_jax.appearance.layer import AppearanceLayer
from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.baselines.base import Encoder, PatchBaseline, Vectors, encode_training_set
from holistic_jax.baselines.svm import Svm, build_radial_kernels, fit_svm
from holistic_jax.data.labels import Labels
from holistic_jax.errors import HolisticError
from holistic_jax.estimators.base import Images
from holistic_jax.estimators.context_model import ContextModel
from holistic_jax.features.patches import Patches
from holistic_jax.pipeline.fitting import fit_appearance
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.recipes import Recipe
from holistic_jax.training.training_set import TrainingSet

POWERS = (0.0, 0.5)  # distances between the SMNs' logs, and between their square roots


@dataclass(eq=False, repr=False, kw_only=True)
class SemanticSVM(PatchBaseline):
    """An SVM on each image's whole-image SMN under the recipe's appearance layer.

    The radial kernel is selected by cross-validation.

    Parameters
    ----------
    recipe : str, path or Recipe, default="hcm"
        The recipe whose features and appearance layer are used.
    random_state : int or None, default=0
        Seed of the fit.
    cost : float or None, default=None
        The SVM's regularisation parameter C. None selects it by cross-validation.
    held_out : bool, default=False
        Whether to train on held-out SMNs, as the context layer does, instead of in-sample ones.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    dimension_ : int
        The length of the SVM's input, which is the number of concepts.
    """

    cost: float | None = None
    held_out: bool = False

    def fit(self, X: Images, y: Labels, appearance: ContextModel | None = None) -> Self:
        """Fit the appearance layer, unless one is given, and the SVM.

        Parameters
        ----------
        X : iterable of path, bytes, file object, PIL image or ndarray
            Training images. Unreadable images are skipped and reported.
        y : iterable of length n_images
            One label, or one list of labels, for each image.
        appearance : ContextModel or None, default=None
            A fitted model whose recipe and appearance layer replace those of `recipe`.

        Returns
        -------
        self : SemanticSVM
        """
        if appearance is None:
            return super().fit(X, y)
        if not (isinstance(appearance, ContextModel) and hasattr(appearance, "pipeline_")):
            raise HolisticError(f"appearance must be a fitted ContextModel, not {appearance!r}")
        base = appearance.pipeline_
        return self._fit(X, y, base.extractor, partial(self._encode_by_base, base), True)

    def _encode(self, recipe: Recipe, training: TrainingSet, seed: int) -> tuple[Encoder, Vectors]:
        appearance, _ = fit_appearance(recipe, training, seed)
        encoder = Partial(_compute_log_smn, recipe.pooling, appearance.layer)
        bias = appearance.in_sample_bias if self.held_out else None
        return encoder, encode_training_set(training, encoder, per_image_arguments=bias)

    def _encode_by_base(
        self, base: Pipeline, training: TrainingSet, seed: int
    ) -> tuple[Encoder, Vectors]:
        encoder = Partial(_compute_log_smn, base.recipe.pooling, base.layers.appearance)
        hashes = training.pixel_hashes
        bias = base.training_metadata.get_in_sample_bias(hashes) if self.held_out else None
        return encoder, encode_training_set(training, encoder, per_image_arguments=bias)

    def _fit_classifier(self, vectors: Vectors, targets: np.ndarray, seed: int) -> None:
        self.svm_, self.dimension_ = fit_smn_svm(vectors, targets, self.cost), vectors.shape[1]

    def _score_vectors(self, vectors: Vectors) -> Float[np.ndarray, "images classes"]:
        return self.svm_(np.exp(vectors, dtype=float))


def fit_smn_svm(log_smns: Vectors, targets: np.ndarray, cost: float | None = None) -> Svm:
    """Fit an SVM to SMNs, selecting among radial kernels at each of `POWERS`."""
    smns = np.exp(log_smns, dtype=float)
    return fit_svm(smns, targets, build_radial_kernels(smns, POWERS), cost)


def _compute_log_smn(
    pooling: SmnPooling, layer: AppearanceLayer, patches: Patches, bias: Array | float = 0.0
) -> Float[Array, " L"]:
    return pooling.pool_patches(layer, patches, bias).whole_image

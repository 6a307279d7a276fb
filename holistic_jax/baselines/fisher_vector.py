"""A linear SVM on Fisher vectors, with signed square roots and unit length."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from holistic_jax.appearance.fisher import compute_fisher_gradients
from holistic_jax.appearance.mixture_fitting import WeightedPoints, fit_mixture
from holistic_jax.baselines.base import (
    SAMPLE_PATCHES,
    Encoder,
    PatchBaseline,
    Vectors,
    get_retained_dimensions,
    sample_unlabelled_patches,
)
from holistic_jax.baselines.svm import fit_svm, linear_kernel
from holistic_jax.errors import check_count, warn
from holistic_jax.features.patches import Patches
from holistic_jax.features.whitening import Whitening, fit_whitening
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.inference.gaussian import Gaussians, compute_gaussian_statistics
from holistic_jax.recipes import Recipe, load_recipe
from holistic_jax.training.training_set import TrainingSet


@dataclass(frozen=True)
class FisherMixtureParameters:
    """Constants of the Fisher vector's mixture: conventional values, which no benchmark set."""

    variance_floor: float = 0.01  # the minimum variance of a whitened dimension
    max_iterations: int = 15  # of EM


FISHER_MIXTURE = FisherMixtureParameters()


def compute_fisher_vector(whitening: Whitening, mixture: Gaussians, patches: Patches) -> Array:
    """Return the signed square roots of the Fisher gradients, scaled to unit length."""
    weights = jnp.asarray(patches.valid, np.float32)
    stats = compute_gaussian_statistics(mixture, whitening(patches), weights)
    gradients = compute_fisher_gradients(mixture, stats.count, stats.total).ravel()
    magnitudes = jnp.abs(gradients)
    return jnp.sign(gradients) * jnp.sqrt(magnitudes / jnp.maximum(magnitudes.sum(), 1e-30))


@dataclass(eq=False, repr=False)
class FisherVector(PatchBaseline):
    """One-vs-rest linear SVM on each image's Fisher vector under one Gaussian mixture.

    The recipe's descriptors are extended with each patch's position and, if the training images
    are in colour, with its colour.

    Parameters
    ----------
    n_gaussians : int, default=256
        The number of mixture components, from 1 to 4096.
    patch_sizes : sequence of int or None, default=(12, 20, 32)
        Patch sizes in pixels, for SIFT on a grid. None keeps the recipe's.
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
    dimension_ : int
        The length of a Fisher vector: 2 × `n_gaussians` × the whitened descriptor's length.
    """

    n_gaussians: int = 256
    _: KW_ONLY
    patch_sizes: Sequence[int] | None = (12, 20, 32)
    cost: float | None = None

    def resolve_recipe(self) -> Recipe:
        """Return the recipe with colour enabled and `patch_sizes` applied."""
        sizes = {} if self.patch_sizes is None else {"patch_sizes": self.patch_sizes}
        changes = load_recipe(colour=True, **sizes).request.changes
        return super().resolve_recipe().replace_settings(**changes)

    def check_settings(self) -> None:
        """Also validate `n_gaussians`."""
        super().check_settings()
        check_count("n_gaussians", self.n_gaussians, 1, 4096)

    def _fit_encoder(self, recipe: Recipe, training: TrainingSet, seed: int) -> Encoder:
        sample, count = sample_unlabelled_patches(training, seed), int(self.n_gaussians)
        if len(sample) < count:
            warn(f"{len(sample)} patches are too few for n_gaussians={count}: some are unused")
        dimensions = get_retained_dimensions(recipe, position=True)
        whitening = fit_whitening(sample, training.extractor.group_widths, dimensions)
        points = WeightedPoints(*pad_rows(whitening.transform_sample(sample), SAMPLE_PATCHES))
        floor, iterations = FISHER_MIXTURE.variance_floor, FISHER_MIXTURE.max_iterations
        mixture = fit_mixture(jax.random.key(seed), points, count, floor, iterations).params
        return Partial(compute_fisher_vector, whitening, jax.device_get(mixture))

    def _fit_classifier(self, vectors: Vectors, targets: np.ndarray, seed: int) -> None:
        self.svm_ = fit_svm(vectors, targets, [linear_kernel], self.cost)
        self.dimension_ = vectors.shape[1]

    def _score_vectors(self, vectors: Vectors) -> Float[np.ndarray, "images classes"]:
        return self.svm_(vectors)

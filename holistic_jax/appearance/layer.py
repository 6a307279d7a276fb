"""The interface between patches and concepts.

Shapes: N patches, D dimensions, L concepts, F features, m support vectors.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from holistic_jax.config import Config
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import DescriptorGroup, Patches
from holistic_jax.features.whitening import Whitening
from holistic_jax.inference.arrays import matmul
from holistic_jax.inference.em import EmResult
from holistic_jax.training.training_set import PatchSample, TrainingSet

SampleSize = Annotated[int, Meta(ge=100, le=1_000_000)]
Dimensions = Annotated[int, Meta(ge=1, le=1024)]


class AppearanceLayer(Protocol):
    """Scores one image's patches. It is a named tuple of arrays, which a model file stores."""

    @property
    def whitening(self) -> Whitening:
        """The map into the space in which the layer compares patches."""

    def patch_scores(self, patches: Patches) -> Float[Array, "N L"]:
        """Return A[n, i], the log score of patch n under concept i. Padding scores 0."""

    def score_image(self, patches: Patches) -> Float[Array, " L"]:
        """Return the mean of A over the patches, which is all that Eq. 10 needs."""


@runtime_checkable
class VectorLayer(AppearanceLayer, Protocol):
    """A layer whose image scores are a kernel classifier of one vector per image."""

    def encode_image(self, patches: Patches) -> Float[Array, " F"]:
        """Return the image's vector, of about unit length."""

    def embed_image(self, patches: Patches) -> Float[Array, " d"] | None:
        """Return a short vector that approximately preserves cosines, or None if unavailable."""

    def compute_kernel(self, vectors: Float[np.ndarray, "m F"]) -> Float[np.ndarray, "m m"]:
        """Compute the Gram matrix of `vectors`."""

    def add_support_vectors(self, vectors: np.ndarray, weights: np.ndarray) -> VectorLayer:
        """Return a layer that adds `weights` (L, m) times the kernel with `vectors` (m, F)."""


class AppearanceFit(NamedTuple):
    """A fitted appearance layer, and its scores of the training images."""

    layer: AppearanceLayer
    # How much each image's scores exceed those that it would get if it were held out.
    in_sample_bias: Float[np.ndarray, "images L"]
    # The scores less that bias, if the fit computes and calibrates them.
    held_out_scores: Float[np.ndarray, "images L"] | None = None
    em_result: EmResult[None] | None = None  # the convergence of its mixtures
    # The part of `held_out_scores` that depends on no training image.
    zero_shot_scores: Float[np.ndarray, "images L"] | float = 0.0


class AppearanceConfig(Config, frozen=True):
    """A method of fitting concept models to labelled images."""

    max_patches: SampleSize = 65_536
    # Of any mixture in the layer's space, including those that visual search fits to images.
    variance_floor: Annotated[float, Meta(ge=1e-6, le=1)] = 0.01

    layer: ClassVar[Any]  # the class of the fitted layer, whose fields name its stored arrays
    supports_zero_shot: ClassVar[bool] = False  # whether a class may have no image
    # Whether A[n, i] is log p(x_n | i), up to a constant.
    has_patch_likelihoods: ClassVar[bool] = False
    # Whether `score_image` needs only the mean descriptor.
    uses_mean_descriptor_only: ClassVar[bool] = False

    def require_likelihoods(self, operation: str) -> None:
        """Raise an error that names `operation` unless patch scores are log likelihoods."""
        if not self.has_patch_likelihoods:
            raise HolisticError(
                f"{operation} needs the likelihood of each patch, and this appearance layer gives "
                "only contributions to an image score; use the recipe hcm, or appearance = 'direct'"
            )

    def can_hold_out(self, training: TrainingSet) -> bool:
        """Return whether the scores of `training`, less `in_sample_bias`, are out-of-sample."""
        return True

    def fit(self, training: TrainingSet, sample: PatchSample, seed: int) -> AppearanceFit:
        """Fit the layer. `sample` holds up to `max_patches` random patches of all the classes."""
        raise NotImplementedError


class WhiteningConfig(AppearanceConfig, frozen=True):
    """An appearance layer on the principal components of descriptors."""

    dimensions: Dimensions = 63
    colour_dimensions: Annotated[int, Meta(ge=1, le=48)] = 13
    position: bool = True

    @property
    def retained_dimensions(self) -> dict[DescriptorGroup, int]:
        """The number of components that the whitening retains in each descriptor group."""
        return {
            DescriptorGroup.SHAPE: self.dimensions,
            DescriptorGroup.WHOLE: self.dimensions,
            DescriptorGroup.COLOUR: self.colour_dimensions,
            DescriptorGroup.POSITION: 2 * self.position,
        }


def linearise_scores(
    score_mean: Callable[[Array], Array], x: Float[Array | np.ndarray, "N D"], patches: Patches
) -> Float[Array, "N L"]:
    """Score each row of `x` by the tangent of `score_mean` at their mean, preserving the mean."""
    mean = matmul(patches.pooling_weights, x)
    tangent = score_mean(mean) + matmul(x - mean, jax.jacrev(score_mean)(mean).T)
    return jnp.where(patches.valid[:, None], tangent, 0)

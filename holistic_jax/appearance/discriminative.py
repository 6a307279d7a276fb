"""A discriminative appearance layer: a linear classifier of Fisher vectors.

All concepts share the mixture, so the cost hardly grows with their number.
Shapes: N patches, D dimensions, F features, S shape features, L concepts.
"""

from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from holistic_jax.appearance.fisher import FISHER, BandedFisher, fold_mirrored_patches
from holistic_jax.appearance.greyscale import (
    blend_scores,
    compute_colour_weights,
    select_scores_by_colour,
)
from holistic_jax.appearance.layer import AppearanceFit, Dimensions, SampleSize
from holistic_jax.appearance.mixture_fitting import Iterations, MixtureConfig, WeightedPoints
from holistic_jax.appearance.sketched_pca import SketchedPca, fit_sketched_pca
from holistic_jax.appearance.vector_classifier import (
    Penalty,
    VectorClassifier,
    fit_vector_classifier,
    fit_vector_classifiers,
)
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import (
    DescriptorGroup,
    FeatureExtractor,
    Patches,
    compile_batched,
)
from holistic_jax.features.whitening import Whitening, fit_whitening, get_dimension_groups
from holistic_jax.inference.arrays import matmul, pad_rows
from holistic_jax.inference.em import EmResult
from holistic_jax.pytrees import stack_trees
from holistic_jax.training.training_set import PatchSample, TrainingSet

MAX_VECTOR_LENGTH = 500_000  # 5,000 such vectors take 10 GB

Encoders = tuple[BandedFisher, ...]  # one for shape and, in a colour model, one for colour


class FisherLayer(NamedTuple):
    """A linear classifier of banded Fisher vectors."""

    whitening: Whitening
    encoders: Encoders
    weights: Float[Array | np.ndarray, "L F"]
    # In a colour model: a second classifier, of the shape features and the intercept, and the
    # result of `compute_colour_weights`.
    shape_weights: Float[Array | np.ndarray, "L S+1"] | None = None
    colour_weights: Float[Array | np.ndarray, " L"] | None = None
    projection: SketchedPca | None = None

    def score_image(self, patches: Patches) -> Float[Array, " L"]:
        """Score the image's Fisher vector."""
        vector = _encode_patches(self.encoders, self.whitening(patches), patches.pooling_weights)
        return self._score_vector(vector, patches)

    def patch_scores(self, patches: Patches) -> Float[Array, "N L"]:
        """Return the gradient of the scores in the pooling weights, in which they are linear."""
        x, weights = self.whitening(patches), patches.pooling_weights
        encode = partial(_encode_patches, self.encoders, x, gain_weights=weights)
        vector, vjp = jax.vjp(encode, weights)
        (scores,) = jax.lax.map(vjp, self._blend_weights(patches))
        # The nonlinear part of a blend of two classifiers is added to every patch.
        residual = self._score_vector(vector, patches) - matmul(scores, weights)
        return jnp.where(patches.valid[:, None], scores.T + residual, 0)

    def encode_image(self, patches: Patches) -> Float[Array, " F"]:
        """Return the image's Fisher vector."""
        return encode_fisher_vector(self.whitening, self.encoders, patches)

    def embed_image(self, patches: Patches) -> Float[Array, " d"] | None:
        """Return the projected Fisher vector, or None if the model has no projection."""
        return None if self.projection is None else self.projection(self.encode_image(patches))

    def compute_kernel(self, vectors: Float[np.ndarray, "m F"]) -> Float[np.ndarray, "m m"]:
        """Compute the linear kernel."""
        return np.asarray(vectors @ vectors.T)

    def add_support_vectors(self, vectors: np.ndarray, weights: np.ndarray) -> FisherLayer:
        """Add `weights @ vectors` to the weights of both classifiers."""
        update, shape = weights @ vectors, self.shape_weights
        if shape is not None:
            shape = shape + np.hstack([update[:, : shape.shape[1] - 1], update[:, -1:]])
        return self._replace(weights=self.weights + update, shape_weights=shape)

    def _score_vector(self, vector: Float[Array, " F"], patches: Patches) -> Float[Array, " L"]:
        score_all = partial(matmul, self.weights, vector)
        if self.shape_weights is None or self.colour_weights is None:
            return score_all()
        shape = jnp.concatenate([vector[: self.shape_weights.shape[1] - 1], vector[-1:]])
        score_shape = partial(matmul, self.shape_weights, shape)
        return select_scores_by_colour(score_shape, score_all, self.colour_weights, patches.is_grey)

    def _blend_weights(self, patches: Patches) -> Float[Array | np.ndarray, "L F"]:
        if self.shape_weights is None or self.colour_weights is None:
            return self.weights
        shape, intercept = self.shape_weights[:, :-1], self.shape_weights[:, -1:]
        colour = jnp.zeros_like(self.weights[:, shape.shape[1] : -1])
        blend = jnp.where(patches.is_grey, 0, self.colour_weights)[:, None]
        return blend * self.weights + (1 - blend) * jnp.concatenate([shape, colour, intercept], 1)


def encode_fisher_vector(whitening: Whitening, encoders: Encoders, patches: Patches) -> Array:
    """Encode one image. Missing colour features are set to 0, which is about their mean."""
    vector = _encode_patches(encoders, whitening(patches), patches.pooling_weights)
    return vector.at[encoders[0].length : -1].multiply(~patches.is_grey)


def _encode_patches(
    encoders: Encoders, x: Float[Array, "N D"], weights: Array, gain_weights: Array | None = None
) -> Float[Array, " F"]:
    vectors = [encoder(x, weights, gain_weights) / len(encoders) ** 0.5 for encoder in encoders]
    return jnp.concatenate([*vectors, FISHER.intercept * weights.sum(keepdims=True)])


def _compute_kernels(n_shape: int, rows: np.ndarray, support: np.ndarray) -> list[np.ndarray]:
    """Compute the dot products of whole vectors, and those of vectors encoded without colour."""
    shape, rest = (rows[:, part] @ support[:, part].T for part in np.s_[:n_shape, n_shape:])
    return [shape + rest, 2 * shape + FISHER.intercept**2]


def _compute_primal_weights(classifier: VectorClassifier) -> Float[np.ndarray, "L F"]:
    weights: np.ndarray = classifier.weights @ classifier.support_vectors
    weights[:, -1] += classifier.offsets / FISHER.intercept
    return weights


class FisherConfig(MixtureConfig, frozen=True, tag="discriminative"):
    """Ridge regression on banded Fisher vectors."""

    bands: Annotated[int, Meta(ge=1, le=8)] = 3
    ridge: Penalty = 0.2
    dimensions: Dimensions = 61  # with contrast and position 64, a width that multiplies fastest
    max_patches: SampleSize = 40_000
    iterations: Iterations = 6

    layer = FisherLayer

    def __post_init__(self) -> None:
        if (length := 2 * self.gaussians * self.dimensions * (self.bands + 1)) > MAX_VECTOR_LENGTH:
            raise HolisticError(
                f"2 × gaussians × dimensions × (bands + 1) is {length:,}; "
                f"the limit is {MAX_VECTOR_LENGTH:,}"
            )

    def fit(self, training: TrainingSet, sample: PatchSample, seed: int) -> AppearanceFit:
        """Fit the encoders and a classifier and, with colour, a second classifier of shape."""
        whitening, encoders, em_result = self._fit_encoders(training.extractor, sample, seed)
        encode = compile_batched(encode_fisher_vector, whitening, encoders)
        if len(encoders) == 1:
            full = fit_vector_classifier(encode, training, self.ridge)
            bias, held_out = full.in_sample_bias, full.held_out_scores
            shape_weights = colour_weights = None
        else:
            n_shape, colour_weights = encoders[0].length, compute_colour_weights(training)
            kernels = partial(_compute_kernels, n_shape)
            full, shape = fit_vector_classifiers(encode, training, self.ridge, kernels)
            weights = _compute_primal_weights(shape)
            shape_weights = np.concatenate([2 * weights[:, :n_shape], weights[:, -1:]], 1)

            def combine_scores(shape_scores: np.ndarray, colour_scores: np.ndarray) -> np.ndarray:
                blended = blend_scores(shape_scores, colour_scores, colour_weights)
                return np.where(training.is_grey[:, None], shape_scores, blended)

            held_out = combine_scores(shape.held_out_scores, full.held_out_scores)
            in_sample = (fit.held_out_scores + fit.in_sample_bias for fit in (shape, full))
            bias = combine_scores(*in_sample) - held_out
        projection = fit_sketched_pca(full.support_vectors, seed)
        weights = _compute_primal_weights(full)
        layer = FisherLayer(whitening, encoders, weights, shape_weights, colour_weights, projection)
        return AppearanceFit(layer, bias, held_out, em_result)

    def _fit_encoders(
        self, extractor: FeatureExtractor, sample: PatchSample, seed: int
    ) -> tuple[Whitening, Encoders, EmResult[None]]:
        # Whitened with the mirrored patches, each dimension is symmetric or antisymmetric.
        mirrored = extractor.mirror_sample(sample[::2])
        augmented = sample if mirrored is None else np.concatenate([sample[::2], mirrored])
        whitening = fit_whitening(augmented, extractor.group_widths, self.retained_dimensions)
        x = whitening.transform_sample(sample)
        is_antisymmetric = np.zeros(x.shape[1], bool)
        if mirrored is not None:
            x_mirrored = whitening.transform_sample(mirrored)
            is_antisymmetric = np.einsum("nd,nd->d", x[::2], x_mirrored) < 0

        # Shape and colour get a mixture each; in a joint one, shape would dominate the components.
        groups = get_dimension_groups(extractor.group_widths, self.retained_dimensions)
        is_shared = (groups == DescriptorGroup.CONTRAST) | (groups == DescriptorGroup.POSITION)
        column_sets = [
            np.append(np.flatnonzero(groups == group), np.flatnonzero(is_shared)).astype(np.int32)
            for group in (DescriptorGroup.SHAPE, DescriptorGroup.COLOUR)
            if group in extractor.group_widths
        ]
        folded = (fold_mirrored_patches(x[:, i], is_antisymmetric[i])[0] for i in column_sets)
        key = jax.random.key(seed)
        samples = ((key, WeightedPoints(*pad_rows(rows, self.max_patches))) for rows in folded)
        fits: list[EmResult[Any]] = list(self.fit_mixtures(samples, is_small_job=True))
        band_edges = np.linspace(0, 1, self.bands + 1, dtype=np.float32)
        encoders = tuple(
            BandedFisher(columns, is_antisymmetric[columns], fit.params, band_edges)
            for columns, fit in zip(column_sets, fits, strict=True)
        )
        return whitening, encoders, stack_trees(fit._replace(params=None) for fit in fits)

"""The papers' appearance layer: a Gaussian mixture for each concept (HCM Eq. 4)."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from holistic_jax.appearance.greyscale import GREYSCALE, compute_colour_weights
from holistic_jax.appearance.layer import AppearanceFit
from holistic_jax.appearance.mixture_fitting import MixtureConfig, WeightedPoints, fit_mixture
from holistic_jax.errors import warn
from holistic_jax.features.patches import DescriptorGroup, Patches, compile_batched
from holistic_jax.features.whitening import Whitening, fit_whitening, get_dimension_groups
from holistic_jax.inference.arrays import compute_padded_size, matmul, pad_rows
from holistic_jax.inference.em import EmResult, SufficientStatistics
from holistic_jax.inference.gaussian import (
    Gaussians,
    compute_gaussian_log_density,
    compute_gaussian_statistics,
    concept_log_densities,
    update_gaussians,
)
from holistic_jax.progress import track_progress
from holistic_jax.pytrees import StaticInt, stack_trees
from holistic_jax.training.training_set import PatchSample, TrainingSet

IMAGE_COMPONENTS = 32  # the Gaussians that represent one image in hierarchical EM


class ConceptMixtures(NamedTuple):
    """A Gaussian mixture of whitened patches for each concept."""

    whitening: Whitening
    mixtures: Gaussians  # stacked, one for each concept
    # In a colour model: the dimensions that a greyscale image has.
    shape_dimensions: Int[np.ndarray, " d"] | None = None

    def patch_scores(self, patches: Patches) -> Float[Array, "N L"]:
        """Return log p(x_n | i), with colour marginalised out for a greyscale image."""
        x, (log_weights, means, variances) = self.whitening(patches), self.mixtures

        def score_columns(columns: slice | np.ndarray = slice(None)) -> Array:
            marginals = Gaussians(log_weights, means[..., columns], variances[..., columns])
            return jnp.asarray(concept_log_densities(marginals, x[:, columns], patches.valid))

        if self.shape_dimensions is None:
            return score_columns()
        score_shape = partial(score_columns, self.shape_dimensions)
        return jnp.asarray(jax.lax.cond(patches.is_grey, score_shape, score_columns))

    def score_image(self, patches: Patches) -> Float[Array, " L"]:
        """Return the mean of the patch scores."""
        return matmul(patches.pooling_weights, self.patch_scores(patches))


class DirectMixtureConfig(MixtureConfig, frozen=True, tag="direct"):
    """EM on a capped sample of each concept's patches, so that memory use is bounded."""

    whiten: bool = True  # else every entry is retained, and scaled to share one variance floor
    leave_out: bool = True  # whether the SMNs that train context approximate leave-one-out ones

    layer = ConceptMixtures
    has_patch_likelihoods = True

    @property
    def retained_dimensions(self) -> dict[DescriptorGroup, int]:
        """Without `whiten`, only the position is limited."""
        counts, position = super().retained_dimensions, DescriptorGroup.POSITION
        return counts if self.whiten else {position: counts[position]}

    def can_hold_out(self, training: TrainingSet) -> bool:
        """Return whether `leave_out` is set and any class has two distinct images."""
        return self.leave_out and bool(training.representative_targets.sum(0).max() > 1)

    def fit(self, training: TrainingSet, sample: PatchSample, seed: int) -> AppearanceFit:
        """Fit the whitening, then each concept's mixture."""
        widths, retained = training.extractor.group_widths, self.retained_dimensions
        # The papers' context would recognise a class trained in greyscale by its flatter SMNs.
        if compute_colour_weights(training).min() < GREYSCALE.min_mixture_colour_weight:
            retained |= {DescriptorGroup.COLOUR: 0}
        whitening = fit_whitening(sample, widths, retained, rotate=self.whiten)
        rng, max_images = np.random.default_rng([seed, 1]), self.max_patches // IMAGE_COMPONENTS
        pending: deque[tuple[np.ndarray, WeightedPoints, list[np.ndarray]]] = deque()

        def iter_samples() -> Iterator[tuple[PRNGKeyArray, WeightedPoints]]:
            for name, column in zip(training.classes, training.targets.T, strict=True):
                members = rng.permutation(np.flatnonzero(column))[:max_images]
                points, images = self.collect_points(training, members, whitening, seed)
                if (count := np.count_nonzero(points.weights)) < self.gaussians:
                    unit = "patches" if points.variances is None else "per-image Gaussians"
                    warn(
                        f"class '{name}' has only {count} {unit}, "
                        f"so its mixture has fewer than {self.gaussians} components"
                    )
                pending.append((members, points, images))
                yield jax.random.key(rng.integers(2**31)), points

        fits: list[EmResult[Gaussians]] = []
        bias = np.zeros(training.targets.shape, np.float32)
        results = self.fit_mixtures(iter_samples())
        for fit in track_progress(results, "Learning concepts", len(training.classes)):
            members, points, images = pending.popleft()
            # Near-duplicates are left out together.
            groups, inverse = np.unique(training.groups[members], return_inverse=True)
            if self.leave_out and images and len(groups) > 1:
                indices = (np.flatnonzero(inverse == group) for group in range(len(groups)))
                merged = [np.concatenate([images[index] for index in group]) for group in indices]
                biases = estimate_in_sample_bias(fit.params, points, merged, self.variance_floor)
                bias[members, len(fits)] = biases[inverse]
            fits.append(fit)
        result: EmResult[Any] = stack_trees(fits)
        layer = ConceptMixtures(whitening, result.params)
        if (is_colour := get_dimension_groups(widths, retained) == DescriptorGroup.COLOUR).any():
            layer = layer._replace(shape_dimensions=np.flatnonzero(~is_colour).astype(np.int32))
        return AppearanceFit(layer, bias, em_result=result._replace(params=None))

    def collect_points(
        self, training: TrainingSet, members: np.ndarray, whitening: Whitening, seed: int
    ) -> tuple[WeightedPoints, list[np.ndarray]]:
        """Return the training points of one concept's mixture, and those of each image."""
        samples = training.sample_patches(self.max_patches // len(members), seed, members)
        x, weights = pad_rows(whitening.transform_sample(np.concatenate(samples)), self.max_patches)
        ends = np.cumsum([len(sample) for sample in samples])
        return WeightedPoints(x, weights), np.split(x, ends)[:-1]


class HierarchicalMixtureConfig(DirectMixtureConfig, frozen=True, tag="hierarchical"):
    """EM on the components of each image's own small mixture."""

    def can_hold_out(self, training: TrainingSet) -> bool:
        """Return False, since the in-sample bias is estimated from patches."""
        return False

    def collect_points(
        self, training: TrainingSet, members: np.ndarray, whitening: Whitening, seed: int
    ) -> tuple[WeightedPoints, list[np.ndarray]]:
        """Return the components of the members' mixtures, and no per-image patches."""
        size = StaticInt(IMAGE_COMPONENTS)
        fit = compile_batched(fit_image_mixture, whitening, size, self.variance_floor)
        mixtures = training.map_patches(fit, "Images", members)
        log_weights, means, variances = map(np.concatenate, zip(*mixtures, strict=True))
        columns = means, np.exp(log_weights), variances
        return WeightedPoints(*(pad_rows(column, self.max_patches)[0] for column in columns)), []


def fit_image_mixture(whitening: Whitening, size: int, floor: float, patches: Patches) -> Gaussians:
    """Fit a mixture of `size` components to one image's patches."""
    points = WeightedPoints(whitening(patches), patches.valid.astype(np.float32))
    mixture: Gaussians = fit_mixture(jax.random.key(0), points, int(size), floor, 6).params
    return mixture


def estimate_in_sample_bias(
    mixture: Gaussians, points: WeightedPoints, images: list[np.ndarray], floor: float
) -> Float[np.ndarray, " images"]:
    """Return the decrease in each image's mean score after one EM step without its patches."""
    mixture = jax.device_put(mixture)
    total = _compute_statistics(mixture, points.x, points.weights)
    padded = (pad_rows(x, compute_padded_size(len(x), 256)) for x in images)
    return np.array([_compute_bias(mixture, total, x, weights, floor) for x, weights in padded])


_compute_statistics = jax.jit(compute_gaussian_statistics)


@jax.jit
def _compute_bias(
    mixture: Gaussians, total: SufficientStatistics, x: Array, weights: Array, floor: float
) -> Float[Array, ""]:
    statistics = compute_gaussian_statistics(mixture, x, weights)
    others = jax.tree.map(jnp.subtract, total, statistics)
    others = others._replace(count=jnp.where(others.count > 1e-3, others.count, 0))  # rounding
    held_out = compute_gaussian_log_density(update_gaussians(mixture, others, floor), x)
    return jnp.asarray(statistics.log_likelihood - jnp.sum(weights * held_out)) / weights.sum()

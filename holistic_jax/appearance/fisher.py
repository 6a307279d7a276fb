"""Fisher vectors: the gradient of one image's log likelihood under a mixture of all concepts.

Shapes: N patches, D dimensions, K components.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import rsqrt
from jaxtyping import Array, Bool, Float, Int

from holistic_jax.inference.arrays import safe_sqrt
from holistic_jax.inference.em import compute_mixture_statistics
from holistic_jax.inference.gaussian import Gaussians, compute_log_joint, compute_moments


@dataclass(frozen=True)
class FisherParameters:
    """Tuned constants of the Fisher vector. They are read at prediction time.

    `default`'s settings were chosen on N15, which the `accuracy` benchmark measures.
    """

    handedness_weight: float = 0.5  # the weight of the features that distinguish left from right
    intercept: float = 0.3  # the value of a constant last feature


FISHER = FisherParameters()


def compute_fisher_gradients(
    mixture: Gaussians, count: Float[Array, " K"], total: Float[Array, "K 2*D"]
) -> Float[Array, "K 2*D"]:
    """Compute the gradients for the means and the variances, which are linear in the statistics."""
    log_weights, means, variances = mixture
    first, second = jnp.split(total, 2, axis=1)
    count = count[:, None]
    d_means = (first - count * means) / jnp.sqrt(variances)
    d_variances = (second - 2 * means * first + count * (means**2 - variances)) / variances
    scale = jnp.exp(-0.5 * jnp.maximum(log_weights, -20))[:, None]
    return scale * jnp.concatenate([d_means, d_variances / 2**0.5], 1)


class BandedFisher(NamedTuple):
    """Encodes patches as the Fisher vectors of the whole image and of horizontal bands.

    A patch and its mirror image are folded into one, which doubles the effective training data.
    A few statistics of the unfolded patches still distinguish left from right.
    """

    columns: Int[np.ndarray, " D"]  # the whitened dimensions that it reads
    is_antisymmetric: Bool[np.ndarray, " D"]  # whether mirroring negates each of them
    mixture: Gaussians
    band_edges: Float[np.ndarray, " bands+1"]  # as fractions of the patches, from the top

    @property
    def length(self) -> int:
        """Per component: the gradients of the image and its bands, and 2 handedness features."""
        return 2 * self.mixture.means.size * len(self.band_edges) + 2 * len(self.mixture.means)

    def __call__(self, x: Array, weights: Array, gain_weights: Array | None = None) -> Array:
        """Encode the rows of `x`. With gains fixed by `gain_weights`, it is linear in `weights`."""
        _, gradients, handedness = sums = self._sum_bands(x, weights)
        count, reference, _ = sums if gain_weights is None else self._sum_bands(x, gain_weights)
        whole = _normalise_gradients(gradients.sum(0), reference.sum(0))
        bands = _normalise_gradients(gradients, reference)
        handedness = handedness * FISHER.handedness_weight * rsqrt(count + 1e-3)[:, None]
        return jnp.concatenate([whole, bands, handedness.ravel()])

    def _sum_bands(self, x: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Return each component's count, its gradients in each band, and its handedness."""
        x = x[:, self.columns]
        edges = jnp.round(self.band_edges * jnp.sum(weights > 0)).astype(int)
        size = min(len(x), len(x) // (len(edges) - 1) + 2)

        def sum_band(band: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            first, end = band
            start = jnp.minimum(first, len(x) - size)
            index = start + jnp.arange(size)
            rows, row_weights = (jax.lax.dynamic_slice_in_dim(a, start, size) for a in (x, weights))
            return self._compute_statistics(rows, row_weights * (index >= first) * (index < end))

        count, total, handedness = jax.lax.map(sum_band, (edges[:-1], edges[1:]))
        gradients = jax.vmap(partial(compute_fisher_gradients, self.mixture))(count, total)
        return count.sum(0), gradients, handedness.sum(0)

    def _compute_statistics(self, x: Array, weights: Array) -> tuple[Array, Array, Array]:
        folded, side = fold_mirrored_patches(x, self.is_antisymmetric)
        # The last antisymmetric dimension is the horizontal position, if that is retained.
        last = len(self.is_antisymmetric) - 1 - self.is_antisymmetric[::-1].argmax()
        handedness = jnp.stack([side, x[:, last]], 1) * self.is_antisymmetric.any()
        sufficient = jnp.concatenate([compute_moments(folded), handedness], 1)
        log_joint = compute_log_joint(self.mixture, folded)
        count, total, _ = compute_mixture_statistics(log_joint, sufficient, weights)
        return count, total[:, :-2], total[:, -2:]


def fold_mirrored_patches[Descriptors: (Array, np.ndarray)](
    x: Descriptors, is_antisymmetric: Bool[np.ndarray, " D"]
) -> tuple[Descriptors, Descriptors]:
    """Mirror the patches whose first antisymmetric dimension is negative. Also return its sign."""
    side = 1 - 2 * (x[:, is_antisymmetric.argmax()] < 0).astype(x.dtype)
    return x * (side[:, None] * is_antisymmetric + ~is_antisymmetric), side


def _normalise_gradients(gradients: Float[Array, "... K 2*D"], reference: Array) -> Array:
    """Take square roots of the entries and of each component's norm, to damp repeated patterns.

    The gains are those that give `reference` the squared norm ½.
    """
    gains = rsqrt(jnp.abs(reference) + 1e-5)
    norms = safe_sqrt(jnp.sum((reference * gains) ** 2, -1, keepdims=True)) + 1e-3
    return jnp.ravel(gradients * gains * rsqrt(2 * norms * norms.sum()))

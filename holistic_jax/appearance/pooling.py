"""Pool patch scores into the SMNs that the context layer reads.

Shapes: N patches, L concepts, C classes, R regions, S subsets.
"""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from msgspec import Meta

from holistic_jax.appearance.layer import AppearanceLayer
from holistic_jax.config import Config, Fraction
from holistic_jax.context.layer import ContextLayer
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import Patches
from holistic_jax.inference.semantic import RULES, floor_patches, log_smn, smooth, subset_log_smns


class PooledSmns(NamedTuple):
    """One image's smoothed log SMNs."""

    whole_image: Float[Array, " L"]
    subsets: Float[Array, "R S L"]  # of each region; these are what context reads
    scores: Float[Array, " L"]  # the mean scores, if the SMN is their softmax; else of the subsets


@jax.tree_util.register_static
class SmnPooling(Config, frozen=True):
    """The rule that pools patch scores, and the regions and subsets to which it applies."""

    rule: Any = "geometric"  # a name, or a user's function
    alpha: Annotated[float, Meta(ge=1, le=1e4)] = 1.0
    patch_floor: Fraction = 0.0
    smoothing: Fraction = 1e-12
    subsets: Annotated[int, Meta(ge=0, le=10_000)] = 0
    subset_size: Annotated[int, Meta(ge=1, le=1000)] = 30
    regions: Annotated[int, Meta(ge=1, le=8)] = 1
    cmn_from: Literal["subsets", "photo", "counts"] = "subsets"

    def __post_init__(self) -> None:
        if not (callable(self.rule) or self.rule in RULES):
            raise HolisticError(f"rule cannot be {self.rule!r:.60}: choose {', '.join(RULES)}")
        if self.smoothing < 1e-30 and self.rule not in ("product", "geometric", "counts"):
            raise HolisticError(
                "smoothing must be at least 1e-30 with this rule, whose SMNs can contain 0"
            )
        if self.cmn_from == "photo" and self.regions > 1:
            raise HolisticError(f"cmn_from='photo' takes no regions; got regions={self.regions}")

    @property
    def needs_likelihoods(self) -> bool:
        """Whether the rule is Bayesian. Eq. 10 only averages, and a user's rule is unchecked."""
        return self.rule in RULES and self.rule != "geometric"

    @property
    def needs_patch_scores(self) -> bool:
        """False for Eq. 10 of a whole image, which needs only the far cheaper mean score."""
        return self.rule != "geometric" or any([self.patch_floor, self.subsets, self.regions > 1])

    def pool_patches(
        self, layer: AppearanceLayer, patches: Patches, in_sample_bias: Array | float = 0.0
    ) -> PooledSmns:
        """Score and pool one image's patches, less any `in_sample_bias`."""
        if not self.needs_patch_scores:
            return self.pool_image_scores(layer.score_image(patches) - in_sample_bias)
        A = layer.patch_scores(patches) - in_sample_bias
        return self.pool_patch_scores(A, jnp.asarray(patches.positions), jnp.asarray(patches.valid))

    def pool_image_scores(self, scores: Float[Array, "... L"]) -> PooledSmns:
        """Apply Eq. 10 to mean scores."""
        whole = smooth(jax.nn.log_softmax(scores), self.smoothing)
        return PooledSmns(whole, whole[..., None, None, :], scores)

    def pool_patch_scores(
        self, A: Float[Array, "N L"], positions: Float[Array, "N 2"], valid: Bool[Array, " N"]
    ) -> PooledSmns:
        """Pool `A` over the whole image, and over the subsets of each region."""
        if self.patch_floor:
            A = floor_patches(A, self.patch_floor)
        whole = log_smn(A, self.rule, alpha=self.alpha, valid=valid)
        if self.regions > 1:
            band = (positions[:, 0] * self.regions).astype(int)
            masks = valid & (band == jnp.arange(self.regions)[:, None])
            masks = jnp.where(masks.any(1, keepdims=True), masks, valid)

            def pool_band(mask: Array) -> Array:
                return self._pool_region(A[jnp.argsort(~mask)], mask.sum())

            subsets = jax.vmap(pool_band)(masks)
        else:
            subsets = self._pool_region(A, valid.sum())[None] if self.subsets else whole[None, None]
        subsets = smooth(subsets, self.smoothing)
        return PooledSmns(smooth(whole, self.smoothing), subsets, subsets.mean((0, 1)))

    def compute_log_cmn(self, context: ContextLayer, smns: PooledSmns) -> Float[Array, " C"]:
        """Apply Eq. 7 to the subsets or to the whole image's SMN, or apply QBCE's Eq. 9."""
        if self.cmn_from == "counts":
            log_cmns = jax.vmap(context.log_cmn, 1)(smns.subsets[:, :, None])
            return log_smn(log_cmns, "counts")
        log_smns = smns.whole_image[None, None] if self.cmn_from == "photo" else smns.subsets
        return context.log_cmn(log_smns)

    def _pool_region(self, A: Float[Array, "N L"], count: Array) -> Float[Array, "S L"]:
        """Compute the SMNs of the first `count` patches."""
        if self.subsets:
            key, size = jax.random.key(0), self.subset_size
            return subset_log_smns(A, count, key, self.subsets, size, self.rule, self.alpha)
        in_region: Bool[Array, " N"] = jnp.arange(len(A)) < count
        return log_smn(A, self.rule, alpha=self.alpha, valid=in_region)[None]

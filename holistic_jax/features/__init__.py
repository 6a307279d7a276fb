"""Feature extractors, which compute the patch descriptors of an image."""

from holistic_jax.features.dct import BlockDct
from holistic_jax.features.dinov2 import Dinov2
from holistic_jax.features.interest_points import InterestSift
from holistic_jax.features.sift import DenseSift
from holistic_jax.features.siglip import Siglip

FEATURE_CONFIGS = DenseSift, InterestSift, BlockDct, Dinov2, Siglip

"""From the descriptors of patches to concept scores, and from those to SMNs."""

from holistic_jax.appearance.concept_mixtures import DirectMixtureConfig, HierarchicalMixtureConfig
from holistic_jax.appearance.discriminative import FisherConfig
from holistic_jax.appearance.kernel import KernelConfig
from holistic_jax.appearance.patch_classifier import PatchClassifierConfig
from holistic_jax.appearance.zero_shot import ZeroShotConfig

APPEARANCE_CONFIGS = (
    FisherConfig,
    KernelConfig,
    ZeroShotConfig,
    DirectMixtureConfig,
    HierarchicalMixtureConfig,
    PatchClassifierConfig,
)

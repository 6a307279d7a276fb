"""Baseline classifiers, with the same features and conventions as `ContextModel`."""

from holistic_jax.baselines.bag_of_words import BagOfWords, SpatialPyramid
from holistic_jax.baselines.fisher_vector import FisherVector
from holistic_jax.baselines.semantic_svm import SemanticSVM
from holistic_jax.baselines.topics import PLSA, ClassLDA
from holistic_jax.baselines.visual_words import VisualWords

__all__ = [
    "PLSA",
    "BagOfWords",
    "ClassLDA",
    "FisherVector",
    "SemanticSVM",
    "SpatialPyramid",
    "VisualWords",
]

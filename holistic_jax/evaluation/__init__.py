"""Evaluation of fitted models on test images."""

from holistic_jax.evaluation.scoring import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]

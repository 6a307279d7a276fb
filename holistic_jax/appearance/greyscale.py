"""Treat colour as missing data: score a greyscale image, or a class trained on them, by shape.

Shapes: L concepts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from holistic_jax.inference.compilation import compile_function
from holistic_jax.training.training_set import TrainingSet

Scores = Float[Array, "... L"]
ColourWeights = Float[Array | np.ndarray, " L"]


@dataclass(frozen=True)
class GreyscaleParameters:
    """Tuned constants for training sets that mix greyscale and colour images.

    The `trust` benchmark measures their effect. Without `min_mixture_colour_weight`, a class that
    was trained in greyscale had a recall of a fifth on colour images. No measurement of the others
    is recorded.
    """

    full_colour_fraction: float = 0.8  # the fraction of colour images that gives a class weight 1
    # The papers' mixtures ignore colour if any class's colour weight is below this.
    min_mixture_colour_weight: float = 0.5
    # The kernel layer converts up to this many images to greyscale, and projects out one principal
    # direction of the resulting changes per `images_per_direction`.
    converted_images: int = 64
    images_per_direction: int = 3


GREYSCALE = GreyscaleParameters()


def compute_colour_weights(training: TrainingSet) -> Float[np.ndarray, " L"]:
    """Compute the weight, from 0 to 1, of each class's colour model."""
    fractions = training.targets[~training.is_grey].sum(0) / training.targets.sum(0)
    return np.asarray(np.minimum(1, fractions / GREYSCALE.full_colour_fraction), np.float32)


def select_scores_by_colour(
    score_shape: Callable[[], Scores],
    score_colour: Callable[[], Scores],
    weights: ColourWeights,
    is_grey: Bool[Array, ""],
) -> Scores:
    """Return one image's log scores, and evaluate only the classifiers that it needs."""
    cases = score_shape, score_colour, lambda: blend_scores(score_shape(), score_colour(), weights)
    return jnp.asarray(jax.lax.switch(jnp.where(is_grey, 0, 2 - jnp.all(weights == 1)), cases))


@partial(compile_function, optimization_level=0)
def blend_scores(shape_scores: Scores, colour_scores: Scores, weights: ColourWeights) -> Scores:
    """Give a class 1 − weight of its probability by shape, and divide the remainder by colour."""
    colour_scores = colour_scores + jnp.log(weights)
    remainder = jax.nn.logsumexp(shape_scores + jnp.log(weights), -1, keepdims=True)
    normaliser = jax.nn.logsumexp(colour_scores, -1, keepdims=True)
    return jnp.logaddexp(shape_scores + jnp.log1p(-weights) + normaliser - remainder, colour_scores)

"""The paper's graphical models as NumPyro programs, and their posteriors as ArviZ data.

Without data a program draws every site of its figure. With data it sums the discrete sites
out, so that NUTS and SVI see only continuous ones.
"""

from holistic_jax.models.class_contexts import (
    LogRatiosToSimplex,
    dirichlet_context,
    logistic_normal_context,
)
from holistic_jax.models.class_lda import class_lda
from holistic_jax.models.concept_proportions import concept_proportions
from holistic_jax.models.context import context
from holistic_jax.models.open_set import open_set
from holistic_jax.models.patch_concepts import patch_concepts
from holistic_jax.models.posteriors import (
    context_posterior,
    program_posterior,
    proportions_posterior,
)
from holistic_jax.models.single_concept import single_concept

__all__ = [
    "LogRatiosToSimplex",
    "class_lda",
    "concept_proportions",
    "context",
    "context_posterior",
    "dirichlet_context",
    "logistic_normal_context",
    "open_set",
    "patch_concepts",
    "program_posterior",
    "proportions_posterior",
    "single_concept",
]

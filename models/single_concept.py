"""HCM Fig. 2: one concept generates every patch of an image. Shapes: N patches, L concepts."""

import numpyro
from jaxtyping import ArrayLike, Float

from holistic_jax.inference.gaussian import Gaussians
from holistic_jax.inference.semantic import compute_single_concept_log_likelihood
from holistic_jax.models import sites


def single_concept(
    A: Float[ArrayLike, "N L"] | None = None,
    *,
    appearance: Gaussians | None = None,
    n_patches: int = 1,
) -> None:
    """Run the program w ~ Uniform(concepts);  x_n ~ p(x | w).

    Given `A`, w is marginalised, and its posterior is the "product" rule.

    Parameters
    ----------
    A : array-like of shape (N, L), default=None
        Patch scores log p(x_n | concept i) to condition on. None samples patches instead.
    appearance : Gaussians, default=None
        One Gaussian mixture for each concept. Required if `A` is None.
    n_patches : int, default=1
        Number of patches to sample if `A` is None.
    """
    if A is not None:
        numpyro.factor("x", compute_single_concept_log_likelihood(sites.validate_image_scores(A)))
        return
    w = sites.sample_uniform_category("w", sites.count_concepts(appearance))
    with numpyro.plate("patches", n_patches):
        sites.sample_patch(appearance, w)

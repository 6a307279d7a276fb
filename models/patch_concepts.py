"""HCM Fig. 8a: each patch has an independent concept. Shapes: N patches, L concepts."""

import jax.numpy as jnp
import numpyro
from jaxtyping import ArrayLike, Float

from holistic_jax.inference.gaussian import Gaussians
from holistic_jax.models import sites


def patch_concepts(
    A: Float[ArrayLike, "N L"] | None = None,
    *,
    appearance: Gaussians | None = None,
    n_patches: int = 1,
) -> None:
    """Run the program w_n ~ Uniform(concepts);  x_n ~ p(x | w_n).

    Given `A`, each w_n is marginalised, and the "geometric" rule summarises their posteriors.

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
        scores = sites.validate_image_scores(A)
        sites.observe_patches(jnp.full(scores.shape[1], 1 / scores.shape[1]), scores)
        return
    with numpyro.plate("patches", n_patches):
        w = sites.sample_uniform_category("w", sites.count_concepts(appearance))
        sites.sample_patch(appearance, w)

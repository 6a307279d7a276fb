"""HCM Fig. 8b: each patch's concept is sampled from the image's concept proportions.

Shapes: N patches, L concepts.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import ArrayLike, Float

from holistic_jax.inference.gaussian import Gaussians
from holistic_jax.inference.semantic import check_alpha
from holistic_jax.models import sites


def concept_proportions(
    A: Float[ArrayLike, "N L"] | None = None,
    alpha: Float[ArrayLike, "*#L"] = 1.0,
    *,
    appearance: Gaussians | None = None,
    n_patches: int = 1,
) -> None:
    """Run the program π ~ Dir(α);  w_n ~ π;  x_n ~ p(x | w_n).

    Given `A`, each w_n is marginalised and the site `pi` remains. A row of zeros in `A` does not
    change the likelihood, so it can serve as padding.

    Parameters
    ----------
    A : array-like of shape (N, L), default=None
        Patch scores log p(x_n | concept i) to condition on. None samples patches instead.
    alpha : float or array-like of shape (L,), default=1.0
        The positive Dirichlet prior of π.
    appearance : Gaussians, default=None
        One Gaussian mixture for each concept. Required if `A` is None.
    n_patches : int, default=1
        Number of patches to sample if `A` is None.
    """
    scores = None if A is None else sites.validate_image_scores(A)
    n_concepts = sites.count_concepts(appearance) if scores is None else scores.shape[1]
    check_alpha(alpha, n_concepts)

    pi = numpyro.sample("pi", dist.Dirichlet(jnp.full(n_concepts, jnp.asarray(alpha, float))))
    if scores is not None:
        sites.observe_patches(pi, scores)
        return
    with numpyro.plate("patches", n_patches):
        w = numpyro.sample("w", dist.Categorical(pi))
        sites.sample_patch(appearance, w)

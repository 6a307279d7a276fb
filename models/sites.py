"""Sample sites and argument checks that the programs share. Shapes: N patches, L concepts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float, Int

from holistic_jax.errors import HolisticError
from holistic_jax.inference.gaussian import Gaussians
from holistic_jax.inference.semantic import is_concrete, patch_log_likelihoods, validate_scores
from holistic_jax.models.distributions import build_gaussian_mixture

ALPHA_PRIOR_SCALE = 2.0  # of log α: 95% of the prior lies between 0.02 and 50


def sample_uniform_category(name: str, count: int, obs: Array | None = None) -> Any:
    """Declare a site with a uniform categorical distribution.

    Parameters
    ----------
    name : str
        Name of the site.
    count : int
        Number of categories.
    obs : int array, default=None
        The observed value. None leaves the site latent.

    Returns
    -------
    index : int array
        Of the shape of the enclosing plates.
    """
    return numpyro.sample(name, dist.Categorical(jnp.full(count, 1 / count)), obs=obs)


def check_entries(
    name: str,
    values: ArrayLike | None,
    is_valid: Callable[[np.ndarray], np.ndarray],
    requirement: str,
) -> None:
    """Raise `HolisticError` for the first invalid entry of an array.

    Parameters
    ----------
    name : str
        The parameter's name, for the message.
    values : array-like
        The array to check. None and traced values are skipped.
    is_valid : callable
        Maps the flattened entries to a boolean mask.
    requirement : str
        The end of the message, after "must be".
    """
    if values is not None and is_concrete(values):
        entries = np.ravel(np.asarray(values))
        if len(invalid := entries[~is_valid(entries)]):
            raise HolisticError(f"found {invalid[0]} in {name}, which must be {requirement}")


def validate_image_scores(A: ArrayLike) -> Float[Array, "N L"]:
    """Check the patch scores of a single image, as `validate_scores` does for a batch.

    Parameters
    ----------
    A : array-like of shape (N, L)
        Patch scores.

    Returns
    -------
    scores : array of shape (N, L)
    """
    scores, _ = validate_scores(A)
    if scores.ndim != 2:
        raise HolisticError(f"pass one image's scores, (patches, concepts), not {scores.shape}")
    return scores


def count_concepts(appearance: Gaussians | None) -> int:
    """Count the concepts of an appearance model.

    Parameters
    ----------
    appearance : Gaussians
        One mixture for each concept. None raises `HolisticError`.

    Returns
    -------
    n_concepts : int
    """
    if appearance is None:
        raise HolisticError("pass patch scores A to condition on, or appearance to sample from")
    return len(appearance.means)


def sample_patch(appearance: Gaussians | None, concept: Int[Array, "..."]) -> None:
    """Declare the site `x`, sampled from a concept's Gaussian mixture (Eq. 4).

    Parameters
    ----------
    appearance : Gaussians
        One mixture for each concept, stacked along the leading axis.
    concept : int array of shape () or (N,)
        The concept index of the image, or of each patch.
    """
    mixture = jax.tree.map(lambda a: jnp.asarray(a)[concept], appearance)
    numpyro.sample("x", build_gaussian_mixture(*mixture))


def observe_patches(pi: Float[Array, " L"], scores: Float[Array, "N L"]) -> None:
    """Declare the factor `x`, the likelihood of each patch with its concept marginalised.

    Parameters
    ----------
    pi : array of shape (L,)
        Concept proportions π.
    scores : array of shape (N, L)
        Patch scores log p(x_n | concept i).
    """
    with numpyro.plate("patches", len(scores)):
        numpyro.factor("x", patch_log_likelihoods(pi, scores))


def sample_alpha(n_concepts: int) -> Any:
    """Declare the site `alpha`, a Dirichlet's concentrations with a LogNormal(0, 2) prior.

    Parameters
    ----------
    n_concepts : int
        Number of concepts, L.

    Returns
    -------
    alpha : array of shape (..., L)
        The leading axes are the enclosing plates.
    """
    prior = dist.LogNormal(jnp.zeros(n_concepts), ALPHA_PRIOR_SCALE).to_event(1)
    return numpyro.sample("alpha", prior, infer={"start": 1.0})

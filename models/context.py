"""HCM Eq. 5: the SMNs of a class follow a mixture of Dirichlets. Shapes: N SMNs, L concepts."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import ArrayLike, Float

from holistic_jax.errors import HolisticError
from holistic_jax.inference.dirichlet import Dirichlets, dirichlet_log_density
from holistic_jax.models.sites import check_entries, sample_alpha


def context(
    log_smns: Float[ArrayLike, "N L"] | None = None,
    n_components: int = 1,
    *,
    mixture: Dirichlets | None = None,
    n_concepts: int | None = None,
    n_smns: int = 1,
    weights: Float[ArrayLike, " N"] | None = None,
) -> None:
    """Run the program k_n ~ β;  π_n ~ Dir(α[k_n]).

    Parameters
    ----------
    log_smns : array-like of shape (N, L), default=None
        Smoothed log SMNs to condition on; each k_n is then marginalised. None samples SMNs instead.
    n_components : int, default=1
        Number of components if `mixture` is None.
    mixture : Dirichlets, default=None
        Fixed parameters. None declares the sites `beta` ~ Dir(1) and `alpha` ~ LogNormal(0, 2).
    n_concepts : int, default=None
        L. Required if `log_smns` and `mixture` are both None.
    n_smns : int, default=1
        Number of SMNs to sample if `log_smns` is None.
    weights : array-like of shape (N,), default=None
        Multiplier of each row's log density. None counts each row once.
    """
    if log_smns is not None:
        log_smns = jnp.asarray(log_smns, float)
        if log_smns.ndim != 2 or (mixture and mixture.alpha.shape[1:] != log_smns.shape[1:]):
            raise HolisticError(f"log_smns must have shape (rows, concepts), not {log_smns.shape}")
        n_smns, n_concepts = log_smns.shape
        check_entries("log_smns", log_smns, np.isfinite, "finite; smooth the SMNs first")

    if mixture is None:
        if n_concepts is None:
            raise HolisticError("pass log_smns to condition on, or mixture or n_concepts to sample")
        beta = numpyro.sample("beta", dist.Dirichlet(jnp.ones(n_components)))
        with numpyro.plate("components", n_components):
            mixture = Dirichlets(jnp.log(beta), sample_alpha(n_concepts))

    with numpyro.plate("smns", n_smns):
        if log_smns is not None:
            densities = dirichlet_log_density(mixture, log_smns)
            numpyro.factor("pi", densities if weights is None else densities * weights)
            return
        k = numpyro.sample("k", dist.Categorical(jax.nn.softmax(mixture.log_weights)))
        numpyro.sample("pi", dist.Dirichlet(jnp.asarray(mixture.alpha)[k]))

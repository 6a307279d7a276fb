"""The open-set mixture as a NumPyro program. Shapes: N rows, D dimensions, K components."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import ArrayLike, Bool, Float


def open_set(
    x: Float[ArrayLike, "N D"], is_free: Bool[ArrayLike, " K"], evidence: Float[ArrayLike, " N"] = 0
) -> None:
    """Run the program w ~ Dir(1);  μ_k ~ N(0, I);  k_n ~ w;  x_n ~ N(μ[k_n], I), with k summed out.

    `holistic_jax.inference.fit_open_set` finds a mode of its posterior.

    Parameters
    ----------
    x : array-like of shape (N, D)
        The rows to condition on.
    is_free : bool array-like of shape (K,)
        Whether each component belongs to no known class.
    evidence : array-like of shape (N,), default=0
        Each row's log odds of belonging to a known class. It is a factor on the other components.
    """
    x, is_free = jnp.asarray(x), jnp.asarray(is_free)
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(len(is_free))))
    with numpyro.plate("components", len(is_free)):
        means = numpyro.sample("means", dist.Normal().expand(x.shape[1:]).to_event(1))
    with numpyro.plate("rows", len(x)):
        log_joint = jnp.log(weights) + dist.Normal(means).to_event(1).log_prob(x[:, None])
        log_joint += jnp.where(is_free, 0, jnp.expand_dims(evidence, -1))
        numpyro.factor("x", jax.nn.logsumexp(log_joint, 1))

"""k-means, for visual vocabularies and mixture initialisation.

Shapes: N rows, D dimensions, K clusters, T values per row.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from holistic_jax.inference.arrays import matmul, sum_blocks
from holistic_jax.inference.em import EmResult, SufficientStatistics, normalise_statistics, run_em


def score_centres(centres: Float[Array, "K D"], x: Float[Array, "N D"]) -> Float[Array, "N K"]:
    """Compute x·c − ½‖c‖², which ranks the centres as −‖x − c‖² does.

    Parameters
    ----------
    centres : array of shape (K, D)
        Cluster centres.
    x : array of shape (N, D)
        The rows to cluster.

    Returns
    -------
    scores : array of shape (N, K)
    """
    return matmul(x, centres.T) - 0.5 * jnp.sum(centres**2, 1)


def assign_clusters(centres: Float[Array, "K D"], x: Float[Array, "N D"]) -> Int[Array, " N"]:
    """Assign each row to its nearest centre.

    Parameters
    ----------
    centres : array of shape (K, D)
        Cluster centres.
    x : array of shape (N, D)
        The rows to cluster.

    Returns
    -------
    cluster_indices : int array of shape (N,)
        The lowest index, in a tie.
    """
    scores = score_centres(centres, x)
    # A max and a min reduction are several times faster on a CPU than one argmax.
    index = jnp.arange(len(centres), dtype=scores.dtype)
    is_best = scores == scores.max(1, keepdims=True)
    return jnp.where(is_best, index, len(centres) - 1).min(1).astype(jnp.int32)


def sample_rows(uniform: Array, weights: Float[Array, " N"]) -> Array:
    """Sample row indices in proportion to their weights, by the inverse CDF.

    Parameters
    ----------
    uniform : array
        Uniform variates in [0, 1), of any shape.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.

    Returns
    -------
    indices : int array
        Of the same shape as `uniform`. A row of weight 0 is never sampled.
    """
    cumulative = jnp.cumsum(weights)
    return jnp.searchsorted(cumulative, (1 - uniform) * cumulative[-1])


@partial(jax.jit, static_argnames="n_clusters")
def initialise_centres(
    key: PRNGKeyArray, x: Float[Array, "N D"], weights: Float[Array, " N"], n_clusters: int
) -> Float[Array, "K D"]:
    """Initialise centres by k-means++, on a sample of max(1024, 4K) rows.

    Parameters
    ----------
    key : PRNG key
        The source of randomness.
    x : array of shape (N, D)
        The rows to cluster.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    n_clusters : int
        Number of clusters, K.

    Returns
    -------
    centres : array of shape (K, D)
    """
    sample_size = max(1024, 4 * n_clusters)
    uniform = jax.random.uniform(key, (sample_size + n_clusters,), jnp.float32)
    sample = x[sample_rows(uniform[n_clusters:], weights)]

    def add_centre(distance: Array, uniform_draw: Array) -> tuple[Array, Array]:
        centre = sample[sample_rows(uniform_draw, distance)]
        return jnp.minimum(distance, jnp.sum((sample - centre) ** 2, 1)), centre

    initial_distance = jnp.full(sample_size, 1e30, x.dtype)
    return jax.lax.scan(add_centre, initial_distance, uniform[:n_clusters])[1]


def compute_cluster_statistics(
    centres: Float[Array, "K D"],
    x: Float[Array, "N D"],
    values: Float[Array, "N T"],
    weights: Float[Array, " N"],
) -> SufficientStatistics:
    """Sum values over the rows that are nearest to each centre.

    Parameters
    ----------
    centres : array of shape (K, D)
        Cluster centres.
    x : array of shape (N, D)
        The rows to cluster.
    values : array of shape (N, T)
        The values to sum.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.

    Returns
    -------
    stats : SufficientStatistics
        Each cluster's weight and weighted sum. `log_likelihood` is the negative squared error.
    """
    cluster = assign_clusters(centres, x)
    sum_by_cluster = partial(jax.ops.segment_sum, segment_ids=cluster, num_segments=len(centres))
    error = jnp.sum(weights[:, None] * (x - centres[cluster]) ** 2)
    totals = sum_by_cluster(values * weights[:, None])
    return SufficientStatistics(sum_by_cluster(weights), totals, -error)


def run_lloyd(
    centres: Float[Array, "K D"], x: Float[Array, "N D"], weights: Float[Array, " N"], max_iter: int
) -> EmResult[Float[Array, "K D"]]:
    """Run Lloyd's algorithm. An empty cluster keeps its centre.

    Parameters
    ----------
    centres : array of shape (K, D)
        Initial centres.
    x : array of shape (N, D)
        The rows to cluster.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    max_iter : int
        Number of iterations.

    Returns
    -------
    result : EmResult
        `params` is the (K, D) centres, and `objective` the negative mean squared error.
    """

    def e_step(centres: Array) -> tuple[SufficientStatistics, Array]:
        stats = sum_blocks(lambda x, w: compute_cluster_statistics(centres, x, x, w), x, weights)
        return stats, stats.log_likelihood / stats.count.sum()

    def m_step(centres: Array, stats: SufficientStatistics) -> Array:
        _, means, is_active = normalise_statistics(stats)
        return jnp.where(is_active, means, centres)

    return run_em(centres, e_step, m_step, max_iter, tol=0.0)


@partial(jax.jit, static_argnames="n_clusters")
def fit_kmeans(
    key: PRNGKeyArray,
    x: Float[Array, "N D"],
    weights: Float[Array, " N"],
    n_clusters: int,
    max_iter: int,
) -> EmResult[Float[Array, "K D"]]:
    """Fit k-means by Lloyd's algorithm, from a k-means++ initialisation.

    Parameters
    ----------
    key : PRNG key
        The source of randomness.
    x : array of shape (N, D)
        The rows to cluster.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    n_clusters : int
        Number of clusters, K.
    max_iter : int
        Number of iterations.

    Returns
    -------
    result : EmResult
        `params` is the (K, D) centres, and `objective` the negative mean squared error.
    """
    return run_lloyd(initialise_centres(key, x, weights, n_clusters), x, weights, max_iter)


def compute_cluster_moments(
    centres: Float[Array, "K D"],
    coordinates: Float[Array, "N D"],
    x: Float[Array, "N T"],
    weights: Float[Array, " N"],
    steps: int,
) -> SufficientStatistics:
    """Refine centres by Lloyd's algorithm, then sum [x, x²] over each cluster.

    Parameters
    ----------
    centres : array of shape (K, D)
        Initial centres.
    coordinates : array of shape (N, D)
        The rows in the space that is clustered.
    x : array of shape (N, T)
        The rows in the space whose moments are summed.
    weights : array of shape (N,)
        Non-negative row weights. Padding has weight 0 and finite values.
    steps : int
        Number of Lloyd iterations.

    Returns
    -------
    stats : SufficientStatistics
        `total` has shape (K, 2*T).
    """
    centres = run_lloyd(centres, coordinates, weights, steps).params

    def process_block(rows: tuple[Array, Array], weights: Array) -> SufficientStatistics:
        coordinates, x = rows
        moments = jnp.concatenate([x, x * x], 1)
        return compute_cluster_statistics(centres, coordinates, moments, weights)

    return sum_blocks(process_block, (coordinates, x), weights)

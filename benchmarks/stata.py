"""StatA (Zanella et al., 2025), written anew in NumPy with its published settings.

Gaussian classes on the embeddings, anchored to the names, and a graph of three neighbours.
"""

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

NEIGHBOURS, ITERATIONS, INNER_ITERATIONS, ANCHOR, TEMPERATURE = 3, 10, 5, 1, 50


def run_stata(x: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Class probabilities of unit embeddings. `names` have the length that gives log odds."""
    zero_shot_logits, anchors = log_softmax(x @ names.T, 1), normalize(names)
    graph = kneighbors_graph(x, NEIGHBOURS).multiply(x @ x.T)
    graph = (graph + graph.T).tocsr() / (2 * NEIGHBOURS)

    def compute_scatter(z: np.ndarray, means: np.ndarray) -> np.ndarray:
        return z.T @ x**2 - 2 * means * (z.T @ x) + means**2 * z.sum(0)[:, None]

    z, means = np.exp(zero_shot_logits), anchors
    shared = compute_scatter(z, anchors).sum(0) / len(x)
    variances = np.tile(shared, (len(names), 1))
    for _ in range(ITERATIONS + 1):
        distances = x**2 @ (1 / variances).T - 2 * x @ (means / variances).T
        distances += np.sum(means**2 / variances, 1)
        for _ in range(INNER_ITERATIONS):
            z = softmax(zero_shot_logits - distances / (2 * TEMPERATURE) + graph @ z, 1)
        counts = np.bincount(z.argmax(1), minlength=len(names))[:, None]
        data_weight = counts / (counts + ANCHOR)
        means = normalize(data_weight * normalize(z.T @ x) + (1 - data_weight) * anchors)
        empirical_variances = compute_scatter(z, means) / (z.sum(0)[:, None] + 1e-12)
        variances = data_weight * empirical_variances + (1 - data_weight) * (
            shared + (anchors - means) ** 2
        )
    return z

"""The batched variational rule against a plain NumPy loop over Eq. 13–14: speed and agreement.

Each image has HCM's 960 patches, 15 concepts and 800 subsets of 30 patches. Both sides get the
same subsets, start, tolerance and iteration limit.
"""

import time
from collections.abc import Iterator

import jax
import numpy as np
from scipy.special import digamma

from benchmarks.table import Row, format_speedup
from benchmarks.timing import measure_min_seconds
from holistic_jax.inference.semantic import (
    SUBSET_MAX_ITER,
    SUBSET_TOLERANCE,
    sample_subsets,
    subset_log_smns,
)

IMAGES, PATCHES, CONCEPTS, SUBSETS, SUBSET_SIZE = 4, 960, 15, 800, 30


def generate_patch_scores() -> np.ndarray:
    """Each image favours some concepts, and each patch strays further than that."""
    rng = np.random.default_rng(0)
    image_means = rng.normal(-300, 1.5, (IMAGES, 1, CONCEPTS))
    return rng.normal(image_means, 3, (IMAGES, PATCHES, CONCEPTS)).astype(np.float32)


def compute_numpy_smn(A: np.ndarray) -> np.ndarray:
    """Eq. 12 for one subset, with α = 1."""
    likelihood = np.exp(A - A.max(1, keepdims=True))
    gamma = np.full(CONCEPTS, 1 + len(A) / CONCEPTS)
    for _ in range(SUBSET_MAX_ITER):
        phi = likelihood * np.exp(digamma(gamma))
        phi /= phi.sum(1, keepdims=True)
        gamma, previous = 1 + phi.sum(0), gamma
        if np.abs(gamma - previous).max() <= SUBSET_TOLERANCE * len(A):
            break
    return np.asarray((gamma - 1) / len(A))


def measure_rows() -> Iterator[Row]:
    scores, key = generate_patch_scores(), jax.random.key(0)
    subsets = np.asarray(sample_subsets(key, PATCHES, SUBSETS, SUBSET_SIZE)).T
    batched = jax.jit(
        jax.vmap(lambda A: subset_log_smns(A, PATCHES, key, SUBSETS, SUBSET_SIZE, "variational"))
    )

    def run_jax() -> np.ndarray:
        return np.asarray(np.exp(batched(scores)))

    def run_numpy() -> np.ndarray:
        return np.array([[compute_numpy_smn(A[rows]) for rows in subsets] for A in scores])

    difference = np.abs(run_jax() - run_numpy()).max()  # this also compiles
    elapsed, peer_elapsed = np.divide(measure_min_seconds(run_jax, run_numpy), IMAGES)
    cpu, peer_cpu = np.divide(
        measure_min_seconds(run_jax, run_numpy, clock=time.process_time), IMAGES
    )
    yield format_speedup(
        f"An image's {SUBSETS} subsets, against a NumPy loop", elapsed, peer_elapsed, "10×"
    )
    yield format_speedup("The same, in CPU time over all threads", cpu, peer_cpu)
    yield Row("Largest difference between the SMNs", f"{difference:.1e}")

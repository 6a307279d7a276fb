"""Whether memory maps stay bounded while one process fits data sets of many shapes."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from benchmarks.table import Row
from holistic_jax import ContextClassifier, DirichletMixture, GaussianMixture
from holistic_jax.inference.compilation import count_memory_maps


def measure_rows() -> Iterator[Row]:
    rng, map_counts = np.random.default_rng(0), []
    for index, (column_count, component_count) in enumerate(product(range(3, 103), range(2, 7))):
        probabilities = rng.dirichlet(np.ones(column_count), 100 + index)
        labels = np.arange(len(probabilities)) % component_count
        estimators = (
            GaussianMixture(component_count, max_iter=5, tol=0),
            DirichletMixture(component_count, max_iter=5, tol=0),
            ContextClassifier(),
        )
        estimators[index % 3].fit(probabilities, labels)
        map_counts.append(count_memory_maps())
        if len(map_counts) % 100 == 0:
            description = f"Peak memory maps in fits {index - 98} to {index + 1}"
            yield Row(description, f"{max(map_counts[-100:]):,}", target="under 65,530")

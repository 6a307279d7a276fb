"""Learning from many unlabelled images of 100 classes once they are described, on random ones."""

import resource
import sys
import time
from collections.abc import Iterator

import numpy as np
from scipy.special import softmax
from sklearn.preprocessing import normalize

from benchmarks.table import Row, format_memory
from holistic_jax import ContextClassifier
from holistic_jax.appearance.self_training import MAX_RIDGE_IMAGES, RidgeSelfTrainer
from holistic_jax.appearance.zero_shot import ZeroShotLayer
from holistic_jax.context.semi_supervised import fit_semi_supervised_context
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.features.whitening import Whitening
from holistic_jax.recipes import load_recipe

CLASSES, WIDTH = 100, 768


def fit_with_self_training(x: np.ndarray, names: np.ndarray) -> None:
    recipe, first = load_recipe("siglip"), x[:MAX_RIDGE_IMAGES]
    identity = Whitening(np.eye(WIDTH + 2, WIDTH, dtype=np.float32), 0 * x[0])

    class ArraySelfTrainer(RidgeSelfTrainer):
        def compute_remaining_smns(self, pseudo_label_targets: np.ndarray) -> list[np.ndarray]:
            remaining = x[MAX_RIDGE_IMAGES:, None]
            pool_batch = compile_batched(
                type(self.pooling).pool_patches,
                self.pooling,
                self.build_updated_layer(pseudo_label_targets),
            )
            patches = Patches(remaining, 0 * remaining[..., :2], np.ones((len(remaining), 1), bool))
            return list(np.asarray(pool_batch(patches).subsets))

    self_trainer = ArraySelfTrainer(
        ZeroShotLayer(identity, names), recipe.pooling, recipe.ridge, first, first @ names.T
    )
    start = self_trainer.compute_held_out_smns(0 * self_trainer.scores)
    targets = np.zeros(self_trainer.scores.shape, bool)
    fit_semi_supervised_context(
        recipe.context_config, start, targets, list(range(CLASSES)), True, 0, True, self_trainer
    )


def measure_rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    directions = normalize(rng.standard_normal((CLASSES, WIDTH), np.float32))
    for count in (25_000, 100_000):
        x = rng.standard_normal((count, WIDTH), np.float32)
        x = normalize(x + 3 * directions[rng.integers(CLASSES, size=count)], copy=False)
        start = time.process_time()
        fit_with_self_training(x, 70 * directions)
        middle = time.process_time()
        ContextClassifier().fit(softmax(70 * x @ directions.T, 1))
        target = "120 s" * (count == 100_000)
        yield Row(f"{count:,}: `siglip`, CPU time", f"{middle - start:.0f} s", target=target)
        seconds = time.process_time() - middle
        yield Row(f"{count:,}: `ContextClassifier`, CPU time", f"{seconds:.0f} s", target=target)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    yield format_memory("Peak memory", peak / 2**30, target="4 GiB")

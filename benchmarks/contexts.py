"""The built-in context models, and SVI against GEM, on one appearance layer's scores."""

from collections.abc import Iterator
from time import process_time

import numpy as np

from benchmarks.splits import load_split
from benchmarks.table import Row
from holistic_jax import ContextModel, cached_features
from holistic_jax.data.labels import build_indicators
from holistic_jax.evaluation.compare.methods import LabelledImages
from holistic_jax.evaluation.metrics import mean_class_accuracy
from holistic_jax.evaluation.papers.split_context import SplitContext
from holistic_jax.recipes import load_recipe

SPLITS = 2
VARIANTS = {
    "42 Dirichlets by GEM": {"draws": 8},  # an unused setting, so that it is fitted and timed alone
    "42 Dirichlets by SVI": {"inference": "svi"},
    "Logistic normal by EM": {"context": "logistic-normal"},
}
TRAINING_IMAGES = {"N15": 60, "C50": 30}  # a class, among the first split's training images
COLUMNS = "Context", "Accuracy", "On each split", "CPU seconds to fit", ""


def measure_rows() -> Iterator[Row]:
    yield from _measure_hcm()
    yield from _measure_default()


def _measure_hcm() -> Iterator[Row]:
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in VARIANTS}
    for seed in range(SPLITS):
        training, test = (
            LabelledImages(list(part.images), [[name] for name in part.labels.tolist()])
            for part in load_split("N15", seed)
        )
        with cached_features(all_patches=False):
            split_context = SplitContext(training, test, load_recipe("hcm"), seed)
            split_context.describe(split_context.fitted, training.images)  # scores the patches
            y_true = build_indicators(test.labels, split_context.fitted.classes)
            for name, settings in VARIANTS.items():
                start = process_time()
                model = split_context.fit_variant(**settings)
                seconds = process_time() - start
                log_cmn = split_context.describe(model, test.images).log_cmn
                results[name].append((100 * mean_class_accuracy(log_cmn, y_true), seconds))
    for name, runs in results.items():
        accuracies, seconds = np.transpose(runs)
        per_split = ", ".join(f"{value:.1f}" for value in accuracies)
        yield Row(f"`hcm`, N15: {name}", f"{accuracies.mean():.1f}", per_split, f"{seconds[0]:.0f}")


def _measure_default() -> Iterator[Row]:
    for collection, per_class in TRAINING_IMAGES.items():
        training, remainder = load_split(collection, 0)[0].split_per_class(per_class, 0)
        validation, _ = remainder.split_per_class(per_class // 2, 0)
        with cached_features():
            dirichlet = ContextModel(context="dirichlet").fit(*training)
            normal = ContextModel(context="logistic-normal").fit(*training, appearance=dirichlet)
            for name, model in ("Dirichlets", dirichlet), ("logistic normal", normal):
                accuracy = f"{100 * model.score(*validation):.1f}"
                yield Row(f"`default`, {collection}'s training images: {name}", accuracy)

"""Accuracy of the two layers and of the baselines: HCM Tables I to V, and Fig. 10."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from scipy.stats import entropy

from holistic_jax.baselines import VisualWords
from holistic_jax.baselines.semantic_svm import fit_smn_svm
from holistic_jax.data.labels import build_indicators
from holistic_jax.evaluation.compare.methods import fit_and_test
from holistic_jax.evaluation.compare.specification import BASELINES
from holistic_jax.evaluation.metrics import accuracy, mean_class_accuracy
from holistic_jax.evaluation.papers.split_context import SplitContext
from holistic_jax.evaluation.papers.study import (
    Experiment,
    Measurements,
    Section,
    Study,
    TableSpecification,
    require_experiments,
)
from holistic_jax.evaluation.papers.word_concepts import fit_word_concepts
from holistic_jax.pipeline.fitting import fit_supervised
from holistic_jax.pipeline.held_out import HeldOutScores, compute_held_out_smns
from holistic_jax.pipeline.pipeline import Pipeline, Prediction
from holistic_jax.plots import plot_sweep

# The paper's only mixture fitted to 100 whole-image SMNs, in Fig. 5, has three components.
WHOLE_IMAGE = {"subsets": 0, "dirichlets": 3}
REDUCED_GAUSSIANS = 64
FEATURES = {"SIFT-GRID": "hcm", "SIFT-INTR": "hcm-intr", "DCT": "hcm-dct"}
LAYERS = "appearance", "context"
# For each mixture of Fig. 10: the sizes below the recipe's, the features, and the layers drawn.
SWEEPS = {
    "Dirichlets": ((1, 4, 8), tuple(FEATURES), LAYERS[1:]),
    "Gaussians": ((16, 64), ("SIFT-GRID", "DCT"), LAYERS),
}


def measure_layers(split: SplitContext, **settings: Any) -> Measurements:
    """Measure both layers' accuracy, and the entropy of the test SMNs before smoothing."""
    model = split.fit_variant(**settings)
    prediction, floor = split.describe(model, split.test.images), model.recipe.smoothing
    smns = np.exp(prediction.log_smn, dtype=float) * (1 + len(model.concepts) * floor) - floor
    bits = entropy(np.maximum(smns, 0), base=2, axis=1)
    accuracies = _score_layers(split, model, prediction)
    return {"entropy": (float(bits.mean()), float(bits.std())), **accuracies}


def measure_baseline(split: SplitContext, name: str, parameters: dict[str, Any]) -> Measurements:
    """Measure the accuracy of the baseline `name`, constructed with `parameters`."""
    estimator = BASELINES[name](**parameters, recipe=split.recipe, random_state=split.seed)
    result = fit_and_test(estimator, split.training, split.test)
    accuracies = float(result.correct.mean()), result.mean_class_accuracy
    return {"baseline": (*accuracies, result.dimension)}


def measure_visual_word_layers(split: SplitContext, n_words: int) -> Measurements:
    """Measure both layers' accuracy with visual word histograms as the appearance layer."""
    recipe, seed = split.recipe, split.seed
    # `fit_word_concepts` holds out single images, so near-duplicates are not grouped.
    training = replace(split.training_set, groups=np.arange(len(split.training_set.images)))
    appearance = fit_word_concepts(VisualWords(n_words, recipe=recipe, random_state=seed), training)
    log_smns = compute_held_out_smns(recipe.pooling, appearance, training)
    scores = HeldOutScores(appearance=appearance, concepts=training.classes, log_smns=log_smns)
    model = fit_supervised(recipe, training, scores, seed)
    prediction = model.predict_all(split.test.images, raise_on_unreadable=True)
    return _score_layers(split, model, prediction)


def measure_semantic_svm(split: SplitContext, held_out: bool = False) -> Measurements:
    """Measure the accuracy of an SVM on whole-image SMNs."""
    training, model = split.training_set, split.fitted
    bias = split.appearance.in_sample_bias if held_out else None
    rows = split.compute_smns(model.recipe.pooling, training.images, bias)
    svm = fit_smn_svm(np.stack([smns.whole_image for smns in rows]), training.targets)
    scores = svm(np.exp(split.describe(model, split.test.images).log_smn, dtype=float))
    return {"baseline": _compute_accuracies(split, model, scores)}


# The other measures share the cached patch scores of the recipe's appearance layer.
PATCH_READING_MEASURES = measure_baseline, measure_visual_word_layers


def build_accuracy_table(study: Study, table: TableSpecification) -> Section:
    """Tabulate each row's published accuracy and its measured accuracy over the splits."""
    runs = [
        study.repeat_on_splits(_define_row(study, row)) if "data" in row else []
        for row in table["rows"]
    ]
    require_experiments(*runs)
    rows = []
    for row, splits in zip(table["rows"], runs, strict=True):
        measured: list[object] = ["not run", "", "", ""]
        if splits:
            overall, by_class, dimension = _collect_results(row, splits)
            accuracies = format_percent(*overall), format_percent(*by_class)
            measured = [*accuracies, len(splits), dimension[0]]
        published = row.get("published", "") + " (quoted)" * row.get("quoted", False)
        rows.append([row["label"], published, *measured])
    columns = "System", "Published", "Ours", "Ours, mean per class", "Splits", "Dimension"
    return Section(table["title"], table["note"], columns, rows)


def build_grid_table(study: Study, table: TableSpecification) -> Section:
    """Tabulate each row under each column. A row's key that names a column holds its settings."""
    cells = [
        [
            row | column | {"settings": row.get("settings", {}) | row.get(name, {})}
            for name, column in table["columns"].items()
        ]
        for row in table["rows"]
    ]
    runs = [[study.repeat_on_splits(_define_row(study, cell)) for cell in line] for line in cells]
    require_experiments(*chain.from_iterable(runs))
    rows = []
    for row, line, experiments in zip(table["rows"], cells, runs, strict=True):
        accuracies = (_collect_results(*pair)[0] for pair in zip(line, experiments, strict=True))
        measured = [f"{format_percent(*values)} ({len(values)})" for values in accuracies]
        rows.append([row["label"], row.get("published", ""), *measured])
    return Section(table["title"], table["note"], ("System", "Published", *table["columns"]), rows)


def build_losses_table(study: Study, table: TableSpecification) -> Section:
    """Tabulate each layer's relative loss of accuracy with `REDUCED_GAUSSIANS` (§ VIII-C)."""
    pairs = []
    for row in table["rows"]:
        settings = row.get("settings", {}) | {"gaussians": REDUCED_GAUSSIANS}
        pairs.append([_define_row(study, row), _define_row(study, row | {"settings": settings})])
    require_experiments(*pairs)
    rows = []
    for row, pair in zip(table["rows"], pairs, strict=True):
        rows.append(cells := [row["label"]])
        for layer, published in zip(LAYERS, row["published"], strict=True):
            full, reduced = (run.result[layer][0] for run in pair)
            loss = f"{1 - reduced / full:.1%}" if full else ""
            cells.append(f"{format_percent(full)} → {format_percent(reduced)}")
            cells.append(f"{loss} ({published})")
    columns = "System", "Appearance", "Appearance loses", "Context", "Context loses"
    return Section(table["title"], table["note"], columns, rows)


def build_entropy_table(study: Study, table: TableSpecification) -> Section:
    """Tabulate the entropy of whole-image SMNs under each semantic rule."""
    runs = [
        study.repeat_on_splits(define_whole_image_experiment(study, row["rule"]))
        for row in table["rows"]
    ]
    require_experiments(*runs)
    rows = []
    for row, splits in zip(table["rows"], runs, strict=True):
        mean, std = np.mean([run.result["entropy"] for run in splits], 0)
        rows.append([row["label"], row["published"], f"{mean:.3f} ± {std:.3f}", len(splits)])
    return Section(table["title"], table["note"], ("Rule", "Published", "Ours", "Splits"), rows)


def build_mixture_size_figure(study: Study, figure: TableSpecification) -> Section:
    """Plot accuracy against mixture size, up to the recipe's size (Fig. 10)."""
    points = {}
    for family, (smaller_sizes, names, _) in SWEEPS.items():
        for name in names:
            experiment = partial(study.define_experiment, measure_layers, "N15", FEATURES[name])
            key = family.lower()
            max_size = experiment().recipe.settings[key]
            for size in [*(size for size in smaller_sizes if size < max_size), max_size]:
                points[family, name, size] = experiment(**{key: size})
    require_experiments(points.values())
    rows = []
    curves: dict[str, dict[str, Any]] = {family: {} for family in SWEEPS}
    for (family, name, size), point in points.items():
        measured = {layer: point.result[layer][0] for layer in LAYERS}
        published = figure.get(family, {}).get(name, {}).get(str(size), "")
        rows.append([name, f"{family}: {size}", *map(format_percent, measured.values()), published])
        for layer in SWEEPS[family][2]:
            sizes, accuracies = curves[family].setdefault(f"{name}, {layer}", ([], []))
            sizes.append(size)
            accuracies.append(100 * measured[layer])
    plots = {
        f"Accuracy by the number of {family}": plot_sweep(series, family, "Accuracy (%)")
        for family, series in curves.items()
    }
    columns = "Features", "Mixture", "Appearance", "Context", "Context, published"
    return Section(figure["title"], figure["note"], columns, rows, plots)


def define_whole_image_experiment(study: Study, rule: str) -> Experiment:
    """Define `measure_layers` on N15, with whole-image SMNs under `rule`."""
    return study.define_experiment(measure_layers, "N15", "hcm", rule=rule, **WHOLE_IMAGE)


def format_percent(*fractions: float) -> str:
    """Format the mean as a percentage, with the standard deviation if there are several values."""
    mean = f"{100 * np.mean(fractions):.2f}"
    return f"{mean} ± {100 * np.std(fractions, ddof=1):.2f}" if len(fractions) > 1 else mean


def _define_row(study: Study, row: TableSpecification) -> Experiment:
    define = study.define_experiment
    data, recipe, settings = row["data"], row.get("recipe", "hcm"), row.get("settings", {})
    if row.get("baseline") == "SemanticSVM":
        return define(measure_semantic_svm, data, recipe, **settings)
    if "words" in row:
        return define(measure_visual_word_layers, data, recipe, n_words=row["words"])
    if name := row.get("baseline"):
        parameters = BASELINES[name](**settings).get_params()
        del parameters["recipe"], parameters["random_state"]
        return define(measure_baseline, data, recipe, name=name, parameters=parameters)
    if row.get("whole_image"):
        settings = WHOLE_IMAGE | settings
    return define(measure_layers, data, recipe, **settings)


def _collect_results(row: TableSpecification, splits: list[Experiment]) -> list[tuple[Any, ...]]:
    """Return the accuracies, mean class accuracies and dimensions of all `splits`."""
    layer = row.get("layer", "baseline" if "baseline" in row else "context")
    return list(zip(*(run.result[layer] for run in splits), strict=True))


def _score_layers(split: SplitContext, model: Pipeline, prediction: Prediction) -> Measurements:
    return {
        "appearance": _compute_accuracies(split, model, prediction.log_smn),
        "context": _compute_accuracies(split, model, prediction.log_cmn),
    }


def _compute_accuracies(
    split: SplitContext, model: Pipeline, scores: np.ndarray
) -> tuple[float, float, int]:
    """Return the accuracy and mean class accuracy of test `scores`, and the concept count."""
    y_true = build_indicators(split.test.labels, model.classes)
    return accuracy(scores, y_true), mean_class_accuracy(scores, y_true), len(model.concepts)

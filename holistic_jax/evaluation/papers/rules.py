"""Compares the four semantic rules with each other, and with the posterior mean from NUTS."""

from time import perf_counter

import jax
import numpy as np
lazy import arviz as az

from holistic_jax.evaluation.papers.classification import (
    LAYERS,
    define_whole_image_experiment,
    format_percent,
)
from holistic_jax.evaluation.papers.split_context import SplitContext
from holistic_jax.evaluation.papers.study import (
    Measurements,
    Section,
    Study,
    TableSpecification,
    require_experiments,
)
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.inference.semantic import log_smn

RULES = {"product": "Eq. 3", "geometric": "Eq. 10", "map": "Eq. 11", "variational": "Eq. 12"}
NUTS_IMAGE_COUNT = 10


def measure_rules(split: SplitContext, image_count: int) -> Measurements:
    """Measure each rule's time per image and total variation distance from the posterior mean."""
    model, rng = split.build_model(), np.random.default_rng(0)
    images = rng.permutation(np.array(split.test.images))[:image_count].tolist()
    means, r_hats, divergences = [], [], 0
    for image in images:
        posterior = model.posterior(image)
        means.append(posterior["posterior"]["pi"].mean(("chain", "draw")).values)
        r_hats.append(float(az.rhat(posterior)["pi"].max()))
        divergences += int(posterior["sample_stats"]["diverging"].sum())
    result: Measurements = {"images": len(images), "r_hat": max(r_hats), "divergences": divergences}

    scores = [model.patch_scores(image) for image in images]
    padded = [jax.device_put(pad_rows(A, max(map(len, scores)))) for A in scores]
    for rule in RULES:
        solve = jax.jit(
            lambda A, valid, rule=rule: log_smn(A, rule, alpha=split.recipe.alpha, valid=valid > 0)
        )
        solve(*padded[0]).block_until_ready()  # compiles
        start = perf_counter()
        log_smns = [np.asarray(solve(*arguments)) for arguments in padded]
        seconds = (perf_counter() - start) / len(padded)
        distance = np.abs(np.exp(log_smns) - means).sum(1).mean() / 2
        result[rule] = seconds, float(distance)
    return result


def build_rules_table(study: Study, _: TableSpecification) -> Section:
    """Build the table of accuracy, entropy, time and distance from NUTS for each rule."""
    sampling = study.define_experiment(measure_rules, "N15", "hcm", image_count=NUTS_IMAGE_COUNT)
    fits = {rule: define_whole_image_experiment(study, rule) for rule in RULES}
    require_experiments(fits.values(), [sampling])
    nuts, rows = sampling.result, []
    for rule, equation in RULES.items():
        fit, (seconds, distance) = fits[rule].result, nuts[rule]
        accuracies = (format_percent(fit[layer][0]) for layer in LAYERS)
        statistics = (f"{value:.3f}" for value in (fit["entropy"][0], 1000 * seconds, distance))
        rows.append([f"{rule} ({equation})", *accuracies, *statistics])
    note = (
        "`hcm` on N15's first split, with one SMN per image and 3 Dirichlets. The time, from patch "
        "scores to the SMN, and the total variation distance from the posterior mean of Fig. 8b "
        f"are means over {nuts['images']} test images. Their NUTS runs had a worst R-hat of "
        f"{nuts['r_hat']:.4f}, and {nuts['divergences']} divergences."
    )
    columns = "Rule", "Appearance", "Context", "Entropy (bits)", "ms a photo", "From NUTS"
    return Section("The semantic rules", note, columns, rows)

"""Fit any context density, with its size and temperature selected by cross-validation.

Shapes: n images, R regions, S subsets, L concepts, C classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
lazy from scipy.special import log_softmax

from holistic_jax.context.dirichlet import DirichletConfig
from holistic_jax.context.layer import (
    MIN_VALIDATION_CLASS_SIZE,
    ContextConfig,
    ContextData,
    ContextLayer,
    Density,
    Fitter,
    LogSmns,
    cast_to_float32,
)
from holistic_jax.context.logistic_normal import LogisticNormalConfig
from holistic_jax.data.labels import Label
from holistic_jax.data.splits import rank_in_class
from holistic_jax.errors import warn
from holistic_jax.inference.arrays import compute_padded_size, pad_rows
from holistic_jax.inference.calibration import (
    ClassScores,
    Targets,
    compute_label_weights,
    fit_calibration,
    fit_confidence_shrinkage,
    is_multilabel,
)
from holistic_jax.inference.compilation import compile_function
from holistic_jax.inference.em import EmResult
from holistic_jax.progress import track_progress
from holistic_jax.pytrees import stack_trees
lazy from holistic_jax.context.posterior import ContextPosterior

FOLDS = 3
MAX_SUBSETS = 32
MAX_VALIDATION_IMAGES = 6000
MAX_COVARIANCE_CONCEPTS = 200  # the cost of a covariance is cubic in their number


class EitherConfig(DirichletConfig, frozen=True, tag="either"):
    """Validation selects between the Dirichlet mixtures and the logistic normal."""

    def list_candidates(self, data: ContextData) -> list[Fitter]:
        """List the Dirichlet candidates, and the logistic normal unless `dirichlets` is set."""
        candidates = super().list_candidates(data)
        if self.dirichlets or data.log_smns.shape[2] > MAX_COVARIANCE_CONCEPTS:
            return candidates
        return [*candidates, LogisticNormalConfig().fit]

    def resolve_config(self, density: Density) -> ContextConfig:
        """Return the configuration of the selected family."""
        family = DirichletConfig if type(density) is self.density else LogisticNormalConfig
        return family(**{key: getattr(self, key) for key in family.__struct_fields__})


@dataclass
class ContextDiagnostics:
    """The by-products of a fit: EM's convergence, or else each region's posterior."""

    em_result: EmResult[None] | None = None
    # Quoted, since `dataclass` evaluates annotations, which would import NumPyro.
    posteriors: list["ContextPosterior"] = field(default_factory=list)
    # The labelled rows' out-of-fold log CMNs. None without validation.
    held_out_log_cmns: ClassScores | None = None
    _arviz_data: Any = None

    def to_arviz(self, concepts: Sequence[Label], classes: Sequence[Label]) -> Any:
        """Return cached ArviZ data: a list for several regions, and None after EM."""
        if self.posteriors and self._arviz_data is None:
            regions = [posterior.to_arviz(concepts, classes) for posterior in self.posteriors]
            self._arviz_data = regions if len(regions) > 1 else regions[0]
        return self._arviz_data


def fit_context(
    config: ContextConfig,
    log_smns: LogSmns,
    targets: Targets,
    classes: list[Label],
    classes_are_concepts: bool,
    seed: int,
    calibrated: bool = False,
) -> tuple[ContextLayer, ContextDiagnostics]:
    """Fit a context layer to held-out SMNs, which may be `calibrated` already."""
    sizes = targets.sum(0)
    is_validated = config.is_validated or sizes.min() < MIN_VALIDATION_CLASS_SIZE
    if is_validated and not config.is_validated:
        warn(
            f"too few images for the papers' context layer: class '{classes[sizes.argmin()]}' "
            f"has under {MIN_VALIDATION_CLASS_SIZE}, so validate=True is used"
        )
    included = np.ones(len(targets), bool)
    data = ContextData(log_smns[:, 0], targets, included, classes_are_concepts, seed)
    power, scale, offsets, held_out = 1.0, 1.0, np.zeros(len(sizes)), None
    if is_validated:
        power = config.select_softening(data)
        log_smns = log_softmax(power * log_smns[:, :, :MAX_SUBSETS], -1)
    regions = [data._replace(log_smns=rows, softening=power) for rows in log_smns.swapaxes(0, 1)]

    method = config.method
    fit_by_svi: Fitter = partial(_fit_by_svi, config)
    fitters = config.list_candidates(data) if method == "em" else [fit_by_svi]
    # A second temperature from the same few images would be noise, so context reproduces the SMNs.
    is_small = sizes.max() < MIN_VALIDATION_CLASS_SIZE
    is_identity_context = calibrated and classes_are_concepts and is_small and len(fitters) > 1
    fitter: Fitter = fitters[0] if is_validated else config.fit
    if is_validated and not is_identity_context:
        fitter, scale, offsets, held_out = _select_candidate(fitters, regions)

    if method == "em":
        fit = stack_trees(map(fitter, regions))
        density, diagnostics = fit.params, ContextDiagnostics(fit._replace(params=None))
    else:
        posteriors = [ContextPosterior.from_data(config, region, method) for region in regions]
        density = stack_trees(posterior.build_mean_density() for posterior in posteriors)
        diagnostics = ContextDiagnostics(posteriors=posteriors)
    if is_identity_context:
        scale = _fit_identity_scale(jax.tree.map(lambda leaf: leaf[0], density), regions[0])
        held_out = log_smns[:, 0, 0] / power

    # Tags already have the prior of `compute_label_weights`.
    if config.prior == "training" and not is_multilabel(targets):
        offsets = offsets + np.log(sizes / sizes.max())
    if held_out is not None:
        diagnostics.held_out_log_cmns = log_softmax(held_out + offsets, -1)
    return ContextLayer(density, *cast_to_float32(power, scale, offsets)), diagnostics


def _fit_by_svi(config: ContextConfig, data: ContextData) -> EmResult[Any]:
    """Fit one fold. It only sets the temperature, so SVI also replaces NUTS."""
    density = ContextPosterior.from_data(config, data, "svi").build_mean_density()
    return EmResult._make([density, None, None, None])


def _select_candidate(
    candidates: list[Fitter], regions: list[ContextData]
) -> tuple[Fitter, float, Float[np.ndarray, " C"], ClassScores]:
    """Select the lowest loss among the candidates that are as accurate as the first.

    Return that candidate, its scale, its offsets and its scaled held-out scores.
    """
    targets = regions[0].targets
    rank, sizes = rank_in_class(targets), targets.sum(0)
    folds = np.where(targets[:, sizes == 1].any(1), -1, rank % FOLDS)
    if is_small := sizes.max() < MIN_VALIDATION_CLASS_SIZE:
        candidates = candidates[:1]
    validation = np.argsort(rank, kind="stable")[:MAX_VALIDATION_IMAGES]
    weights = compute_label_weights(targets)[validation]

    def score_images(fitter: Fitter, indices: np.ndarray) -> np.ndarray:
        scores = sum(_score_out_of_fold(fitter, region, folds, indices) for region in regions)
        return np.asarray((scores - np.max(scores, 1, keepdims=True)) / len(regions))

    correct_counts, fits, candidate_scores = [], [], []
    for fitter in track_progress(candidates, "Learning context", len(candidates)):
        candidate_scores.append(scores := score_images(fitter, validation))
        fits.append(fit := fit_calibration(scores, weights, sizes))
        predictions = np.argmax(scores * fit.scale + fit.offset, 1)
        correct_counts.append(weights[np.arange(len(validation)), predictions].sum())
    eligible = [index for index, count in enumerate(correct_counts) if count >= correct_counts[0]]
    best = min(eligible, key=lambda index: fits[index].loss)
    if len(validation) < len(targets):
        held_out = score_images(candidates[best], np.arange(len(targets)))
    else:
        held_out = candidate_scores[best][np.argsort(validation)]
    scale, offsets, _ = fits[best]
    logits = candidate_scores[best] * scale + offsets
    factor = 1.0 if is_small else fit_confidence_shrinkage(logits, weights)
    return candidates[best], factor * scale[0], factor * offsets, factor * scale[0] * held_out


def _fit_identity_scale(density: Density, data: ContextData) -> float:
    """Fit the least-squares scale from log densities to the log SMNs before softening."""
    softened = data.log_smns[:, 0]
    scores = _score_rows(density, softened, compute_padded_size(len(softened)))
    x, y = (rows - rows.mean(1, keepdims=True) for rows in (scores, softened))
    return float((abs(np.vdot(x, y)) + 1e-9) / (np.vdot(x, x) + 1e-9) / data.softening)


def _score_out_of_fold(
    fitter: Fitter, data: ContextData, folds: np.ndarray, indices: np.ndarray
) -> Float[np.ndarray, "indices C"]:
    """Compute the mean log density of each indexed image under the fit that excludes its fold."""
    _, n_subsets, n_concepts = data.log_smns.shape
    scores = np.zeros((len(indices), data.targets.shape[1]))
    masks = folds[indices] == np.arange(FOLDS)[:, None]
    length = compute_padded_size(min(int(masks.sum(1).max()), MAX_VALIDATION_IMAGES) * n_subsets)
    for fold, mask in enumerate(masks):
        density = fitter(data._replace(included=folds != fold)).params
        for batch in map(list, batched(np.flatnonzero(mask), MAX_VALIDATION_IMAGES)):
            rows = data.log_smns[indices[batch]].reshape(-1, n_concepts)
            log_densities = _score_rows(density, rows, length)
            scores[batch] = log_densities.reshape(len(batch), n_subsets, -1).mean(1)
    return scores


def _score_rows(density: Density, rows: np.ndarray, padded_length: int) -> np.ndarray:
    return np.asarray(_compute_log_density(density, pad_rows(rows, padded_length)[0]))[: len(rows)]


@compile_function
def _compute_log_density(density: Density, log_smns: Any) -> jax.Array:
    return density.log_density(log_smns)

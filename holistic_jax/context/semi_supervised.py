"""Fit any context density to SMNs of which some or all are unlabelled.

EM treats the class as latent, with one Dirichlet and one proportion per class. Unregularised, it
gives an absent class half of a present one, and with many classes it fits noise. So each Dirichlet
is shrunk towards the tied model, which reproduces its input scores, and the proportions are shrunk
towards the prior. If another density is configured, or the labels support a richer one, that
density is then fitted to EM's assignments.
Shapes: n rows, R regions, S subsets, L concepts, C classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float
lazy from scipy.special import log_softmax

from holistic_jax.context.dirichlet import (
    DIRICHLET,
    DirichletDensity,
    compute_tied_means,
    equalise_dispersion,
)
from holistic_jax.context.layer import (
    MIN_VALIDATION_CLASS_SIZE,
    ContextConfig,
    ContextLayer,
    LogSmns,
    cast_to_float32,
)
from holistic_jax.context.model_selection import FOLDS, ContextDiagnostics, fit_context
from holistic_jax.data.labels import Label
from holistic_jax.inference.arrays import compute_padded_size, pad_rows
from holistic_jax.inference.calibration import (
    ClassScores,
    Targets,
    estimate_logit_scale,
    fit_logit_scale,
)
from holistic_jax.inference.dirichlet import log_beta, run_newton_steps

PseudoLabelTargets = Float[np.ndarray, "n L"]  # the scores that self-training should add


@dataclass(frozen=True)
class SemiSupervisedParameters:
    """Tuned constants of semi-supervised EM and of self-training.

    They were chosen on other draws of the data of the `names` and `unlabelled` benchmarks.
    """

    iterations: int = 10  # of EM
    # The power of the initial probabilities, so that a class that rarely wins still gets rows.
    initial_power: float = 0.5
    pseudo_label_scale: float = 10.0  # from ridge scores to log odds, in the last iteration
    ridge_multiplier: float = 2  # of the recipe's `ridge`, since pseudo-labels are noisier
    # The tied model's weight against the data is the sum of two squares: the number of classes
    # and the number of labels per class, each in these units.
    class_count_unit: int = 40
    label_count_unit: int = 5
    # With this many unlabelled rows per class, they get a third of their asymptotic weight.
    unlabelled_count_unit: int = 2
    proportion_pseudocount: int = 2  # prior rows per class, for the proportions
    # Proportions with at least this KL divergence from the prior are not shrunk.
    proportion_divergence: float = 1 / 3
    # A class is probably absent if its rows' mean initial log probability is more than
    # `absence_margin` below the row maximum. It loses `absence_weight` times the excess.
    absence_margin: float = 2.5
    absence_weight: float = 0.75
    # EM is overconfident, so the calibration targets give its initial probabilities this weight.
    initial_weight: float = 0.5


SEMI_SUPERVISED = SemiSupervisedParameters()


class SelfTrainer(Protocol):
    """An appearance layer that is trained together with context, on the same rows."""

    def compute_held_out_smns(self, targets: PseudoLabelTargets) -> LogSmns:
        """Compute each row's SMNs after training on the other rows' `targets`."""

    def compute_remaining_smns(self, targets: PseudoLabelTargets) -> list[np.ndarray]:
        """Compute the log SMNs of any further unlabelled images, which train only context."""


class SemiSupervisedResult(NamedTuple):
    """The fitted layer, and the state of EM's last iteration."""

    context: ContextLayer
    diagnostics: ContextDiagnostics
    log_smns: LogSmns  # after self-training, followed by those of the remaining images
    responsibilities: ClassScores
    pseudo_label_targets: PseudoLabelTargets


class _LatentClassModel(NamedTuple):
    context: ContextLayer  # uncalibrated, with a `DirichletDensity`
    alpha: Float[np.ndarray, "C C"]
    log_proportions: Float[np.ndarray, " C"]  # shrunk, less the absence penalties
    absence_penalties: Float[np.ndarray, " C"]


def fit_semi_supervised_context(
    config: ContextConfig,
    log_smns: LogSmns,
    targets: Targets,
    classes: list[Label],
    classes_are_concepts: bool,
    seed: int,
    calibrated: bool = False,
    self_trainer: SelfTrainer | None = None,
) -> SemiSupervisedResult:
    """Fit like `fit_context`, but allow unlabelled rows, and concepts with no labelled row."""

    def fit_supervised(rows: LogSmns, labels: Targets) -> tuple[ContextLayer, ContextDiagnostics]:
        equal_prior_config = msgspec.structs.replace(config, prior="equal")
        return fit_context(equal_prior_config, rows, labels, classes, classes_are_concepts, seed)

    sizes, is_labelled = targets.sum(0), targets.any(1)
    prior = sizes if sizes.all() and config.prior == "training" else np.ones(len(sizes))
    prior = np.asarray(prior / prior.sum(), np.float32)
    is_small = sizes.max() < MIN_VALIDATION_CLASS_SIZE
    # With fewer labels per class than folds, validation cannot fit a temperature.
    needs_scale = not calibrated and sizes.all() and is_small and sizes.mean() < FOLDS
    is_tied = not sizes.all() or (classes_are_concepts and is_small and (calibrated or needs_scale))
    compute_logits: Callable[[LogSmns], np.ndarray] = _pool_smns
    # Held-out predictions use only labels, since a row's label leaks through the pseudo-labels.
    held_out: np.ndarray | None = _pool_smns(log_smns[is_labelled])
    if not is_tied:
        context, diagnostics = fit_supervised(log_smns[is_labelled], targets[is_labelled])
        compute_logits, held_out = partial(compute_log_cmns, context), diagnostics.held_out_log_cmns
    held_out = None if held_out is None else log_softmax(held_out + np.log(prior), -1)
    scale = estimate_logit_scale(compute_logits(log_smns)) if needs_scale else 1.0

    def score_rows(rows: LogSmns) -> ClassScores:
        return np.asarray(log_softmax(scale * compute_logits(rows), -1))

    latent, logit_scale, pseudo_labels = _run_em(score_rows, log_smns, targets, prior, self_trainer)
    if self_trainer is not None:
        remaining = self_trainer.compute_remaining_smns(pseudo_labels)
        log_smns = np.stack([*self_trainer.compute_held_out_smns(pseudo_labels), *remaining])
    scores = score_rows(log_smns)
    if remaining_count := len(log_smns) - len(targets):
        targets = np.pad(targets, ((0, remaining_count), (0, 0)))
        responsibilities = _apply_labels(_predict_proba(latent.context, scores), targets)
        latent = _run_m_step(scores, responsibilities, targets, prior, latent.absence_penalties)
    responsibilities = _apply_labels(_predict_proba(latent.context, scores), targets)
    context = _scale_logits(latent.context, logit_scale)

    is_dirichlet_em = config.method == "em" and config.density is DirichletDensity
    if is_tied and is_dirichlet_em and log_smns.shape[1:3] == (1, 1):
        context = context._replace(softening=np.asarray(scale * context.softening, np.float32))
        diagnostics = ContextDiagnostics()
    else:
        soft_targets = _predict_proba(context, scores)
        # A class without labels also gets rows drawn from its Dirichlet.
        sampled = np.repeat(np.flatnonzero(sizes == 0), MIN_VALIDATION_CLASS_SIZE)
        labels = np.eye(len(sizes), dtype=bool)[np.append(responsibilities.argmax(1), sampled)]
        rows = _append_samples(log_smns, latent.alpha[sampled], seed)
        context, diagnostics = fit_supervised(rows, labels)
        log_prior = np.asarray(context.log_prior + latent.log_proportions, np.float32)
        context = context._replace(log_prior=log_prior)
        logit_scale = fit_logit_scale(compute_log_cmns(context, log_smns), soft_targets)
        context = _scale_logits(context, logit_scale)
    diagnostics = replace(diagnostics, held_out_log_cmns=held_out)
    return SemiSupervisedResult(context, diagnostics, log_smns, responsibilities, pseudo_labels)


def _run_em(
    score_rows: Callable[[LogSmns], ClassScores],
    log_smns: LogSmns,
    targets: Targets,
    prior: Float[np.ndarray, " C"],
    self_trainer: SelfTrainer | None,
) -> tuple[_LatentClassModel, float, PseudoLabelTargets]:
    """Return the model, its calibrating logit multiplier and the last pseudo-label targets.

    `score_rows` must return log probabilities under equal class priors.
    """
    parameters, scores = SEMI_SUPERVISED, score_rows(log_smns)
    initial = np.exp(log_softmax(scores + np.log(prior), -1))
    softened = np.exp(log_softmax(parameters.initial_power * scores + np.log(prior), -1))
    responsibilities, pseudo_labels = _apply_labels(softened, targets), np.zeros_like(scores)
    margins = scores.max(1, keepdims=True) - scores
    weight = _compute_unlabelled_weight(targets)
    unlabelled_fraction = np.sum(~targets.any(1)) / max(len(targets), 1)
    for step in range(1, parameters.iterations + 1):
        if self_trainer is not None:
            scale = parameters.pseudo_label_scale * step / parameters.iterations
            centred = responsibilities - responsibilities.mean(0)
            pseudo_labels = np.asarray(scale * weight * unlabelled_fraction * centred, np.float32)
            scores = score_rows(self_trainer.compute_held_out_smns(pseudo_labels))
        mean_margins = np.sum(responsibilities * margins, 0) / (responsibilities.sum(0) + 1e-9)
        excess = np.maximum(mean_margins - parameters.absence_margin, 0)
        penalties = weight * parameters.absence_weight * excess
        latent = _run_m_step(scores, responsibilities, targets, prior, penalties)
        log_cmns = compute_log_cmns(latent.context, scores[:, None, None])
        responsibilities = _apply_labels(final := np.exp(log_cmns), targets)
    soft_targets = parameters.initial_weight * initial + (1 - parameters.initial_weight) * final
    return latent, fit_logit_scale(log_cmns, soft_targets), pseudo_labels


def _run_m_step(
    scores: ClassScores,
    responsibilities: ClassScores,
    targets: Targets,
    prior: Float[np.ndarray, " C"],
    absence_penalties: Float[np.ndarray, " C"],
) -> _LatentClassModel:
    """Update the Dirichlets and the class proportions, and shrink both."""
    parameters, n_classes = SEMI_SUPERVISED, len(prior)
    log_smns = log_softmax(DIRICHLET.softening * scores, -1)
    # One pseudo-observation, divided among the classes, determines the tied model without data.
    identity = np.eye(n_classes, dtype=np.float32)
    rows = np.vstack([log_smns, log_softmax(identity, -1)])
    tied = compute_tied_means(rows, np.vstack([responsibilities, identity / n_classes]))
    means = (responsibilities.T @ log_smns + tied) / (responsibilities.sum(0)[:, None] + 1)
    tied_weight = (n_classes / parameters.class_count_unit) ** 2
    tied_weight += (targets.sum() / (parameters.label_count_unit * n_classes)) ** 2
    weight = np.float32(_compute_unlabelled_weight(targets) / (1 + tied_weight))
    dirichlets = _interpolate_dirichlets(tied[0], equalise_dispersion(means), weight)
    alpha, scale, offsets = jax.device_get(dirichlets)

    pseudocounts = parameters.proportion_pseudocount * n_classes * prior
    counts = responsibilities[~targets.any(1)].sum(0) + pseudocounts
    log_ratios = np.log(counts / counts.sum() / prior)
    power = min(1, np.average(log_ratios, weights=counts) / parameters.proportion_divergence)
    log_proportions = np.log(prior) + power * log_ratios
    log_proportions -= absence_penalties
    density = DirichletDensity(np.zeros((1, n_classes, 1), np.float32), alpha[None, :, None])
    arrays = cast_to_float32(DIRICHLET.softening, scale, offsets + log_proportions)
    context = ContextLayer(density, *arrays)
    return _LatentClassModel(context, alpha, log_proportions, absence_penalties)


@jax.jit
def _interpolate_dirichlets(
    tied: Float[Array, " C"], mean_logs: Float[Array, "C C"], weight: Float[Array, ""]
) -> tuple[Float[Array, "C C"], Float[Array, ""], Float[Array, " C"]]:
    """Return α, a scale and offsets for weight · log Dir(free) + (1 − weight) · log Dir(tied).

    `tied` is the first class's mean log SMN. At that scale, the tied model reproduces its input.
    """
    means = jnp.concatenate([tied[None], mean_logs])
    concentration = (len(tied) - 1) / (-2 * jax.nn.logsumexp(means, 1, keepdims=True))
    fitted = run_newton_steps(concentration * jax.nn.softmax(means) + 0.5, means, 8)
    (diagonal, off_diagonal), free = fitted[0, :2], fitted[1:]
    tied_alpha = jnp.where(jnp.eye(len(tied), dtype=bool), diagonal, off_diagonal)
    alpha = weight * free + (1 - weight) * tied_alpha
    scale = 1 / (DIRICHLET.softening * (diagonal - off_diagonal))
    offsets = log_beta(alpha) - weight * log_beta(free)
    return alpha, scale, scale * (offsets - offsets.mean())


def compute_log_cmns(context: ContextLayer, log_smns: LogSmns) -> ClassScores:
    """Apply `context` to many images, padded so that few shapes are compiled."""
    padded, _ = pad_rows(log_smns, compute_padded_size(max(1, len(log_smns))))
    return np.asarray(_map_context(context, padded))[: len(log_smns)]


@jax.jit
def _map_context(context: ContextLayer, log_smns: Float[Array, "n R S L"]) -> Array:
    batch_size = -(-256 // (log_smns.shape[1] * log_smns.shape[2]))
    return jnp.asarray(jax.lax.map(context.log_cmn, log_smns, batch_size=batch_size))


def _predict_proba(context: ContextLayer, scores: ClassScores) -> ClassScores:
    return np.asarray(np.exp(compute_log_cmns(context, scores[:, None, None])))


def _apply_labels(probabilities: ClassScores, targets: Targets) -> ClassScores:
    """Replace the probabilities of labelled rows by their labels."""
    return np.where(targets.any(1, keepdims=True), targets, probabilities).astype(np.float32)


def _scale_logits(context: ContextLayer, factor: float) -> ContextLayer:
    scale, log_prior = cast_to_float32(factor * context.scale, factor * context.log_prior)
    return context._replace(scale=scale, log_prior=log_prior)


def _compute_unlabelled_weight(targets: Targets) -> float:
    """Return a weight that rises from 0 to 1 with the number of unlabelled rows per class."""
    count = np.sum(~targets.any(1)) / (SEMI_SUPERVISED.unlabelled_count_unit * targets.shape[1])
    return float(count**2 / (count**2 + count + 1))


def _pool_smns(log_smns: LogSmns) -> Float[np.ndarray, "n L"]:
    return np.asarray(log_softmax(log_smns.mean((1, 2)), -1))


def _append_samples(log_smns: LogSmns, alpha: np.ndarray, seed: int) -> LogSmns:
    """Append an SMN whose softened form is drawn from Dirichlet(α), for each row of `alpha`."""
    if not len(alpha):
        return log_smns
    logits = np.log(np.random.default_rng(seed).gamma(alpha) + 1e-9) / DIRICHLET.softening
    shape = len(alpha), *log_smns.shape[1:]
    samples = np.broadcast_to(log_softmax(logits, -1)[:, None, None], shape)
    return np.concatenate([log_smns, samples], dtype=np.float32)

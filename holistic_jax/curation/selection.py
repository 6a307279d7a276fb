"""Selective prediction: select the images that can be assigned at a given precision.

A logistic regression on held-out predictions recalibrates the probabilities, with the identity as
its prior mean. The result is discounted for out-of-distribution images.
Shapes: n images, h held-out predictions.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy.special import expit, logit

from holistic_jax.inference.calibration import build_linear_model, fit_penalised_softmax
from holistic_jax.pipeline.training_metadata import HeldOutPredictions

MAX_PROBABILITY = 1 - 1e-4
IDENTITY_COEFFICIENTS = 1.0, 0.0  # slope and offset


@dataclass(frozen=True)
class SelectionParameters:
    """Tuned constants of selective prediction.

    They were compared on Aerial and C50. `standard_errors` was then chosen on the `curation`
    benchmark, where it raises the precision of `default` from 92.7% to 93.4%.
    """

    novel_fraction: float = 0.1  # the assumed fraction of images that belong to no class
    prior_precision: tuple[float, float] = 10.0, 2.0  # of the recalibration's slope and offset
    # Standard errors subtracted from the log odds, so that fewer labels select fewer images.
    standard_errors: float = 0.5


SELECTION = SelectionParameters()


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The images whose predictions are accepted."""

    correctness: Float[np.ndarray, " n"]  # the probability that the top class is correct
    is_selected: Bool[np.ndarray, " n"]


def select_by_precision(
    probabilities: Float[np.ndarray, " n"],
    unfamiliar: Bool[np.ndarray, " n"],
    held_out: HeldOutPredictions | None,
    precision: float,
) -> Selection:
    """Select the most confident familiar images while their mean correctness is ≥ `precision`."""
    correctness = estimate_correctness(probabilities, held_out)
    order = np.argsort(-correctness, kind="stable")
    order = order[~unfamiliar[order]]
    is_selected = np.zeros(len(correctness), bool)
    is_selected[order] = np.cumsum(correctness[order]) >= precision * np.arange(1, len(order) + 1)
    return Selection(correctness=correctness, is_selected=is_selected)


def estimate_correctness(
    probabilities: Float[np.ndarray, " n"], held_out: HeldOutPredictions | None
) -> np.ndarray:
    """Estimate the probability that each top-class prediction is correct.

    An out-of-distribution image is always misclassified, with the confidence of other errors.
    """
    x = reference = _build_design_matrix(probabilities)
    coefficients, covariance = np.array(IDENTITY_COEFFICIENTS), np.zeros((2, 2))
    if held_out is not None:
        reference = _build_design_matrix(np.exp(held_out.log_probabilities.max(1), dtype=float))
        coefficients, covariance = _fit_recalibration(reference, held_out.is_correct)
    log_odds = x @ coefficients - SELECTION.standard_errors * np.sqrt(np.sum(x @ covariance * x, 1))
    # Add one pseudo-error, since a small sample without errors does not imply a rate of 0.
    error_rate = (expit(-reference @ coefficients).sum() + 1) / (len(reference) + 1)
    novel_odds = SELECTION.novel_fraction / (1 - SELECTION.novel_fraction)
    return np.asarray(expit(log_odds - np.log1p(novel_odds / error_rate)))


def _build_design_matrix(probabilities: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n 2"]:
    """Stack the log odds with a column of ones."""
    log_odds = logit(np.clip(probabilities, 1 - MAX_PROBABILITY, MAX_PROBABILITY))
    return np.stack([log_odds, np.ones(len(log_odds))], 1)


def _fit_recalibration(
    x: Float[np.ndarray, "h 2"], is_correct: Bool[np.ndarray, " h"]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the MAP coefficients, and their covariance by Laplace's approximation."""
    model = build_linear_model(np.stack([x, np.zeros_like(x)], 1))
    targets = np.stack([is_correct, ~is_correct], 1)
    precision, bounds = SELECTION.prior_precision, [(0.01, None), (None, None)]
    theta, _ = fit_penalised_softmax(model, targets, IDENTITY_COEFFICIENTS, precision, bounds)
    p = expit(x @ theta)
    return theta, np.linalg.inv(x.T * (p * (1 - p)) @ x + np.diag(precision))

"""Selective prediction, on simulated predictions with known correctness."""

import numpy as np
import pytest
from scipy.special import expit

from holistic_jax.curation.selection import select_by_precision
from holistic_jax.pipeline.training_metadata import HeldOutPredictions


def simulate_predictions(count, overconfidence, seed):
    """Return probabilities with `overconfidence` times the true log odds, and the outcomes."""
    rng = np.random.default_rng(seed)
    log_odds = rng.gamma(3, 1, count)
    return expit(overconfidence * log_odds), rng.random(count) < expit(log_odds)


@pytest.mark.parametrize("overconfidence", [0.6, 1, 1.5])
@pytest.mark.parametrize("precision", [0.9, 0.95])
def test_selection_attains_requested_precision(overconfidence, precision):
    p, is_correct = simulate_predictions(5000, overconfidence, 0)
    held_out = HeldOutPredictions(
        np.arange(5000), np.c_[is_correct, ~is_correct], np.log(np.c_[p, 1 - p + 1e-12])
    )
    p, is_correct = simulate_predictions(27_000, overconfidence, 1)
    novel = np.random.default_rng(2).choice(p[~is_correct], 3000)
    p, is_correct = np.r_[p, novel], np.r_[is_correct, np.zeros(3000, bool)]
    unfamiliar = np.arange(len(p)) % 20 == 0
    selection = select_by_precision(p, unfamiliar, held_out, precision)
    assert is_correct[selection.is_selected].mean() == pytest.approx(precision, abs=0.015)
    assert selection.correctness[selection.is_selected].mean() == pytest.approx(precision, abs=1e-3)
    assert not selection.is_selected[unfamiliar].any()


def test_low_confidence_or_empty_input_selects_nothing():
    assert not select_by_precision(np.full(9, 0.6), np.zeros(9, bool), None, 0.9).is_selected.any()
    assert not len(select_by_precision(np.zeros(0), np.zeros(0, bool), None, 0.9).is_selected)

"""The held-out predictions and image hashes that a model stores."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.base import clone

from holistic_jax import ContextModel
from holistic_jax.context import model_selection
from holistic_jax.context.dirichlet import DirichletConfig
from holistic_jax.pipeline.training_metadata import HeldOutPredictions, TrainingMetadata


def compute_held_out_accuracy(log_smns, targets):
    config = DirichletConfig()
    _, diagnostics = model_selection.fit_context(config, log_smns, targets, [0, 1, 2], False, 0)
    hashes = np.arange(len(targets))
    return HeldOutPredictions(hashes, targets, diagnostics.held_out_log_cmns).accuracy


def test_held_out_cmns_are_out_of_sample(monkeypatch):
    """With 30 concepts of noise, a fit to all 45 rows classifies most of them correctly."""
    smns = np.random.default_rng(0).dirichlet([2] * 30, (45, 1, 1))
    log_smns, targets = np.log(smns, dtype=np.float32), np.eye(3, dtype=bool).repeat(15, 0)
    assert compute_held_out_accuracy(log_smns, targets) < 0.5

    log_smns[:, 0, 0, :3] += 4 * targets
    monkeypatch.setattr(model_selection, "MAX_VALIDATION_IMAGES", 12)
    assert compute_held_out_accuracy(log_smns, targets) > 0.9


def test_saved_accuracy_matches_test_accuracy(tiny_model, tiny_unseen, tmp_path):
    tiny_model.save(tmp_path / "model")
    metadata = ContextModel.load(tmp_path / "model").pipeline_.training_metadata
    assert metadata.class_sizes.tolist() == [12] * 6
    predictions = metadata.held_out_predictions
    assert predictions.accuracy == pytest.approx(tiny_model.score(*tiny_unseen), abs=0.15)
    assert predictions.class_accuracies.mean() == pytest.approx(predictions.accuracy)


def test_unlabelled_images_do_not_change_held_out_predictions(tiny_model, tiny_scenes, tiny_unseen):
    expected = tiny_model.pipeline_.training_metadata.held_out_predictions
    model = clone(tiny_model).fit(*tiny_scenes, unlabelled=tiny_unseen[0])
    actual = model.pipeline_.training_metadata.held_out_predictions
    np.testing.assert_array_equal(actual.pixel_hashes, expected.pixel_hashes)
    np.testing.assert_allclose(actual.log_probabilities, expected.log_probabilities, atol=0.05)


def test_captions_have_held_out_predictions_and_hcm_has_none(tiny_annotator, tiny_hcm):
    predictions = tiny_annotator.pipeline_.training_metadata.held_out_predictions
    assert np.exp(predictions.log_probabilities).sum(1).mean() == pytest.approx(11 / 6, abs=0.3)
    assert predictions.accuracy > 0.7
    assert tiny_hcm.pipeline_.training_metadata.held_out_predictions is None


def test_singleton_class_has_no_held_out_prediction():
    def build_predictions(labels):
        indices, targets = np.arange(len(labels)), np.eye(3, dtype=bool)[labels]
        training = SimpleNamespace(
            pixel_hashes=indices, representative_indices=indices, targets=targets
        )
        return HeldOutPredictions.from_scores(training, np.log([[0.5, 0.3, 0.2]] * len(labels)))

    predictions = build_predictions([0, 0, 1, 1, 2])
    np.testing.assert_array_equal(predictions.class_accuracies, [1, 0, np.nan])
    assert build_predictions([0, 1, 2]) is None


def test_in_sample_bias_prefers_the_base_model_and_is_zero_for_new_images():
    base = TrainingMetadata(np.uint64([5, 2**64 - 2]), np.float32([[2], [1]]))
    metadata = TrainingMetadata(np.uint64([5, 9]), np.float32([[7], [3]])).merge_base(base)
    bias = metadata.get_in_sample_bias(np.uint64([9, 2**64 - 1, 5, 0, 2**64 - 2]))
    np.testing.assert_array_equal(bias[:, 0], [3, 0, 2, 0, 1])

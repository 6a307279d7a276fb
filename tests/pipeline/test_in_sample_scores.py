"""In-sample appearance scores must not set the threshold of `unfamiliar`, nor the accuracy."""

import numpy as np
import pytest
from sklearn.base import clone

from holistic_jax import ContextModel, cached_features
from holistic_jax.data.synthetic import synthetic_scenes


@pytest.fixture(scope="module")
def hierarchical_model(tiny_hcm, tiny_scenes):
    with cached_features():
        yield clone(tiny_hcm).set_params(appearance="hierarchical").fit(*tiny_scenes)


def test_unlabelled_images_keep_the_false_positive_rate(
    hierarchical_model, tiny_scenes, tiny_unseen
):
    unlabelled, _ = synthetic_scenes(2, seed=2, size=(64, 64))
    model = clone(hierarchical_model).fit(*tiny_scenes, unlabelled=unlabelled)
    expected = hierarchical_model.unfamiliar(tiny_unseen[0])
    np.testing.assert_array_equal(model.unfamiliar(tiny_unseen[0]), expected)


def test_reused_layer_has_no_accuracy_on_its_own_training_images(hierarchical_model, tiny_scenes):
    model = ContextModel("hcm", subsets=40, dirichlets=3, validate=True)
    assert np.isnan(model.fit(*tiny_scenes, appearance=hierarchical_model).held_out_accuracy_)

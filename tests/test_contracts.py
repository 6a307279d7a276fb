"""The contract of every configuration of every stage, including any that is newly listed."""

import jax
import msgspec
import numpy as np
import pytest
from sklearn.base import clone

from holistic_jax import ContextModel
from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.features.patches import Patches
from holistic_jax.features.stream import load_image
from holistic_jax.pipeline.serialisation import deserialise_model, serialise_model
from holistic_jax.recipes.recipe import KEYS, STAGES

CHOICES = [(stage.key, name) for stage in STAGES.values() for name in stage.names]
# Each bound is about 0.04 below the measured accuracy. Chance is 1/6, and the tiny
# networks have random weights.
MIN_ACCURACY = {
    ("features", "sift"): 0.79,
    ("features", "sift-intr"): 0.81,
    ("features", "dct"): 0.81,
    ("features", "dinov2"): 0.61,
    ("features", "siglip"): 0.51,
    ("appearance", "discriminative"): 0.79,
    ("appearance", "kernel"): 0.72,
    ("appearance", "names"): 0.51,
    ("appearance", "direct"): 0.86,
    ("appearance", "hierarchical"): 0.86,
    ("context", "dirichlet"): 0.79,
    ("context", "logistic-normal"): 0.82,
    ("context", "either"): 0.82,
}
pytestmark = pytest.mark.filterwarnings("ignore:setting .* has no effect")


@pytest.fixture(scope="module", params=CHOICES, ids="=".join)
def choice(request):
    return request.param


@pytest.fixture(scope="module")
def model(choice, tiny_model, tiny_scenes, tiny_network):
    key, name = choice
    settings = {"features": "siglip", key: name} if name == "names" else {key: name}
    model = clone(tiny_model).set_params(**settings)
    if model.weights:
        model.set_params(
            **{"appearance": "kernel", **settings}, weights=tiny_network(model.features)
        )
    return model.fit(*tiny_scenes)


@pytest.fixture
def patches(model, tiny_unseen):
    extractor = model.pipeline_.extractor
    batch = extractor([load_image(extractor, tiny_unseen[0][0][:50]).pixels])
    return Patches(*(np.asarray(array)[0] for array in batch[:3]))


def test_recipe_key_has_one_stage_and_one_type():
    """Keys are flat, so a second stage with a key would override its value or its range."""
    assert [key for key in KEYS if KEYS.count(key) > 1] == []
    types = {}
    for config in (config for stage in STAGES.values() for config in stage.configs):
        for field in msgspec.structs.fields(config):
            assert types.setdefault(field.name, field.type) == field.type, (config, field.name)


def test_accuracy_exceeds_lower_bound(model, choice, tiny_unseen):
    assert model.score(*tiny_unseen) > MIN_ACCURACY[choice]


def test_valid_patches_precede_padding_in_row_order(model, patches):
    descriptors, positions, valid, _ = patches
    assert descriptors.shape == (len(valid), sum(model.pipeline_.extractor.group_widths.values()))
    assert valid[: valid.sum()].all()
    assert (np.diff(positions[valid, 0]) >= 0).all()
    assert ((positions >= 0) & (positions <= 1)).all()
    assert np.isfinite(descriptors).all()


def test_padding_is_ignored_and_patch_scores_average_to_image_scores(model, patches):
    layers, noise = model.pipeline_.layers, np.random.default_rng(0).random
    padded = Patches(
        *(np.concatenate([rows, noise((37, rows.shape[1]), np.float32)]) for rows in patches[:2]),
        np.pad(patches.valid, (0, 37)),
    )
    explain = jax.jit(type(layers).explain_image)
    prediction, _, A, _ = jax.device_get(explain(layers, SmnPooling(), padded))
    expected = model.pipeline_.predict_batch(Patches(*(array[None] for array in patches[:3])))
    np.testing.assert_allclose(np.exp(prediction.log_cmn), np.exp(expected.log_cmn[0]), atol=1e-3)
    assert not A[~padded.valid].any()
    pooled = jax.nn.softmax(A[padded.valid].mean(0))
    np.testing.assert_allclose(pooled, np.exp(prediction.log_smn), atol=1e-3)


def test_serialisation_round_trip_preserves_predictions_and_bytes(model, tiny_unseen):
    content, images = serialise_model(model.pipeline_), tiny_unseen[0][::10]
    loaded = ContextModel.from_pipeline(deserialise_model(content))
    np.testing.assert_equal(loaded.describe(images), model.describe(images))
    assert (loaded.recipe_, loaded.get_params()) == (model.recipe_, model.get_params())
    assert serialise_model(loaded.pipeline_) == content


def test_embeddings_are_short_unit_vectors_clustered_by_class(model, tiny_unseen):
    vectors, labels = model.transform(tiny_unseen[0][::2]), np.array(tiny_unseen[1][::2])
    cosines, same = vectors @ vectors.T, labels[:, None] == labels
    assert vectors.shape[1] <= 1024
    np.testing.assert_allclose(np.diag(cosines), 1, 1e-4)
    assert cosines[same & ~np.eye(len(same), dtype=bool)].mean() > cosines[~same].mean()

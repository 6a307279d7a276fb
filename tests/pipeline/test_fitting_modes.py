"""Semi-supervised and zero-shot fits of a `ContextModel`."""

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge

from holistic_jax import ContextModel, cached_features
from holistic_jax.appearance import self_training
from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.data.sources import expand_unlabelled_sources
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.pipeline import fitting
from holistic_jax.pipeline.serialisation import serialise_model
from holistic_jax.training.training_set import build_unlabelled_set

pytestmark = pytest.mark.filterwarnings("ignore:too few images")
NAMES = ["Beach", "living_room", "forest"]


@pytest.fixture(scope="module")
def few_labelled(tiny_scenes):
    """Two images of each class."""
    images, labels = tiny_scenes
    indices = np.argsort(labels, kind="stable").reshape(6, -1)[:, :2].ravel()
    return [images[index] for index in indices], [labels[index] for index in indices]


@pytest.fixture(scope="module")
def unlabelled_scenes():
    return synthetic_scenes(20, seed=2, size=(64, 64))


@pytest.fixture(scope="module")
def supervised_model(tiny_model, few_labelled):
    return clone(tiny_model).fit(*few_labelled)


@pytest.fixture(scope="module")
def semi_supervised_model(tiny_model, few_labelled, unlabelled_scenes):
    return clone(tiny_model).fit(*few_labelled, unlabelled=unlabelled_scenes[0])


@pytest.fixture
def siglip(tiny_network):
    return ContextModel("siglip", weights=tiny_network("siglip"), max_patches=1000)


def assert_round_trip(model, images, directory):
    model.save(directory / "model")
    np.testing.assert_equal(
        ContextModel.load(directory / "model").describe(images), model.describe(images)
    )


def test_semi_supervised_model_round_trips(semi_supervised_model, tiny_unseen, tmp_path):
    assert_round_trip(semi_supervised_model, tiny_unseen[0][:3], tmp_path)


def test_fit_ignores_order_and_duplicates_of_unlabelled_images(
    semi_supervised_model, few_labelled, unlabelled_scenes
):
    refitted = clone(semi_supervised_model).fit(
        *few_labelled,
        unlabelled=[*few_labelled[0], *unlabelled_scenes[0][::-1], unlabelled_scenes[0][0].copy()],
    )
    assert serialise_model(refitted.pipeline_) == serialise_model(semi_supervised_model.pipeline_)


def test_labelled_images_passed_as_unlabelled_are_ignored_with_a_warning(
    supervised_model, few_labelled
):
    with pytest.warns(UserWarning, match="all are duplicates of labelled images"):
        refitted = clone(supervised_model).fit(*few_labelled, unlabelled=few_labelled[0])
    assert serialise_model(refitted.pipeline_) == serialise_model(supervised_model.pipeline_)


def test_unlabelled_sources_may_mix_directories_and_images(tmp_path):
    for directory in "a", "b", "empty":
        (tmp_path / directory).mkdir()
    paths = [tmp_path / "a" / "1.jpg", tmp_path / "b" / "2.jpg"]
    for path in paths:
        path.touch()
    sources = [tmp_path / "a", b"bytes", str(tmp_path / "b")]
    assert expand_unlabelled_sources(sources) == [str(paths[0]), b"bytes", str(paths[1])]
    with pytest.raises(HolisticError, match=r"no unlabelled image was found in .*empty"):
        expand_unlabelled_sources([*sources, tmp_path / "empty"])


def test_three_unlabelled_images_change_few_predictions(
    supervised_model, few_labelled, unlabelled_scenes, tiny_unseen
):
    model = clone(supervised_model).fit(*few_labelled, unlabelled=unlabelled_scenes[0][::40])
    assert np.mean(model.predict(tiny_unseen[0]) == supervised_model.predict(tiny_unseen[0])) >= 0.9


def test_images_beyond_the_self_training_limit_update_class_proportions(
    supervised_model, few_labelled, unlabelled_scenes, monkeypatch
):
    monkeypatch.setattr(self_training, "MAX_RIDGE_IMAGES", 24)
    one_class = [
        image
        for image, label in zip(*unlabelled_scenes, strict=True)
        if label == few_labelled[1][0]
    ]
    model = clone(supervised_model).fit(*few_labelled, unlabelled=one_class)
    assert len(model.pipeline_.training_metadata.unlabelled_hashes) == 20
    assert model.cmn(one_class)[:, 0].mean() > supervised_model.cmn(one_class)[:, 0].mean()


def test_unlabelled_images_improve_accuracy_with_two_labels_per_class(tiny_model):
    unlabelled, _ = synthetic_scenes(80, seed=2, size=(64, 64))
    test, gains = synthetic_scenes(40, seed=1, size=(64, 64)), []
    with cached_features():
        for seed in range(10, 14):
            labelled = synthetic_scenes(2, seed=seed, size=(64, 64))
            baseline = clone(tiny_model).fit(*labelled).score(*test)
            accuracy = clone(tiny_model).fit(*labelled, unlabelled=unlabelled).score(*test)
            gains.append(accuracy - baseline)
    assert np.mean(gains) > 0.025  # 0.049 was measured


def test_unlabelled_images_keep_the_accuracy_of_a_validated_context(
    tiny_model, tiny_scenes, unlabelled_scenes, tiny_unseen
):
    model = clone(tiny_model).fit(*tiny_scenes, unlabelled=unlabelled_scenes[0])
    assert model.score(*tiny_unseen) >= tiny_model.score(*tiny_unseen) - 0.04


@pytest.mark.parametrize("appearance", ["fisher", "kernel", "names"])
def test_self_trainer_scores_match_leave_one_out_kernel_ridge(
    appearance, supervised_model, siglip, few_labelled, unlabelled_scenes
):
    models = {
        "fisher": supervised_model,
        "names": siglip,
        "kernel": clone(siglip).set_params(appearance="kernel"),
    }
    pipeline = clone(models[appearance]).fit(*few_labelled).pipeline_

    def encode_images(layer):
        def encode_and_score(layer, patches):
            return layer.encode_image(patches), layer.score_image(patches)

        images = unlabelled_scenes[0][::10]
        rows = map_patches(compile_batched(encode_and_score, layer), pipeline.extractor, images, "")
        return map(np.stack, zip(*(row for _, row in rows), strict=True))

    layer = pipeline.layers.appearance
    targets = np.float32(np.random.default_rng(0).normal(size=(12, 6)))
    vectors, scores = encode_images(layer)
    trainer = self_training.RidgeSelfTrainer(layer, SmnPooling(), 0.1, vectors, scores)
    kernel, ridge = layer.compute_kernel(vectors), KernelRidge(0.2, kernel="precomputed")
    _, updated_scores = encode_images(trainer.build_updated_layer(targets))
    masks = ~np.eye(12, dtype=bool)
    leave_one_out = np.vstack(
        [ridge.fit(kernel[k][:, k], targets[k]).predict(kernel[~k][:, k]) for k in masks]
    )
    np.testing.assert_allclose(
        np.exp(trainer.compute_held_out_smns(targets)[:, 0, 0]),
        softmax(scores + leave_one_out, 1),
        atol=1e-3,
    )
    np.testing.assert_allclose(
        updated_scores - scores, ridge.fit(kernel, leave_one_out).predict(kernel), atol=2e-3
    )


def test_zero_shot_cmns_are_the_softmax_of_embedding_products(siglip, unlabelled_scenes, tmp_path):
    model, images = siglip.fit(names=NAMES), unlabelled_scenes[0][:3]
    assert model.classes_.tolist() == sorted(NAMES)
    features = model.pipeline_.extractor
    prompts = "a photo of a {}.", "this is a photo of {}.", "{}"
    texts = [
        features.embed_text([p.format(words) for p in prompts])
        for words in ("beach", "forest", "living room")
    ]
    names = (
        np.mean(texts, 1)
        * np.linalg.norm(texts[0][0])
        / np.linalg.norm(np.mean(texts, 1), axis=1)[:, None]
    )
    odds = np.exp(np.mean(features(images).descriptors, 1) @ names.T)
    np.testing.assert_allclose(model.cmn(images), odds / odds.sum(1, keepdims=True), atol=2e-3)
    assert not model.unfamiliar(images).any()
    assert_round_trip(model, images, tmp_path)


@pytest.mark.parametrize("settings", [{}, {"regions": 2}], ids=str)
def test_names_with_unlabelled_images_give_a_complete_model(
    siglip, unlabelled_scenes, few_labelled, tmp_path, settings
):
    model = siglip.set_params(**settings).fit(names=NAMES, unlabelled=unlabelled_scenes[0])
    assert_round_trip(model, few_labelled[0][:3], tmp_path)
    assert model.patch_scores(few_labelled[0][0]).shape == (64, 3)
    assert model.unfamiliar(few_labelled[0]).mean() < 0.5


def test_uninformative_names_keep_supervised_accuracy(siglip, tiny_scenes, tiny_unseen):
    """A random network's text embeddings carry no information."""
    supervised_accuracy = (
        clone(siglip).set_params(appearance="kernel").fit(*tiny_scenes).score(*tiny_unseen)
    )
    assert siglip.fit(*tiny_scenes).score(*tiny_unseen) >= supervised_accuracy - 0.02
    assert "zebra" in siglip.fit(*tiny_scenes, names=["zebra"]).classes_
    assert siglip.score(*tiny_unseen) >= supervised_accuracy - 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ["beach"]}, "'beach' is the only name"),
        ({"names": "beach"}, "names must be a list"),
        ({"names": ["beach", " _"]}, "has no words"),
        ({"names": ["beach", 3]}, "has no words"),
        ({"names": ["LivingRoom", "living_room"]}, "both read 'living room'"),
        ({"names": ["beach", "beach"]}, "both read 'beach'"),
        ({"names": ["Beach", "x"], "images": ["a", "b"], "labels": ["beach", "c"]}, "both read"),
        ({"names": ["a", "b"], "images": ["a", "b"], "labels": [0, 1]}, "labels are numbers"),
        ({"names": NAMES, "unlabelled": "absent"}, "no unlabelled image was found in absent"),
        ({"names": NAMES, "unlabelled": ["absent.jpg"]}, "no usable image was found among"),
        ({"names": NAMES, "unlabelled": [b""] * 200_001}, "the limit is 200,000"),
        ({"unlabelled": ["a.jpg"]}, "at least 20 different images; got 1"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*absent")
def test_invalid_arguments_raise(siglip, arguments, message):
    with pytest.raises(HolisticError, match=message):
        siglip.fit(**arguments)


def test_names_require_a_text_model_and_unlabelled_images_require_single_labels(
    tiny_model, few_labelled
):
    with pytest.raises(HolisticError, match=r"no text model.*use the recipe siglip"):
        ContextModel().fit(names=NAMES)
    with pytest.raises(HolisticError, match="needs features that read text"):
        ContextModel(appearance="names").fit(*few_labelled)
    with pytest.raises(HolisticError, match="not captions"):
        clone(tiny_model).fit(
            few_labelled[0],
            [[label, "sky"] for label in few_labelled[1]],
            unlabelled=few_labelled[0],
        )


def test_unlabelled_image_deleted_during_the_fit_is_skipped(
    siglip, unlabelled_scenes, tmp_path, monkeypatch
):
    for index in range(3):
        Image.fromarray(unlabelled_scenes[0][40 * index]).save(tmp_path / f"{index}.png")

    def scan_then_delete(*arguments):
        unlabelled = build_unlabelled_set(*arguments)
        (tmp_path / "0.png").unlink(missing_ok=True)
        return unlabelled

    monkeypatch.setattr(fitting, "build_unlabelled_set", scan_then_delete)
    with pytest.warns(UserWarning, match=r"0\.png"):
        siglip.fit(names=NAMES, unlabelled=tmp_path)
    assert len(siglip.pipeline_.training_metadata.unlabelled_hashes) == 2


def test_one_labelled_image_keeps_the_odds_between_zero_shot_classes(
    siglip, few_labelled, unlabelled_scenes
):
    images = [few_labelled[0][0], *unlabelled_scenes[0][:3]]
    zero_shot_cmns = siglip.fit(names=NAMES).cmn(images)
    one_shot_cmns = siglip.fit(few_labelled[0][:1], ["Beach"], names=NAMES).cmn(images)
    assert one_shot_cmns[0].argmax() == 0
    np.testing.assert_allclose(
        *(p[:, 1] / p[:, 2] for p in (one_shot_cmns, zero_shot_cmns)), rtol=0.02
    )

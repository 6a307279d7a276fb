"""The public behaviour of `ContextModel`. Most fits share the shapes of `tiny_model`."""

import pickle
import re
import tracemalloc
import warnings

import cv2
import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax, softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score

from holistic_jax import ContextModel, HolisticError, HolisticWarning, collect_reports
from holistic_jax.data.synthetic import SCENES, synthetic_scenes
from holistic_jax.features.stream import MIN_BATCHED_IMAGES, load_image
from holistic_jax.pipeline.serialisation import compute_model_id
from holistic_jax.recipes import list_recipe_names, load_recipe

CLASSES = sorted(SCENES)
MIN_ACCURACY = 0.4  # chance is 1/6


def clone_with(model, **settings):
    return clone(model).set_params(**settings)


def take_per_class(scenes, counts):
    """Return the first `counts[i]` images of class i, and their labels."""
    images, labels = scenes
    rows = [
        labels.index(name) + offset
        for name, n in zip(CLASSES, counts, strict=True)
        for offset in range(n)
    ]
    return [images[row] for row in rows], [labels[row] for row in rows]


def write_images(directory, images):
    paths = [directory / f"猫 {index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths


def assert_probabilities(rows):
    assert (rows >= 0).all()
    np.testing.assert_allclose(rows.sum(1), 1)


@pytest.fixture
def bad_files(tmp_path, tiny_unseen):
    jpeg = cv2.imencode(".jpg", tiny_unseen[0][0])[1].tobytes()
    contents = {"truncated": jpeg[:-600], "empty": b"", "not an image": b"<html>404</html>"}
    for index, content in enumerate(contents.values()):
        (tmp_path / f"bad{index}.jpg").write_bytes(content)
    return {str(tmp_path / f"bad{index}.jpg"): reason for index, reason in enumerate(contents)}


@pytest.mark.parametrize(
    "name", sorted(set(list_recipe_names()) - {"dinov2", "siglip", "hcm-printed", "qbce-printed"})
)
def test_every_recipe_fits_and_round_trips(
    name, tiny_model, tiny_hcm, tiny_scenes, tiny_unseen, tmp_path
):
    model = clone_with(tiny_hcm if load_recipe(name).subsets else tiny_model, recipe=name)
    images, labels = tiny_unseen
    assert model.fit(*tiny_scenes).score(images, labels) > MIN_ACCURACY
    assert model.classes_.tolist() == model.concepts_.tolist() == CLASSES
    assert_probabilities(model.smn(images[::10]))
    assert_probabilities(cmn := model.predict_proba(images[::10]))
    np.testing.assert_array_equal(model.predict(images[::10]), model.classes_[cmn.argmax(1)])
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(ContextModel.load(tmp_path / "model").cmn(images[::10]), cmn)


def test_hierarchical_em_exceeds_chance(tiny_hcm, tiny_scenes, tiny_unseen):
    model = clone_with(tiny_hcm, appearance="hierarchical").fit(*tiny_scenes)
    assert model.score(*tiny_unseen) > MIN_ACCURACY


def test_the_smn_is_the_geometric_mean_of_the_patch_scores(tiny_model, tiny_hcm, tiny_unseen):
    image = tiny_unseen[0][0][:50]
    for model in (tiny_model, tiny_hcm):
        floor = model.recipe_.smoothing
        expected = (softmax(model.patch_scores(image).mean(0)) + floor) / (1 + 6 * floor)
        np.testing.assert_allclose(model.smn([image])[0], expected, atol=1e-4)


def test_cross_validation_and_grid_search(tiny_model, tiny_scenes):
    assert cross_val_score(tiny_model, *tiny_scenes, cv=2).mean() > MIN_ACCURACY
    search = GridSearchCV(tiny_model, {"ridge": [0.01, 1e4]}, cv=2, error_score="raise")
    search.fit(*tiny_scenes)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert search.best_estimator_.recipe_.ridge == search.best_params_["ridge"]
    assert search.best_estimator_.recipe_.gaussians == 8


def test_clone_is_unfitted_and_pickle_is_fitted(tiny_model, tiny_unseen):
    images, copy = tiny_unseen[0][:2], clone(tiny_model)
    assert copy.get_params() == tiny_model.get_params()
    assert "gaussians=8" in repr(copy)
    with pytest.raises(NotFittedError):
        copy.predict(images)
    expected = tiny_model.cmn(images)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tiny_model)).cmn(images), expected)


def test_integer_labels_round_trip(tiny_model, tiny_scenes, tiny_unseen, tmp_path):
    numbers = np.array([1, 2, 10, 20, 100, 200])
    images, labels = tiny_scenes
    model = clone(tiny_model).fit(np.stack(images), numbers[np.searchsorted(CLASSES, labels)])
    model.save(tmp_path / "model")
    expected = numbers[np.searchsorted(CLASSES, tiny_model.predict(tiny_unseen[0]))]
    predicted = ContextModel.load(tmp_path / "model").predict(tiny_unseen[0])
    np.testing.assert_array_equal(predicted, expected, strict=True)


def test_captions_train_each_tag(tiny_annotator, tiny_captions, tiny_unseen):
    model = tiny_annotator
    assert model.classes_.tolist() == list("abcdef")
    y_true = np.array(
        [np.isin(model.classes_, caption) for caption in tiny_captions(tiny_unseen[1])]
    )
    for column, is_tagged in zip(model.cmn(tiny_unseen[0]).T, y_true.T, strict=True):
        assert column[is_tagged].mean() > 1.5 * column[~is_tagged].mean()


def test_custom_rule_defines_smn_and_cannot_be_saved(tiny_hcm, tiny_scenes, tiny_unseen, tmp_path):
    def compute_tempered_product(A):
        return jax.nn.log_softmax(A.sum(0) / 100)

    model = clone_with(tiny_hcm, rule=compute_tempered_product, smoothing=1e-20).fit(*tiny_scenes)
    image = tiny_unseen[0][0][:50]
    expected = log_softmax(model.patch_scores(image).sum(0) / 100)
    np.testing.assert_allclose(model.describe([image]).log_smn[0], expected, atol=1e-4)
    assert model.score(*tiny_unseen) > MIN_ACCURACY
    with pytest.raises(HolisticError, match="rule is a Python object"):
        model.save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_patch_classifier_is_platt_scaled_and_cannot_be_saved(
    tiny_model, tiny_scenes, tiny_unseen, tmp_path
):
    model = clone(clone_with(tiny_model, appearance=RidgeClassifier(), appearance__alpha=9.0))
    assert model.get_params()["appearance__alpha"] == 9.0
    assert model.fit(*tiny_scenes).score(*tiny_unseen) > MIN_ACCURACY

    pipeline, image = model.pipeline_, tiny_unseen[0][0]
    patches = pipeline.extractor([image])
    x = np.asarray(pipeline.layers.appearance.whitening(patches))[patches.valid]
    posteriors = []
    for fold in pipeline.layers.appearance.classifier.calibrated_classifiers_:
        a, b = np.transpose([(calibrator.a_, calibrator.b_) for calibrator in fold.calibrators])
        sigmoids = 1 / (1 + np.exp(a * fold.estimator.decision_function(x) + b))
        posteriors.append(sigmoids / sigmoids.sum(1, keepdims=True))
    expected = np.log(np.mean(posteriors, 0) * len(CLASSES))
    np.testing.assert_allclose(model.patch_scores(image), expected, atol=1e-3)

    with pytest.raises(HolisticError, match="appearance is a Python object"):
        model.save(tmp_path / "model")
    with pytest.warns(HolisticWarning), pytest.raises(HolisticError, match="'park' has 2 images"):
        model.fit(*take_per_class(tiny_scenes, [3, 3, 3, 3, 3, 2]))


def test_reused_appearance_layer_fits_new_classes(tiny_model, tiny_unseen, tmp_path):
    def merge_classes(scenes):
        return scenes[0], ["built" if name in ("city", "farm") else "wild" for name in scenes[1]]

    new_scenes = synthetic_scenes(8, seed=2, size=(64, 64))
    ContextModel().fit(*merge_classes(new_scenes), appearance=tiny_model).save(tmp_path / "model")
    model, images = ContextModel.load(tmp_path / "model"), tiny_unseen[0]
    assert (model.concepts_.tolist(), model.classes_.tolist()) == (CLASSES, ["built", "wild"])
    np.testing.assert_allclose(model.smn(images), tiny_model.smn(images), atol=1e-5)
    assert model.score(*merge_classes(tiny_unseen)) > 0.75


def test_reuse_on_training_images_uses_held_out_scores(tiny_model, tiny_scenes, tiny_unseen):
    model, images = clone(tiny_model).fit(*tiny_scenes, appearance=tiny_model), tiny_unseen[0]
    np.testing.assert_allclose(model.cmn(images), tiny_model.cmn(images), atol=0.01)


def test_each_region_has_separate_context_models(tiny_model, tiny_scenes, tiny_unseen):
    model = clone_with(tiny_model, regions=2).fit(*tiny_scenes)
    top, bottom = model.pipeline_.layers.context.density.alpha
    assert not np.allclose(top, bottom)
    assert model.score(*tiny_unseen) > tiny_model.score(*tiny_unseen) - 0.1


@pytest.mark.parametrize("size", [(45, 45), (150, 150)], ids=["enlarged", "shrunk"])
def test_the_scorer_equals_the_cmn(tiny_model, size):
    images = np.stack(synthetic_scenes(1, seed=3, size=size)[0][:2])
    log_cmns = tiny_model.scorer()(images)
    np.testing.assert_allclose(np.exp(log_cmns), tiny_model.cmn(images), atol=2e-3)


def test_the_scorer_runs_under_jit_and_vmap_and_takes_grey(tiny_hcm, tiny_unseen):
    grey = np.stack(tiny_unseen[0][::20])[..., 1]
    log_cmns = jax.jit(jax.vmap(tiny_hcm.scorer()))(grey)
    np.testing.assert_allclose(np.exp(log_cmns), tiny_hcm.cmn(grey), atol=1e-3)
    with pytest.raises(HolisticError, match="expected uint8"):
        tiny_hcm.scorer()(grey.astype(np.int32))


def test_every_traced_product_uses_highest_precision(tiny_model, tiny_hcm):
    for model in (tiny_model, tiny_hcm):
        text = model.scorer().lower(np.zeros((1, 90, 90, 3), np.uint8)).as_text()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert products
        assert all(line.count("HIGHEST") == 2 for line in products)


@pytest.mark.filterwarnings("ignore::holistic_jax.errors.HolisticWarning")
def test_the_posterior_is_named_by_concept_and_near_the_mode(tiny_hcm, tiny_unseen):
    image = tiny_unseen[0][0]
    pi = tiny_hcm.posterior(image, method="svi", steps=500, draws=200).posterior["pi"]
    assert pi.coords[pi.dims[-1]].values.tolist() == CLASSES
    likelihood, counts = softmax(tiny_hcm.patch_scores(image), 1), np.ones(6)
    for _ in range(100):
        joint = likelihood * counts
        counts = 1 + np.sum(joint / joint.sum(1, keepdims=True), 0)
    np.testing.assert_allclose(pi.mean(("chain", "draw")), counts / counts.sum(), atol=0.07)


def test_rows_stay_aligned_with_unreadable_images(tiny_model, tiny_unseen, bad_files, tmp_path):
    readable = write_images(tmp_path, tiny_unseen[0][::6])
    truncated, empty, html = bad_files
    images = [truncated, *readable[:4], empty, np.zeros((5, 5), np.uint8), *readable[4:], html]
    skipped = np.isin(np.arange(14), [0, 5, 6, 13])
    with collect_reports() as reports:
        cmn = tiny_model.cmn(images)
    assert [report.source for report in reports] == [truncated, empty, "image 6", html]
    reasons = bad_files | {"image 6": "5 × 5 pixels, the minimum is 16 × 16"}
    assert all(report.skipped and reasons[report.source] in report.reason for report in reports)
    assert np.isnan(cmn[skipped]).all()
    np.testing.assert_array_equal(cmn[~skipped], tiny_model.cmn(readable))
    with collect_reports():
        assert [label is None for label in tiny_model.predict(images)] == skipped.tolist()
        assert tiny_model.unfamiliar(images)[skipped].all()
        with pytest.raises(HolisticError, match="no usable image"):
            tiny_model.score(list(bad_files), CLASSES[:3])
    with pytest.raises(HolisticError, match=r"bad1\.jpg: the file is empty"):
        tiny_model.patch_scores(empty)
    assert tiny_model.cmn([]).shape == (0, 6)


def test_a_class_unseen_in_training_is_reported(tiny_model, tiny_unseen):
    images = tiny_unseen[0][:2]
    with collect_reports() as reports:
        assert tiny_model.score(images, [tiny_model.predict(images)[0], "moon"]) == 0.5
    assert [report.source for report in reports] == ["class 'moon'"]


def test_prediction_is_independent_of_source_batch_and_order(
    tiny_model, tiny_hcm, tiny_unseen, tmp_path
):
    images = [*tiny_unseen[0][:5], tiny_unseen[0][5][:40]]
    for model in (tiny_model, tiny_hcm):
        expected = model.cmn(images)
        for rows in (
            model.cmn(images[::-1])[::-1],
            model.cmn(iter(write_images(tmp_path, images))),
            np.vstack([model.cmn([image / 255]) for image in images]),
        ):
            np.testing.assert_allclose(rows, expected, atol=1e-5)


def test_seed_determines_fit(tiny_model, tiny_hcm, tiny_scenes):
    images, labels = tiny_scenes
    for model in (tiny_model, tiny_hcm):
        same = clone(model).fit(images[::-1], labels[::-1])
        other = clone_with(model, random_state=2**32 - 1).fit(images, labels)
        expected = compute_model_id(model.pipeline_)
        assert compute_model_id(same.pipeline_) == expected != compute_model_id(other.pipeline_)


def test_another_process_fits_the_same_model_without_a_warning(
    tiny_model, tiny_scenes, run_python, tmp_path
):
    images, labels = tiny_scenes
    for label in CLASSES:
        (tmp_path / label).mkdir()
        class_images = [image for image, name in zip(images, labels, strict=True) if name == label]
        write_images(tmp_path / label, class_images[::-1])
    program = f"""
        import os, sys, jax
        from holistic_jax import ContextModel, load_dataset
        from holistic_jax.pipeline.serialisation import compute_model_id
        jax.numpy.ones(1).block_until_ready()
        os.register_at_fork(before=lambda: print("forked"))
        model = ContextModel(**{tiny_model.get_params()}).fit(*load_dataset(sys.argv[1]))
        print(compute_model_id(model.pipeline_))
    """
    result = run_python(program, tmp_path)
    assert result.stdout.strip() == compute_model_id(tiny_model.pipeline_)
    assert "Warning" not in result.stderr


def test_minority_classes_are_predicted(tiny_model, tiny_unseen):
    scenes = synthetic_scenes(60, seed=2, size=(64, 64))
    model = clone(tiny_model).fit(*take_per_class(scenes, [60, 60, 60, 6, 6, 6]))
    small = slice(30, None)
    assert model.score(tiny_unseen[0][small], tiny_unseen[1][small]) > MIN_ACCURACY


@pytest.mark.parametrize("counts", [[12, 12, 12, 12, 2, 1], [2] * 6, [1] * 6])
def test_classes_of_one_or_two_images_train_with_a_warning(tiny_model, tiny_scenes, counts):
    images, labels = take_per_class(tiny_scenes, counts)
    with pytest.warns(HolisticWarning, match=rf"too few images.*'park' \({counts[-1]}\)"):
        model = clone(tiny_model).fit(images, labels)
    assert_probabilities(model.cmn(tiny_scenes[0]))
    assert model.predict(images[-3:]).tolist() == labels[-3:]


def load_real_scenes(real_data, counts, test_count=15):
    """Return the (images, labels) of a training split and of a test split."""
    splits = [([], []), ([], [])]
    for name, count in counts.items():
        paths = sorted((real_data / "scene15" / name).iterdir())
        for (images, labels), split_paths in zip(
            splits, (paths[:count], paths[-test_count:]), strict=True
        ):
            images += split_paths
            labels += [name] * len(split_paths)
    return splits


def test_hcm_is_accurate_with_three_images_per_class(real_data):
    training, test = load_real_scenes(real_data, {"Coast": 3, "Forest": 3})
    with pytest.warns(HolisticWarning, match="too few images"):
        model = ContextModel("hcm", max_patches=3000, subsets=100).fit(*training)
    assert model.score(*test) > 0.8


def test_single_image_class_is_predicted_beside_large_class(real_data):
    training, (images, labels) = load_real_scenes(real_data, {"Highway": 60, "Forest": 1})
    with pytest.warns(HolisticWarning, match="too few images"):
        model = ContextModel("fast", prior="equal").fit(*training)
    is_correct = model.predict(images) == np.array(labels)
    assert is_correct[:15].mean() > 0.6
    assert is_correct[15:].mean() > 0.6


def test_grey_conversion_does_not_raise_unfamiliar_rate(tiny_model, tiny_unseen):
    grey = [np.uint8(np.round(image @ [0.299, 0.587, 0.114])) for image in tiny_unseen[0]]
    assert tiny_model.unfamiliar(grey).mean() < tiny_model.unfamiliar(tiny_unseen[0]).mean() + 0.1


def test_a_class_of_five_patches_gets_fewer_components(tiny_hcm, tiny_scenes):
    images, labels = take_per_class(tiny_scenes, [12, 12, 12, 12, 12, 1])
    images[-1] = images[-1][-16:, :48]
    with pytest.warns(HolisticWarning) as caught:
        model = clone(tiny_hcm).fit(images, labels)
    assert any(re.search("'park' has only 5 patches.* 16 ", str(w.message)) for w in caught)
    log_weights = model.pipeline_.layers.appearance.mixtures.log_weights[-1]
    assert np.sum(np.exp(log_weights) > 1e-6) <= 5
    assert_probabilities(model.cmn(images))


def test_fit_accepts_mixed_grey_and_colour_images(tiny_model, tiny_scenes, tiny_unseen):
    def make_half_grey(images, labels):
        return [image[..., 1] if index % 2 else image for index, image in enumerate(images)], labels

    model = clone(tiny_model).fit(*make_half_grey(*tiny_scenes))
    assert model.recipe_.colour
    assert model.score(*make_half_grey(*tiny_unseen)) > MIN_ACCURACY


def test_grey_training_set_disables_colour(tiny_model, tiny_scenes, tiny_unseen, tmp_path):
    images, labels = tiny_scenes
    clone(tiny_model).fit([image[..., 1] for image in images], labels).save(tmp_path / "model")
    model = ContextModel.load(tmp_path / "model")
    assert not model.recipe_.colour
    assert model.score(*tiny_unseen) > MIN_ACCURACY


def test_unreadable_class_and_label_conflict_do_not_change_model(
    tiny_model, tiny_scenes, tiny_unseen, bad_files
):
    (images, labels), conflicting = tiny_scenes, tiny_unseen[0][0]
    with collect_reports() as reports:
        model = clone(tiny_model).fit(
            [*bad_files, conflicting, conflicting.copy(), *images, images[0]],
            ["desert"] * 3 + ["city", "park", *labels, labels[0]],
        )
    expected = {*bad_files, "class 'desert'", "image 3", "image 4", "image 77"}
    assert {report.source for report in reports} == expected
    assert compute_model_id(model.pipeline_) == compute_model_id(tiny_model.pipeline_)


def test_flat_images_are_used_and_reported(tiny_model, tiny_hcm):
    images = [np.full((64, 64, 3), colour, np.uint8) for colour in (0, 255, (200, 30, 90))]
    for model in (tiny_model, tiny_hcm):
        with collect_reports() as reports:
            assert_probabilities(model.cmn(images))
        assert [(report.reason, report.skipped) for report in reports] == [
            ("one flat colour", False)
        ] * 3


def test_a_training_set_of_flat_images_gives_finite_probabilities(tiny_model, tiny_hcm):
    images = [np.full((64, 64, 3), (10 * index, 90, 200), np.uint8) for index in range(18)]
    for model in (tiny_model, tiny_hcm):
        with collect_reports():
            assert_probabilities(clone(model).fit(images, CLASSES * 3).cmn(images))


def test_noise_is_ranked_but_unfamiliar_and_unseen_scenes_are_familiar(tiny_model, tiny_unseen):
    noise = np.random.default_rng(0).integers(256, size=(10, 64, 64, 3), dtype=np.uint8)
    assert_probabilities(tiny_model.cmn(noise))
    assert tiny_model.unfamiliar(noise).all()
    assert tiny_model.unfamiliar(tiny_unseen[0]).mean() <= 0.05


@pytest.mark.usefixtures("disable_eviction")
def test_fifty_sizes_cause_few_compilations(tiny_hcm, tiny_unseen, caplog):
    sizes = [(16 + 4 * index, 220 - 4 * index - 3 * (index % 2)) for index in range(50)]
    jax.config.update("jax_log_compiles", True)  # the context manager would miss other threads
    try:
        assert_probabilities(tiny_hcm.cmn([cv2.resize(tiny_unseen[0][0], size) for size in sizes]))
        jax.jit(lambda: 0)()  # shows that compilations are logged
    finally:
        jax.config.update("jax_log_compiles", False)
    assert 0 < caplog.text.count("Compiling ") <= 5


def test_patch_count_is_independent_of_resolution(tiny_hcm, tiny_unseen):
    large, small = (cv2.resize(tiny_unseen[0][0][..., 0], (4 * n, 3 * n)) for n in (2000, 500))
    assert tiny_hcm.patch_scores(large).shape == tiny_hcm.patch_scores(small).shape


def test_image_thinner_than_patch_has_patches_or_is_skipped(tiny_unseen):
    extractor = load_recipe("hcm", size=64, patch_sizes=[24]).extractor
    decoded = load_image(extractor, tiny_unseen[0][0][:20])
    assert decoded.pixels is None or extractor([decoded.pixels]).valid.any()


@pytest.mark.usefixtures("disable_eviction")
def test_memory_grows_only_by_the_results(tiny_hcm, tiny_unseen, tmp_path, monkeypatch):
    def measure_peak_memory(count):
        tracemalloc.start()
        try:
            tiny_hcm.describe(paths * count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: 2)  # each thread adds a batch to the peak
    image, extra_count = tiny_unseen[0][0], 900
    paths = write_images(tmp_path, [image])
    tiny_hcm.describe(paths * MIN_BATCHED_IMAGES)  # tracing the batched shape allocates megabytes
    baseline = measure_peak_memory(MIN_BATCHED_IMAGES)
    growth = measure_peak_memory(MIN_BATCHED_IMAGES + extra_count) - baseline
    assert growth / extra_count < image.nbytes / 3


def test_an_iteration_limit_of_one_warns(tiny_model, tiny_scenes):
    with pytest.warns(HolisticWarning, match="limit"):
        model = clone_with(tiny_model, iterations=1).fit(*tiny_scenes)
    assert set(model.stops_["appearance"]) == {"iteration_limit"}


def test_valid_fit_emits_no_warning(tiny_hcm, tiny_scenes):
    with warnings.catch_warnings(action="error"):
        assert sum(clone(tiny_hcm).fit(*tiny_scenes).stops_["appearance"].values()) == 6


MISSING_PATHS = ["a.jpg", "b.jpg"]
INVALID_CALLS = {
    "unknown recipe 'best'": lambda: ContextModel.from_recipe("best"),
    "did you mean 'gaussians'": lambda: ContextModel(gausians=3).fit(MISSING_PATHS, [0, 1]),
    "rule cannot be 'mean'": lambda: ContextModel().set_params(rule="mean"),
    "alpha cannot be 0.5": lambda: ContextModel(rule="map", alpha=0.5).fit(MISSING_PATHS, [0, 1]),
    "seed must be": lambda: ContextModel(random_state=-1).fit(MISSING_PATHS, [0, 1]),
    "only the class 'cat'": lambda: ContextModel().fit(MISSING_PATHS, ["cat", "cat"]),
    "2 images but 3 labels": lambda: ContextModel().fit(MISSING_PATHS, [0, 1, 2]),
    "mix text and numbers": lambda: ContextModel().fit(MISSING_PATHS, ["cat", 1]),
    "the label nan": lambda: ContextModel().fit(MISSING_PATHS, ["cat", np.nan]),
    "zeros and ones": lambda: ContextModel().fit(MISSING_PATHS, [[0, 2, 0], [1, 0, 0]]),
    "put a single path": lambda: ContextModel().fit("images/", [0, 1]),
    "or array in a list": lambda: ContextModel().fit(np.zeros((2, 64, 3)), [0, 1]),
    "ContextModel.load": lambda: ContextModel().fit(MISSING_PATHS, [0, 1], appearance="a.holistic"),
    "download https": lambda: ContextModel("dinov2", weights="./absent").fit(MISSING_PATHS, [0, 1]),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises_before_reading_images(message):
    with collect_reports() as reports, pytest.raises(HolisticError, match=message) as caught:
        INVALID_CALLS[message]()
    assert not reports
    assert "\n" not in str(caught.value)


def test_import_has_no_side_effects_and_loads_no_numpyro(run_python):
    program = """
        import logging, sys, jax
        before = dict(jax.config.values), logging.root.handlers[:]
        from holistic_jax import *
        assert (jax.config.values, logging.root.handlers) == before
        assert not jax._src.xla_bridge.backends_are_initialized()
        print(*sys.modules)
    """
    loaded = set(run_python(program).stdout.split())
    assert "holistic_jax.pipeline.fitting" in loaded
    assert not loaded & {"numpyro", "arviz", "matplotlib", "huggingface_hub"}

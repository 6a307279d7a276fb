"""Compatibility of the estimators with scikit-learn, pandas and multiprocessing."""

import os
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.metrics import accuracy_score, check_scoring, f1_score, log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline

from holistic_jax import (
    ContextClassifier,
    ContextModel,
    DirichletMixture,
    GaussianMixture,
    HolisticError,
    HolisticWarning,
    baselines,
    collect_reports,
    load_dataset,
)
from holistic_jax.baselines import PLSA, BagOfWords, VisualWords
from holistic_jax.training import training_set


@pytest.fixture
def paths(tiny_scenes, tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(len(tiny_scenes[0]))]
    for path, image in zip(paths, tiny_scenes[0], strict=True):
        Image.fromarray(image).save(path)
    return paths


def test_loaded_model_has_constructor_parameters(tiny_model, tiny_scenes, tmp_path):
    model = clone(tiny_model).set_params(random_state=7)
    model.fit([image[..., 1] for image in tiny_scenes[0]], tiny_scenes[1]).save(tmp_path / "grey")
    loaded = ContextModel.load(tmp_path / "grey")
    assert loaded.recipe_.colour is False
    assert clone(loaded).get_params() == tiny_model.get_params() | {"random_state": 7}
    assert clone(loaded).fit(*tiny_scenes).recipe_.colour is True


def test_settings_are_attributes(tiny_model, tiny_scenes):
    model = clone(tiny_model)
    assert (model.ridge, model.gaussians) == (0.6, 8)
    model.ridge, model.note = 5, "no setting"
    assert clone(model).get_params() == tiny_model.get_params() | {"ridge": 5}
    assert model.fit(*tiny_scenes).recipe_.ridge == 5
    model.color = False
    assert clone(model).resolve_recipe().colour is False


@pytest.mark.parametrize("setting", [{"ridge": 5}, {"Color": False}, {"features": "dct"}])
def test_setting_that_conflicts_with_reused_layer_raises(tiny_model, tiny_scenes, setting):
    with pytest.raises(HolisticError, match="belongs to the reused appearance layer"):
        ContextModel(**setting).fit(*tiny_scenes, appearance=tiny_model)


def test_unused_setting_warns(tiny_model, tiny_scenes):
    model = clone(tiny_model).set_params(coefficients=20)
    with pytest.warns(HolisticWarning, match="coefficients has no effect with features = 'sift'"):
        model.fit(*tiny_scenes)
    assert (model.get_params()["coefficients"], model.recipe_.coefficients) == (20, None)


def test_single_column_table_is_accepted_as_images(tiny_model, paths):
    table = pd.DataFrame({"path": paths[:3], "label": "city"}, index=[5, 1, 9])
    for images in (table[["path"]], table["path"], table[["path"]].to_numpy()):
        np.testing.assert_array_equal(tiny_model.cmn(images), tiny_model.cmn(paths[:3]))
    with pytest.raises(HolisticError, match="table of 2 columns"):
        tiny_model.predict(table)
    with open(paths[0], "rb") as upload, pytest.raises(HolisticError, match="in a list"):
        tiny_model.predict(upload)


@pytest.mark.parametrize("integer_labels", [False, True])
def test_unreadable_image_is_none_and_incorrect_in_metrics(
    tiny_model, tiny_scenes, paths, integer_labels
):
    labels = np.unique(tiny_scenes[1], return_inverse=True)[1] if integer_labels else tiny_scenes[1]
    os.truncate(paths[0], 10)
    with collect_reports():
        search = GridSearchCV(tiny_model, {"ridge": [1e4, 0.6]}, cv=2, scoring="accuracy")
        predicted = search.fit(paths, labels).predict(paths[:4])
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert predicted[0] is None
    assert list(predicted) == predicted.tolist() == [None, *labels[1:4]]
    assert np.equal(predicted != None, [False, True, True, True]).all()  # noqa: E711
    assert accuracy_score(labels[:4], predicted) == 0.75
    assert f1_score(labels[:4], predicted, average="weighted") == pytest.approx(6 / 7)


@pytest.mark.filterwarnings("ignore:too few images")
@pytest.mark.parametrize(("class_count", "label"), [(2, 0), (2, 1), (6, 5)])
def test_scorers_never_count_an_unreadable_image_as_correct(
    tiny_model, tiny_scenes, paths, class_count, label
):
    labels = np.unique(tiny_scenes[1], return_inverse=True)[1][::3] % class_count
    paths = paths[::3]
    model = clone(tiny_model).fit(paths, labels, appearance=tiny_model)
    predicted, probabilities = model.predict(paths), model.predict_proba(paths)
    index = np.flatnonzero(labels == label)[0]
    os.truncate(paths[index], 10)
    predicted[index], probabilities[index] = (label + 1) % class_count, 1 / class_count
    expected = {
        "accuracy": accuracy_score(labels, predicted),
        "neg_log_loss": -log_loss(labels, probabilities),
    }
    if class_count == 2:
        expected["f1"] = f1_score(labels, predicted)
        expected["roc_auc"] = roc_auc_score(labels, probabilities[:, 1])
    else:
        is_top_two = (probabilities.argsort(1)[:, -2:] == labels[:, None]).any(1)
        expected["top_k_accuracy"] = np.delete(is_top_two, index).sum() / len(labels)
        expected["roc_auc_ovr"] = roc_auc_score(labels, probabilities, multi_class="ovr")
    with collect_reports() as reports:
        scorer = check_scoring(model, list(expected))
        assert scorer(make_pipeline(model), paths, labels) == pytest.approx(expected)
        assert check_scoring(model, "accuracy")(model, paths, labels) == expected["accuracy"]
        assert model.predict([paths[index]])[0] is None
        assert np.isnan(model.predict_proba([paths[index]])).all()
    assert {report.source for report in reports} == {paths[index]}


@pytest.mark.parametrize(
    "estimator_class",
    [
        *(ContextModel, ContextClassifier, DirichletMixture, GaussianMixture),
        *(getattr(baselines, name) for name in baselines.__all__),
    ],
)
def test_samples_and_labels_are_not_metadata(estimator_class):
    routing = estimator_class().get_metadata_routing()
    methods = "fit", "transform", "predict", "predict_proba", "score"
    metadata = {name for method in methods for name in getattr(routing, method).requests}
    assert metadata <= {"sample_weight", "appearance", "names", "unlabelled"}


def test_metadata_is_routed_to_fit_and_score(tiny_model, tiny_scenes):
    (images, labels), weights = tiny_scenes, np.random.default_rng(0).random(72)
    with config_context(enable_metadata_routing=True):
        model = ContextModel("fast").set_fit_request(appearance=True)
        pipeline = make_pipeline(model.set_score_request(sample_weight=True))
        pipeline.fit(images, labels, appearance=tiny_model)
        score = pipeline.score(images, labels[::-1], sample_weight=weights)
    np.testing.assert_array_equal(model.smn(images[:2]), tiny_model.smn(images[:2]))
    expected = accuracy_score(labels[::-1], model.predict(images), sample_weight=weights)
    assert score == pytest.approx(expected)


@pytest.mark.parametrize("estimator_class", [ContextModel, VisualWords, PLSA])
def test_transformers_follow_scikit_learns_contract(
    tiny_model, tiny_scenes, paths, estimator_class
):
    model = {
        ContextModel: clone(tiny_model),
        VisualWords: VisualWords(20, recipe=tiny_model.recipe_),
        PLSA: PLSA(4, n_words=20, max_iter=5, cost=1, recipe=tiny_model.recipe_),
    }[estimator_class]
    paths, labels = paths[::2], tiny_scenes[1][::2]
    expected = model.fit(X=paths, y=labels).transform(images=paths)
    np.testing.assert_array_equal(model.transform(X=paths), expected)
    np.testing.assert_array_equal(model.fit_transform(images=iter(paths), labels=labels), expected)
    with pytest.raises(TypeError, match="multiple values"):
        model.fit(X=paths, images=paths, y=labels)

    table = pd.DataFrame({"path": paths, "index": range(36)}, index=range(136, 100, -1))
    columns = make_column_transformer((model, "path"), remainder="passthrough")
    frame = columns.set_output(transform="pandas").fit_transform(table, labels)
    assert frame.index.equals(table.index)
    assert frame.columns[0].endswith(f"__{estimator_class.__name__.lower()}0")
    np.testing.assert_array_equal(frame, np.column_stack([expected, range(36)]))


def test_documented_keywords_name_samples_and_labels(tiny_model, tiny_scenes):
    images, labels = tiny_scenes[0][:4], tiny_scenes[1][:4]
    for method in tiny_model.predict, tiny_model.predict_proba:
        np.testing.assert_array_equal(method(images=images), method(X=images))
    assert tiny_model.score(images=images, labels=labels) == tiny_model.score(X=images, y=labels)


def test_captions_of_any_length_are_cross_validated(tiny_model, tiny_scenes, paths, tmp_path):
    rows = [
        f"{path},{name}{'|wet' * (name == 'coast')}"
        for path, name in zip(paths, tiny_scenes[1], strict=True)
    ]
    order = np.random.default_rng(0).permutation(rows)
    (tmp_path / "captions.csv").write_text("\n".join(["path,labels", *order]))
    images, captions = load_dataset(tmp_path / "captions.csv")
    with warnings.catch_warnings(action="ignore", category=HolisticWarning):
        scores = cross_val_score(tiny_model, images, captions, cv=3, error_score="raise")
        expected = cross_val_score(tiny_model, images, list(map(list, captions)), cv=KFold(3))
    np.testing.assert_array_equal(scores, expected)
    assert scores.mean() > 0.4


def test_weighted_score_matches_scikit_learn(tiny_model, tiny_unseen):
    (images, labels), weights = tiny_unseen, np.random.default_rng(0).random(60)
    expected = accuracy_score(labels, tiny_model.predict(images), sample_weight=weights)
    assert tiny_model.score(images, labels, sample_weight=weights) == pytest.approx(expected)


@pytest.mark.parametrize("baseline", [False, True])
def test_fit_skips_images_deleted_during_fit(
    tiny_model, tiny_scenes, tiny_unseen, paths, monkeypatch, baseline
):
    model = BagOfWords(20, cost=1, recipe=tiny_model.recipe_) if baseline else tiny_model
    labels, build_training_set = tiny_scenes[1], training_set.build_training_set

    def build_then_delete(*arguments):
        training = build_training_set(*arguments)
        for path in filter(os.path.exists, paths[:2]):
            os.remove(path)
        return training

    expected = clone(model).fit(paths[2:], labels[2:]).class_scores(tiny_unseen[0][:3])
    monkeypatch.setattr(training_set, "build_training_set", build_then_delete)
    with collect_reports() as reports:
        actual = clone(model).fit(paths, labels).class_scores(tiny_unseen[0][:3])
    assert sorted(report.source for report in reports) == paths[:2]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_is_advised_to_spawn(tiny_model, paths, run_python, tmp_path):
    tiny_model.save(tmp_path / "model")
    program = """
        import multiprocessing, sys
        from holistic_jax import ContextModel
        model = ContextModel.load(sys.argv[1])
        def predict(path):
            return model.predict([path])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(predict, [sys.argv[2]]).get(60)
    """
    assert (
        "get_context('spawn')" in run_python(program, tmp_path / "model", paths[0], status=1).stderr
    )

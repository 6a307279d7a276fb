"""Probabilities, tags, scores and search of a model fitted on captions."""

import csv
import io

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.metrics import average_precision_score, f1_score

from holistic_jax import HolisticError, HolisticWarning, Index
from holistic_jax.cli import run_command_line
from holistic_jax.evaluation import evaluate


def build_indicators(captions):
    return np.array([np.isin(list("abcdef"), caption) for caption in captions])


@pytest.fixture(scope="module")
def paths(tiny_scenes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("captioned")
    for index, pixels in enumerate(tiny_scenes[0]):
        Image.fromarray(pixels).save(directory / f"{index:02}.png")
    return sorted(map(str, directory.iterdir()))


def test_tag_probabilities_are_marginal(tiny_annotator, tiny_captions, tiny_unseen):
    images, y_true = tiny_unseen[0], build_indicators(tiny_captions(tiny_unseen[1]))
    p = tiny_annotator.predict_proba(images)
    np.testing.assert_allclose(p.mean(0), y_true.mean(0), atol=0.08)
    np.testing.assert_allclose(tiny_annotator.cmn(images).sum(1), 1)
    assert (tiny_annotator.predict(images) == tiny_annotator.classes_[p.argmax(1)]).all()


def test_evaluate_agrees_with_scikit_learn(tiny_annotator, tiny_captions, tiny_unseen):
    images, captions = tiny_unseen[0], tiny_captions(tiny_unseen[1])
    y_true, metrics = build_indicators(captions), evaluate(tiny_annotator, images, captions).context
    f1 = f1_score(y_true, build_indicators(tiny_annotator.tags(images)), average="macro")
    assert metrics.tags_f1 == pytest.approx(f1)
    assert f1 > 0.7
    expected = average_precision_score(y_true, tiny_annotator.predict_proba(images))
    assert metrics.mean_average_precision == pytest.approx(expected)


def test_skipped_image_has_no_tags(tiny_annotator, paths, tmp_path):
    with pytest.warns(HolisticWarning):
        tags = tiny_annotator.tags([tmp_path / "missing.png", paths[0]])
    assert list(map(bool, tags)) == [False, True]


def test_cli_prints_tags_of_saved_model(tiny_annotator, paths, tmp_path, capsys):
    tiny_annotator.save(model := str(tmp_path / "model"))
    assert run_command_line(["classify", model, *paths[::12], "--tags"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    printed_tags = [[row["label"] for row in rows if row["path"] == path] for path in paths[::12]]
    assert printed_tags == tiny_annotator.tags(paths[::12])
    assert run_command_line(["classify", model, paths[0], "--tags", "--layer", "appearance"]) != 0


def test_tags_require_a_fit_on_captions(tiny_model, paths):
    with pytest.raises(HolisticError, match="fit one on captions"):
        tiny_model.tags(paths)


def test_tag_search_ranks_its_training_images_first(
    tiny_annotator, tiny_captions, tiny_scenes, paths, tmp_path
):
    (index := Index(tmp_path / "index", tiny_annotator)).update(paths)
    p, tags = tiny_annotator.predict_proba(paths), build_indicators(tiny_annotator.tags(paths))
    for column, members in enumerate(build_indicators(tiny_captions(tiny_scenes[1])).T):
        hits = index.search(concepts="abcdef"[column], k=int(members.sum()))
        rows = [paths.index(hit.path) for hit in hits]
        assert members[rows].all()
        np.testing.assert_allclose(np.exp([hit.score for hit in hits]), p[rows, column], atol=1e-4)
    filtered_hits = index.search(paths[0], concepts="f", k=len(paths))
    assert {hit.path for hit in filtered_hits} == set(np.compress(tags[:, -1], paths))


@pytest.mark.parametrize("recipe", ["fast", "hcm"])
def test_tags_fit_on_reused_appearance_layer(
    recipe, tiny_model, tiny_hcm, tiny_captions, tiny_scenes, tiny_unseen
):
    base = tiny_model if recipe == "fast" else tiny_hcm
    model = clone(base).fit(tiny_scenes[0], tiny_captions(tiny_scenes[1]), appearance=base)
    y_true, p = build_indicators(tiny_captions(tiny_unseen[1])), model.predict_proba(tiny_unseen[0])
    assert average_precision_score(y_true, p) > 0.7
    np.testing.assert_allclose(p.mean(0), y_true.mean(0), atol=0.12)

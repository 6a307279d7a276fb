"""Files of every released format load and give the recorded results. Never regenerate them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from holistic_jax import ContextModel, Index, collect_reports, load_sources, sort
from holistic_jax.evaluation import evaluate

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED_1 = json.loads((FORMAT_1 / "answers.json").read_text())
EXPECTED_1 |= json.loads((FORMAT_1 / "generative.json").read_text())
IMAGES = sorted(FORMAT_1.glob("photos/*.png"))


@pytest.mark.parametrize("name", ["discriminative", "kernel", "generative"])
def test_format_1_model_gives_recorded_predictions(name):
    model, expected = ContextModel.load(FORMAT_1 / f"{name}.holistic"), EXPECTED_1[name]
    assert model.classes_.tolist() == expected["classes"]
    np.testing.assert_allclose(model.smn(IMAGES), expected["smn"], atol=0.01)
    np.testing.assert_allclose(model.cmn(IMAGES), expected["cmn"], atol=0.01)


def test_evaluate_excludes_training_images_of_a_format_1_model(tiny_scenes, tmp_path):
    names = "a.png", "b.webp", "c.tif", "d.bmp", "e.ppm"
    for name, pixels in zip(names, tiny_scenes[0], strict=False):
        Image.fromarray(pixels).convert("RGBA").save(tmp_path / name, lossless=True)
    images = [*IMAGES, *(tmp_path / name for name in names)]
    labels = [*(path.stem for path in IMAGES), *tiny_scenes[1][: len(names)]]
    with collect_reports():
        evaluation = evaluate(ContextModel.load(FORMAT_1 / "kernel.holistic"), images, labels)
    assert (evaluation.images, evaluation.left_out) == (IMAGES, {"used in training": len(names)})


@pytest.mark.parametrize("space", ["context", "semantic", "visual"])
def test_format_1_index_gives_recorded_hits_and_updates(space, tmp_path):
    directory = shutil.copytree(FORMAT_1, tmp_path / "moved")
    index = Index(directory / "photos.index")
    hits = index.search(IMAGES[0], space=space)
    names, scores = zip(*EXPECTED_1["index"][space], strict=True)
    assert [Path(hit.path) for hit in hits] == [directory / "photos" / name for name in names]
    np.testing.assert_allclose([hit.score for hit in hits], scores, rtol=0.01, atol=0.01)
    assert index.update(directory / "photos").unchanged == len(IMAGES)


def test_format_1_index_accepts_its_resaved_model_and_migrates(tmp_path):
    def read_version():
        with closing(sqlite3.connect(path)) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    path = shutil.copytree(FORMAT_1, tmp_path / "moved") / "photos.index"
    before = Index(path).search(IMAGES[0])
    Index(path).model.save(tmp_path / "model")
    assert read_version() == 1
    assert Index(path, tmp_path / "model").update(path.with_name("photos")).unchanged == len(IMAGES)
    assert (read_version(), Index(path).search(IMAGES[0])) == (2, before)


FORMAT_2 = FORMAT_1.with_name("format-2")
EXPECTED_2 = json.loads((FORMAT_2 / "answers.json").read_text())
EXPECTED_2 |= json.loads((FORMAT_2 / "semi-supervised.json").read_text())
EXPECTED_2 |= json.loads((FORMAT_2 / "open-set.json").read_text())


def get_weights(name):
    """Return the path of a tiny random network, which replaces the pretrained one."""
    return FORMAT_2 / "siglip" if name in ("names", "semi-supervised", "open-set") else None


@pytest.mark.parametrize(
    "name",
    ["unlabelled", "captions", "generative", "printed", "names", "semi-supervised", "open-set"],
)
def test_format_2_model_gives_recorded_predictions(name):
    model = ContextModel.load(FORMAT_2 / f"{name}.holistic", weights=get_weights(name))
    expected, vectors = EXPECTED_2[name], model.transform(IMAGES)
    assert model.classes_.tolist() == expected["classes"]
    np.testing.assert_allclose(model.smn(IMAGES), expected["smn"], atol=0.02)
    np.testing.assert_allclose(model.predict_proba(IMAGES), expected["probabilities"], atol=0.02)
    np.testing.assert_allclose(vectors @ vectors[0], expected["cosines"], atol=0.02)
    page = np.full((224, 224), 255, np.uint8)
    page[20:200:12, 20:200] = 0
    has_detector = name != "names"  # a zero-shot fit without unlabelled images has none
    assert model.unfamiliar([*IMAGES, page]).tolist() == [*expected["unfamiliar"], has_detector]
    accuracy = np.array(expected["held_out_accuracy"], float)
    np.testing.assert_allclose(model.held_out_accuracy_, accuracy, atol=1e-4)
    assert (model.pipeline_.supervised_layers is not None) == (
        name in ("unlabelled", "semi-supervised", "open-set")
    )
    assert model.discovered_classes_ == expected.get("discovered_classes", [])
    assert model.class_concepts_ == expected.get("class_concepts", {})
    if "tags" in expected:
        assert model.tags(IMAGES) == expected["tags"]


def test_format_2_model_detects_near_duplicates_of_training_images(tiny_scenes):
    copy = np.uint8(0.95 * tiny_scenes[0][0])
    labels = [*(path.stem for path in IMAGES), tiny_scenes[1][0]]
    with collect_reports():
        model = ContextModel.load(FORMAT_2 / "generative.holistic")
        assert evaluate(model, [*IMAGES, copy], labels).images == IMAGES


@pytest.mark.parametrize("name", ["captions", "names"])
def test_format_2_index_gives_recorded_hits_and_updates(name, tmp_path, monkeypatch):
    # The recorded scores of text are the cosines that now select the shortlist for match scores.
    monkeypatch.setattr(Index, "_match_shortlist", lambda _, db, request, *ranking: ranking)
    moved = shutil.copytree(FORMAT_1.parent, tmp_path / "moved")
    index = Index(moved / "format-2" / f"{name}.index", weights=get_weights(name))
    text_queries = {"word": {"concepts": "c"}, "text": {"text": "lake", "min_score": -np.inf}}
    for query_type, expected in EXPECTED_2[f"{name}.index"].items():
        hits = index.search(
            **text_queries.get(query_type, {"photo": IMAGES[0], "space": query_type})
        )
        scores = {moved / "format-1" / "photos" / file: score for file, score in expected}
        actual = {Path(hit.path): hit.score for hit in hits}
        assert actual == pytest.approx(scores, rel=0.02, abs=0.02)
    assert index.update(moved / "format-1" / "photos").unchanged == len(IMAGES)


def test_a_released_sort_manifest_separates_predictions_from_corrections(tmp_path):
    root = shutil.copytree(FORMAT_2 / "sorted", tmp_path / "sorted")
    (root / "city").mkdir(exist_ok=True)
    corrected = (root / "_review" / "city.png").rename(root / "city" / "city.png")
    images, labels, unlabelled = load_sources([root], names=["lake", "mountain"])
    assert (list(map(Path, images)), list(labels)) == ([corrected], ["city"])
    assert sorted(Path(path).name for path in unlabelled) == [path.name for path in IMAGES[1:]]


def test_a_released_sort_manifest_recognises_its_images(tmp_path):
    root = shutil.copytree(FORMAT_2 / "sorted", tmp_path / "sorted")
    result = sort(FORMAT_2 / "unlabelled.holistic", IMAGES, root, precision=0.8)
    assert (result.placed, result.left_alone, result.to_review) == ([], len(IMAGES), 4)
    expected = json.loads((FORMAT_2 / "sorted.json").read_text())
    assert set(root.glob("*/*.png")) == {root / row["destination"] for row in expected.values()}

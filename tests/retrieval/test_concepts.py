"""General concepts: tags, explanations, match scores of text queries, and indexes with no model."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text
from scipy.stats import zmap

from holistic_jax import ContextModel, HolisticError, HolisticWarning, Index, collect_reports
from holistic_jax.appearance.sketched_pca import quantise_int8
from holistic_jax.appearance.vocabulary import Vocabulary, load_vocabulary
from holistic_jax.appearance.zero_shot import embed_names
from holistic_jax.features.stream import apply_to_image
from holistic_jax.pipeline import concepts
from holistic_jax.pipeline.concepts import CONCEPTS, ConceptScorer, explain_concepts
from holistic_jax.pipeline.pipeline import Layers, Pipeline
from holistic_jax.plots.explanation import draw_explanation
from holistic_jax.retrieval.embeddings import SearchParameters

pytestmark = pytest.mark.filterwarnings("ignore:.*unfamiliar")


@pytest.fixture(scope="module")
def reference(text_model):
    """The embeddings of the built-in vocabulary."""
    return load_vocabulary(text_model.pipeline_.extractor).embeddings


@pytest.fixture
def low_threshold(monkeypatch):
    """Random weights give low match scores, so let the best concepts apply regardless."""
    monkeypatch.setattr(concepts, "CONCEPTS", replace(CONCEPTS, min_concept_score=-9))


def replace_vocabulary(model, embeddings_by_name):
    names = np.frombuffer(json.dumps(list(embeddings_by_name)).encode(), np.uint8)
    embeddings = np.array(list(embeddings_by_name.values()), np.float32)
    layers = model.pipeline_.layers._replace(
        vocabulary=Vocabulary(names, *quantise_int8(embeddings))
    )
    return ContextModel.from_pipeline(replace(model.pipeline_, layers=layers))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"a": 5.0, "b": 5.5, "c": 0.0}, ["b", "a"]),
        ({"a": 5.0, "a2": 5.5, "b": 4.9}, ["a2", "b"]),  # a synonym of a better concept
        ({"a": 8.0, "b": 5.0}, ["a"]),  # far below the best concept
        ({"a": 2.0, "b": -9.0}, []),  # the best concept is weak
    ],
)
def test_concepts_are_selected_by_match_score(text_model, reference, scores, expected):
    """Each name's embedding has the given score, and a larger component for its first letter."""
    vector, *axes = np.eye(reference.shape[1], dtype=np.float32)
    unit = np.std(reference @ vector)
    embeddings = {
        name: reference.mean(0) + unit * (score * vector + 10 * axes["abc".index(name[0])])
        for name, score in scores.items()
    }
    scorer = ConceptScorer(replace_vocabulary(text_model, embeddings).pipeline_)
    selected = scorer.select_concepts(3 * vector)
    assert list(selected) == expected
    assert list(selected.values()) == pytest.approx([scores[name] for name in expected], abs=0.1)


def test_classify_concepts_needs_no_model(
    text_model, reference, image_paths, run_cli, low_threshold
):
    names, weights = ["=gh", "ij", "kl"], text_model.recipe_.weights
    Path("names.txt").write_text("\n".join(names))
    model = ContextModel("siglip", weights=weights, vocabulary=names)
    with collect_reports():
        *expected, skipped = model.predict_concepts([*image_paths, "absent.png"])
    command = "classify", "--concepts", "photos", "--weights", weights, "--json"
    rows = json.loads(run_cli(*command, "--vocabulary", "names.txt").out)
    assert all(expected)
    assert skipped == []
    assert [(row["path"], row["rank"], row["label"]) for row in rows] == [
        (path, rank, name)
        for path, tags in zip(image_paths, expected, strict=True)
        for rank, name in enumerate(tags, 1)
    ]

    text_model.save("m.holistic")
    rows = json.loads(run_cli("classify", "m.holistic", *command[1:], "--top", "1").out)
    logits = text_model.transform(image_paths) @ reference.T
    best_scores = zmap(logits.max(1, keepdims=True), logits, axis=1)[:, 0]
    assert [row["score"] for row in rows] == pytest.approx(best_scores, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("classify photos", 2, "MODEL or --concepts"),
        ("classify --concepts m.holistic", 2, "and the images"),
        ("classify --concepts typo photos", 1, "typo: no such file"),
        ("classify --concepts m.holistic photos", 1, "require a text encoder"),
        ("classify --concepts photos --tags", 1, "only one of"),
        ("classify --concepts photos --layer appearance", 1, "only one of"),
        ("classify --concepts m.holistic photos --vocabulary empty", 1, "no MODEL"),
        ("classify --concepts photos --vocabulary empty", 1, "empty"),
        ("index typo -o new.index", 1, "typo: no such file"),
        ("index empty photos -o new.index", 1, "the file is empty"),
        ("index photos -o m.holistic", 1, "not an index"),
        ("search new.index --text a", 1, "no such file"),
    ],
)
def test_invalid_arguments_raise_before_loading_weights(
    tiny_model, image_paths, run_cli, arguments, status, message
):
    tiny_model.save("m.holistic")
    Path("empty").touch()
    assert message in run_cli(*arguments.split(), "--weights", "absent", status=status).err
    assert not os.path.exists("new.index")


def test_support_is_the_loss_of_log_odds(text_model, reference, image_paths, low_threshold):
    pipeline, path = text_model.pipeline_, image_paths[0]
    names = pipeline.layers.appearance.name_embeddings
    patches = apply_to_image(lambda batch: batch, pipeline.extractor, path)
    vector, (log_cmn,) = patches.descriptors.mean(0), text_model.describe([path]).log_cmn
    top = log_cmn.argmax()
    # One concept separates the top class from the others, and one is orthogonal to every class.
    relevant = names[top] - np.delete(names, top, 0).mean(0)
    irrelevant = vector - np.linalg.pinv(names) @ names @ vector
    supports = []
    for direction in relevant, irrelevant:
        offset = 100 * direction / np.linalg.norm(direction)
        embeddings = {"a": reference.mean(0) + offset, "b": reference.mean(0) - 100 * vector}
        (concept,) = explain_concepts(replace_vocabulary(text_model, embeddings).pipeline_, path)
        expected_score = zmap(embeddings["a"] @ vector, reference @ vector)
        assert concept.patch_scores.mean() == pytest.approx(expected_score, rel=0.05)
        supports.append(concept.support)
    assert supports[0] > 20 * abs(supports[1])


@pytest.mark.parametrize("is_unfamiliar", [False, True])
def test_explanation_maps_no_class_for_an_unfamiliar_image(
    text_model, reference, image_paths, run_cli, low_threshold, monkeypatch, is_unfamiliar
):
    path = image_paths[0]
    (vector,) = text_model.transform([path])
    model = replace_vocabulary(text_model, {"$x^$": reference.mean(0) + vector, "b": -99 * vector})
    explanation = model.pipeline_.explain_image(path)
    prediction = explanation.prediction._replace(unfamiliar=np.bool(is_unfamiliar))
    explanation = explanation._replace(prediction=prediction)
    figure = draw_explanation(model, path, explanation)
    titles = [axes.get_title() for axes in figure.axes if len(axes.images) == 2]
    assert titles[0].split()[0] == "$x^$"
    assert sorted(titles[1:]) == ([] if is_unfamiliar else ["ab", "cd", "ef"])
    assert any("No class fits" in text.get_text() for text in figure.findobj(Text)) == is_unfamiliar

    model.save("m.holistic")
    monkeypatch.setattr(Pipeline, "explain_image", lambda *_: explanation)
    error_output = run_cli("explain", "m.holistic", path, "-o", "why.svg").err
    assert ("no class fits" in error_output) == is_unfamiliar


def test_explanation_says_when_no_concept_applies(text_model, image_paths, monkeypatch):
    monkeypatch.setattr(concepts, "CONCEPTS", replace(CONCEPTS, min_concept_score=99))
    explanation = text_model.pipeline_.explain_image(image_paths[0])
    prediction = explanation.prediction._replace(unfamiliar=np.False_)
    figure = draw_explanation(
        text_model, image_paths[0], explanation._replace(prediction=prediction)
    )
    assert figure.subfigs[1].get_suptitle().endswith("”: none applies")


@pytest.mark.parametrize("vocabulary", ["built-in", "custom", "absent"])
def test_text_scores_are_match_scores(text_model, reference, image_paths, vocabulary):
    model = replace_vocabulary(text_model, {"a": reference[0], "b": reference[-1]})
    pipeline = (text_model if vocabulary == "built-in" else model).pipeline_
    if vocabulary == "absent":  # as in an index of release 0.2.0
        pipeline = replace(
            pipeline, layers=Layers(pipeline.layers.appearance, pipeline.layers.context)
        )
    Index("x.index", pipeline).update("photos")
    hits = Index("x.index").search(text="gh", k=99, min_score=-np.inf)
    vectors = text_model.transform(image_paths)
    logits = vectors @ embed_names(pipeline.extractor, ["gh"]).T
    expected = dict(
        zip(image_paths, zmap(logits, vectors @ reference.T, axis=1)[:, 0], strict=True)
    )
    assert {hit.path: hit.score for hit in hits} == pytest.approx(expected, abs=0.05)
    assert hits == sorted(hits, key=lambda hit: -hit.score)


def test_min_score_drops_weak_hits(text_model, image_paths, run_cli):
    index = Index("x.index", text_model)
    index.update("photos")
    for query in {"text": "gh"}, {"photo": image_paths[0]}, {"concepts": "ab"}:
        hits = index.search(**query, min_score=-np.inf)
        assert len(hits) == 10
        assert index.search(**query, min_score=hits[3].score) == hits[:4]
    hits = index.search(text="gh", min_score=-np.inf)
    expected = [hit for hit in hits if hit.score >= CONCEPTS.min_search_score]
    assert index.search(text="gh") == expected != hits
    with pytest.warns(HolisticWarning, match="no indexed image matches the query"):
        assert index.search(text="gh", min_score=hits[0].score + 0.01) == []
    with pytest.raises(HolisticError, match="min_score must be a number"):
        index.search(text="gh", min_score=np.nan)

    command = "search", "x.index", "--text", "gh", "--min-score", "99"
    output = run_cli(*command, "--json")
    assert json.loads(output.out) == []
    assert "no indexed image matches the query" in output.err
    run_cli(*command, "-o", "hits.html")
    assert "No image matches" in Path("hits.html").read_text("utf-8")
    run_cli(*command[:-1], "-inf", "-o", "hits.html")
    assert f"score {hits[0].score:.2f}" in Path("hits.html").read_text("utf-8")


def test_shortlist_is_taken_after_filters_and_holds_k_images(text_model, image_paths, monkeypatch):
    index = Index("x.index", text_model)
    index.update("photos")
    vectors = text_model.transform(image_paths)
    (excluded,) = embed_names(text_model.pipeline_.extractor, ["gh"])
    threshold = np.median(vectors @ excluded) / np.linalg.norm(excluded)
    parameters = SearchParameters(min_text_cosine=threshold)
    monkeypatch.setattr("holistic_jax.retrieval.embeddings.SEARCH_PARAMETERS", parameters)
    query = {"text": "gh", "without": "gh", "k": 99, "min_score": -np.inf}
    expected = index.search(**query)
    monkeypatch.setattr(
        "holistic_jax.retrieval.index.CONCEPTS", replace(CONCEPTS, shortlist_size=1)
    )
    assert 1 < len(expected) < len(image_paths)
    assert index.search(**query) == expected
    assert len(index.search(**query | {"k": 1})) == 1


def test_index_needs_no_model(text_model, image_paths, run_cli):
    weights = text_model.recipe_.weights
    run_cli("index", "photos/city", "-o", "x.index", "--weights", weights)
    (row,) = json.loads(run_cli("index", image_paths[2], "photos", "-o", "x.index", "--json").out)
    assert (row["photos"], row["added"]) == (12, 10)
    (result,) = Index("x.index", create=True).search_each(image_paths[:1], k=4)
    vectors = text_model.transform(image_paths)
    nearest = np.argsort(-vectors @ vectors[0])[:4]
    assert [hit.path for hit in result.hits] == [image_paths[row] for row in nearest]
    assert not result.unfamiliar


def test_update_without_model_keeps_the_stored_model(index, image_paths, run_cli):
    os.remove(image_paths[0])
    run_cli("index", "photos", "-o", "x.index")
    assert index.paths() == image_paths[1:]

"""Image embeddings, search by embedding, and compound queries."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from holistic_jax import HolisticError, Index, collect_reports
from holistic_jax.appearance.sketched_pca import fit_sketched_pca
from holistic_jax.appearance.zero_shot import embed_names
from holistic_jax.pipeline.concepts import ConceptParameters
from holistic_jax.retrieval import embeddings, request
from holistic_jax.retrieval.embeddings import EmbeddingTable, quantise_embeddings
from holistic_jax.retrieval.multinomials import search_scores
from holistic_jax.retrieval.similarity import similarities

pytestmark = pytest.mark.filterwarnings("ignore:.*unfamiliar")
IMAGE_COUNT = 12


def get_scores(hits, image_paths):
    score_by_path = {hit.path: hit.score for hit in hits}
    return np.array([score_by_path[path] for path in image_paths])


def patch_parameters(monkeypatch, **changes):
    parameters = replace(embeddings.SEARCH_PARAMETERS, **changes)
    monkeypatch.setattr(embeddings, "SEARCH_PARAMETERS", parameters)


def normalise_rows(rows):
    return np.float32(rows / np.linalg.norm(rows, axis=-1, keepdims=True))


def test_sketched_pca_preserves_cosines():
    rng = np.random.default_rng(0)
    vectors = normalise_rows(rng.normal(size=(80, 10)) @ rng.normal(size=(10, 20_000)) + 3)
    projection, test_vectors = fit_sketched_pca(vectors[:60], 0), vectors[60:]
    projected, centred = (
        normalise_rows(np.stack([*map(projection, test_vectors)])),
        normalise_rows(test_vectors - vectors[:60].mean(0)),
    )
    assert projected.shape == (20, 768)
    np.testing.assert_allclose(projected @ projected.T, centred @ centred.T, atol=0.05)


def test_transform_falls_back_to_centred_log_smn(tiny_hcm, unindexed_images):
    log_smn = tiny_hcm.describe(unindexed_images[:3]).log_smn
    with collect_reports():
        vectors = tiny_hcm.transform([*unindexed_images[:3], "no.jpg"])
    np.testing.assert_allclose(
        vectors[:3], normalise_rows(log_smn - log_smn.mean(1, keepdims=True)), atol=1e-5
    )
    assert np.isnan(vectors[3]).all()
    assert tiny_hcm.transform([]).shape == (0, 6)


def test_index_scores_match_search_scores(index, tiny_model, image_paths, unindexed_images):
    queries_and_database = (
        (tiny_model.describe(images), tiny_model.transform(images))
        for images in (unindexed_images, image_paths)
    )
    scores = [
        get_scores(result.hits, image_paths)
        for result in index.search_each(unindexed_images, k=IMAGE_COUNT)
    ]
    np.testing.assert_allclose(
        scores, search_scores(tiny_model.pipeline_, *queries_and_database), atol=2e-3
    )


@pytest.mark.parametrize("shortlist_size", [30, 10_000])
def test_class_weight_depends_on_typicality(shortlist_size, monkeypatch):
    """Images 0–49 are near the query, and those with an odd index have its class."""
    patch_parameters(monkeypatch, shortlist_size=shortlist_size)
    vectors = np.random.default_rng(0).normal(size=(1001, 64))
    vectors[:50] += 2 * vectors[-1]
    agreement, stored = (
        np.float32(np.arange(1000) % 2),
        quantise_embeddings(normalise_rows(vectors[:-1])),
    )
    typical_ranking, atypical_ranking = (
        np.argsort(
            -EmbeddingTable(stored, np.full(1000, typicality)).score_by_example(
                vectors[-1], agreement
            )
        )
        for typicality in (1.0, 0.3)
    )
    assert set(atypical_ranking[:50]) == set(range(50))
    is_duplicate = (
        normalise_rows(vectors[:-1]) @ normalise_rows(vectors[-1]) > 0.78
    )  # always promoted
    assert set(
        typical_ranking[~is_duplicate[typical_ranking]][: np.sum(agreement[~is_duplicate] == 1)] % 2
    ) == {1}


def test_rare_novel_class_outranks_similar_training_class():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(500, 64))
    vectors[:6] += 1.2 * vectors[0]
    log_cmn = log_softmax(np.where(np.arange(500)[:, None] < 6, [1.5, 0], [9, 0]), 1)
    agreement = np.float32(np.exp(log_cmn[1:]) @ np.exp(log_cmn[0]))
    scores = EmbeddingTable(quantise_embeddings(vectors[1:]), np.full(499, 0.8)).score_by_example(
        vectors[0], agreement
    )
    assert set(np.argsort(-scores)[:5]) == set(range(5))


def test_several_examples_are_one_query(index, tiny_model, image_paths, unindexed_images):
    log_smns = (
        tiny_model.describe(images).log_smn for images in (unindexed_images[:3], image_paths)
    )
    hits = index.search(unindexed_images[:3], k=IMAGE_COUNT, space="semantic")
    expected = similarities(*log_smns, "overlap").mean(0)
    np.testing.assert_allclose(get_scores(hits, image_paths), expected, atol=1e-5)
    assert {hit.path for hit in index.search([image_paths[0], image_paths[9]], k=2)} == {
        image_paths[0],
        image_paths[9],
    }
    with collect_reports() as reports:
        assert index.search(iter(["no.jpg", image_paths[0]])) == index.search(image_paths[0])
        with pytest.raises(HolisticError, match="no usable image"):
            index.search(["no.jpg", "no.png"])
    assert reports[0].source == "no.jpg"


@pytest.mark.parametrize("query", [{"photo": "photos/lake/0.bmp"}, {"concepts": "lake"}])
def test_exclusions_drop_matching_images(index, image_paths, query):
    matches = [
        index.search(image_paths[0], concepts=name, k=IMAGE_COUNT) for name in ("city", "park")
    ]
    excluded_paths = {hit.path for hits in matches for hit in hits}
    assert 0 < len(excluded_paths) < IMAGE_COUNT
    expected = [
        hit for hit in index.search(**query, k=IMAGE_COUNT) if hit.path not in excluded_paths
    ]
    assert index.search(**query, without=["city", "park"], k=IMAGE_COUNT) == expected


def test_text_combines_with_examples_and_exclusions_by_cosine(text_model, image_paths, monkeypatch):
    index = Index("x.index", text_model)
    assert index.search(text="gh") == index.search(image_paths[0], text="gh", without="ij") == []
    index.update("photos")
    vectors = text_model.transform(image_paths)
    text_cosines, excluded_cosines = (
        normalise_rows(embed_names(text_model.pipeline_.extractor, ["gh", "ij"])) @ vectors.T
    )

    combined_scores = get_scores(
        index.search(image_paths[0], text="gh", k=IMAGE_COUNT), image_paths
    )
    z_scores = [(x - x.mean()) / x.std() for x in (text_cosines, vectors @ vectors[0])]
    assert np.corrcoef(combined_scores, sum(z_scores))[0, 1] > 0.98

    sorted_cosines = np.sort(excluded_cosines)
    gap_index = np.diff(sorted_cosines).argmax()
    patch_parameters(monkeypatch, min_text_cosine=sorted_cosines[gap_index : gap_index + 2].mean())
    retained_paths = {hit.path for hit in index.search(concepts="ab", without="ij", k=IMAGE_COUNT)}
    assert retained_paths == set(
        np.array(image_paths)[excluded_cosines <= sorted_cosines[gap_index]]
    )
    with pytest.raises(HolisticError, match="has no words"):
        index.search(text=" ")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"text": "a barn"}, "no text encoder.*siglip"),
        ({"concepts": "city", "without": "moon"}, "no concept 'moon'"),
        ({"concepts": "city", "without": ["city"]}, "both required and excluded"),
        ({"without": "city"}, "nothing to search for"),
        ({"text": "-city"}, "nothing to search for"),
        ({"text": "-city", "concepts": "city"}, "both required and excluded"),
        ({"text": 'barn -"red car'}, "unclosed quotation mark"),
    ],
)
def test_invalid_text_or_exclusion_raises(index, query, message):
    with pytest.raises(HolisticError, match=message):
        index.search(**query)


@pytest.mark.parametrize(
    ("query", "text", "excluded_terms"),
    [
        ("water -waterfall", "water", ["waterfall"]),
        ("-sky water\t--sea –été.", "water", ["sky", "sea", "été"]),
        ("water,-sea, calm, -4x4", "water, calm", ["sea", "4x4"]),
        ("close-up -black-and-white", "close-up", ["black-and-white"]),
        ('"red barn" -"old car" -“a b”', "red barn", ["old car", "a b"]),
        ("dog's toy -'a cat's bed' -men's", "dog's toy", ["a cat's bed", "men's"]),
        ('"a -b" "yoga"-style -mat', "a -b yoga-style", ["mat"]),
        ('a sign that says "stop -now"', 'a sign that says "stop -now"', []),
        (
            """'90s 12" disc - at -5°C -- kids' pre- -""",
            """'90s 12" disc - at -5°C -- kids' pre- -""",
            [],
        ),
        ('-sky, -"747"', None, ["sky", "747"]),
    ],
)
def test_split_exclusions(query, text, excluded_terms):
    assert request.split_exclusions(query) == (text, excluded_terms)


@given(st.lists(st.tuples(st.booleans(), st.from_regex(r"[a-zé]+([-' ][a-z]+)*", fullmatch=True))))
def test_split_exclusions_recovers_formatted_terms(terms):
    terms = [*terms, (True, "last")]  # a query without exclusions keeps its quotation marks
    query = " ".join(
        "-" * is_excluded + (f'"{term}"' if " " in term else term) for is_excluded, term in terms
    )
    text, excluded_terms = request.split_exclusions(query)
    assert (text or "") == " ".join(term for is_excluded, term in terms if not is_excluded)
    assert excluded_terms == [term for is_excluded, term in terms if is_excluded]


def test_minus_in_text_equals_without(text_model, image_paths, run_cli, monkeypatch):
    index = Index("x.index", text_model)
    index.update("photos")
    (direction,) = normalise_rows(embed_names(text_model.pipeline_.extractor, ["ij kl"]))
    patch_parameters(
        monkeypatch, min_text_cosine=np.median(text_model.transform(image_paths) @ direction)
    )
    monkeypatch.setattr(
        "holistic_jax.retrieval.index.CONCEPTS", ConceptParameters(min_search_score=-99)
    )
    expected = index.search(text="gh", without="ij kl", k=IMAGE_COUNT)
    assert 0 < len(expected) < IMAGE_COUNT
    assert index.search(text="gh -ij-kl", k=IMAGE_COUNT) == expected
    rows = json.loads(run_cli("search", "x.index", "--text", '-"ij kl" gh', "--json").out)
    assert [row["path"] for row in rows] == [hit.path for hit in expected[:10]]
    assert index.search(image_paths[0], text="-ij-kl") == index.search(
        image_paths[0], without="ij kl"
    )
    assert index.search(text="gh -ab", without="cd") == index.search(
        text="gh", without=["ab", "cd"]
    )


def test_cli_combines_examples_text_and_exclusions(text_model, image_paths, run_cli):
    index = Index("x.index", text_model)
    index.update("photos")
    query = "search", "x.index", "photos/city", "--together", "--text", "<b>", "--not", "ab"
    rows = json.loads(run_cli(*query, "--json").out)
    hits = index.search(image_paths[:2], text="<b>", without="ab")
    assert [(row["query"], row["path"]) for row in rows] == [
        ("photos/city", hit.path) for hit in hits
    ]
    run_cli(*query, "-o", "hits.html")
    assert "Images of “&lt;b&gt;” similar to these 2, without ab" in Path("hits.html").read_text(
        "utf-8"
    )
    output = run_cli("search", "x.index", "--text", "gh", "--min-score", "-inf", "--json").out
    assert json.loads(output)[0]["query"] == "gh"

"""The built-in concepts, their shipped embeddings, and the cache of other embeddings."""

import re
from graphlib import TopologicalSorter
from itertools import compress
from unittest.mock import Mock

import numpy as np
import pytest

from holistic_jax.appearance.vocabulary import (
    BUILT_IN_FILE,
    load_vocabulary,
    read_concepts,
    read_hierarchy,
)
from holistic_jax.data.class_names import normalise_to_text
from holistic_jax.features.siglip import Siglip

CONCEPTS = ["beach", "forest", "living room"]
# Words that describe a person's ethnicity, religion, health or sexuality.
SENSITIVE_WORDS = """
african arab asian caucasian ethnic hispanic indian indigenous latina latino native tribal
baptism buddhist burqa catholic christian hijab hindu imam jew jewish monk muslim nun pilgrim prayer
priest rabbi sikh turban
autistic blind crutch deaf disabled injured obese patient pregnant prosthetic sick wheelchair
bisexual gay lesbian naked nude pride queer sexy transgender
"""


@pytest.fixture
def embed_text(monkeypatch):
    """Count the calls of the text tower."""
    mock = Mock(wraps=Siglip.embed_text)
    monkeypatch.setattr(Siglip, "embed_text", lambda self, texts: mock(self, texts))
    return mock


def test_hierarchy_is_acyclic_and_has_about_3000_distinct_concepts():
    concepts = list(TopologicalSorter(read_hierarchy()).static_order())  # raises on a cycle
    assert 2700 < len(concepts) < 3400
    assert sorted(concepts) == read_concepts()
    assert len({normalise_to_text(concept) for concept in concepts}) == len(concepts)


def test_no_concept_describes_ethnicity_religion_health_or_sexuality():
    pattern = re.compile(rf"\b({'|'.join(SENSITIVE_WORDS.split())})s?\b", re.IGNORECASE)
    assert list(filter(pattern.search, read_concepts())) == ["window blinds"]


def test_descendants_are_transitive_and_exclude_ancestors(tiny_network, tmp_path):
    concepts = ["animal", "beagle", "dog", "pizza"]
    vocabulary = load_vocabulary(Siglip(tiny_network("siglip")), concepts, tmp_path)
    descendants = [list(compress(concepts, vocabulary.find_descendants([i]))) for i in range(4)]
    assert descendants == [["beagle", "dog"], [], ["beagle"], []]


def test_one_embedding_file_under_4_mb_is_shipped():
    (path,) = BUILT_IN_FILE.parent.glob("*.safetensors")
    assert path.stat().st_size < 4e6


@pytest.mark.usefixtures("pretrained_siglip")
def test_shipped_embeddings_match_the_pinned_weights(embed_text, tmp_path):
    embed_text.side_effect = AssertionError("run `python -m holistic_jax.appearance.vocabulary`")
    vocabulary = load_vocabulary(Siglip(), cache=tmp_path)
    embed_text.side_effect = None
    indices = [0, vocabulary.names.index("beagle"), -1]
    expected = Siglip().embed_text([f"this is a photo of {vocabulary.names[i]}." for i in indices])
    errors = np.linalg.norm(vocabulary.embeddings[indices] - expected, axis=1)
    assert (errors < 0.06 * np.linalg.norm(expected, axis=1)).all()  # int8 rounding


def test_other_weights_embed_each_vocabulary_once(embed_text, tiny_network, tmp_path):
    extractor = Siglip(tiny_network("siglip"))
    first, second = (load_vocabulary(extractor, CONCEPTS, tmp_path) for _ in range(2))
    assert embed_text.call_count == 1
    np.testing.assert_equal(first, second)
    expected = extractor.embed_text([f"this is a photo of {name}." for name in CONCEPTS])
    np.testing.assert_allclose(second.embeddings, expected, atol=np.abs(expected).max() / 200)


def test_cache_key_depends_on_the_concepts_and_the_weights(
    embed_text, tiny_network, tmp_path, monkeypatch
):
    extractor = Siglip(tiny_network("siglip"))
    load_vocabulary(extractor, CONCEPTS, tmp_path)
    load_vocabulary(extractor, CONCEPTS[::-1], tmp_path)
    monkeypatch.setattr(Siglip, "hash_text_encoder", lambda self: "other")
    load_vocabulary(extractor, CONCEPTS, tmp_path)
    assert embed_text.call_count == 3


def test_truncated_cache_is_rewritten_and_unwritable_cache_is_ignored(tiny_network, tmp_path):
    extractor = Siglip(tiny_network("siglip"))
    expected = load_vocabulary(extractor, CONCEPTS, tmp_path)
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    for length in 0, len(content) - 1:
        path.write_bytes(content[:length])
        np.testing.assert_equal(load_vocabulary(extractor, CONCEPTS, tmp_path), expected)
        assert path.read_bytes() == content
    np.testing.assert_equal(load_vocabulary(extractor, CONCEPTS, path / "cache"), expected)


def test_file_and_list_give_distinct_concepts_in_any_language(tmp_path):
    expected = ["森林", 'bread, "rye"', "=1+1", "Café"]
    names = [*expected[:3], " ", "Cafe\u0301 ", "café"]
    (tmp_path / "concepts.txt").write_text("\n".join(names), "utf-8")
    assert read_concepts(str(tmp_path / "concepts.txt")) == read_concepts(names) == expected

"""Parse and validate the options of a search."""

import re
from collections.abc import Iterable
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Float

from holistic_jax.appearance.zero_shot import embed_names
from holistic_jax.data.class_names import normalise_to_text
from holistic_jax.data.labels import Label, find_label_indices
from holistic_jax.errors import HolisticError, check_count
from holistic_jax.pipeline.pipeline import Pipeline

Space = Literal["context", "semantic", "visual"]
Concepts = Label | Iterable[Label]
TOP_CONCEPT_COUNT = 3
_QUERY_TERM = re.compile(
    r"""
    (?P<minus> (?<![^\s,;]) [-−–]++ (?![\s,;.] | \d+\b | $) )?  # not a hyphen, a dash or a sign
    (?: ["“„] (?P<double_quoted> [^"“”]* ) ["“”]
      | (?<=[-−–]) ['‘] (?P<single_quoted> .*? ) ['’] (?!\w)  # elsewhere, an apostrophe
      | (?P<word> [^\s,;]+ ) )
    (?(minus) [,;]? )
    """,
    re.VERBOSE,
)


class SearchRequest:
    """The options of one search, validated against `pipeline`.

    Attributes
    ----------
    similarity_column, concept_column : str
        The columns of `descriptions` that are compared with the examples, and with the concepts.
    uses_embeddings : bool
        Whether the examples are also compared by their embeddings.
    log_thresholds : ndarray of shape (n_concepts,) or None
        The decision thresholds, if the concepts are tags.
    concepts, excluded_concepts : list of int
        Indices into `vocabulary`.
    text : ndarray of shape (n_dimensions,) or None
        The embedding of the text query.
    excluded_texts : list of ndarray of shape (n_dimensions,)
        The embeddings of the exclusions that are not in `vocabulary`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        k: int,
        space: Space,
        concepts: Concepts = (),
        text: str | None = None,
        without: Concepts = (),
        min_score: float | None = None,
    ) -> None:
        check_count("k", k, 1)
        if not isinstance(min_score, int | float | np.number | None) or np.isnan(min_score or 0):
            raise HolisticError(f"min_score must be a number or None, not {min_score!r}")
        if space not in get_args(Space):
            raise HolisticError(f"space must be context, semantic or visual, not {space!r}")
        is_semantic = space == "semantic"
        tag_classifier = None if is_semantic else pipeline.layers.tag_classifier
        self.k, self.min_score = int(k), min_score
        self.vocabulary = pipeline.concepts if is_semantic else pipeline.classes
        self.similarity_column = "log_smn" if is_semantic else "log_cmn"
        self.concept_column = "log_words" if tag_classifier else self.similarity_column
        self.log_thresholds = tag_classifier.log_thresholds if tag_classifier else None
        self.uses_embeddings = space == "context" and pipeline.recipe.search.uses_embeddings
        self.concepts = sorted(set(find_label_indices(concepts, self.vocabulary, "concept")))

        text, excluded_terms = split_exclusions(text) if isinstance(text, str) else (text, [])
        has_text_encoder = pipeline.recipe.appearance_config.supports_zero_shot
        if text is not None and not has_text_encoder:
            raise HolisticError(
                "this model has no text encoder; search by its concepts, or use the recipe siglip"
            )
        if text is not None and space != "context":
            raise HolisticError(f"text requires space='context'; got space={space!r}")
        is_collection = isinstance(without, Iterable) and not isinstance(without, str)
        exclusions: Any = without if is_collection else [without]
        self.excluded_concepts: list[int] = []
        excluded_texts = []
        for term in [*exclusions, *excluded_terms]:
            try:
                self.excluded_concepts += find_label_indices([term], self.vocabulary, "concept")
            except HolisticError:
                if not has_text_encoder:
                    raise
                excluded_texts.append(str(term))
        if conflicts := set(self.concepts) & set(self.excluded_concepts):
            name = self.vocabulary[conflicts.pop()]
            raise HolisticError(f"the concept '{name}' is both required and excluded")
        vectors = _embed_texts(pipeline, excluded_texts + ([] if text is None else [text]))
        self.has_text = bool(vectors)
        self.text = None if text is None else vectors.pop()
        self.excluded_texts = vectors

    def get_top_concepts(self, log_probs: np.ndarray) -> dict[Label, float]:
        """Return the `TOP_CONCEPT_COUNT` most probable concepts, with their probabilities."""
        indices = np.argsort(-log_probs, kind="stable")[:TOP_CONCEPT_COUNT]
        return {self.vocabulary[index]: float(np.exp(log_probs[index])) for index in indices}


def split_exclusions(query: str) -> tuple[str | None, list[str]]:
    """Split `query` into its search text and the terms written as `-word` or `-"a phrase"`.

    The search text is None if `query` has only exclusions.
    """
    excluded_terms = []

    def extract_term(match: re.Match[str]) -> str:
        term = match["double_quoted"] or match["single_quoted"] or match["word"] or ""
        if not match["minus"]:
            return term
        if match["word"] and term[0] in "\"“„'‘":
            raise HolisticError(f"text={query!r:.80} has an unclosed quotation mark at {match[0]}")
        excluded_terms.append(term.rstrip(".!?") if match["word"] else term)
        return ""

    text = _QUERY_TERM.sub(extract_term, query)
    if not excluded_terms:
        return query, []
    return " ".join(text.split()).strip(" ,;") or None, excluded_terms


def _embed_texts(pipeline: Pipeline, texts: list[str]) -> list[Float[np.ndarray, " d"]]:
    for text in texts:
        if not isinstance(text, str) or not normalise_to_text(text):
            raise HolisticError(f"text={text!r:.60} has no words to search for")
    return list(embed_names(pipeline.extractor, texts)) if texts else []

"""The general concepts that apply to an image, and their support for its predicted class.

A text's match score is its logit, standardised by the image's logits over the built-in vocabulary.
It depends neither on a user's other concepts nor on the other images.
Shapes: n images, N patches, D dimensions, T texts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from holistic_jax.appearance.kernel import get_mean_descriptor
from holistic_jax.appearance.vocabulary import load_vocabulary
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import compile_batched
from holistic_jax.features.stream import apply_to_image, map_patches
from holistic_jax.images.reading import ImageSource
from holistic_jax.pipeline.pipeline import Pipeline, Prediction
from holistic_jax.recipes import Recipe


@dataclass(frozen=True)
class ConceptParameters:
    """Tuned constants of match scores, measured by the benchmark `text_search`.

    They were chosen on N15 and Aerial, and those of concepts also on 120 images of Corel5k.
    """

    min_search_score: float = 2.9  # the default `min_score` of a text query
    shortlist_size: int = 1000  # the images with the highest cosines, whose scores are computed
    min_concept_score: float = 2.7  # the score from which a concept applies, before the next term
    size_penalty: float = 0.1  # times log(vocabulary size), as more concepts match more by chance
    max_score_gap: float = 1.2  # between an image's best concept and any other that applies
    max_cosine: float = 0.45  # of centred embeddings; above it, the weaker concept is a synonym


CONCEPTS = ConceptParameters()


class ConceptScorer:
    """Scores the vocabulary of a fitted pipeline or of a recipe, and any other text."""

    def __init__(self, source: Pipeline | Recipe) -> None:
        self.extractor = extractor = source.extractor
        if not extractor.has_text_encoder:
            raise HolisticError("general concepts require a text encoder; use the recipe siglip")
        if isinstance(source, Pipeline):
            vocabulary, built_in = source.vocabulary, source.layers.general_vocabulary
        else:
            vocabulary, built_in = load_vocabulary(extractor, source.vocabulary or ""), None
        self.names, self.embeddings = vocabulary.names, np.asarray(vocabulary.embeddings)
        reference = np.asarray((built_in or load_vocabulary(extractor)).embeddings)
        self.mean, self.covariance = reference.mean(0), np.cov(reference.T, dtype=np.float32)
        centred = self.embeddings - self.mean
        self.directions = centred / np.linalg.norm(centred, axis=1, keepdims=True)

    def compute_scores(
        self, vectors: Float[np.ndarray, "*n D"], texts: Float[np.ndarray, "T D"]
    ) -> Float[np.ndarray, "*n T"]:
        """Return the match score of each image vector, of any norm, with each text embedding."""
        variances = np.sum(vectors @ self.covariance * vectors, -1, keepdims=True)
        centred_logits = vectors @ texts.T - vectors @ self.mean[:, None]
        return np.asarray(centred_logits / np.sqrt(variances + 1e-12))

    def select_concepts(self, vector: Float[np.ndarray, " D"]) -> dict[str, float]:
        """Return the match scores of the concepts that apply, best first, without synonyms."""
        scores, selected = self.compute_scores(vector, self.embeddings), {}
        floor = CONCEPTS.min_concept_score + CONCEPTS.size_penalty * np.log(len(scores))
        min_score = max(floor, scores.max() - CONCEPTS.max_score_gap)
        while scores[best := int(scores.argmax())] >= min_score:
            selected[self.names[best]] = float(scores[best])
            scores[self.directions @ self.directions[best] > CONCEPTS.max_cosine] = -np.inf
        return selected

    def iter_concepts(
        self, images: Iterable[ImageSource]
    ) -> Iterator[tuple[ImageSource, dict[str, float] | None]]:
        """Yield each image with the result of `select_concepts`, or with None if it is skipped."""
        pool_batch = compile_batched(get_mean_descriptor)
        for image, vector in map_patches(pool_batch, self.extractor, images, "Classifying"):
            yield image, None if vector is None else self.select_concepts(vector)


class ConceptEvidence(NamedTuple):
    """One general concept of an image."""

    name: str
    patch_scores: Float[np.ndarray, " N"]  # their mean is the image's match score
    support: float  # what the top class's log odds lose when the concept is projected out


def explain_concepts(pipeline: Pipeline, image: ImageSource) -> list[ConceptEvidence]:
    """Return the concepts that apply to `image`, best first, with their support for its class."""
    scorer = ConceptScorer(pipeline)
    patches = apply_to_image(lambda batch: batch, pipeline.extractor, image)
    descriptors = patches.descriptors[patches.valid]
    vector = descriptors.mean(0)

    def predict_shifted(shift: np.ndarray | float) -> Prediction:
        shifted = patches._replace(descriptors=patches.descriptors + shift)
        return pipeline.predict_batch(jax.tree.map(lambda leaf: leaf[None], shifted))

    prediction, evidence = predict_shifted(0.0), []
    top = int(prediction.log_probabilities.argmax())
    for name, score in scorer.select_concepts(vector).items():
        direction = scorer.directions[scorer.names.index(name)]
        ablated = predict_shifted(-(vector @ direction) * direction)
        support = _compute_log_odds(prediction, top) - _compute_log_odds(ablated, top)
        patch_scores = descriptors @ direction * score / (vector @ direction)
        evidence.append(ConceptEvidence(name, patch_scores, support))
    return evidence


def _compute_log_odds(prediction: Prediction, index: int) -> float:
    log_cmn = np.ravel(prediction.log_cmn)
    return float(log_cmn[index] - np.logaddexp.reduce(np.delete(log_cmn, index)))

"""Find probable label errors and duplicates. Shapes: n images, C classes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from holistic_jax.data.labels import Label, Labels, build_indicators, normalise_labels
from holistic_jax.data.near_duplicates import group_near_duplicates
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError, collect_reports, report_input, warn
from holistic_jax.features.cache import cached_features
from holistic_jax.images.reading import ImageSource, get_source_name
from holistic_jax.pipeline.fitting import fit_pipeline
from holistic_jax.pipeline.pipeline import Pipeline
from holistic_jax.pipeline.serialisation import resolve_pipeline
from holistic_jax.recipes import Recipe, load_recipe
from holistic_jax.storage.inputs import FilePath
from holistic_jax.training import training_set
from holistic_jax.training.training_set import ImageMetadata, stack_perceptual_hashes
lazy from holistic_jax.estimators.context_model import ContextModel

MIN_LABEL_ERROR_SCORE = 0.6  # to report a label; the benchmark `curation` measures the result


class LabelIssue(NamedTuple):
    """A probable label error, or a duplicate image.

    Attributes
    ----------
    path : str
        The image's path, or "image N" if it is not a file.
    problem : {"label", "copy"}
        A label error, or a duplicate or near-duplicate of `other`.
    label : label
        The image's label. The tags of a caption are joined by "|".
    suggested : label or None
        The most probable class. For a duplicate, the label of `other`, or None if it is the same.
    score : float
        From 0 to 1; higher is more probably wrong. For a duplicate, 1 if the labels differ, else 0.
    other : str or None
        The path of the earlier image that this one duplicates.
    position : int
        The image's index in `images`.
    other_position : int or None
        The index of `other` in `images`.
    """

    path: str
    problem: str
    label: Label
    suggested: Label | None
    score: float
    other: str | None
    position: int
    other_position: int | None = None


def audit(
    images: Iterable[ImageSource],
    labels: Labels,
    recipe: FilePath | Recipe = "default",
    *,
    model: ContextModel | Pipeline | FilePath | None = None,
    random_state: int | None = 0,
    **settings: Any,
) -> list[LabelIssue]:
    """Find the labels that contradict held-out predictions, and duplicate images.

    Parameters
    ----------
    images : iterable of path, bytes, file object, PIL image or ndarray
        Unreadable and unlabelled images are skipped and reported as `InputReport`.
    labels : array-like of shape (n_images,)
        A label, or a list of tags, for each image.
    recipe : str, path or Recipe, default="default"
        The recipe of the one model that is fitted. Ignored if `model` is given.
    model : ContextModel or path, default=None
        A fitted model to use instead of a fit. Its training images are scored by its stored
        held-out predictions, and other images are classified.
    random_state : int or None, default=0
        The seed of the fit.
    **settings
        Overrides for a `recipe` that is a name or a path.

    Returns
    -------
    issues : list of LabelIssue
        In descending order of score. A `HolisticWarning` counts the labels that have no score.
    """
    sources = to_image_list(images)
    label_sets = normalise_labels(labels, len(sources))
    names = [get_source_name(source, index) for index, source in enumerate(sources)]
    pipeline = None if model is None else resolve_pipeline(model)
    if pipeline is not None:
        recipe = pipeline.recipe
    else:
        recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, **settings)
        if not recipe.context_config.is_validated:  # the papers' recipes hold no images out
            recipe = recipe.replace_settings(validate=True)
    recipe.extractor.load_weights()
    with cached_features(all_patches=False):
        all_metadata = training_set.scan_images(recipe.extractor, sources)
        usable: dict[int, ImageMetadata] = {}
        for index, metadata in enumerate(all_metadata):
            if metadata and label_sets[index]:
                usable[index] = metadata
            elif metadata:
                report_input(names[index], "it has no label")
        if not usable:
            raise HolisticError("no usable labelled image was found")
        if pipeline is None:
            with collect_reports():  # duplicates are returned as issues instead
                rows = list(training_set.iter_usable_images(sources, label_sets, all_metadata))
            train_images = [sources[index] for index, _, _ in rows]
            train_labels = [label_set for _, label_set, _ in rows]
            pipeline = fit_pipeline(recipe, train_images, train_labels, random_state)[0]
        usable_images = [sources[index] for index in usable]
        log_probs = _predict_out_of_sample(pipeline, usable_images, [*usable.values()])

    groups = group_near_duplicates(stack_perceptual_hashes([*usable.values()]))
    log_probs = _fill_from_duplicates(log_probs, groups)
    targets = build_indicators([label_sets[index] for index in usable], pipeline.classes)
    scores = compute_label_error_scores(log_probs, targets, _estimate_label_priors(pipeline))
    issues = list(_find_duplicates(names, label_sets, usable, groups))
    duplicate_indices = {issue.position for issue in issues}
    joined_labels = {index: _join_labels(label_sets[index]) for index in usable}
    unscored_indices = []
    for index, score, top, target in zip(usable, scores, log_probs.argmax(1), targets, strict=True):
        if score >= MIN_LABEL_ERROR_SCORE and not target[top]:
            name, label, suggested = names[index], joined_labels[index], pipeline.classes[top]
            issues.append(LabelIssue(name, "label", label, suggested, float(score), None, index))
        elif np.isnan(score) and index not in duplicate_indices:
            unscored_indices.append(index)
    if unscored_indices:
        counts = Counter(joined_labels.values())  # the rarest label is the most probably misspelt
        rarest = min(unscored_indices, key=lambda index: counts[joined_labels[index]])
        warn(
            f"{len(unscored_indices):,} of {len(usable):,} labels could not be scored, such as "
            f"'{joined_labels[rarest]}' of {names[rarest]}: a fit requires two distinct images of "
            "the class, and a fitted model requires the class and held-out predictions"
        )
    return sorted(issues, key=lambda issue: (-issue.score, issue.position, issue.problem == "copy"))


def compute_label_error_scores(
    log_probs: Float[np.ndarray, "n C"],
    targets: Bool[np.ndarray, "n C"],
    priors: Float[np.ndarray, " C"],
) -> Float[np.ndarray, " n"]:
    """Return 1 / (1 + r), where r is the label's probability over its prior; NaN without either.

    A hard image's true class still has r > 1, even if another class is more probable. For a
    caption, r is the geometric mean over its tags.
    """
    counts = targets.sum(1)
    log_r = np.sum(log_probs - np.log(priors), 1, where=targets) / np.where(counts, counts, np.nan)
    return np.asarray((1 - np.tanh(log_r / 2)) / 2)


def _estimate_label_priors(pipeline: Pipeline) -> Float[np.ndarray, " C"]:
    """Return each label's frequency among the held-out images, with Laplace smoothing."""
    held_out, class_count = pipeline.training_metadata.held_out_predictions, len(pipeline.classes)
    targets = held_out.targets if held_out else np.zeros((0, class_count))
    return np.asarray((targets.sum(0) + 1) / (len(targets) + class_count))


def _predict_out_of_sample(
    pipeline: Pipeline, images: Sequence[ImageSource], metadata: Sequence[ImageMetadata]
) -> Float[np.ndarray, "n C"]:
    """Return log probabilities: predicted for new images, and held-out or NaN for training ones."""
    training = pipeline.training_metadata
    log_probs = np.full((len(images), len(pipeline.classes)), np.nan)
    hashes = np.array([image.pixel_hash for image in metadata], np.uint64)
    if (held_out := training.held_out_predictions) is not None:
        rows = dict(zip(held_out.pixel_hashes, held_out.log_probabilities, strict=True))
        nan_row = log_probs[0]
        log_probs = np.array([rows.get(pixel_hash, nan_row) for pixel_hash in hashes])
    is_training = np.isin(hashes, training.pixel_hashes)
    is_training |= training.contains_near_duplicates(stack_perceptual_hashes(metadata))
    new_images = [images[index] for index in np.flatnonzero(~is_training).tolist()]
    log_probs[~is_training] = pipeline.predict_all(new_images).log_probabilities
    return log_probs


def _fill_from_duplicates(
    log_probs: Float[np.ndarray, "n C"], groups: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n C"]:
    """Fill NaN rows from their duplicate group: a model stores one held-out prediction for each."""
    is_missing = np.isnan(log_probs).any(1)
    group_log_probs = np.full_like(log_probs, np.nan)
    group_log_probs[groups[~is_missing]] = log_probs[~is_missing]
    return np.where(is_missing[:, None], group_log_probs[groups], log_probs)


def _find_duplicates(
    names: Sequence[str],
    label_sets: Sequence[Sequence[Label]],
    usable: Mapping[int, ImageMetadata],
    groups: Int[np.ndarray, " n"],
) -> Iterator[LabelIssue]:
    """Yield an issue for each image but the first of its group. Blank images match by pixels."""
    first_indices: dict[tuple[str, int], int] = {}
    for (index, metadata), group in zip(usable.items(), groups, strict=True):
        keys = ("pixels", metadata.pixel_hash), ("group", int(group))
        if (first := min(first_indices.setdefault(key, index) for key in keys)) != index:
            score = float(set(label_sets[index]) != set(label_sets[first]))
            label = _join_labels(label_sets[index])
            suggested = _join_labels(label_sets[first]) if score else None
            name, other_name = names[index], names[first]
            yield LabelIssue(name, "copy", label, suggested, score, other_name, index, first)


def _join_labels(labels: Sequence[Label]) -> Label:
    return labels[0] if len(labels) == 1 else "|".join(map(str, labels))

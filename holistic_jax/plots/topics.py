"""Plots of visual words and topic models: example patches, topic maps and class priors."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure
from sklearn.utils.validation import check_is_fitted

from holistic_jax.baselines.topics import TopicBaseline
from holistic_jax.baselines.visual_words import PatchWords, VisualWords
from holistic_jax.errors import HolisticError, check_count
from holistic_jax.estimators.base import Images
from holistic_jax.images.reading import ImageSource, read_image
from holistic_jax.plots.drawing import (
    MAX_IMAGE_ROWS,
    check_item_count,
    create_figure,
    find_top_indices,
    label_rows,
)
from holistic_jax.plots.explanation import (
    MAPS_PER_ROW,
    MAX_MAPS,
    compute_local_means,
    create_map_figure,
    draw_maps,
)

DEFAULT_WORD_COUNT = 8
PATCHES_PER_WORD = 12
CROP_SIZE, CROP_GAP = 24, 2  # pixels at the feature extractor's working size
MAX_CLASSES = 200


def plot_word_patches(
    vocabulary: VisualWords, images: Images, words: Iterable[int] | None = None
) -> Figure:
    """Plot one row per visual word, with 24 × 24 crops around its 12 nearest patches.

    Parameters
    ----------
    vocabulary : VisualWords
        A fitted vocabulary, such as a baseline's `words_`.
    images : iterable of path, bytes, file object, PIL image or ndarray
        Images to search. Each contributes at most one patch per word.
    words : iterable of int, default=None
        From 1 to 40 word indices. None selects 8, evenly spaced in frequency rank.

    Returns
    -------
    matplotlib.figure.Figure
    """
    check_is_fitted(vocabulary)
    n_words = len(vocabulary.vocabulary_)
    words = None if words is None else _validate_indices(words, n_words, "word", MAX_IMAGE_ROWS)
    counts, nearest_by_image = np.zeros(n_words), []
    for image, patches in vocabulary.patch_words(images):
        if patches is not None:
            counts += np.bincount(patches.words, minlength=n_words)
            order = np.argsort(patches.distances)
            nearest = order[np.unique(patches.words[order], return_index=True)[1]]
            nearest_by_image.append((image, PatchWords(*(field[nearest] for field in patches))))
    if not nearest_by_image:
        raise HolisticError("no usable image to draw")
    # The most frequent words are nearly flat patches, so span the whole ranking.
    ranking = find_top_indices(counts, int(np.count_nonzero(counts)))
    words = words or ranking[:: max(1, len(ranking) // DEFAULT_WORD_COUNT)][:DEFAULT_WORD_COUNT]

    stride = CROP_SIZE + CROP_GAP
    mosaic = np.full((len(words) * stride, PATCHES_PER_WORD * stride, 3), 255, np.uint8)
    for row, word in enumerate(words):
        matches = [
            (patches.distances[index], image, patches.positions[index])
            for image, patches in nearest_by_image
            for index in np.flatnonzero(patches.words == word)
        ]
        matches.sort(key=itemgetter(0))
        for column, (_, image, position) in enumerate(matches[:PATCHES_PER_WORD]):
            pixels = read_image(image, vocabulary.features_.working_size)
            y, x = (position * pixels.shape[:2] - 0.5).tolist()
            crop = cv2.getRectSubPix(pixels, (CROP_SIZE, CROP_SIZE), (x, y))
            mosaic[row * stride :, column * stride :][:CROP_SIZE, :CROP_SIZE] = crop
    figure = create_figure(0.8 + 0.6 * PATCHES_PER_WORD, 0.1 + 0.6 * len(words))
    axes = figure.subplots()
    axes.imshow(mosaic, extent=(0, PATCHES_PER_WORD, len(words) - 0.5, -0.5), aspect="auto")
    label_rows(axes, [f"word {word}" for word in words])
    axes.set(xticks=[], frame_on=False)
    return figure


def plot_topic_map(
    model: TopicBaseline, image: ImageSource, topics: Iterable[int] | None = None
) -> Figure:
    """Plot each topic's local probability as a heat map over the image.

    Parameters
    ----------
    model : ClassLDA or PLSA
        A fitted topic model.
    image : path, bytes, file object, PIL image or ndarray
        An unreadable image raises `HolisticError`.
    topics : iterable of int, default=None
        From 1 to 24 column indices of `model.transform`. None selects the image's 4 largest.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not isinstance(model, TopicBaseline):
        raise HolisticError(f"model must be a ClassLDA or a PLSA, not a {type(model).__name__}")
    (proportions,) = np.asarray(model.transform([image]))
    ((_, patches),) = model.words_.patch_words([image])
    if patches is None:
        raise HolisticError("no usable image to draw")
    topics = find_top_indices(proportions, MAPS_PER_ROW) if topics is None else topics
    topics = _validate_indices(topics, len(proportions), "topic", MAX_MAPS)
    # p(topic | word, image) ∝ π_k · topic_k[word]
    joint = proportions * model.topics_.reshape(len(proportions), -1).T[patches.words]
    maps = compute_local_means((joint / joint.sum(1, keepdims=True))[:, topics], patches.positions)
    names = [f"topic {topic}: {proportions[topic]:.0%}" for topic in topics]
    figure = create_map_figure(len(topics))
    draw_maps(figure, image, maps, names, 1 / len(proportions))
    return figure


def plot_topic_priors(model: Any) -> Figure:
    """Plot each class's expected topic proportions as a row of a heat map.

    Topics are sorted by the class in which they are most probable.

    Parameters
    ----------
    model : ClassLDA or similar estimator
        Any fitted model with `classes_` (at most 200) and Dirichlet parameters `alpha_` of shape
        (n_classes, n_topics).

    Returns
    -------
    matplotlib.figure.Figure
    """
    check_is_fitted(model)
    if np.ndim(getattr(model, "alpha_", 0)) != 2:
        raise HolisticError(f"a {type(model).__name__} has no alpha_ of priors; use a ClassLDA")
    check_item_count(len(model.classes_), MAX_CLASSES, "classes")
    means = np.asarray(model.alpha_) / np.sum(model.alpha_, 1, keepdims=True)
    order = np.lexsort((-means.max(0), means.argmax(0)))
    figure = create_figure(min(14, 4 + 0.18 * len(order)), 1.4 + 0.22 * len(means))
    axes = figure.subplots()
    heat_map = axes.imshow(means[:, order], cmap="Blues", vmin=0, aspect="auto")
    label_rows(axes, list(model.classes_))
    ticks = range(0, len(order), 1 + len(order) // 64)
    axes.set_xticks(ticks, map(str, order[ticks]), fontsize=7)
    axes.set_xlabel("topic")
    figure.colorbar(heat_map, pad=0.02).set_label("expected proportion", fontsize=9)
    return figure


def _validate_indices(values: Iterable[int], size: int, noun: str, max_count: int) -> list[int]:
    """Return one index, or up to `max_count` of them, as a list. Each must be below `size`."""
    indices: list[int] = np.ravel(list(values) if isinstance(values, Iterable) else values).tolist()
    check_item_count(len(indices), max_count, f"{noun}s")
    for index in indices:
        check_count(f"a {noun}", index, 0, size - 1)
    return indices

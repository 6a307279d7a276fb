"""The stages that use general concepts: class discovery, and the open-set detector.

Both work on a sample of the images. The training set is sorted by pixel hash, so its first images
are a random sample that depends on no file name. Shapes: n images, D dimensions, K classes.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from holistic_jax.appearance.kernel import get_mean_descriptor
from holistic_jax.appearance.vocabulary import Vocabulary
from holistic_jax.appearance.zero_shot import ZeroShotLayer
from holistic_jax.context import discovery
from holistic_jax.context.discovery import DISCOVERY, MIN_IMAGES, ConceptEmbeddings, Embeddings
from holistic_jax.context.open_set import fit_open_set_detector
from holistic_jax.data.class_names import normalise_to_text
from holistic_jax.data.labels import Label, build_indicators
from holistic_jax.data.splits import rank_in_class
from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.pipeline.pipeline import Layers, Pipeline
from holistic_jax.pipeline.training_metadata import ConceptProfiles
from holistic_jax.training.training_set import TrainingSet

MAX_SAMPLE_SIZE = 4000  # images; clustering takes memory quadratic in it
PROFILE_LENGTH = 5  # characteristic concepts per class
MAX_NAME_GAP = 3.0  # logits; on N15, Aerial and Pets, numbers trail the best concept by more
MIN_NAME_TEST_SIZE = 8  # labelled images; with fewer, a coarse name such as "cat" can trail too


def check_discovery_size(n_images: int, n_classes: int, n_concepts: int) -> None:
    """Raise if `n_images` and `n_concepts` cannot give `n_classes`, which is 0 if unknown."""
    if n_images < MIN_IMAGES:
        raise HolisticError(
            f"discovering classes needs at least {MIN_IMAGES} different images; got {n_images}"
        )
    if n_classes and not 2 <= n_classes <= min(n_images, n_concepts):
        raise HolisticError(
            f"n_classes must be at least 2, and at most the {n_images:,} different images and "
            f"the vocabulary's {n_concepts:,} concepts; got {n_classes}"
        )


def label_by_discovery(
    unlabelled: TrainingSet, general: Vocabulary, vocabulary: Vocabulary, n_classes: int
) -> TrainingSet:
    """Label a sample with discovered classes, named from `vocabulary` and ordered by name."""
    sample, names = _sample_images(unlabelled, MAX_SAMPLE_SIZE), vocabulary.names
    check_discovery_size(len(sample.images), n_classes, len(names))
    x = _embed_images(sample)
    members = discovery.discover_classes(x, general.embeddings, n_classes, len(names))
    scores = discovery.rank_concepts(x, vocabulary.embeddings, members)
    found: list[Label] = [names[index] for index in discovery.select_names(scores, members.sum(0))]
    if len(found) < n_classes:  # Ward's method cannot separate equal embeddings
        raise HolisticError(f"the images are too similar to divide into n_classes = {n_classes}")
    if len(found) == 1:
        raise HolisticError(
            f"all {len(unlabelled.images):,} images look like one class, {found[0]!r:.80}; "
            "to divide them anyway, set n_classes (--classes)"
        )
    classes, labels = sorted(found), [[found[index]] for index in members.argmax(1)]
    return replace(sample, classes=classes, targets=build_indicators(labels, classes))


def fit_open_world(
    pipeline: Pipeline, training: TrainingSet, unlabelled: TrainingSet, is_discovery: bool
) -> Pipeline:
    """Add the open-set detector and the concept profiles, also of classes that nobody named.

    If `is_discovery`, `training` is the sample of `unlabelled` that `label_by_discovery` returned.
    """
    layer, general = pipeline.layers.appearance, pipeline.layers.general_vocabulary
    assert isinstance(layer, ZeroShotLayer)
    assert general is not None
    labelled = _sample_images(training, MAX_SAMPLE_SIZE // (1 if is_discovery else 2))
    sample = _sample_images(
        unlabelled, 0 if is_discovery else MAX_SAMPLE_SIZE - len(labelled.images)
    )
    x = np.vstack([_embed_images(labelled), _embed_images(sample)])
    targets = np.pad(labelled.targets, ((0, len(sample.images)), (0, 0)))
    concepts = general.embeddings
    names = _replace_uninformative_names(x, targets, np.array(layer.name_embeddings), concepts)
    is_implying = general.find_descendants(general.find_nearest(names))
    bias = pipeline.extractor.read_logit_bias()
    detector = fit_open_set_detector(x, targets, names, concepts, is_implying, bias)

    is_unlabelled, free = ~targets.any(1), targets if is_discovery else targets[:, :0]
    is_novel = is_unlabelled & np.asarray(detector.is_novel(x, concepts))
    if is_novel.any() and len(x) >= MIN_IMAGES:
        clusters = discovery.discover_classes(x, concepts)
        free = clusters & is_novel[:, None]
        free = free[:, free.sum(0) >= np.maximum(clusters.sum(0) / 2, DISCOVERY.min_class_size)]
    if is_unlabelled.any():
        is_known = is_unlabelled & ~is_novel
        targets[is_known, _predict_classes(pipeline, x)[is_known]] = True
    scale = len(unlabelled.representative_indices) / (len(sample.images) or len(x) or 1)
    profiles = _build_profiles(pipeline, x, targets, free, scale, is_discovery)
    supervised = pipeline.supervised_layers  # `sort` would apply their detector too
    return replace(
        pipeline,
        layers=pipeline.layers._replace(open_set_detector=detector),
        supervised_layers=supervised and supervised._replace(novelty_detector=None),
        training_metadata=pipeline.training_metadata._replace(concept_profiles=profiles),
    )


def _replace_uninformative_names(
    x: Embeddings, targets: np.ndarray, names: np.ndarray, concepts: ConceptEmbeddings
) -> np.ndarray:
    """Replace the embedding of a name such as 0 or `class_07` by its images' best concept's."""
    indices = np.flatnonzero(targets.sum(0) >= MIN_NAME_TEST_SIZE)
    scores = discovery.rank_concepts(x, concepts, targets[:, indices])
    name_scores = discovery.rank_concepts(x, names[indices], targets[:, indices]).diagonal()
    is_replaced = scores.max(1) - name_scores > MAX_NAME_GAP
    names[indices[is_replaced]] = concepts[scores.argmax(1)[is_replaced]]
    return names


def _build_profiles(
    pipeline: Pipeline,
    x: Embeddings,
    targets: Bool[np.ndarray, "n C"],
    free: Bool[np.ndarray, "n K"],
    scale: float,
    is_discovery: bool,
) -> np.ndarray:
    """Name the `free` classes, and list the characteristic concepts of all."""
    vocabulary, classes = pipeline.vocabulary, pipeline.classes
    concepts, texts = vocabulary.embeddings, np.array(vocabulary.names)
    # The name stands for the images of a class that has none.
    scores = np.asarray(pipeline.layers.appearance.name_embeddings @ concepts.T)  # type: ignore[attr-defined]
    has_images = targets.any(0)
    scores[has_images] = discovery.rank_concepts(x, concepts, targets[:, has_images])
    order = np.argsort(-free.sum(0), kind="stable")
    if is_discovery:
        names = [classes[index] for index in order]
    else:
        is_unused = ~np.isin([*map(normalise_to_text, texts)], [*map(normalise_to_text, classes)])
        order = order[: is_unused.sum()]
        free_scores = discovery.rank_concepts(x, concepts, free[:, order])
        indices = discovery.select_names(free_scores[:, is_unused], free[:, order].sum(0))
        names, scores = texts[is_unused][indices].tolist(), np.vstack([scores, free_scores])
    top = texts[np.argsort(-scores, kind="stable")[:, :PROFILE_LENGTH]].tolist()
    sizes = np.rint(scale * free[:, order].sum(0)).astype(int).tolist()
    return ConceptProfiles(dict(zip(map(str, names), sizes, strict=True)), top).encode()


def _sample_images(images: TrainingSet, count: int) -> TrainingSet:
    """Select up to `count` representative images, evenly from any classes."""
    indices = images.representative_indices
    if images.targets.any():
        indices = indices[np.argsort(rank_in_class(images.targets[indices]), kind="stable")]
    return images.select_images(np.sort(indices[:count]))


def _embed_images(images: TrainingSet) -> Embeddings:
    rows = images.map_patches(compile_batched(get_mean_descriptor), "Describing")
    return np.fromiter(rows, np.dtype((np.float32, sum(images.extractor.group_widths.values()))))


def _predict_classes(pipeline: Pipeline, x: Embeddings) -> np.ndarray:
    layers = Layers(pipeline.layers.appearance, pipeline.layers.context)
    patches = Patches.from_means(x)
    return np.asarray(replace(pipeline, layers=layers).predict_batch(patches).log_cmn.argmax(1))

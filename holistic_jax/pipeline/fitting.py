"""Fitting of a `Pipeline`: appearance, held-out scores, then one function for each mode."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from holistic_jax.appearance.layer import AppearanceFit
from holistic_jax.appearance.self_training import build_self_trainer
from holistic_jax.appearance.vocabulary import Vocabulary, load_vocabulary, read_concepts
from holistic_jax.context.model_selection import ContextDiagnostics, fit_context
from holistic_jax.context.semi_supervised import fit_semi_supervised_context
from holistic_jax.context.tagging import fit_tag_classifier
from holistic_jax.data.class_names import validate_names
from holistic_jax.data.labels import Labels, normalise_labels
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError, resolve_seed, warn
from holistic_jax.images.reading import ImageSource
from holistic_jax.inference.calibration import is_multilabel
from holistic_jax.inference.em import EmResult, StopReason
from holistic_jax.pipeline.held_out import (
    HeldOutScores,
    ScoringMethod,
    compute_held_out_smns,
    compute_image_scores,
    sample_training_images,
    score_training_set,
)
from holistic_jax.pipeline.novelty import NOVELTY, ImageSummaries, fit_novelty_detector
from holistic_jax.pipeline.open_world import (
    check_discovery_size,
    fit_open_world,
    label_by_discovery,
)
from holistic_jax.pipeline.pipeline import Layers, Pipeline
from holistic_jax.pipeline.training_metadata import (
    HeldOutPredictions,
    TrainingMetadata,
    average_over_duplicates,
    correct_leave_one_out_bias,
)
from holistic_jax.recipes import Recipe
from holistic_jax.training.training_set import (
    MAX_CLASSES,
    MAX_IMAGES,
    TrainingSet,
    build_unlabelled_set,
    fit_with_retry,
)

StopCounts = dict[str, dict[str, int]]  # the number of mixtures, by layer and by EM stop reason


def fit_pipeline(
    recipe: Recipe,
    images: Iterable[ImageSource],
    labels: Labels,
    random_state: object,
    base: Pipeline | None = None,
    names: Iterable[str] = (),
    unlabelled: Iterable[ImageSource] = (),
) -> tuple[Pipeline, StopCounts]:
    """Fit every stage to labelled `images`, zero-shot class `names` and `unlabelled` images.

    With `unlabelled` images alone, discover their classes. With `base`, reuse its appearance layer
    and fit only the later stages.
    """
    seed = resolve_seed(random_state)
    recipe = recipe if base is None else recipe.reuse_appearance(base.recipe)
    images, names = to_image_list(images), validate_names(names)
    unlabelled = to_image_list(unlabelled)
    labels = list(labels) if isinstance(labels, Iterator) else labels
    n_classes = len({*names}.union(*normalise_labels(labels, len(images))))
    is_discovery = bool(unlabelled and not images and not names)
    _check_arguments(recipe, base, names, n_classes, len(unlabelled), is_discovery)
    is_open_world = base is None and recipe.appearance_config.supports_zero_shot
    concepts = read_concepts(recipe.vocabulary) if is_open_world else []
    if is_discovery:
        check_discovery_size(len(unlabelled), recipe.n_classes, len(concepts))

    def fit_stages(training: TrainingSet) -> tuple[Pipeline, StopCounts]:
        general, vocabulary = _load_vocabularies(recipe, concepts, base)
        if is_discovery and general:
            unlabelled_set = build_unlabelled_set(training, unlabelled)
            naming = vocabulary or general
            training = label_by_discovery(unlabelled_set, general, naming, recipe.n_classes)
        has_captions = bool(training.images) and is_multilabel(training.targets)
        if has_captions and (unlabelled or training.has_zero_shot_classes):
            raise HolisticError(
                "unlabelled images and zero-shot names require one label per image, not captions"
            )
        appearance, summaries = fit_appearance(recipe, training, seed, base)
        scores = score_training_set(recipe, training, appearance, summaries, base)
        if not is_discovery:  # after the appearance fit, so that an invalid class name fails early
            unlabelled_set = build_unlabelled_set(training, unlabelled)

        if training.has_zero_shot_classes:
            pipeline = fit_zero_shot(recipe, training, scores, seed)
        else:
            pipeline = fit_supervised(recipe, training, scores, seed)
        if has_captions:
            pipeline, predictions = fit_multilabel(pipeline, training, scores)
        else:
            predictions = _compute_held_out_predictions(pipeline, training, appearance)
        if unlabelled_set.images and not is_discovery:
            pipeline = fit_semi_supervised(pipeline, training, unlabelled_set, scores, seed)

        metadata = pipeline.training_metadata
        if is_discovery:  # the discovered labels are not the user's, and measure no accuracy
            no_images, no_bias = training.select_images(np.arange(0)), metadata.in_sample_bias[:0]
            metadata = TrainingMetadata.from_training_set(no_images, no_bias)
            metadata = metadata._replace(perceptual_hashes=None)
        elif scores.method is not ScoringMethod.IN_SAMPLE:
            metadata = metadata._replace(held_out_predictions=predictions)
        if unlabelled_set.images:
            metadata = metadata._replace(unlabelled_hashes=unlabelled_set.pixel_hashes)
        pipeline = replace(
            pipeline,
            layers=pipeline.layers._replace(general_vocabulary=general, vocabulary=vocabulary),
            training_metadata=metadata.merge_base(base.training_metadata) if base else metadata,
            random_state=None if random_state is None else seed,
        )
        if is_open_world:
            pipeline = fit_open_world(pipeline, training, unlabelled_set, is_discovery)
        return pipeline, _count_stop_reasons(
            appearance=appearance.em_result, context=pipeline.diagnostics.em_result
        )

    return fit_with_retry(
        fit_stages, recipe.extractor, images, labels, base is not None, names, is_discovery
    )


def _load_vocabularies(
    recipe: Recipe, concepts: list[str], base: Pipeline | None
) -> tuple[Vocabulary | None, Vocabulary | None]:
    """Return the built-in vocabulary and any of the user's, or without `concepts` the base's."""
    if not concepts:
        return (base.layers.general_vocabulary, base.layers.vocabulary) if base else (None, None)
    custom = None if recipe.vocabulary == "" else load_vocabulary(recipe.extractor, concepts)
    return load_vocabulary(recipe.extractor), custom


def fit_appearance(
    recipe: Recipe, training: TrainingSet, seed: int, base: Pipeline | None = None
) -> tuple[AppearanceFit, ImageSummaries | None]:
    """Sample patches and fit the appearance layer, or reuse that of `base`.

    Also return the summaries of the sampled images, for the novelty detector.
    """
    sample, summaries = sample_training_images(training, recipe.appearance_config.max_patches, seed)
    if base is None:
        return recipe.appearance_config.fit(training, sample, seed), summaries
    in_sample_bias = base.training_metadata.get_in_sample_bias(training.pixel_hashes)
    return AppearanceFit(base.layers.appearance, in_sample_bias), summaries


def fit_supervised(
    recipe: Recipe, training: TrainingSet, scores: HeldOutScores, seed: int
) -> Pipeline:
    """Fit the context layer and the novelty detector to labelled images, and build the pipeline."""
    targets, classes = training.representative_targets, training.classes
    context, diagnostics = fit_context(
        recipe.context_config,
        scores.log_smns,
        targets,
        classes,
        scores.concepts == classes,
        seed,
        scores.method is ScoringMethod.CALIBRATED,
    )
    detector = scores.summaries and fit_novelty_detector(
        scores.summaries,
        training.extractor.group_widths,
        scores.log_smns,
        targets,
        is_held_out=scores.method is not ScoringMethod.IN_SAMPLE,
    )
    layers = Layers(scores.appearance.layer, context, detector)
    return _build_pipeline(recipe, training, scores, layers, diagnostics, seed)


def fit_zero_shot(
    recipe: Recipe, training: TrainingSet, scores: HeldOutScores, seed: int
) -> Pipeline:
    """Fit the context layer when some classes have no labelled image, and build the pipeline."""
    no_images = training.select_images(np.arange(0))
    layers, diagnostics = _fit_latent_layers(recipe, training, no_images, scores, seed)
    return _build_pipeline(recipe, training, scores, layers, diagnostics, seed)


def fit_multilabel(
    pipeline: Pipeline, training: TrainingSet, scores: HeldOutScores
) -> tuple[Pipeline, HeldOutPredictions | None]:
    """Add a tag classifier to `pipeline`, and return its held-out predictions too."""
    tag_classifier, log_probabilities = fit_tag_classifier(
        compute_image_scores(pipeline.recipe.pooling, training, scores),
        training.representative_targets,
        scores.concepts,
        training.classes,
        scores.method is not ScoringMethod.CALIBRATED,
    )
    layers = pipeline.layers._replace(tag_classifier=tag_classifier)
    predictions = HeldOutPredictions.from_scores(training, log_probabilities)
    return replace(pipeline, layers=layers), predictions


def fit_semi_supervised(
    pipeline: Pipeline,
    training: TrainingSet,
    unlabelled: TrainingSet,
    scores: HeldOutScores,
    seed: int,
) -> Pipeline:
    """Refit with `unlabelled` images. The layers of `pipeline` become `supervised_layers`."""
    unlabelled = unlabelled.select_images(unlabelled.representative_indices)
    layers, diagnostics = _fit_latent_layers(pipeline.recipe, training, unlabelled, scores, seed)
    return replace(
        pipeline, layers=layers, diagnostics=diagnostics, supervised_layers=pipeline.layers
    )


def _fit_latent_layers(
    recipe: Recipe, training: TrainingSet, unlabelled: TrainingSet, scores: HeldOutScores, seed: int
) -> tuple[Layers, ContextDiagnostics]:
    """Fit the context layer by EM over latent classes, self-training appearance where possible."""
    layer, classes = scores.appearance.layer, training.classes
    trainer = build_self_trainer(
        scores.appearance, recipe.pooling, recipe.ridge, training, unlabelled
    )
    if trainer:
        log_smns = trainer.compute_held_out_smns(np.zeros_like(trainer.scores))
    else:
        no_bias = np.zeros((len(unlabelled.images), len(scores.concepts)), np.float32)
        new_smns = compute_held_out_smns(recipe.pooling, AppearanceFit(layer, no_bias), unlabelled)
        n_subsets = min(scores.log_smns.shape[2], new_smns.shape[2])
        log_smns = np.concatenate([scores.log_smns[:, :, :n_subsets], new_smns[:, :, :n_subsets]])
    targets = np.concatenate([training.representative_targets, unlabelled.targets])
    result = fit_semi_supervised_context(
        recipe.context_config,
        log_smns,
        targets[: len(log_smns)],
        classes,
        scores.concepts == classes,
        seed,
        scores.method is ScoringMethod.CALIBRATED,
        trainer,
    )
    if trainer:
        layer = trainer.build_updated_layer(result.pseudo_label_targets)

    # Fit the novelty detector to the labelled images only if they cover every class.
    n_labelled = len(scores.log_smns)
    rows, summaries = slice(0, n_labelled), scores.summaries
    if training.has_zero_shot_classes:
        rows, summaries = slice(n_labelled, len(result.log_smns)), None
        if len(unlabelled.images) >= NOVELTY.min_unlabelled_images:
            _, summaries = sample_training_images(unlabelled, 1, seed)
    detector = summaries and fit_novelty_detector(
        summaries,
        training.extractor.group_widths,
        result.log_smns[rows],
        result.responsibilities[rows],
        is_held_out=scores.method is not ScoringMethod.IN_SAMPLE,
    )
    return Layers(layer, result.context, detector), result.diagnostics


def _build_pipeline(
    recipe: Recipe,
    training: TrainingSet,
    scores: HeldOutScores,
    layers: Layers,
    diagnostics: ContextDiagnostics,
    seed: int,
) -> Pipeline:
    """Assemble a pipeline whose recipe has the extractor and context that the fit selected."""
    context_config = recipe.context_config.resolve_config(layers.context.density)
    recipe = replace(recipe, extractor=training.extractor, context_config=context_config)
    metadata = TrainingMetadata.from_training_set(training, scores.appearance.in_sample_bias)
    return Pipeline(
        recipe, scores.concepts, training.classes, layers, metadata, seed, diagnostics=diagnostics
    )


def _compute_held_out_predictions(
    pipeline: Pipeline, training: TrainingSet, appearance: AppearanceFit
) -> HeldOutPredictions | None:
    """Adjust the cross-validated CMNs for duplicates and leave-one-out bias."""
    if (log_cmns := pipeline.diagnostics.held_out_log_cmns) is None:
        return None
    log_cmns = average_over_duplicates(log_cmns, appearance, training)
    log_cmns = correct_leave_one_out_bias(log_cmns, appearance, training)
    is_corrected = appearance.held_out_scores is not None
    return HeldOutPredictions.from_scores(training, log_cmns, is_corrected)


def _check_arguments(
    recipe: Recipe,
    base: Pipeline | None,
    names: list[str],
    n_classes: int,
    n_unlabelled: int,
    is_discovery: bool,
) -> None:
    """Raise the errors that can be detected before any image is read."""
    recipe.warn_unused_keys()
    if n_unlabelled > MAX_IMAGES:
        raise HolisticError(f"{n_unlabelled:,} unlabelled images; the limit is {MAX_IMAGES:,}")
    if n_unlabelled and recipe.subsets and recipe.cmn_from != "subsets":
        raise HolisticError(
            "unlabelled images require cmn_from = subsets when subsets > 0; "
            f"got cmn_from = {recipe.cmn_from}, subsets = {recipe.subsets}"
        )
    if is_discovery and base:
        raise HolisticError("a reused appearance layer cannot discover classes; pass labels")
    if is_discovery and not recipe.appearance_config.supports_zero_shot:
        raise HolisticError(
            "discovering classes needs a text encoder; use the recipe siglip with its default "
            "`appearance`, or pass labelled images"
        )
    if recipe.n_classes and not is_discovery and base is None:
        raise HolisticError(
            "n_classes (--classes) is for discovery; omit it, or the labels and names"
        )
    if names and base is not None:
        raise HolisticError("`names` cannot add concepts to a reused appearance layer")
    if names and not recipe.appearance_config.supports_zero_shot:
        raise HolisticError(
            "this recipe's appearance layer has no text model to embed `names`; "
            "use the recipe siglip with its default `appearance`"
        )
    if base is None and recipe.appearance_config.supports_zero_shot:
        recipe.extractor.check_text_encoder()
    if recipe.pooling.needs_likelihoods:
        recipe.appearance_config.require_likelihoods(f"the rule {recipe.rule}")
    if 2 <= n_classes <= MAX_CLASSES:
        recipe.context_config.check_dimensions(len(base.concepts) if base else n_classes, n_classes)


def _count_stop_reasons(**em_results: EmResult[None] | None) -> StopCounts:
    """Count each layer's mixtures by EM stop reason, and warn of abnormal stops."""
    counts: StopCounts = {}
    for layer, result in em_results.items():
        if result is None:
            continue
        reasons = Counter(map(StopReason, np.sort(result.stop_reason, None)))
        if StopReason.NOT_FINITE in reasons:
            warn(f"EM in the {layer} layer met a non-finite value; the last finite step was kept")
        # Recipes stop EM early on purpose, but under 3 iterations barely change the initial values.
        if StopReason.ITERATION_LIMIT in reasons and (n := np.max(result.n_iter)) < 3:
            warn(f"the {layer} layer's EM reached its limit of {n} iterations; raise `iterations`")
        counts[layer] = {reason.name.lower(): count for reason, count in reasons.items()}
    return counts

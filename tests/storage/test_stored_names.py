"""The array names in model files. Renaming a stored field needs an entry in `STORED_NAMES`."""

import re
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

from holistic_jax.appearance import APPEARANCE_CONFIGS
from holistic_jax.appearance.layer import AppearanceLayer
from holistic_jax.context import CONTEXT_CONFIGS
from holistic_jax.context.layer import Density
from holistic_jax.pipeline.pipeline import Layers
from holistic_jax.pipeline.training_metadata import TrainingMetadata
from holistic_jax.storage.model_file import unpack_model
from holistic_jax.storage.stored_names import get_stored_name

KERNEL_NAMES = "anchors offsets parts weights whitening.matrix whitening.offset"
GAUSSIAN_NAMES = "log_weights means variances"
VOCABULARY_NAMES = "encoded_names quantised steps"
# The array names under each prefix. `*` stands for an index into a tuple.
LAYER_NAMES = {
    "appearance": f"{KERNEL_NAMES} names shape shape_weights trust",
    "appearance.encoders.*": "band_edges columns odd",
    "appearance.encoders.*.mixture": GAUSSIAN_NAMES,
    "appearance.guessed": KERNEL_NAMES,
    "appearance.mixtures": GAUSSIAN_NAMES,
    "appearance.projection": "basis centre signs steps",
    "appearance.taught": "concepts handicap trust",
    "appearance.taught.classifier": KERNEL_NAMES,
    "context": "log_prior scale softening",
    "context.density": "alpha log_weights",
    "context.density.draws": "log_normaliser means whitening",
    "familiarity": "centre coarse fine most_signs offsets patterns usual_lead",
    "general_vocabulary": VOCABULARY_NAMES,
    "open_set_detector": "competition directions is_implying thresholds",
    "open_set_detector.mixture": "is_free log_weights means",
    "open_set_detector.space": "centres projection temperature",
    "vocabulary": VOCABULARY_NAMES,
    "words": "anchors concept log_thresholds offsets own_share slopes weights",
    "words.standardising": "centre emphasis relative spread",
}
EXPECTED_NAMES = {
    f"{prefix}.{name}"
    for prefix, names in {
        **LAYER_NAMES,
        **{f"by_labels.{prefix}": names for prefix, names in LAYER_NAMES.items()},
        "trained_on": "class_sizes concept_profiles fingerprints optimism signatures unlabelled",
        "trained_on.answers": "fingerprints log_probabilities min_class_size targets",
    }.items()
    for name in names.split()
}
# The storable classes of each interface. A user's classifier or program has none.
IMPLEMENTATIONS = {
    AppearanceLayer: [config.layer for config in APPEARANCE_CONFIGS if hasattr(config, "layer")],
    Density: [config.density for config in CONTEXT_CONFIGS if config.density],
}


def iter_array_names(annotation, path=()):
    """Yield the stored name of every array that a value of type `annotation` can contain."""
    if get_origin(annotation) is tuple:
        yield from iter_array_names(get_args(annotation)[0], (*path, "*"))
    elif options := IMPLEMENTATIONS.get(annotation) or get_args(annotation):
        for option in set(options) - {type(None)}:
            yield from iter_array_names(option, path)
    elif hasattr(annotation, "_fields"):
        for field, field_type in get_type_hints(annotation).items():
            yield from iter_array_names(field_type, (*path, get_stored_name(field)))
    else:
        yield ".".join(path)


def test_pytree_classes_produce_exactly_the_expected_names():
    names = {
        *iter_array_names(Layers),
        *iter_array_names(Layers, [get_stored_name("supervised_layers")]),
        *iter_array_names(TrainingMetadata, [get_stored_name("training_metadata")]),
    }
    assert names == EXPECTED_NAMES


def test_released_models_contain_only_expected_names():
    paths = list((Path(__file__).parents[1] / "fixtures").glob("*/*.holistic"))
    names = {name for path in paths for name in unpack_model(path.read_bytes()).arrays}
    assert len(paths) >= 10
    assert {re.sub(r"\.\d+\.", ".*.", name) for name in names} <= EXPECTED_NAMES

"""Conversion between a fitted pipeline and the contents of a model file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import msgspec
import numpy as np

from holistic_jax.context.layer import ContextLayer
from holistic_jax.data.labels import Label
from holistic_jax.errors import HolisticError, prefix_errors
from holistic_jax.parallel.threads import check_not_forked
from holistic_jax.pipeline.pipeline import Layers, Pipeline
from holistic_jax.pipeline.training_metadata import TrainingMetadata
from holistic_jax.recipes import Recipe, load_recipe
from holistic_jax.recipes.recipe import RecipeRequest, validate_settings
from holistic_jax.storage.inputs import FilePath
from holistic_jax.storage.migrations import ModelContents
from holistic_jax.storage.model_file import (
    check_model_output,
    pack_model,
    read_model_bytes,
    unpack_model,
)
from holistic_jax.storage.outputs import write_atomically
from holistic_jax.storage.stored_names import (
    NamedArrays,
    flatten_to_dict,
    get_stored_name,
    select_subtree,
    unflatten_from_dict,
)

_EXTRA_FIELDS = "training_metadata", "supervised_layers"  # stored beside the fields of `Layers`
_EXTRA_PREFIXES = tuple(f"{get_stored_name(field)}." for field in _EXTRA_FIELDS)


class ModelSummary(NamedTuple):
    """The metadata of a model file, which can be read without pretrained weights."""

    version: int
    recipe: Recipe
    concepts: list[Label]
    classes: list[Label]
    training_metadata: TrainingMetadata


def save_model(pipeline: Pipeline, path: FilePath) -> None:
    """Write `pipeline` to `path` atomically, replacing only an existing model file."""
    content = serialise_model(pipeline)
    check_model_output(path)
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def load_model(path: FilePath, weights: FilePath | None = None) -> Pipeline:
    """Load a model file. `weights` overrides the stored location of the pretrained weights."""
    with prefix_errors(path):
        return deserialise_model(read_model_bytes(path), weights)


def resolve_pipeline(model: object, weights: FilePath | None = None) -> Pipeline:
    """Return the pipeline of a fitted `ContextModel`, or load it from a path."""
    if isinstance(model, str | os.PathLike):
        return load_model(model, weights)
    if not isinstance(pipeline := getattr(model, "pipeline_", model), Pipeline):
        raise HolisticError("`model` must be a fitted ContextModel, or the path of a saved one")
    return pipeline


def list_python_settings(pipeline: Pipeline) -> list[str]:
    """Return the keys of settings whose values are Python objects, which cannot be saved."""
    settings = pipeline.recipe.settings.items()
    return [key for key, value in settings if not isinstance(value, str | int | float | tuple)]


def serialise_model(pipeline: Pipeline) -> bytes:
    """Return the bytes of a model file."""
    if keys := list_python_settings(pipeline):
        raise HolisticError(
            f"this model's {keys[0]} is a Python object, so it cannot be saved: "
            "a model file holds numbers and names, never code"
        )
    request = pipeline.recipe.request
    parameters = {"recipe": request.base, "random_state": pipeline.random_state, **request.changes}
    contents = _build_contents(pipeline, recipe=pipeline.recipe.settings, parameters=parameters)
    return pack_model(contents.add_metadata(identity=compute_model_id(pipeline)))


def compute_model_id(pipeline: Pipeline) -> str:
    """Return the stored ID, or else a hash of the contents that ignores the weights' location."""
    settings = pipeline.recipe.settings | {"weights": None}
    settings |= dict.fromkeys(list_python_settings(pipeline))
    return pipeline.identity or _build_contents(pipeline, recipe=settings).compute_checksum()


def deserialise_model(
    content: bytes, weights: FilePath | None = None, fallback_weights: str | None = None
) -> Pipeline:
    """Load a model, with weights from `weights`, `fallback_weights` or the stored location."""
    check_not_forked()
    with _translate_errors():
        arrays, metadata = unpack_model(content)
        recipe, random_state = _load_recipe(metadata)
        subtree = select_subtree("supervised_layers", arrays)
        pipeline = Pipeline(
            recipe,
            _load_labels(metadata["concepts"]),
            _load_labels(metadata["classes"]),
            _load_layers(recipe, arrays),
            _load_training_metadata(arrays),
            random_state,
            metadata["identity"],
            supervised_layers=_load_layers(recipe, subtree) if subtree else None,
        )
        expected_hash = metadata["weights_sha256"]
    if recipe.weights and (location := fallback_weights if weights is None else weights):
        changes = load_recipe(weights=location).request.changes
        request = recipe.request._replace(overrides={**recipe.request.overrides, **changes})
        recipe = replace(recipe.replace_settings(**changes), request=request)
    if recipe.extractor.load_weights(allow_download=weights is not None) != expected_hash:
        raise HolisticError(
            f"the model was fitted with other weights than those in {recipe.weights!r}; "
            f"it needs those of SHA-256 {expected_hash!r:.66}"
        )
    pipeline = replace(pipeline, recipe=recipe)
    for layers in pipeline.layers, pipeline.supervised_layers:
        if layers and not _is_consistent(replace(pipeline, layers=layers)):
            raise HolisticError("the model is damaged (its arrays, recipe and names do not agree)")
    return pipeline


def read_model_summary(content: bytes) -> ModelSummary:
    """Read a model's recipe, labels and training metadata, without its layers."""
    with _translate_errors():
        arrays, metadata = unpack_model(content)
        concepts, classes = _load_labels(metadata["concepts"]), _load_labels(metadata["classes"])
        training_metadata = _load_training_metadata(arrays)
        if not training_metadata.is_consistent(len(concepts), len(classes)):
            raise ValueError("its arrays and names do not agree")
        version, (recipe, _) = int(metadata["format_version"]), _load_recipe(metadata)
    return ModelSummary(version, recipe, concepts, classes, training_metadata)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert exceptions caused by malformed contents to `HolisticError`."""
    try:
        yield
    except HolisticError:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise HolisticError(f"the model is damaged ({error})") from None


def _build_contents(pipeline: Pipeline, **entries: Any) -> ModelContents:
    """Flatten the arrays, and encode the labels and `entries` as JSON metadata."""
    entries |= {"concepts": pipeline.concepts, "classes": pipeline.classes}
    metadata = {key: json.dumps(value, sort_keys=True) for key, value in entries.items()}
    extra_trees = {field: getattr(pipeline, field) for field in _EXTRA_FIELDS}
    arrays = flatten_to_dict(pipeline.layers._asdict() | extra_trees)
    return ModelContents(arrays, metadata | {"weights_sha256": pipeline.extractor.load_weights()})


def _load_recipe(metadata: dict[str, str]) -> tuple[Recipe, int | None]:
    """Return the stored recipe, with the request that produced it, and `random_state`."""
    recipe = Recipe.from_settings(json.loads(metadata["recipe"]))
    if not (changes := json.loads(metadata["parameters"])):  # format 1 stores only the settings
        settings, defaults = recipe.settings, load_recipe().settings
        changes = {key: value for key, value in settings.items() if value != defaults.get(key)}
    base, random_state = changes.pop("recipe", "default"), changes.pop("random_state", 0)
    request = RecipeRequest(base, {}, validate_settings(changes))
    return replace(recipe, request=request), random_state


def _load_layers(recipe: Recipe, arrays: NamedArrays) -> Layers:
    arrays = {name: array for name, array in arrays.items() if not name.startswith(_EXTRA_PREFIXES)}
    appearance, context = select_subtree("appearance", arrays), select_subtree("context", arrays)
    density = unflatten_from_dict(recipe.context_config.density, select_subtree("density", context))
    layers: Layers = unflatten_from_dict(
        Layers,
        arrays,
        appearance=unflatten_from_dict(recipe.appearance_config.layer, appearance),
        context=unflatten_from_dict(ContextLayer, context, density=density),
    )
    return layers


def _load_training_metadata(arrays: NamedArrays) -> TrainingMetadata:
    subtree = select_subtree("training_metadata", arrays)
    return cast(TrainingMetadata, unflatten_from_dict(TrainingMetadata, subtree))


def _load_labels(text: str) -> list[Label]:
    labels: list[Label] = msgspec.convert(json.loads(text), list[str | int | bool])
    if len(set(labels)) < len(labels) or len({isinstance(name, str) for name in labels}) != 1:
        raise ValueError("its labels are repeated, or of mixed types")
    return labels


def _is_consistent(pipeline: Pipeline) -> bool:
    """Return whether the forward pass traces, with one output for each concept and class."""
    try:
        output = pipeline.infer_output_shapes(pipeline.predict_batch)
    except Exception:  # the exception type for a shape mismatch depends on the operation
        return False
    n_concepts, n_classes = len(pipeline.concepts), len(pipeline.classes)
    tag_classifier = pipeline.layers.tag_classifier
    return (
        output.log_smn.shape == (1, n_concepts)
        and output.log_cmn.shape == output.log_probabilities.shape == (1, n_classes)
        and (tag_classifier is None or tag_classifier.log_thresholds.shape == (n_classes,))
        and pipeline.training_metadata.is_consistent(n_concepts, n_classes)
        and not any(np.isnan(array).any() for array in jax.tree.leaves(pipeline.layers))
    )

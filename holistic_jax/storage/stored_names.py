"""The names under which fields are stored, so that code can be renamed without a new format."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
lazy import jax

NamedArrays = Mapping[str, np.ndarray]

# A field that is not listed is stored under its own name.
STORED_NAMES = {
    # Model files
    "colour_weights": "trust",
    "concept_indices": "concept",
    "concept_weights": "own_share",
    "frequency_weights": "emphasis",
    "graphic_score_thresholds": "most_signs",
    "group_masks": "parts",
    "held_out_predictions": "answers",
    "in_sample_bias": "optimism",
    "is_antisymmetric": "odd",
    "median_logit_margin": "usual_lead",
    "name_embeddings": "names",
    "normaliser": "standardising",
    "novelty_detector": "familiarity",
    "perceptual_hashes": "signatures",
    "pixel_hashes": "fingerprints",
    "prototypes": "patterns",
    "pseudo_label_head": "guessed",
    "shape_dimensions": "shape",
    "std": "spread",
    "supervised_head": "taught",
    "supervised_layers": "by_labels",
    "support_vectors": "anchors",
    "tag_classifier": "words",
    "text_score_weight": "trust",
    "training_metadata": "trained_on",
    "unlabelled_hashes": "unlabelled",
    "zero_shot_penalty": "handicap",
    # Sort manifests
    "content_hash": "content",
    "directory": "folder",
    "model_id": "model",
}


def get_stored_name(field: object) -> str:
    """Return the name under which `field` is stored."""
    return STORED_NAMES.get(str(field), str(field))


def flatten_to_dict(tree: Any) -> dict[str, np.ndarray]:
    """Return each array of a pytree by its stored path, such as `mixtures.means`."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        fields = (jax.tree_util.keystr((key,), simple=True) for key in path)
        arrays[".".join(map(get_stored_name, fields))] = np.asarray(leaf, order="C")
    return arrays


def select_subtree(field: object, arrays: NamedArrays) -> NamedArrays:
    """Return the arrays under one field, by their paths relative to it."""
    paths = ((path.partition("."), array) for path, array in arrays.items())
    return {rest: array for (first, _, rest), array in paths if first == get_stored_name(field)}


def unflatten_from_dict(tree_type: Any, arrays: NamedArrays, /, **values: Any) -> Any:
    """Invert `flatten_to_dict` by the annotations of `tree_type`. Absent fields keep defaults."""
    if "" in arrays:
        return arrays[""]
    names = {path.partition(".")[0] for path in arrays}
    if get_origin(tree_type) is UnionType:  # `X | None`
        tree_type = get_args(tree_type)[0]
    if get_origin(tree_type) is tuple:
        subtrees = (select_subtree(index, arrays) for index in range(len(names)))
        return tuple(unflatten_from_dict(get_args(tree_type)[0], subtree) for subtree in subtrees)
    hints = get_type_hints(tree_type)
    fields = {get_stored_name(field): field for field in hints}
    for field in {fields[name] for name in names} - set(values):
        values[field] = unflatten_from_dict(hints[field], select_subtree(field, arrays))
    return tree_type(**values)

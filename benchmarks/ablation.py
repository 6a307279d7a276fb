"""What each part of `default` adds. Fitted and scored inside the training images of one split."""

from collections.abc import Iterator
from typing import Any

from benchmarks.splits import load_split
from benchmarks.table import Row
from holistic_jax import ContextModel
from holistic_jax.evaluation.metrics import accuracy

TRAINING_IMAGES = {"N15": 50, "C50": 30}  # a class
VALIDATION_IMAGES = {"N15": 49, "C50": 20}
CHANGES: dict[str, dict[str, Any]] = {
    "Nothing changed": {},
    "One patch size": {"patch_sizes": [16]},
    "No colour": {"colour": False},
    "No position or bands": {"position": False, "bands": 1},
    "32 Gaussians": {"gaussians": 32},
    "A mixture for each concept": {"appearance": "direct", "gaussians": 32, "max_patches": 20_000},
    "Context models for three regions": {"regions": 3},
}
COLUMNS = "Change", "N15 context", "N15 appearance", "C50 context", "C50 appearance"


def measure_rows() -> Iterator[Row]:
    for name, settings in CHANGES.items():
        cells = []
        for collection, per_class in TRAINING_IMAGES.items():
            training, remainder = load_split(collection, 0)[0].split_per_class(per_class, 0)
            validation, _ = remainder.split_per_class(VALIDATION_IMAGES[collection], 0)
            model = ContextModel(**settings).fit(*training)
            description = model.describe(validation.images)
            y_true = validation.labels[:, None] == model.classes_
            cells += [
                f"{100 * accuracy(logs, y_true):.1f}"
                for logs in (description.log_cmn, description.log_smn)
            ]
        yield Row(name, *cells)

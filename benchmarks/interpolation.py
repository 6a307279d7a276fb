"""SigLIP's accuracy with area and bilinear resizing, on the same image files."""

from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from benchmarks.datasets import get_data_path
from benchmarks.splits import DIRECTORIES
from benchmarks.table import Row
from benchmarks.unlabelled_draws import load_cached_arrays
from holistic_jax.appearance.zero_shot import embed_names
from holistic_jax.features.siglip import Siglip
from holistic_jax.features.stream import map_patches

COLUMNS = "Collection", "Images", "Zero-shot", "Supervised", "Cosine: mean; minimum"
IMAGES_PER_CLASS = {"N15": 3, "Aerial": 7}


def compute_embeddings(collection: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    directories = sorted(get_data_path(DIRECTORIES[collection]).glob("*/"))
    paths = [
        path
        for directory in directories
        for path in rng.permutation(sorted(directory.iterdir()))[: IMAGES_PER_CLASS[collection]]
    ]
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    arrays = {"labels": labels, "names": embed_names(Siglip(), classes.tolist())}
    for extractor in (Siglip(interpolation="area"), Siglip(interpolation="bilinear")):
        rows = map_patches(lambda batch: batch.descriptors.mean(1), extractor, paths, "Embedding")
        arrays[extractor.interpolation] = np.stack([row for _, row in rows])
    return arrays


def measure_rows() -> Iterator[Row]:
    for collection in IMAGES_PER_CLASS:
        arrays = load_cached_arrays(
            f"interpolation-{collection}", lambda c=collection: compute_embeddings(c)
        )
        labels, embeddings = arrays["labels"], (arrays["area"], arrays["bilinear"])
        zero_shot = [np.argmax(X @ arrays["names"].T, 1) for X in embeddings]
        supervised = [
            cross_val_predict(RidgeClassifier(0.1), X, labels, cv=LeaveOneOut()) for X in embeddings
        ]
        accuracies = (
            "; ".join(f"{100 * np.mean(predicted == labels):.1f}" for predicted in pair)
            for pair in (zero_shot, supervised)
        )
        cosines = np.vecdot(*embeddings)
        yield Row(
            collection, str(len(labels)), *accuracies, f"{cosines.mean():.3f}; {cosines.min():.3f}"
        )

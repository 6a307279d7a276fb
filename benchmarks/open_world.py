"""Class discovery beside UMAP, EVōC and k-means, and `unfamiliar` where classes have no name.

Fits run the whole pipeline except the network, whose embeddings are cached on disk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics.cluster import contingency_matrix
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.names import CachedSiglip, load_pool
from benchmarks.splits import SEEDS
from benchmarks.unlabelled_draws import format_cells, load_cached_arrays
from holistic_jax.appearance.vocabulary import Vocabulary, load_vocabulary
from holistic_jax.appearance.zero_shot import PROMPTS, embed_names
from holistic_jax.features.patches import Patches
from holistic_jax.features.siglip import Siglip
from holistic_jax.pipeline.fitting import fit_pipeline
from holistic_jax.pipeline.pipeline import Pipeline, Prediction
from holistic_jax.recipes import load_recipe

# The size of every class in an even collection, and of the largest in a skewed one.
SIZES = {"N15": (40, 80), "Aerial": (70, 100), "Pets": (24, 24), "Places": (25, 25)}
COLUMNS = "What, in %: even; skewed", *SIZES, "Mean"
COARSE_NAMES = {"N15": ["indoors", "outdoors"], "Pets": ["cat", "dog"]}
COARSE_NAMES["Places"] = COARSE_NAMES["N15"]
UNNAMED_FRACTION, SHOTS = 0.35, 8


@cache
def load_general_vocabulary() -> Vocabulary:
    return load_vocabulary(Siglip())


class CachedConcepts(CachedSiglip, frozen=True):
    """Also embeds any concept as a class name, by the one prompt that the vocabulary ships."""

    def embed_text(self, texts: Sequence[str]) -> np.ndarray:
        vocabulary = load_general_vocabulary()
        concepts = zip(vocabulary.names, vocabulary.embeddings, strict=True)
        vectors = {p.format(name.replace("-", " ")): v for name, v in concepts for p in PROMPTS}
        vectors |= load_pool(self.weights).texts
        return np.stack([vectors[text] for text in texts])


def draw_images(collection: str, is_skewed: bool, seed: int) -> np.ndarray:
    """Indices into the pool: of 25 classes of Places, and of every class of the others."""
    y_true, rng = load_pool(collection).y_true, np.random.default_rng([25, seed])
    classes = rng.permutation(y_true.max() + 1)[: 25 if collection == "Places" else None]
    sizes = SIZES[collection][is_skewed] * 0.1 ** np.linspace(0, is_skewed, len(classes))
    draws = zip(classes, np.round(sizes).astype(int), strict=True)
    return np.concatenate([rng.permutation(np.flatnonzero(y_true == c))[:n] for c, n in draws])


def fit_model(
    collection: str,
    names: Sequence[str] = (),
    unlabelled: Sequence[int] = (),
    labelled: Sequence[int] = (),
) -> Pipeline:
    classes, y_true, _, _, images = load_pool(collection)
    recipe = replace(load_recipe("siglip"), extractor=CachedConcepts(collection))
    labelled, unlabelled = list(labelled), images[list(unlabelled)]
    labels = classes[y_true[labelled]].tolist()
    return fit_pipeline(recipe, images[labelled], labels, 0, names=names, unlabelled=unlabelled)[0]


def predict_images(pipeline: Pipeline, collection: str, indices: np.ndarray) -> Prediction:
    return pipeline.predict_batch(Patches.from_means(load_pool(collection).embeddings[indices]))


def compute_matched_accuracy(y_true: np.ndarray, clusters: np.ndarray) -> float:
    table = contingency_matrix(y_true, clusters)
    return 100 * table[linear_sum_assignment(table, maximize=True)].sum() / len(y_true)


def measure_peers(x: np.ndarray, y_true: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """UMAP with HDBSCAN, EVōC and k-means. An outlier joins its neighbours' cluster."""
    import evoc
    import umap

    reduced = umap.UMAP(n_components=5, min_dist=0, metric="cosine", random_state=seed)
    accuracies = []
    for clusters in (
        HDBSCAN(min_cluster_size=5, copy=True).fit_predict(reduced.fit_transform(x)),
        evoc.EVoC(random_state=seed).fit_predict(x),
        KMeans(len(set(y_true)), n_init=10, random_state=seed).fit_predict(x),
    ):
        if (is_outlier := clusters < 0).any() and not is_outlier.all():
            neighbours = KNeighborsClassifier().fit(x[~is_outlier], clusters[~is_outlier])
            clusters[is_outlier] = neighbours.predict(x[is_outlier])
        accuracies.append(compute_matched_accuracy(y_true, clusters))
    return {"accuracies": np.array(accuracies)}


def measure_discovery(collection: str, is_skewed: bool, seed: int) -> list[float]:
    classes, y_true, embeddings, *_ = load_pool(collection)
    indices = draw_images(collection, is_skewed, seed)
    pipeline, y_true = fit_model(collection, unlabelled=indices), y_true[indices]
    clusters = np.argmax(predict_images(pipeline, collection, indices).log_cmn, 1)
    true_names = embed_names(CachedSiglip(collection), classes[np.unique(y_true)])
    names = embed_names(pipeline.extractor, np.take(pipeline.classes, np.unique(clusters)))
    is_nearest = (names @ true_names.T).argmax(1) == contingency_matrix(y_true, clusters).argmax(0)
    peers = load_cached_arrays(
        f"peers-{collection}-{is_skewed}-{seed}",
        lambda: measure_peers(embeddings[indices], y_true, seed),
    )
    count_ratio = 100 * len(pipeline.classes) / len(true_names)
    accuracy = compute_matched_accuracy(y_true, clusters)
    return [accuracy, *peers["accuracies"], count_ratio, 100 * is_nearest.mean()]


def measure_unfamiliar(collection: str, is_skewed: bool, seed: int) -> list[float]:
    classes, y_true, *_ = load_pool(collection)
    indices = draw_images(collection, is_skewed, seed)
    present = np.unique(y_true[indices])
    named = np.random.default_rng([35, seed]).permutation(present)
    named = np.sort(named[round(UNNAMED_FRACTION * len(named)) :])
    # Labels come from outside the collection while the pool has any, and then leave it.
    order = np.argsort(np.isin(np.arange(len(y_true)), indices), kind="stable")
    labelled = np.concatenate([order[y_true[order] == label][:SHOTS] for label in named])
    remainder, names = np.setdiff1d(indices, labelled), classes[named].tolist()
    rates = []
    for pipeline, rows in (
        (fit_model(collection, names, indices), indices),
        (fit_model(collection, (), remainder, labelled), remainder),
        (fit_model(collection, names), indices),
    ):
        is_marked = np.asarray(predict_images(pipeline, collection, rows).unfamiliar)
        is_named = np.isin(y_true[rows], named)
        rates += [is_marked[~is_named].mean(), is_marked[is_named].mean()]
    for names in classes[present].tolist(), COARSE_NAMES.get(collection):
        pipeline = names and fit_model(collection, names, indices)
        rates.append(
            np.mean(predict_images(pipeline, collection, indices).unfamiliar) if names else np.nan
        )
    return list(100 * np.array(rates))


def measure_rows() -> Iterator[tuple[str, ...]]:
    discovery_rows = (
        "Discovery: matched accuracy",
        "UMAP with HDBSCAN",
        "EVōC",
        "k-means, told the count",
        "Discovered classes, of the true count",
        "Names nearest to the majority class's",
    )
    unfamiliar_rows = [
        f"{source}: {images} marked"
        for source in ("Names and the collection", "8 labels and the collection", "Names alone")
        for images in ("unnamed", "named")
    ]
    unfamiliar_rows += ["Every class named: marked", "Coarse names: marked"]
    for measure, descriptions in (
        (measure_discovery, discovery_rows),
        (measure_unfamiliar, unfamiliar_rows),
    ):
        table = [[[measure(c, s, seed) for seed in SEEDS] for s in (False, True)] for c in SIZES]
        rows = np.mean(table, 2).transpose(2, 0, 1)
        for description, values in zip(descriptions, rows, strict=True):
            cells = (format_cells(cell, ".1f").replace("nan; nan", "") for cell in values)
            yield (description, *cells, f"{np.nanmean(values):.1f}")

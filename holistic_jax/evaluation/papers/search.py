"""QBCE Figs. 8 to 11 and HCM Fig. 13: retrieval by visual, semantic and contextual example."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float
from matplotlib.figure import Figure

from holistic_jax.data.labels import build_indicators
from holistic_jax.data.splits import rank_in_class
from holistic_jax.evaluation import ranking
from holistic_jax.evaluation.labelled_images import LabelledImages
from holistic_jax.evaluation.papers.classification import format_percent, measure_layers
from holistic_jax.evaluation.papers.split_context import SplitContext
from holistic_jax.evaluation.papers.study import (
    Measurements,
    Section,
    Study,
    TableSpecification,
    require_experiments,
)
from holistic_jax.features.cache import get_or_compute
from holistic_jax.pipeline.pipeline import Prediction
from holistic_jax.plots import plot_hits, plot_precision_recall, plot_sweep
from holistic_jax.retrieval.similarity import similarities
from holistic_jax.retrieval.visual import visual_similarities

UNSEEN_PER_CLASS = 100
QUERIES_PER_CLASS = 50

SHOWN_QUERIES = 3
SHOWN_HITS = 6
DIRICHLET_COUNTS = (1, 4, 12, 20)

Similarity = Float[np.ndarray, "queries database"]


class RetrievalProtocol:
    """The papers' retrieval protocol. Both parts are shuffled, so that ties favour no class."""

    def __init__(self, split: SplitContext, **settings: Any) -> None:
        self.split, self.model = split, split.fit_variant(**settings)
        rng = np.random.default_rng(0)
        self.training, test = (
            part.select_images(rng.permutation(len(part.images)))
            for part in (split.training, split.test)
        )
        rank = rank_in_class(build_indicators(test.labels, self.model.classes))
        order = np.argsort(rank, kind="stable")  # the queries are the first unseen images
        self.unseen, self.queries = (
            test.select_images(order[: np.sum(rank < n)])
            for n in (UNSEEN_PER_CLASS, QUERIES_PER_CLASS)
        )

    def compute_relevance(self, database: LabelledImages) -> Bool[np.ndarray, "queries database"]:
        """Return whether each database image has the label of each query."""
        return np.asarray(np.array(self.queries.labels) == np.array(database.labels).T)

    def predict(self, dataset: LabelledImages) -> Prediction:
        """Return the SMNs and CMNs of the images."""
        return self.split.describe(self.model, dataset.images)

    def score_examples(self, queries: Prediction, database: Prediction) -> dict[str, Similarity]:
        """Return the similarities of query by semantic and by contextual example."""
        measure = self.model.recipe.similarity
        return {
            "QBSE": similarities(queries.log_smn, database.log_smn, measure),
            "QBCE": similarities(queries.log_cmn, database.log_cmn, measure),
        }

    def score_visually(self) -> dict[str, Similarity]:
        """Return the similarities of query by visual example to the training images.

        They do not depend on the context settings, so they are cached per split.
        """
        queries, database = self.queries.images, self.training.images
        compute = partial(visual_similarities, self.model, queries, database)
        return {"QBVE": get_or_compute((self.split, "QBVE"), compute)}


def measure_retrieval(split: SplitContext, **settings: Any) -> Measurements:
    """Measure each system on two databases: the training images, and the other test images."""
    protocol = RetrievalProtocol(split, **settings)
    training, unseen = map(protocol.predict, (protocol.training, protocol.unseen))
    count = len(protocol.queries.images)
    queries = jax.tree.map(lambda rows: rows[:count], unseen)

    def compute_systems(database: Prediction, classes: np.ndarray) -> dict[str, Similarity]:
        return protocol.score_examples(queries, database) | {
            "Classify, then return": ranking.classify_then_return(queries.log_cmn, classes),
            "Chance": np.random.default_rng(0).random((count, len(classes))),
        }

    def drop_query_column(matrix: np.ndarray) -> np.ndarray:
        return matrix[~np.eye(count, matrix.shape[1], dtype=bool)].reshape(count, -1)

    true_classes = build_indicators(protocol.training.labels, protocol.model.classes).argmax(1)
    systems = protocol.score_visually() | compute_systems(training, true_classes)
    relevant = protocol.compute_relevance(protocol.training)
    unseen_relevant = drop_query_column(protocol.compute_relevance(protocol.unseen))
    return {
        "training": {name: _compute_metrics(scores, relevant) for name, scores in systems.items()},
        "unseen": {
            name: _compute_metrics(drop_query_column(scores), unseen_relevant)
            for name, scores in compute_systems(unseen, unseen.log_cmn.argmax(1)).items()
        },
        "relevant_fraction": float(relevant.mean()),
        "queries": count,
    }


def draw_hits(split: SplitContext) -> Figure:
    """Plot the top hits of QBVE, QBSE and QBCE for the first queries."""
    protocol = RetrievalProtocol(split)
    queries = protocol.queries.select_images(range(SHOWN_QUERIES))
    predictions = map(protocol.predict, (queries, protocol.training))
    systems = protocol.score_visually() | protocol.score_examples(*predictions)
    relevant, rows = protocol.compute_relevance(protocol.training), []
    for query, (image, labels) in enumerate(zip(*queries, strict=True)):
        for name, scores in systems.items():
            top_indices = np.argsort(-scores[query], kind="stable")[:SHOWN_HITS]
            hits = protocol.training.select_images(top_indices).images
            rows.append((image, hits, relevant[query, top_indices], f"{name}: {labels[0]}"))
    return plot_hits(*zip(*rows, strict=True))


def build_search_table(study: Study, table: TableSpecification) -> Section:
    """Build the table of every system under each listed recipe, on the first split."""
    data, published = table["data"], table["recipes"]
    define = partial(study.define_experiment, measure_retrieval, data)
    searches = {recipe: define(recipe) for recipe in published}
    hits = study.define_experiment(draw_hits, data, table["shown"])
    sweeps = {r: [define(r, dirichlets=n) for n in DIRICHLET_COUNTS] for r in table["swept"]}
    require_experiments(searches.values(), [hits], *sweeps.values())
    rows, series = [], {}
    figures: dict[str, Any] = {}
    for recipe, search in searches.items():
        result = search.result
        for system in result["training"]:
            published_map = published[recipe].get(system, "")
            rows.append([recipe, system, published_map, *_format_cells(result, system)])
        curves = {name: result["training"][name]["curve"] for name in ("QBVE", "QBSE", "QBCE")}
        plot = plot_precision_recall(curves, result["relevant_fraction"])
        figures[f"Precision and recall on the training images: {recipe}"] = plot
    for recipe, runs in sweeps.items():
        series[recipe] = DIRICHLET_COUNTS, [run.result["training"]["QBCE"]["map"] for run in runs]
        for size, run in zip(DIRICHLET_COUNTS, runs, strict=True):
            label = f"QBCE, {size} Dirichlet{'s' * (size > 1)}"
            rows.append([recipe, label, "", *_format_cells(run.result, "QBCE")])
    figures["MAP of QBCE by the number of Dirichlets"] = plot_sweep(series, "Dirichlets", "MAP")
    figures[f"Queries and their best hits: {table['shown']}"] = hits.path
    columns = "Recipe", "System", "Published", "Ours", "Ours, unseen database", "Queries"
    note = f"{table['note']} {table['search_note']}"
    return Section(table["title"], note, columns, rows, figures)


def build_interpretations_table(study: Study, table: TableSpecification) -> Section:
    """Build the table of QBSE, QBCE and accuracy under each row's settings, on the first split."""
    define = partial(study.define_experiment, data=table["data"], recipe="qbce-printed")
    measures = measure_retrieval, measure_layers
    runs = [[define(m, **row.get("settings", {})) for m in measures] for row in table["rows"]]
    require_experiments(*runs)
    rows = []
    for row, (search, classification) in zip(table["rows"], runs, strict=True):
        maps = (
            ", ".join(f"{search.result[database][name]['map']:.3f}" for name in ("QBSE", "QBCE"))
            for database in ("training", "unseen")
        )
        accuracy = format_percent(classification.result["context"][0])
        rows.append([row["label"], row.get("published", ""), *maps, accuracy])
    columns = "System", "Published", "Ours", "Ours, unseen database", "Accuracy"
    note = f"{table['note']} {table['interpretations_note']}"
    return Section(table["title"], note, columns, rows)


def _compute_metrics(similarity: Similarity, relevant: np.ndarray) -> Measurements:
    curve = np.round(ranking.precision_recall(similarity, relevant), 4).tolist()
    return {"map": ranking.mean_average_precision(similarity, relevant)[0], "curve": curve}


def _format_cells(result: Measurements, system: str) -> list[object]:
    by_database = (result[database].get(system) for database in ("training", "unseen"))
    maps = [f"{metrics['map']:.3f}" if metrics else "" for metrics in by_database]
    return [*maps, result["queries"]]

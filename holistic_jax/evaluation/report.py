"""Writes an evaluation as one HTML file with embedded figures and thumbnails."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from holistic_jax.evaluation.metrics import is_right
from holistic_jax.evaluation.ranking import mean_average_precision, precision_recall
from holistic_jax.evaluation.scoring import Evaluation
from holistic_jax.html import check_page_output, encode_data_url, encode_thumbnail_url, write_page
from holistic_jax.images.reading import get_source_name
from holistic_jax.plots import plot_calibration, plot_confusions, plot_precision_recall
from holistic_jax.retrieval.similarity import similarities
from holistic_jax.storage.inputs import FilePath

MAX_QUERIES = 200
SHOWN_ERRORS = 12
SHOWN_CONFUSIONS = 10
SHOWN_QUERIES = 6
SHOWN_HITS = 5
SHOWN_TAGS = 5


class ImageCard:
    """The thumbnail, labels and prediction of one scored image."""

    def __init__(self, evaluation: Evaluation, row: int) -> None:
        names, image = evaluation.classes, evaluation.images[row]
        probabilities = evaluation.context.probabilities[row]
        label_count = SHOWN_TAGS if evaluation.is_multilabel else 1
        self.thumbnail = encode_thumbnail_url(image)  # empty if the file is no longer readable
        self.name = get_source_name(image, evaluation.positions[row])
        self.labels = [names[index] for index in np.flatnonzero(evaluation.truth[row])]
        self.predicted = [names[i] for i in np.argsort(-probabilities, kind="stable")[:label_count]]
        self.probability = probabilities.max()


class RetrievalSummary:
    """Retrieval metrics, with a random subset of the test images as queries against the rest.

    A hit is relevant if it shares a label with the query.
    """

    def __init__(self, evaluation: Evaluation, layers_agree: bool) -> None:
        y_true, predictions = evaluation.truth, evaluation.predictions
        shuffled = np.random.default_rng(0).permutation(len(y_true))
        queries, database = np.split(shuffled, [min(MAX_QUERIES, math.ceil(len(y_true) / 4))])
        relevant = y_true[queries].astype(np.float32) @ y_true[database].T > 0
        scores = {
            name: similarities(logs[queries], logs[database], evaluation.pipeline.recipe.similarity)
            for name, logs in (
                ("context", predictions.log_cmn),
                ("appearance", predictions.log_smn),
            )
            if name == "context" or not layers_agree
        }
        has_match = relevant.any(1)
        self.query_count, self.database_size = relevant.shape
        self.excluded_count = np.sum(~has_match)
        self.chance = float(relevant[has_match].mean()) if has_match.any() else math.nan
        self.map = {name: mean_average_precision(s, relevant)[0] for name, s in scores.items()}
        curves = {name: precision_recall(s, relevant) for name, s in scores.items()}
        self.curves = has_match.any() and _encode_figure(plot_precision_recall(curves, self.chance))

        # The first query of each label set, with each of its hits and whether that is relevant.
        _, sample_rows = np.unique(y_true[queries], axis=0, return_index=True)
        self.samples = []
        for row in np.sort(sample_rows)[:SHOWN_QUERIES]:
            columns = np.argsort(-scores["context"][row], kind="stable")[:SHOWN_HITS].tolist()
            hits = [(ImageCard(evaluation, int(database[i])), relevant[row, i]) for i in columns]
            self.samples.append((ImageCard(evaluation, int(queries[row])), hits))


def write_report(evaluation: Evaluation, path: FilePath, title: str, notes: Sequence[str]) -> None:
    """Render `report.html` for `evaluation`."""
    check_page_output(path, "report")
    context, appearance, y_true = evaluation.context, evaluation.appearance, evaluation.truth
    confidence = context.probabilities.max(1)
    correct = is_right(context.probabilities, y_true)
    appearance_correct = is_right((appearance or context).probabilities, y_true)
    error_rows = np.flatnonzero(~correct)
    worst_rows = error_rows[np.argsort(-confidence[error_rows], kind="stable")[:SHOWN_ERRORS]]
    pairs = [pair for pair in evaluation.find_confused_pairs() if context.confusions[pair]]
    layers_agree = appearance is not None and np.array_equal(
        appearance.probabilities.argmax(1), context.probabilities.argmax(1)
    )
    variables = {
        "layers_agree": layers_agree,
        "layers": {"context": context} if layers_agree else evaluation.layers,
        "corrected_count": np.sum(correct & ~appearance_correct),
        "regressed_count": np.sum(~correct & appearance_correct),
        "pairs": pairs[:SHOWN_CONFUSIONS],
        "confusions": _encode_figure(plot_confusions(context.confusions, evaluation.classes)),
        "calibration": _encode_figure(plot_calibration(confidence, correct)),
        "error_count": len(error_rows),
        "errors": [ImageCard(evaluation, row) for row in worst_rows],
        "search": RetrievalSummary(evaluation, layers_agree) if len(y_true) > 1 else None,
    }
    write_page("report.html", path, title=title, notes=notes, evaluation=evaluation, **variables)


def _encode_figure(figure: Figure) -> str:
    """Return `figure` as a PNG data URL."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=130, metadata={"Software": None})
    return encode_data_url("png", png.getvalue())

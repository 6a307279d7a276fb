"""Evaluates a fitted model on labelled test images. Shapes: n images, C classes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
lazy from scipy.special import log_softmax

from holistic_jax.data.labels import Label, Labels, build_indicators
from holistic_jax.errors import HolisticError, format_truncated, report_input, warn
from holistic_jax.evaluation import metrics
from holistic_jax.evaluation.labelled_images import LabelledImages
from holistic_jax.evaluation.ranking import mean_average_precision
from holistic_jax.features.cache import cached_features
from holistic_jax.images.reading import ImageSource, get_source_name
from holistic_jax.pipeline.pipeline import Pipeline, Prediction
from holistic_jax.storage.inputs import FilePath
from holistic_jax.training.training_set import scan_images, stack_perceptual_hashes
lazy from holistic_jax.estimators.context_model import ContextModel
lazy from holistic_jax.evaluation import report

MAX_LISTED_LABELS = 5  # in a message


class LayerScores:
    """The class probabilities and metrics of one layer. An undefined metric is NaN.

    Parameters
    ----------
    log_scores : ndarray of shape (n_images, n_classes)
        Log probabilities. They are normalised over classes unless `log_thresholds` is given.
    y_true : bool ndarray of shape (n_images, n_classes)
        Label indicators.
    is_multilabel : bool
        Whether to compute the annotation metrics.
    log_thresholds : ndarray of shape (n_classes,), default=None
        The decision thresholds of a tag classifier, whose probabilities are independent.

    Attributes
    ----------
    probabilities : ndarray of shape (n_images, n_classes)
    accuracy, mean_class_accuracy, calibration_error : float
    class_accuracies : ndarray of shape (n_classes,)
    confusions : ndarray of shape (n_classes, n_classes)
        Counts by true class (rows) and predicted class (columns).
    annotation : AnnotationMetrics or None
        Precision, recall, F1 and N+ of the top five tags. None for single-label data.
    mean_average_precision : float
        Of each tag's ranking of the images. Multilabel data only.
    tags_f1 : float
        The mean over tags of the F1 of the thresholded predictions. Tag classifiers only.
    """

    def __init__(
        self,
        log_scores: metrics.Scores,
        y_true: metrics.Indicators,
        is_multilabel: bool,
        log_thresholds: Float[np.ndarray, " C"] | None = None,
    ) -> None:
        has_tags, logits = log_thresholds is not None, log_scores.astype(float)
        self.probabilities = np.exp(logits if has_tags else log_softmax(logits, -1))
        self.accuracy = metrics.accuracy(log_scores, y_true)
        self.mean_class_accuracy = metrics.mean_class_accuracy(log_scores, y_true)
        self.class_accuracies = metrics.class_accuracies(log_scores, y_true)
        self.confusions = metrics.confusions(log_scores, y_true)
        error = metrics.calibration_error(self.probabilities, y_true)
        self.calibration_error = np.nan if is_multilabel and not has_tags else error
        # Macro averages weight rare and frequent tags equally, so rank relative to the threshold.
        margins = log_scores if log_thresholds is None else log_scores - log_thresholds
        self.tags_f1 = metrics.mean_word_f1(margins >= 0, y_true) if has_tags else np.nan
        self.annotation, self.mean_average_precision = None, np.nan
        if is_multilabel:
            self.annotation = metrics.annotation_metrics(margins, y_true)
            self.mean_average_precision = mean_average_precision(log_scores.T, y_true.T)[0]

    def get_summary_metrics(self) -> dict[str, float]:
        """Return the scalar metrics by name."""
        names = "accuracy", "mean_class_accuracy", "calibration_error"
        summary = {name: getattr(self, name) for name in names}
        if self.annotation is not None:
            annotation_names = "precision", "recall", "f1", "n_plus"
            summary |= {name: getattr(self.annotation, name) for name in annotation_names}
            summary |= {name: getattr(self, name) for name in ("mean_average_precision", "tags_f1")}
        return summary

    def get_class_metrics(self) -> dict[str, Float[np.ndarray, " C"]]:
        """Return the per-class metrics by name."""
        if self.annotation is None:
            return {"class_accuracy": self.class_accuracies}
        return {name: getattr(self.annotation, name) for name in ("word_precision", "word_recall")}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation:
    """The result of `evaluate`: the scored images, and the metrics of each layer.

    Attributes
    ----------
    context : LayerScores
        The metrics of the model's predictions.
    appearance : LayerScores or None
        The metrics of the appearance layer alone.
    left_out : dict of str to int
        The number of excluded images for each reason.
    pipeline : Pipeline
        The evaluated model.
    images : list of length n_images
        The scored images.
    positions : list of int of length n_images
        Their indices in the input of `evaluate`.
    truth : bool ndarray of shape (n_images, n_classes)
        Their label indicators.
    predictions : Prediction
        The model's outputs, stacked over the scored images.
    has_captions : bool
        Whether any input image has several labels.
    seen_unlabelled : int
        The number of scored images that were in the unlabelled training data.
    """

    pipeline: Pipeline
    images: Sequence[ImageSource]
    positions: list[int]
    truth: metrics.Indicators
    predictions: Prediction
    has_captions: bool
    left_out: dict[str, int]
    seen_unlabelled: int

    @property
    def classes(self) -> list[Label]:
        """The model's classes, in column order."""
        return self.pipeline.classes

    @property
    def is_multilabel(self) -> bool:
        """Whether the model or the test data is multilabel."""
        return self.pipeline.layers.tag_classifier is not None or self.has_captions

    @cached_property
    def context(self) -> LayerScores:
        """The metrics of the context layer, or of the tag classifier if there is one."""
        log_scores, tagger = self.predictions.log_probabilities, self.pipeline.layers.tag_classifier
        log_thresholds = None if tagger is None else tagger.log_thresholds
        return LayerScores(log_scores, self.truth, self.is_multilabel, log_thresholds)

    @cached_property
    def appearance(self) -> LayerScores | None:
        """The metrics of the SMN. None if a reused appearance layer lacks a class's concept."""
        columns = {str(name): index for index, name in enumerate(self.pipeline.concepts)}
        if any(str(name) not in columns for name in self.classes):
            return None
        log_smn = self.predictions.log_smn[:, [columns[str(name)] for name in self.classes]]
        return LayerScores(log_smn, self.truth, self.is_multilabel)

    @property
    def layers(self) -> dict[str, LayerScores]:
        """The metrics by layer name, context first."""
        layers = {"context": self.context, "appearance": self.appearance}
        return {name: scores for name, scores in layers.items() if scores is not None}

    @property
    def classes_without_images(self) -> list[Label]:
        """The classes that have no scored image, and are excluded from means."""
        return [self.classes[index] for index in np.flatnonzero(~self.truth.any(0))]

    def find_confused_pairs(self) -> list[tuple[int, int]]:
        """Return the (true, predicted) class indices of either layer's errors.

        The pairs that the context layer confuses most often come first.
        """
        counts = sum(scores.confusions for scores in self.layers.values())
        pairs = [(row, column) for row, column in np.argwhere(counts).tolist() if row != column]
        return sorted(pairs, key=lambda pair: -self.context.confusions[pair])

    def save_report(
        self, path: FilePath, title: str = "Evaluation", notes: Sequence[str] = ()
    ) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing file is overwritten only if it is an earlier report.
        title : str, default="Evaluation"
            The heading of the page.
        notes : sequence of str, default=()
            Paragraphs to show under the heading.
        """
        report.write_report(self, path, title, notes)

    def __repr__(self) -> str:
        summary = self.context.get_summary_metrics()
        values = ", ".join(f"{name}={value:.4g}" for name, value in summary.items())
        return f"Evaluation({len(self.images)} images, {values})"


def evaluate(
    model: ContextModel | Pipeline, images: Iterable[ImageSource], labels: Labels
) -> Evaluation:
    """Evaluate a fitted model on labelled test images.

    An image is reported and excluded if it is unreadable, if the model was trained on it or on a
    near-duplicate, or if none of its labels is a class of the model. An image that was in the
    unlabelled training data is scored.

    Parameters
    ----------
    model : ContextModel
        A fitted model.
    images : iterable of path, bytes, file object, PIL image or ndarray
        Test images.
    labels : sequence of length n_images
        One label, or a list of labels, for each image.

    Returns
    -------
    Evaluation
        The metrics of the context layer and of the appearance layer.

    Raises
    ------
    HolisticError
        If every image is excluded.
    """
    pipeline = model if isinstance(model, Pipeline) else model.get_pipeline()
    dataset = LabelledImages.from_inputs(images, labels)
    y_true = build_indicators(dataset.labels, pipeline.classes)
    _report_unknown_labels(dataset.labels, y_true, pipeline.classes)
    with cached_features(all_patches=False):  # so that each image is decoded once
        pixel_hashes, left_out = _select_test_images(pipeline, dataset, y_true)
        indices = list(pixel_hashes)
        if missing := [pipeline.classes[i] for i in np.flatnonzero(~y_true[indices].any(0))]:
            listing = f"{len(missing)} ({_format_labels(missing)})"
            warn(f"classes with no test image, excluded from the means: {listing}")
        images = dataset.select_images(indices).images
        predictions = pipeline.predict_all(images, raise_on_unreadable=True)
    unlabelled = pipeline.training_metadata.unlabelled_hashes
    unlabelled_hashes = set() if unlabelled is None else set(unlabelled.tolist())
    return Evaluation(
        pipeline=pipeline,
        images=images,
        positions=indices,
        truth=y_true[indices],
        predictions=predictions,
        has_captions=any(len(names) > 1 for names in dataset.labels),
        left_out=left_out,
        seen_unlabelled=sum(value in unlabelled_hashes for value in pixel_hashes.values()),
    )


def _report_unknown_labels(
    labels: Sequence[Sequence[Label]], y_true: metrics.Indicators, classes: list[Label]
) -> None:
    """Report each label that is not in `classes`, and raise if no label is."""
    known = set(map(str, classes))
    unknown = Counter(str(name) for names in labels for name in names if str(name) not in known)
    if unknown and not y_true.any():
        raise HolisticError(
            f"none of these labels is a class of the model ({_format_labels(unknown)}); "
            f"its classes are {_format_labels(classes)}"
        )
    for name, count in sorted(unknown.items()):
        reason = f"unseen in training; on {count} test image{'s' * (count > 1)}"
        report_input(f"class '{name}'", reason)


def _select_test_images(
    pipeline: Pipeline, dataset: LabelledImages, y_true: metrics.Indicators
) -> tuple[dict[int, int], dict[str, int]]:
    """Return the pixel hash of each image to score by index, and the exclusion counts by reason."""
    training, scans = pipeline.training_metadata, scan_images(pipeline.extractor, dataset.images)
    training_hashes = set(training.pixel_hashes.tolist())
    is_near_duplicate = training.contains_near_duplicates(stack_perceptual_hashes(scans))
    pixel_hashes, left_out = {}, Counter[str]()
    for index, metadata in enumerate(scans):
        name = get_source_name(dataset.images[index], index)
        if metadata is None:
            left_out["unreadable"] += 1
        elif metadata.pixel_hash in training_hashes:
            left_out["used in training"] += 1
            report_input(name, "the model was trained on this image")
        elif is_near_duplicate[index]:
            left_out["like one used in training"] += 1
            report_input(name, "the model was trained on a near-duplicate of this image")
        elif not dataset.labels[index]:
            left_out["unlabelled"] += 1
            report_input(name, "it has no label")
        elif not y_true[index].any():
            left_out["of a class unseen in training"] += 1
        else:
            pixel_hashes[index] = metadata.pixel_hash
    if not pixel_hashes:
        reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
        raise HolisticError(f"no image is left to score ({reasons or 'images is empty'})")
    return pixel_hashes, dict(left_out)


def _format_labels(names: Iterable[Label]) -> str:
    return format_truncated((f"'{name}'" for name in names), MAX_LISTED_LABELS)

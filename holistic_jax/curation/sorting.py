"""Sort images into class directories, subject to a minimum expected precision."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from holistic_jax.appearance.pooling import SmnPooling
from holistic_jax.curation import output_directory
from holistic_jax.curation.file_names import SHEET_FILE_NAME
from holistic_jax.curation.output_directory import OutputDirectory, check_disk_space, is_filed
from holistic_jax.curation.selection import select_by_precision
from holistic_jax.curation.sheets import write_sorting_sheet
from holistic_jax.data.directories import find_images
from holistic_jax.data.sort_manifest import REVIEW_DIRECTORY, ManifestEntry
from holistic_jax.errors import HolisticError, report_input
from holistic_jax.features.patches import Patches, compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.html import check_page_output
from holistic_jax.images.reading import hash_source
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.pipeline.pipeline import Layers, Pipeline
from holistic_jax.pipeline.serialisation import compute_model_id, resolve_pipeline
from holistic_jax.progress import track_progress
from holistic_jax.storage.inputs import FilePath, get_file_size
lazy from holistic_jax.estimators.context_model import ContextModel


class Placement(NamedTuple):
    """The destination and prediction of one sorted image.

    Attributes
    ----------
    path : str
        The original if it was passed to this run, else the image's former path in `_review`.
    destination : str
        The path of the copy or link.
    status : {"filed", "doubtful", "unfamiliar"}
        A "filed" image is in its class directory, and the others are in `_review`.
    label : str
        The most probable class.
    probability : float
        The probability of `label`.
    """

    path: str
    destination: str
    status: str
    label: str
    probability: float


@dataclass(frozen=True, kw_only=True)
class SortResult:
    """The outcome of one call of `sort`.

    Attributes
    ----------
    placed : list of Placement
        The images that this run added, or moved from `_review` to a class directory.
    filed : int
        The number of `placed` that are in class directories.
    to_review : int
        The number of images in `_review`, including those of earlier runs.
    left_alone : int
        The number of input images that were already sorted.
    expected_precision : float
        The expected precision of all that this model has filed in the directory; NaN if nothing.
    labels : int
        The number of held-out predictions that calibrate `expected_precision`.
    sheet : str
        The path of the HTML contact sheet.
    """

    placed: list[Placement] = field(repr=False)
    filed: int
    to_review: int
    left_alone: int
    expected_precision: float
    labels: int
    sheet: str

    def __str__(self) -> str:
        text = f"{self.filed:,} filed, {self.to_review:,} to review"
        text += f", {self.left_alone:,} sorted before." if self.left_alone else "."
        if np.isnan(self.expected_precision):
            return text
        text += f" The expected precision of the filed images is {self.expected_precision:.0%},"
        if self.labels:
            return f"{text} by the model's probabilities and its {self.labels:,} held-out labels."
        return f"{text} by the model's probabilities alone: it has no held-out label to check them."


def sort(
    model: ContextModel | Pipeline | FilePath,
    paths: FilePath | Iterable[FilePath],
    folder: FilePath,
    precision: float = 0.95,
    *,
    link: bool = False,
) -> SortResult:
    """Copy images into `folder/<class>/`, and uncertain ones into `folder/_review/`.

    A later run adds new images, and files those of `_review` that now meet `precision`. It never
    reverts a change by the user. The originals are only read.

    Parameters
    ----------
    model : ContextModel or path
        A fitted model or its file.
    paths : path or iterable of path
        Image files and directories. Unreadable images are skipped and reported as `InputReport`.
    folder : path
        The output directory: a new one, or that of an earlier run.
    precision : float, default=0.95
        The minimum expected precision of the filed images, in [0, 1). The largest set of images
        that meets it is filed. Unfamiliar images are never filed.
    link : bool, default=False
        Create symbolic links instead of copies.

    Returns
    -------
    result : SortResult
    """
    if not (isinstance(precision, Real) and 0 <= float(precision) < 1):
        raise HolisticError(f"precision must be in [0, 1), such as 0.95, not {precision!r}")
    pipeline, root = resolve_pipeline(model), os.fspath(folder)
    model_id, sheet_path = compute_model_id(pipeline), os.path.join(root, SHEET_FILE_NAME)
    input_paths = _find_input_images(root, paths)
    with output_directory.open_output_directory(root) as output:
        check_page_output(sheet_path, "sorting sheet")
        recorded = output.manifest.entries  # updated in place by `output`
        new_entries, known_files = _partition_inputs(output, input_paths)
        check_disk_space(root, [entry.size for entry in new_entries.values()], link)
        directories = output.create_class_directories(map(str, pipeline.classes))
        pending = {entry.get_path(root): entry for entry in output.list_pending_review()}
        sources = {entry.content_hash: path for path, entry in (pending | new_entries).items()}
        sources.update(known_files)
        outdated = {path: entry for path, entry in pending.items() if entry.model_id != model_id}
        predictions = _classify_entries(pipeline, model_id, new_entries | outdated)
        entries = recorded | {entry.content_hash: entry for entry in predictions}
        if not (entries or known_files):
            raise HolisticError(f"no usable image was found outside {root}")

        # Select among all this model's predictions here, so that two partial runs equal a full one.
        candidates = [entry for entry in entries.values() if entry.model_id == model_id]
        probabilities = np.array([entry.probability for entry in candidates], float)
        is_unfamiliar = np.array([entry.unfamiliar for entry in candidates], bool)
        held_out = pipeline.training_metadata.held_out_predictions
        selection = select_by_precision(probabilities, is_unfamiliar, held_out, precision)
        for entry in compress(candidates, selection.is_selected):
            entries[entry.content_hash] = replace(entry, directory=directories[entry.label])

        changed = [new for old in pending.values() if (new := entries[old.content_hash]) != old]
        reassigned = list(output.reassign_entries(changed))
        additions = [
            output.assign_name(entries[entry.content_hash], path)
            for path, entry in new_entries.items()
            if entry.content_hash in entries
        ]
        written = [*output.add_entries(additions, sources, link), *reassigned]

        present = [entry for entry in recorded.values() if os.path.exists(entry.get_path(root))]
        filed_mask = [is_filed(recorded.get(entry.content_hash, entry)) for entry in candidates]
        correctness = selection.correctness[filed_mask]
        result = SortResult(
            placed=[_to_placement(entry, sources[entry.content_hash], root) for entry in written],
            filed=sum(map(is_filed, written)),
            to_review=sum(not is_filed(entry) for entry in present),
            left_alone=len(known_files),
            expected_precision=float(correctness.mean()) if len(correctness) else np.nan,
            labels=len(held_out.targets) if held_out else 0,
            sheet=sheet_path,
        )
        write_sorting_sheet(sheet_path, root, present, str(result))
    return result


def _to_placement(entry: ManifestEntry, path: str, root: str) -> Placement:
    return Placement(path, entry.get_path(root), entry.status, entry.label, entry.probability)


def _find_input_images(root: str, paths: FilePath | Iterable[FilePath]) -> list[str]:
    """List the images outside `root`. Its review directory may be in `paths`, but is not listed."""
    if not root or "\0" in root or (os.path.lexists(root) and not os.path.isdir(root)):
        raise HolisticError(f"the output {root!r} is not a directory; pass a new or a sorted one")
    real_root, external_paths, internal_paths = Path(os.path.realpath(root)), [], []
    for path in [paths] if isinstance(paths, str | os.PathLike | bytes) else paths:
        if not isinstance(path, str | os.PathLike):
            raise HolisticError(f"only files can be sorted; paths has a {type(path).__name__}")
        real_path = Path(os.path.realpath(path))
        if not real_path.is_relative_to(real_root):
            external_paths.append(path)
        elif not real_path.is_relative_to(real_root / REVIEW_DIRECTORY):
            internal_paths.append(os.fspath(path))
    if internal_paths and not external_paths:
        raise HolisticError(f"{internal_paths[0]} is in the output {root}; use another directory")
    for path in internal_paths:  # as when the glob `inbox/*` matches the output
        report_input(path, f"it is in the output {root}, which is not sorted again")
    image_paths = list(find_images(external_paths, excluded_directories=[root]))
    if not image_paths and not os.path.isdir(real_root / REVIEW_DIRECTORY):
        raise HolisticError("no usable image was found")
    return image_paths


def _partition_inputs(
    output: OutputDirectory, paths: list[str]
) -> tuple[dict[str, ManifestEntry], list[tuple[str, str]]]:
    """Return {path: blank entry} for new contents, and (content hash, path) for sorted files."""

    def hash_file(path: str) -> tuple[str, str, int] | None:
        try:
            return path, hash_source(path).hex(), get_file_size(path)
        except HolisticError as error:
            report_input(path, str(error))
            return None

    rows = track_progress(map_in_threads(hash_file, paths), "Reading images", len(paths))
    files = list(filter(None, rows))
    # Files that the user added to the output count as sorted too.
    sizes = {size for _, digest, size in files if digest not in output.manifest.entries}
    known_hashes = {*output.manifest.entries, *output.count_contents(sizes)}
    new_entries: dict[str, ManifestEntry] = {}
    first_paths: dict[str, str] = {}
    for path, digest, size in files:
        if digest in first_paths:
            report_input(path, f"the same image as {first_paths[digest]}, which is sorted once")
        elif digest not in known_hashes:
            first_paths[digest] = path
            new_entries[path] = ManifestEntry(digest, size, REVIEW_DIRECTORY, b"", "", "", 0, False)
    return new_entries, [(digest, path) for path, digest, _ in files if digest in known_hashes]


def _classify_entries(
    pipeline: Pipeline, model_id: str, entries: dict[str, ManifestEntry]
) -> Iterator[ManifestEntry]:
    """Yield the entry of each usable image, with the prediction of `pipeline`."""
    layers, pooling = pipeline.layers, pipeline.recipe.pooling
    classify_batch = compile_batched(_classify_image, layers, pipeline.supervised_layers, pooling)
    rows = map_patches(classify_batch, pipeline.extractor, list(entries), "Classifying")
    for entry, (_, row) in zip(entries.values(), rows, strict=True):
        if row is not None:
            class_index, log_probability, is_unfamiliar = row
            yield replace(
                entry,
                model_id=model_id,
                label=str(pipeline.classes[class_index]),
                probability=float(np.exp(log_probability, dtype=float)),
                unfamiliar=bool(is_unfamiliar),
            )


def _classify_image(
    layers: Layers, supervised_layers: Layers | None, pooling: SmnPooling, patches: Patches
) -> tuple[Any, ...]:
    """Return the top class, its log probability under `supervised_layers`, and `unfamiliar`."""
    prediction = supervised = layers.predict_image(pooling, patches)
    if supervised_layers is not None:
        supervised = supervised_layers.predict_image(pooling, patches)
    top = prediction.log_probabilities.argmax()
    return top, supervised.log_probabilities[top], prediction.unfamiliar | supervised.unfamiliar

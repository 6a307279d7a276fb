"""Labelled images, and their random train/test splits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from holistic_jax.data.labels import Label, Labels, normalise_labels
from holistic_jax.data.sources import to_image_list
from holistic_jax.data.splits import split_per_class
from holistic_jax.errors import HolisticError
from holistic_jax.images.reading import ImageSource
from holistic_jax.recipes import load_recipe
from holistic_jax.training.training_set import (
    ImageMetadata,
    group_labelled_duplicates,
    iter_usable_images,
    scan_images,
)

Split = tuple[np.ndarray, np.ndarray]  # training indices and test indices


class LabelledImages(NamedTuple):
    """Images, and the list of labels of each."""

    images: Sequence[ImageSource]
    labels: Sequence[Sequence[Label]]

    @classmethod
    def from_inputs(cls, images: Iterable[ImageSource], labels: Labels) -> LabelledImages:
        """Validate and normalise a caller's images and labels."""
        return cls(sources := to_image_list(images), normalise_labels(labels, len(sources)))

    def select_images(self, indices: Sequence[int] | np.ndarray) -> LabelledImages:
        """Return the images and labels at `indices`."""
        return LabelledImages([self.images[i] for i in indices], [self.labels[i] for i in indices])

    @property
    def flat_labels(self) -> list[Label]:
        """The labels of all images, concatenated."""
        return [name for names in self.labels for name in names]

    @property
    def sklearn_labels(self) -> Sequence[Label | Sequence[Label]]:
        """One label per image, or the label lists if any image has several."""
        return self.flat_labels if all(len(names) <= 1 for names in self.labels) else self.labels

    def split_indices(
        self, per_class: int | None, seed: int, groups: np.ndarray | None = None
    ) -> Split:
        """Split at random, with `per_class` training images per class and no group divided."""
        if len(set(self.flat_labels)) < 2:
            raise HolisticError("at least two classes with usable images are required")
        training, test = split_per_class(self.sklearn_labels, per_class, seed, groups)
        if not len(test):
            raise HolisticError("the test split is empty; a class requires two distinct images")
        return training, test


def build_usable_splits(
    dataset: LabelledImages, per_class: int | None, seeds: Sequence[int]
) -> tuple[LabelledImages, list[ImageMetadata], list[Split]]:
    """Return the readable, labelled, distinct images, their metadata, and one split per seed.

    Near-duplicates stay on the same side of each split.
    """
    dataset.split_indices(per_class, seeds[0])  # raises for a small class before any image is read
    all_scans = scan_images(load_recipe("fast").extractor, dataset.images)
    rows = list(iter_usable_images(dataset.images, dataset.labels, all_scans))
    images = [dataset.images[index] for index, _, _ in rows]
    usable = LabelledImages(images, [names for _, names, _ in rows])
    scans = [metadata for _, _, metadata in rows]
    groups = group_labelled_duplicates(scans, usable.labels).groups
    return usable, scans, [usable.split_indices(per_class, seed, groups) for seed in seeds]

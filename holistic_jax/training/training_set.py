"""The training set: scanning, deduplication and ordering of images, and patch sampling."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from holistic_jax.data.class_names import validate_names
from holistic_jax.data.duplicates import merge_duplicates
from holistic_jax.data.labels import Label, Labels, build_indicators, normalise_labels
from holistic_jax.data.near_duplicates import (
    PERCEPTUAL_HASH_SHAPE,
    DuplicateGroups,
    PerceptualHashes,
    compute_perceptual_hash,
    find_duplicate_groups,
    group_near_duplicates,
)
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError, format_truncated, report_input, warn
from holistic_jax.features.cache import cached_features
from holistic_jax.features.patches import FeatureExtractor, Patches
from holistic_jax.features.pixel_statistics import compute_pixel_statistics, sample_thumbnail
from holistic_jax.features.stream import (
    DecodedImage,
    ImageUnavailableError,
    get_batch_size,
    map_images,
    map_patches,
)
from holistic_jax.images.reading import ImageSource, get_source_name, hash_source

MAX_CLASSES = 2000
MAX_IMAGES = 200_000
# Training images kept of a duplicate group: holding it out takes memory quadratic in its size.
MAX_GROUP_SIZE = 256
MIN_COLOUR_FRACTION = 0.05  # of the images; with fewer in colour, the extractor drops colour

PatchSample = Float[np.ndarray, "N D+2"]  # each row is a patch's descriptor and position


class ImageMetadata(NamedTuple):
    """The result of scanning one readable image. It is also the training set's sort key."""

    pixel_hash: int  # of the pixels at the working size
    has_colour: bool
    perceptual_hash: bytes


@dataclass(frozen=True)
class TrainingSet:
    """Readable, unique images, sorted by content so that file names and order affect no fit."""

    extractor: FeatureExtractor  # as adapted by `adapt_extractor`
    images: list[ImageSource]
    pixel_hashes: UInt64[np.ndarray, " images"]
    classes: list[Label]
    targets: Bool[np.ndarray, "images classes"]
    is_grey: Bool[np.ndarray, " images"]
    # The index of the first image in each image's duplicate group. Groups are held out whole.
    groups: Int[np.ndarray, " images"]
    perceptual_hashes: PerceptualHashes

    @classmethod
    def from_scan(
        cls,
        extractor: FeatureExtractor,
        images: Sequence[ImageSource],
        metadata: Sequence[ImageMetadata | None],
    ) -> TrainingSet:
        """Sort the readable, unique images into a set with no classes and no duplicate groups."""
        sources = dict(zip(metadata, images, strict=True))
        entries = sorted(filter(None, sources))
        return cls(
            extractor=adapt_extractor(extractor, entries),
            images=[sources[entry] for entry in entries],
            pixel_hashes=np.array([entry.pixel_hash for entry in entries], np.uint64),
            classes=[],
            targets=np.zeros((len(entries), 0), bool),
            is_grey=np.array([not entry.has_colour for entry in entries], bool),
            groups=np.arange(len(entries)),
            perceptual_hashes=stack_perceptual_hashes(entries),
        )

    @property
    def representative_indices(self) -> Int[np.ndarray, " groups"]:
        """The first image of each duplicate group. Context is fitted and validated on these."""
        return np.unique(self.groups)

    @property
    def representative_targets(self) -> Bool[np.ndarray, "groups classes"]:
        """The `targets` at `representative_indices`."""
        return np.asarray(self.targets[self.representative_indices])

    @property
    def has_zero_shot_classes(self) -> bool:
        """Whether any class has no labelled image."""
        return not self.targets.any(0).all()

    @property
    def labels(self) -> list[list[Label]]:
        """The labels of each image."""
        return [list(compress(self.classes, row)) for row in self.targets]

    def select_images(self, indices: np.ndarray) -> TrainingSet:
        """Return the subset at `indices`, with `groups` renumbered."""
        _, first, inverse = np.unique(self.groups[indices], return_index=True, return_inverse=True)
        return replace(
            self,
            images=[self.images[index] for index in indices],
            pixel_hashes=self.pixel_hashes[indices],
            targets=self.targets[indices],
            is_grey=self.is_grey[indices],
            groups=first[inverse],
        )

    def map_patches(
        self, function: Any, label: str, indices: np.ndarray | None = None, **options: Any
    ) -> Iterator[Any]:
        """Yield the batched `function`'s result for each image, or for those at `indices`."""
        images = self.images if indices is None else [self.images[index] for index in indices]
        rows = map_patches(
            function, self.extractor, images, label, raise_on_unreadable=True, **options
        )
        return (row for _, row in rows)

    def sample_patches(
        self, count: int, seed: int, indices: np.ndarray | None = None
    ) -> list[PatchSample]:
        """Sample up to `count` patches from each image, or from those at `indices`."""
        sample = partial(sample_image_patches, count, seed)
        return list(self.map_patches(lambda batch: batch, "Sampling", indices, postprocess=sample))


def scan_images(
    extractor: FeatureExtractor, images: Sequence[ImageSource]
) -> list[ImageMetadata | None]:
    """Decode and hash every image. An unreadable image is reported, and gives None."""

    def scan_batch(batch: dict[int, DecodedImage]) -> list[ImageMetadata]:
        arrays = [image.pixels for image in batch.values() if image.pixels is not None]
        sources = [item.source_pixels for item in batch.values() if item.source_pixels is not None]
        thumbnails = [sample_thumbnail(pixels) for pixels in arrays]
        padding = thumbnails[:1] * (get_batch_size(extractor, images) - len(arrays))
        grey_flags = compute_pixel_statistics(np.stack(thumbnails + padding)).is_grey.tolist()
        return [
            ImageMetadata(
                int.from_bytes(hash_source(source)[:8]),
                not is_grey,
                compute_perceptual_hash(pixels).tobytes(),
            )
            for source, pixels, is_grey in zip(sources, arrays, grey_flags, strict=False)
        ]

    return [entry for _, entry in map_images(scan_batch, extractor, images, "Reading images")]


def stack_perceptual_hashes(metadata: Sequence[ImageMetadata | None]) -> PerceptualHashes:
    """Stack the hashes. An unreadable image gets zeros, which match no image."""
    zeros = np.zeros(PERCEPTUAL_HASH_SHAPE, np.uint8).tobytes()
    buffer = b"".join(entry.perceptual_hash if entry else zeros for entry in metadata)
    return np.frombuffer(buffer, np.uint8).reshape(-1, *PERCEPTUAL_HASH_SHAPE)


def group_labelled_duplicates(
    metadata: Sequence[ImageMetadata | None], labels: Sequence[Sequence[Label]]
) -> DuplicateGroups:
    """Find the duplicate groups among scanned, labelled images."""
    return find_duplicate_groups(stack_perceptual_hashes(metadata), list(map(frozenset, labels)))


def iter_usable_images(
    images: Sequence[ImageSource],
    labels: Sequence[Sequence[Label]],
    metadata: Sequence[ImageMetadata | None],
) -> Iterator[tuple[int, list[Label], ImageMetadata]]:
    """Yield the index, labels and metadata of each readable, labelled image, merging duplicates."""
    # An unusable image is keyed by its index, so that it duplicates no other.
    keys = [entry if entry and labels[index] else index for index, entry in enumerate(metadata)]
    for index, names in zip(*merge_duplicates(images, labels, keys), strict=True):
        if (entry := metadata[index]) and names:
            yield index, names, entry
        elif entry:
            report_input(get_source_name(images[index], index), "it has no label")


def build_training_set(
    extractor: FeatureExtractor,
    images: Iterable[ImageSource],
    labels: Labels,
    names: Sequence[str] = (),
) -> TrainingSet:
    """Scan the images, and skip and report the unusable ones. `names` are zero-shot classes."""
    sources = to_image_list(images)
    label_lists = normalise_labels(labels, len(sources))
    requested: set[Label] = set(chain.from_iterable(label_lists))
    names = validate_names(names, requested)
    if len(requested := requested.union(names)) == 1 and names:
        raise HolisticError(
            f"{names[0]!r:.80} is the only name; give a separate name for each class, at least two"
        )
    _check_counts(requested, len(sources))
    extractor.load_weights()
    rows = iter_usable_images(sources, label_lists, scan_images(extractor, sources))
    usable = {entry: (sources[index], image_labels) for index, image_labels, entry in rows}
    metadata = sorted(usable)  # the order that `from_scan` gives
    label_lists = [usable[entry][1] for entry in metadata]
    classes = sorted(set[Label](names).union(*label_lists))
    for name in sorted(requested.difference(classes)):
        report_input(f"class '{name}'", "none of its images is left")
    _check_counts(set(classes), len(metadata))
    groups, perceptual_hashes = group_labelled_duplicates(metadata, label_lists)
    if len(np.unique(groups)) == 1 and not names:
        raise HolisticError("at least two different images are needed; all are near-duplicates")
    training = replace(
        TrainingSet.from_scan(extractor, [usable[entry][0] for entry in metadata], metadata),
        classes=classes,
        targets=build_indicators(label_lists, classes),
        groups=groups,
        perceptual_hashes=perceptual_hashes,
    )
    sizes = zip(classes, training.representative_targets.sum(0), strict=True)
    if small_classes := [f"'{name}' ({size})" for name, size in sizes if 0 < size < 5]:
        warn(f"too few images to learn a class well: {format_truncated(small_classes)}")
    return _limit_group_sizes(training)


def _limit_group_sizes(training: TrainingSet) -> TrainingSet:
    """Keep `MAX_GROUP_SIZE` images of each duplicate group, and the perceptual hashes of all.

    The images are sorted by pixel hash, so the first ones of a group are a random sample of it.
    """
    order = np.argsort(training.groups, kind="stable")
    groups = training.groups[order]
    is_retained = np.arange(len(groups)) - np.searchsorted(groups, groups) < MAX_GROUP_SIZE
    if not is_retained.all():
        largest = np.bincount(groups).argmax()
        warn(
            f"{np.sum(~is_retained):,} images are not trained on: at most {MAX_GROUP_SIZE} of a "
            "group of near-duplicates are used, and the largest group has "
            f"{np.sum(groups == largest):,}, of class '{training.labels[largest][0]}'"
        )
    return training.select_images(np.sort(order[is_retained]))


def build_unlabelled_set(training: TrainingSet, images: Sequence[ImageSource]) -> TrainingSet:
    """Scan unlabelled images, excluding duplicates and near-duplicates of those in `training`."""
    if not images:
        return training.select_images(np.arange(0))
    extractor, n_labelled = training.extractor, len(training.perceptual_hashes)
    scanned = TrainingSet.from_scan(extractor, images, scan_images(extractor, images))
    if not scanned.images:
        raise HolisticError("no usable image was found among the unlabelled ones")
    hashes = np.concatenate([training.perceptual_hashes, scanned.perceptual_hashes])
    labelled_groups, groups = np.split(group_near_duplicates(hashes), [n_labelled])
    is_labelled = np.isin(scanned.pixel_hashes, training.pixel_hashes)
    is_labelled |= np.isin(groups, labelled_groups)
    if is_labelled.all():
        warn("the unlabelled images are ignored: all are duplicates of labelled images")
    classes, targets = training.classes, np.zeros((len(groups), len(training.classes)), bool)
    scanned = replace(scanned, extractor=extractor, classes=classes, targets=targets, groups=groups)
    return scanned.select_images(np.flatnonzero(~is_labelled))


def adapt_extractor(
    extractor: FeatureExtractor, metadata: Sequence[ImageMetadata]
) -> FeatureExtractor:
    """Drop the colour features if fewer than `MIN_COLOUR_FRACTION` of the images have colour."""
    has_colour = sum(entry.has_colour for entry in metadata) >= MIN_COLOUR_FRACTION * len(metadata)
    return extractor if has_colour else extractor.drop_colour()


def fit_with_retry[Result](
    fit: Callable[[TrainingSet], Result],
    extractor: FeatureExtractor,
    images: Iterable[ImageSource],
    labels: Labels,
    keep_extractor: bool = False,
    names: Sequence[str] = (),
    is_empty: bool = False,
) -> Result:
    """Call `fit` on the training set, and restart without any image that becomes unreadable.

    `keep_extractor` disables `adapt_extractor`, as a reused appearance layer requires. With
    `is_empty`, the training set has no classes and no images.
    """
    with cached_features(all_patches=False):
        while True:
            if is_empty:
                training = TrainingSet.from_scan(extractor, [], [])
            else:
                training = build_training_set(extractor, images, labels, names)
            try:
                return fit(replace(training, extractor=extractor) if keep_extractor else training)
            except ImageUnavailableError as error:
                reason = f"{error.problem}, though it was readable when the fit began"
                report_input(error.name, reason)
                is_retained = [image is not error.source for image in training.images]
                images = list(compress(training.images, is_retained))
                labels = list(compress(training.labels, is_retained))


def sample_image_patches(count: int, seed: int, image_index: int, patches: Patches) -> PatchSample:
    """Sample up to `count` patches of one image, without replacement."""
    rng, n_valid = np.random.default_rng([seed, image_index]), int(patches.valid.sum())
    indices = rng.choice(n_valid, min(count, n_valid), replace=False)
    return np.concatenate([patches.descriptors[indices], patches.positions[indices]], 1)


def _check_counts(classes: set[Label], n_images: int) -> None:
    if len(classes) < 2:
        subject = f"only the class {min(classes)!r} has" if classes else "no class has"
        raise HolisticError(f"{subject} a usable image; at least two classes are needed")
    if len(classes) > MAX_CLASSES:
        raise HolisticError(f"{len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    if n_images > MAX_IMAGES:
        raise HolisticError(f"{n_images:,} training images; the limit is {MAX_IMAGES:,}")

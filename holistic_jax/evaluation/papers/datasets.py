"""The papers' data sets, derived from the 15 scene categories and from Corel5k."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from holistic_jax.data.dataset import has_split, load_dataset
from holistic_jax.data.labels import Label
from holistic_jax.errors import HolisticError, collect_reports
from holistic_jax.evaluation.labelled_images import LabelledImages
from holistic_jax.images.reading import hash_source
from holistic_jax.storage.inputs import FilePath

N8 = "Coast", "Forest", "Highway", "InsideCity", "Mountain", "OpenCountry", "Street", "TallBuilding"
N13 = (*N8, "Bedroom", "Kitchen", "LivingRoom", "Office", "Suburb")
N15 = (*N13, "Industrial", "Store")
PONCE_PREFIXES = ("mit", "cal", "par")  # as in MITcoast, CALsuburb and PARoffice
RETRIEVAL_CD_COUNT = 15
COREL_TRAINING_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images, and the protocol that splits them."""

    labelled_images: LabelledImages
    train_per_class: int = 0  # if 0, `COREL_TRAINING_FRACTION` of all images are sampled
    in_training: tuple[bool, ...] = ()  # a predefined split, which replaces random splits
    jpeg_quality: int | None = None  # if set, every image is re-encoded at this quality

    def split_indices(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the training indices and the test indices."""
        if self.in_training:
            in_training = np.array(self.in_training)
            return np.flatnonzero(in_training), np.flatnonzero(~in_training)
        if self.train_per_class:
            return self.labelled_images.split_indices(self.train_per_class, seed)
        order = np.random.default_rng(seed).permutation(len(self.labelled_images.images))
        training, test = np.split(order, [int(COREL_TRAINING_FRACTION * len(order))])
        return np.sort(training), np.sort(test)

    def select_images(self, indices: list[int]) -> Dataset:
        """Return the subset at `indices`."""
        in_training = tuple(self.in_training[i] for i in indices) if self.in_training else ()
        subset = self.labelled_images.select_images(indices)
        return replace(self, labelled_images=subset, in_training=in_training)

    def select_classes(self, classes: Collection[Label]) -> Dataset:
        """Return the images of `classes`, with their other labels removed."""
        images, all_labels = self.labelled_images
        labels = [[name for name in names if name in classes] for names in all_labels]
        relabelled = replace(self, labelled_images=LabelledImages(images, labels))
        return relabelled.select_images([i for i, names in enumerate(labels) if names])

    @cached_property
    def checksum(self) -> str:
        """A hash of the image contents, labels and split protocol, independent of file paths."""
        contents = [hash_source(image).hex() for image in self.labelled_images.images]
        identity = contents, self.labelled_images.labels, self.train_per_class, self.in_training
        return hashlib.sha256(repr((identity, self.jpeg_quality)).encode()).hexdigest()


def load_scene_datasets(directory: FilePath, train_per_class: int) -> dict[str, Dataset]:
    """Load N15, its subsets N13 and N8, and N15 re-encoded at JPEG quality 75."""
    images, labels = LabelledImages.from_inputs(*load_dataset(directory))
    scenes = [_match_scene_name(directory, names) for names in labels]
    if missing := sorted(set(N15) - set(scenes)):
        raise HolisticError(f"{directory} lacks scene categories: {', '.join(missing)}")
    n15 = Dataset(LabelledImages(images, [[scene] for scene in scenes]), train_per_class)
    n15.split_indices(0)  # raises for a class that is too small
    n13, n8 = n15.select_classes(N13), n15.select_classes(N8)
    return {"N15": n15, "N13": n13, "N8": n8, "N15-Q75": replace(n15, jpeg_quality=75)}


def load_corel_datasets(label_file: FilePath, per_tag: int) -> dict[str, Dataset]:
    """Load C50, whose classes are the CDs, its subset C15, and C43.

    C43 samples `per_tag` images of each tag that has more.
    """
    c50 = _load_predefined_split(label_file, "cd")
    with collect_reports():  # the same rows were reported above
        tagged = _load_predefined_split(label_file, None)
    rng = np.random.default_rng(0)
    cd_sizes = Counter(c50.labelled_images.flat_labels)
    shuffled_cds = rng.permutation(np.array(sorted(cd_sizes))).tolist()
    c15 = c50.select_classes(shuffled_cds[:RETRIEVAL_CD_COUNT])

    counts = Counter(tagged.labelled_images.flat_labels)
    frequent = sorted(name for name, count in counts.items() if count > per_tag)
    if len(frequent) < 2:
        raise HolisticError(f"{label_file} has fewer than two tags with over {per_tag} images")
    sampled_indices: set[int] = set()
    for tag in frequent:
        members = [i for i, names in enumerate(tagged.labelled_images.labels) if tag in names]
        sampled_indices.update(rng.choice(members, per_tag, replace=False).tolist())
    c43 = tagged.select_images(sorted(sampled_indices)).select_classes(frequent)
    c50_random = Dataset(c50.labelled_images, int(COREL_TRAINING_FRACTION * max(cd_sizes.values())))
    c43_random = Dataset(c43.labelled_images)
    return {"C50": c50, "C43": c43, "C15": c15, "C50-random": c50_random, "C43-random": c43_random}


def _match_scene_name(directory: FilePath, names: Sequence[Label]) -> str:
    """Return the N15 class that `names` spells, ignoring case, punctuation and prefix."""
    normalised = "".join(filter(str.isalpha, "".join(map(str, names)).lower()))
    for scene in N15:
        if normalised in (prefix + scene.lower() for prefix in ("", *PONCE_PREFIXES)):
            return scene
    raise HolisticError(f"{directory} has the class {names[0]!r}; expected {', '.join(N15)}")


def _load_predefined_split(label_file: FilePath, column: str | None) -> Dataset:
    """Load a label file with its split column, reading the labels from `column`."""
    training, training_labels = load_dataset(label_file, "train", label_column=column)
    if not has_split(label_file, label_column=column):
        raise HolisticError(f"{label_file} requires the columns path, split, cd and labels")
    test, test_labels = load_dataset(label_file, "test", label_column=column)
    dataset = LabelledImages.from_inputs(training + test, [*training_labels, *test_labels])
    return Dataset(dataset, in_training=(True,) * len(training) + (False,) * len(test))

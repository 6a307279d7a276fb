"""Visual words: a k-means vocabulary, and word counts in each grid cell of an image."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int
from sklearn.utils.validation import check_is_fitted

from holistic_jax.baselines.base import (
    SAMPLE_PATCHES,
    Encoder,
    PatchBaseline,
    PatchReader,
    get_retained_dimensions,
    sample_unlabelled_patches,
)
from holistic_jax.data.sources import to_image_list
from holistic_jax.errors import HolisticError, check_count, resolve_seed, warn
from holistic_jax.estimators.base import Images, ImageTransformer
from holistic_jax.features.cache import cached_features, get_or_compute
from holistic_jax.features.patches import DescriptorGroup, Patches, compile_batched
from holistic_jax.features.stream import map_patches
from holistic_jax.features.whitening import Whitening, fit_whitening
from holistic_jax.images.reading import ImageSource
from holistic_jax.inference.arrays import pad_rows
from holistic_jax.inference.kmeans import assign_clusters, fit_kmeans
from holistic_jax.pytrees import StaticInt
from holistic_jax.recipes import Recipe
from holistic_jax.training.training_set import MAX_IMAGES, PatchSample, TrainingSet, scan_images


@dataclass(frozen=True)
class VocabularyParameters:
    """Tuned constants of the vocabulary.

    The last two were cross-validated on the training images of one N15 split, with SIFT on a grid.
    `lloyd_iterations` is a conventional value.
    """

    lloyd_iterations: int = 20  # the iteration limit of k-means
    # The limit on whitened shape dimensions. Whitening amplifies noise in the weak ones.
    shape_dimensions: int = 24
    contrast_weight: float = 2.0  # multiplies the whitened contrast dimensions


VOCABULARY = VocabularyParameters()


def count_words(
    whitening: Whitening, words: Float[Array, "V d"], cells: int, patches: Patches
) -> Float[Array, " cells*cells*V"]:
    """Count one image's words in each cell of a `cells` × `cells` grid, in row-major order."""
    word = assign_clusters(words, whitening(patches))
    row, column = jnp.minimum(patches.positions * cells, cells - 1).astype(int).T
    counts = jnp.zeros((cells, cells, len(words)), np.float32)
    return counts.at[row, column, word].add(patches.valid.astype(np.float32)).ravel()


class PatchWords(NamedTuple):
    """The visual words of one image.

    Attributes
    ----------
    words : ndarray of shape (n_patches,)
        The index of each patch's nearest word.
    positions : ndarray of shape (n_patches, 2)
        Patch centres as (row, column), from 0 to 1.
    distances : ndarray of shape (n_patches,)
        The Euclidean distance from each whitened patch to its word.
    """

    words: Int[np.ndarray, " N"]
    positions: Float[np.ndarray, "N 2"]
    distances: Float[np.ndarray, " N"]


@dataclass(eq=False, repr=False)
class VisualWords(PatchReader, ImageTransformer):
    """Transform images to counts of visual words: the k-means centres nearest to their patches.

    Parameters
    ----------
    n_words : int, default=400
        The vocabulary size, from 2 to 8,192.
    cells : int, default=1
        Count separately in each cell of a `cells` × `cells` grid, in row-major order. At most 8.
    recipe : str, path or Recipe, default="hcm"
        The recipe whose features are used.
    random_state : int or None, default=0
        Seed of the patch sample and of k-means.

    Attributes
    ----------
    vocabulary_ : ndarray of shape (n_words, n_dimensions)
        The k-means centres, in whitened space.
    whitening_ : Whitening
        The map from patches to that space.
    """

    n_words: int = 400
    _: KW_ONLY
    cells: int = 1

    def fit(self, X: Images, y: object = None) -> Self:
        """Fit the vocabulary.

        Parameters
        ----------
        X : iterable of path, bytes, file object, PIL image or ndarray
            Training images. Unreadable images are skipped and reported.
        y : None, default=None
            Ignored.

        Returns
        -------
        self : VisualWords
        """
        self.check_settings()
        extractor, images = self.resolve_recipe().extractor, to_image_list(X)
        if len(images) > MAX_IMAGES:
            raise HolisticError(f"{len(images):,} images; the limit is {MAX_IMAGES:,}")
        with cached_features(all_patches=False):
            extractor.load_weights()
            training = TrainingSet.from_scan(extractor, images, scan_images(extractor, images))
            if not training.images:
                raise HolisticError("no usable image to fit the vocabulary to")
            return self.fit_training_set(training)

    def transform(self, X: Images) -> Float[np.ndarray, "images cells*cells*V"]:
        """Count each image's visual words.

        Parameters
        ----------
        X : iterable of path, bytes, file object, PIL image or ndarray
            The images.

        Returns
        -------
        counts : ndarray of shape (n_images, cells * cells * n_words)
            A skipped image has a row of NaN.
        """
        check_is_fitted(self)
        return self._map_vectors(np.asarray, X, self._n_features_out)

    def patch_words(self, images: Images) -> Iterator[tuple[ImageSource, PatchWords | None]]:
        """Assign each patch of each image to a word.

        Parameters
        ----------
        images : iterable of path, bytes, file object, PIL image or ndarray
            The images.

        Returns
        -------
        results : iterator of (image, PatchWords or None)
            Each image with its words, or with None if it is skipped.
        """
        check_is_fitted(self)
        return map_patches(
            compile_batched(_assign_words, self.whitening_, self.vocabulary_),
            self.features_,
            to_image_list(images),
            "Finding words",
            postprocess=lambda _, row: PatchWords._make(column[row[1]] for column in row[0]),
        )

    def check_settings(self) -> None:
        """Validate the parameters without reading an image."""
        super().check_settings()
        check_count("n_words", self.n_words, 2, 8192)
        check_count("cells", self.cells, 1, 8)

    def fit_training_set(self, training: TrainingSet) -> Self:
        """Fit the vocabulary to images that have been scanned already."""
        extractor, seed = training.extractor, resolve_seed(self.random_state)
        dimensions = get_retained_dimensions(self.resolve_recipe(), position=False)
        if not extractor.load_weights():  # a pretrained network's weak dimensions are informative
            shape = DescriptorGroup.SHAPE
            dimensions[shape] = min(dimensions[shape], VOCABULARY.shape_dimensions)

        @cache
        def fit_arrays() -> tuple[np.ndarray, ...]:
            sample, widths = sample_unlabelled_patches(training, seed), extractor.group_widths
            return _fit_vocabulary(sample, widths, dimensions, int(self.n_words), seed)

        # Fits inside one `cached_features` share their vocabulary.
        hashes = training.pixel_hashes.tobytes()
        key = extractor, tuple(dimensions.items()), hashes, self.n_words, seed
        matrix, offset, words = (
            get_or_compute((key, index), lambda index=index: fit_arrays()[index])  # type: ignore[misc]
            for index in range(3)
        )
        self.features_, self.vocabulary_ = extractor, words
        self.whitening_ = Whitening(matrix, offset)
        self.encoder_ = Partial(count_words, self.whitening_, words, StaticInt(int(self.cells)))
        self._n_features_out = int(self.cells) ** 2 * len(words)
        return self


class WordBaseline(PatchBaseline):
    """A classifier of visual word counts, which holds its fitted `VisualWords` as `words_`."""

    n_words: int

    def check_settings(self) -> None:
        """Validate the parameters without reading an image."""
        super().check_settings()
        VisualWords(self.n_words).check_settings()

    def _get_grid_size(self) -> int:
        return 1

    def _fit_encoder(self, recipe: Recipe, training: TrainingSet, seed: int) -> Encoder:
        words = VisualWords(
            self.n_words, cells=self._get_grid_size(), recipe=recipe, random_state=seed
        )
        self.words_ = words.fit_training_set(training)
        return words.encoder_


def _assign_words(whitening: Whitening, words: Array, patches: Patches) -> tuple[object, object]:
    """Return the padded fields of `PatchWords`, and the mask of valid patches."""
    indices = assign_clusters(words, x := whitening(patches))
    return (indices, patches.positions, jnp.linalg.norm(x - words[indices], axis=1)), patches.valid


def _fit_vocabulary(
    sample: PatchSample,
    group_widths: dict[DescriptorGroup, int],
    dimensions: dict[DescriptorGroup, int],
    n_words: int,
    seed: int,
) -> tuple[np.ndarray, ...]:
    """Return a whitening's matrix and offset, and the k-means centres in whitened space."""
    if len(sample) < n_words:
        warn(f"{len(sample)} patches are too few for {n_words} words: some words stay unused")
    widths = [min(width, dimensions.get(group, width)) for group, width in group_widths.items()]
    is_contrast = np.repeat([group is DescriptorGroup.CONTRAST for group in group_widths], widths)
    scale = np.where(is_contrast, VOCABULARY.contrast_weight, 1).astype(np.float32)
    whitening = fit_whitening(sample, group_widths, dimensions)
    matrix, offset = (np.asarray(array) * scale for array in whitening)
    rows = pad_rows(Whitening(matrix, offset).transform_sample(sample), SAMPLE_PATCHES)
    words = fit_kmeans(jax.random.key(seed), *rows, n_words, VOCABULARY.lloyd_iterations).params
    return matrix, offset, np.asarray(words)

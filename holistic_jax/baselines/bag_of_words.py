"""SVMs on histograms of visual words, over the whole image or over a spatial pyramid."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from holistic_jax.baselines.base import Vectors
from holistic_jax.baselines.svm import IntersectionKernel, Kernel, fit_svm
from holistic_jax.baselines.visual_words import WordBaseline
from holistic_jax.errors import check_count


def build_pyramid(counts: Float[np.ndarray, "images cells*cells*V"], cells: int) -> Vectors:
    """Concatenate the histograms of successively coarser grids, weighted ½, ¼, …, the last twice.

    Their intersection weights a match by 1 in the finest grid, and by half as much per level up.
    """
    histograms = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    levels = []
    while cells > 1:
        histograms, cells = histograms / 2, cells // 2
        levels.append(histograms)
        histograms = histograms.reshape(len(counts), cells, 2, cells, 2, -1).sum((2, 4))
    return np.concatenate([level.reshape(len(counts), -1) for level in (*levels, histograms)], 1)


@dataclass(eq=False, repr=False)
class BagOfWords(WordBaseline):
    """One-vs-rest SVM on each image's histogram of visual words.

    Cross-validation selects the histogram intersection kernel or its exponential.

    Parameters
    ----------
    n_words : int, default=400
        The vocabulary size, from 2 to 8192.
    cost : float or None, default=None
        The SVM's C. None selects 1, 10 or 100 by cross-validation.
    recipe : str, path-like or Recipe, default="hcm"
        The recipe that defines the patch features.
    random_state : int or None, default=0
        Seed of every random choice. None draws a seed.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    words_ : VisualWords
        The fitted vocabulary.
    dimension_ : int
        The length of the SVM's input, `n_words`.
    """

    n_words: int = 400
    _: KW_ONLY
    cost: float | None = None

    _kernels: ClassVar[Sequence[Kernel]] = (IntersectionKernel(gamma=2.0), IntersectionKernel())

    def _fit_classifier(self, vectors: Vectors, targets: np.ndarray, seed: int) -> None:
        histograms = build_pyramid(vectors, cells := self._get_grid_size())
        self.svm_ = fit_svm(histograms, targets, self._kernels, self.cost)
        self.dimension_, self.cells_ = histograms.shape[1], cells

    def _score_vectors(self, vectors: Vectors) -> Float[np.ndarray, "images classes"]:
        return self.svm_(build_pyramid(vectors, self.cells_))


@dataclass(eq=False, repr=False, kw_only=True)
class SpatialPyramid(BagOfWords):
    """One-vs-rest SVM with the intersection kernel, on word histograms of 1 × 1, 2 × 2, … cells.

    Parameters
    ----------
    n_words : int, default=400
        The vocabulary size, from 2 to 8192.
    levels : int, default=3
        The number of grids, from 1 to 4. The finest has 2^(levels − 1) cells per side.
    cost : float or None, default=None
        The SVM's C. None selects 1, 10 or 100 by cross-validation.
    recipe : str, path-like or Recipe, default="hcm"
        The recipe that defines the patch features.
    random_state : int or None, default=0
        Seed of every random choice. None draws a seed.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    words_ : VisualWords
        The fitted vocabulary.
    dimension_ : int
        The length of the SVM's input: `n_words` per cell, so 21 × `n_words` for three levels.
    """

    levels: int = 3

    _kernels = (IntersectionKernel(),)

    def check_settings(self) -> None:
        """Also validate `levels`."""
        super().check_settings()
        check_count("levels", self.levels, 1, 4)

    def _get_grid_size(self) -> int:
        return 1 << (int(self.levels) - 1)

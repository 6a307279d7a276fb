"""Detection of near-duplicates: re-encoded, resized, slightly cropped, mirrored or rotated images.

The perceptual hash stores one sign bit of the high-pass-filtered log-magnitude spectrum, which is
translation invariant, for each of 256 frequencies. It stores phase quadrants for only the lowest
32 frequencies, too few to reconstruct the image. Cropping also rescales an image, so the hash has
one such view for each of three zoom factors.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

# These constants define the hash format, which model files store.
THUMBNAIL_SIDE = 64
ZOOM_FACTORS = (1.0, 0.96, 0.92)  # the fraction of each side that a view covers
FREQUENCIES = np.arange(-16, 17)  # in cycles per view
MAGNITUDE_BITS, PHASE_BITS = 256, 64
VIEW_BYTES = (MAGNITUDE_BITS + PHASE_BITS) // 8
PERCEPTUAL_HASH_SHAPE = len(ZOOM_FACTORS), VIEW_BYTES

PerceptualHashes = UInt8[np.ndarray, "n views bytes"]
Views = UInt8[np.ndarray, "m bytes"]


@dataclass(frozen=True)
class MatchingParameters:
    """Parameters of near-duplicate matching.

    No benchmark set them; the `duplicates` benchmark counts the matches in five data sets.
    """

    # Maximum fraction of magnitude bits that differ in a match. Unrelated images differ in half.
    max_magnitude_distance: float = 0.23
    # Maximum fraction of phase bits that differ in a match.
    max_phase_distance: float = 0.3
    # Number of sorts by a random key that generate candidate pairs.
    sort_count: int = 48
    # Number of successors in each sort that a view is compared with.
    neighbour_count: int = 2


MATCHING = MatchingParameters()


class DuplicateGroups(NamedTuple):
    """The index of each image's first near-duplicate, and the hashes that identify further ones."""

    groups: Int[np.ndarray, " n"]
    perceptual_hashes: PerceptualHashes


def compute_perceptual_hash(pixels: UInt8[np.ndarray, "H W 3"]) -> UInt8[np.ndarray, "views bytes"]:
    """Return a 120-byte hash that is robust to resizing, compression, exposure and colour."""
    grey, size = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    thumbnail = cv2.resize(grey, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    (basis, high_pass), (rows, columns) = _build_transforms(), _select_frequencies()
    # Real arithmetic, because BLAS would start its threads for complex products of this size.
    parts = basis[:, :, None] @ (thumbnail - thumbnail.mean()) @ basis[:, None].mT
    spectra = parts[:, 0, 0] - parts[:, 1, 1] + 1j * (parts[:, 0, 1] + parts[:, 1, 0])
    magnitudes = (high_pass @ np.log1p(np.abs(spectra)) @ high_pass.T)[:, rows, columns]
    lowest = spectra[:, rows, columns][:, : PHASE_BITS // 2]
    return np.packbits(np.concatenate([magnitudes, lowest.real, lowest.imag], 1) > 0, axis=1)


def group_near_duplicates(
    hashes: PerceptualHashes, any_orientation: bool = True
) -> Int[np.ndarray, " n"]:
    """Label the connected components of near-duplicates, by first occurrence, in O(n log n)."""
    views = np.ascontiguousarray(hashes).reshape(-1, VIEW_BYTES)
    roots = np.arange(len(hashes))  # the index of the first image in each image's group
    oriented = _orient_views(views) if any_orientation else views[None]
    for view_pairs, image_pairs in _generate_candidate_pairs(oriented):
        edges = roots.take(image_pairs)
        is_unmerged = edges[0] != edges[1]
        left, right = oriented.reshape(-1, VIEW_BYTES).take(view_pairs.compress(is_unmerged, 1), 0)
        edges = edges.compress(is_unmerged, 1)[:, _match_views(left, right, any_orientation)]
        if edges.size:
            graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), 2 * roots.shape)
            components = connected_components(graph, directed=False)[1]
            roots = np.unique(components, return_index=True)[1][components[roots]]
    return np.unique(roots, return_inverse=True)[1]


def find_duplicate_groups(hashes: PerceptualHashes, labels: Sequence[Hashable]) -> DuplicateGroups:
    """Group the near-duplicates among labelled images.

    If a group's labels differ, they may depend on orientation, so it is split by orientation. If
    they still differ, as with a fixed camera, each of its images becomes a separate group.
    """
    groups, is_unresolved = np.arange(len(labels)), np.ones(len(labels), bool)
    for any_orientation in True, False:
        indices = np.flatnonzero(is_unresolved)
        components = group_near_duplicates(hashes[indices], any_orientation)
        roots = indices[np.unique(components, return_index=True)[1][components]]
        pairs = zip(roots.tolist(), indices.tolist(), strict=True)
        conflicting_roots = [root for root, index in pairs if labels[root] != labels[index]]
        is_unresolved[indices] = np.isin(roots, conflicting_roots)
        groups[indices] = np.where(is_unresolved[indices], indices, roots)
    return DuplicateGroups(groups, hashes[~is_unresolved])


def match_near_duplicates(
    hashes: PerceptualHashes, references: PerceptualHashes
) -> Bool[np.ndarray, " n"]:
    """Return whether each of `hashes` is in the same group as one of `references`."""
    groups = group_near_duplicates(np.concatenate([references, hashes]))
    return np.isin(groups[len(references) :], groups[: len(references)])


def _orient_views(views: Views) -> UInt8[np.ndarray, "4 m bytes"]:
    """Return the hashes of each image, its mirror image, its transpose and a 90° rotation."""
    bits, oriented = np.unpackbits(views, axis=1), []
    sizes = MAGNITUDE_BITS, PHASE_BITS // 2, PHASE_BITS // 2  # magnitude, real and imaginary parts
    part = np.repeat(range(3), sizes)
    ky, kx = np.hstack([FREQUENCIES[_select_frequencies()[:, :size]] for size in sizes])
    bit_indices = {key: index for index, key in enumerate(zip(part, ky, kx, strict=True))}
    for y, x in (ky, kx), (ky, -kx), (kx, ky), (-kx, ky):
        # F(-y, -x) is the conjugate of F(y, x). Six bits have no stored transpose, and do not move.
        keys = enumerate(zip(part, abs(y), x * np.sign(y), strict=True))
        permuted = bits.take([bit_indices.get(key, index) for index, key in keys], 1)
        oriented.append(np.packbits(permuted, axis=1) ^ np.packbits((part == 2) & (y < 0)))
    return np.stack(oriented)


def _generate_candidate_pairs(views: UInt8[np.ndarray, "k m bytes"]) -> Iterator[np.ndarray]:
    """Yield flat view indices and image indices of neighbours in sorts by 4 random magnitude bytes.

    Near-duplicates agree in most bits, so they are adjacent in at least one of many sorts. Views
    are sorted in their original orientation, then by the noisier minimum key of all k orientations.
    """
    rng = np.random.default_rng(0)
    for _ in range(MATCHING.sort_count):
        keys = views.take(rng.choice(MAGNITUDE_BITS // 8, 4, replace=False), 2).view("<u4")[..., 0]
        for subset in keys[:1], keys:
            order = np.argsort(subset.min(0), kind="stable")
            flat_indices = subset.argmin(0)[order] * len(order) + order
            indices = np.stack([flat_indices, order // len(ZOOM_FACTORS)])
            for offset in range(1, MATCHING.neighbour_count + 1):
                yield np.stack([indices[:, :-offset], indices[:, offset:]], 1)


def _match_views(left: Views, right: Views, any_orientation: bool) -> Bool[np.ndarray, " m"]:
    """Compare views pairwise. Phases must agree too, or a translated shape would be a duplicate."""
    word_distances = np.bitwise_count((left ^ right).view(np.uint32)).T.astype(np.int16)
    *magnitude, real, imaginary = word_distances
    if any_orientation:  # a 180° rotation conjugates the spectrum
        imaginary = np.minimum(imaginary, PHASE_BITS // 2 - imaginary)
    is_match = real + imaginary <= MATCHING.max_phase_distance * PHASE_BITS
    is_match &= sum(magnitude) <= MATCHING.max_magnitude_distance * MAGNITUDE_BITS
    is_match[is_match] = left[is_match, : MAGNITUDE_BITS // 8].any(1)  # blank images never match
    return np.asarray(is_match)


@cache
def _build_transforms() -> tuple[Float[np.ndarray, "views 2 F side"], Float[np.ndarray, "F F"]]:
    """Return each view's windowed 1-D Fourier basis, and a high-pass filter across frequencies."""
    centres = (np.arange(THUMBNAIL_SIDE) + 0.5) / THUMBNAIL_SIDE - 0.5
    coordinates = centres / np.array(ZOOM_FACTORS)[:, None, None]
    window = np.cos(np.pi * coordinates).clip(0)  # attenuates the margins, which a crop changes
    basis = window * np.exp(-2j * np.pi * FREQUENCIES[:, None] * coordinates)
    blur = np.exp(-0.5 * ((FREQUENCIES[:, None] - FREQUENCIES) / 3) ** 2)
    high_pass = np.eye(len(blur)) - blur / blur.sum(1, keepdims=True)
    return np.stack([basis.real, basis.imag], 1, dtype=np.float32), high_pass.astype(np.float32)


@cache
def _select_frequencies() -> Int[np.ndarray, "2 bits"]:
    """Return the row and column indices of the hashed frequencies, lowest first."""
    ky, kx = np.meshgrid(FREQUENCIES, FREQUENCIES, indexing="ij")
    # Half of the spectrum is redundant by conjugate symmetry. Frequencies on an axis encode
    # horizons and borders, which unrelated images have in common.
    squared_norms = np.where((ky > 0) & (kx != 0), ky**2 + kx**2, np.inf)
    lowest = np.argsort(squared_norms, None, kind="stable")[:MAGNITUDE_BITS]
    return np.array(np.unravel_index(lowest, squared_norms.shape))

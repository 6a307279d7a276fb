"""SIFT-INTR: upright SIFT at merged Harris-Laplace, LoG and DoG points.

Points are rows of (y, x, level) in image pixels; level j has the scale σ = 1.6·2^(j/3).
The image is halved every three levels, which makes large scales cheap.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
lazy from scipy.spatial import KDTree

from holistic_jax.errors import HolisticError
from holistic_jax.features.patches import DescriptorGroup, Patches, SizedExtractor
from holistic_jax.features.sift import N_CELLS, N_ORIENTATIONS, normalise_root_sift
from holistic_jax.pytrees import stack_trees

OCTAVES = (range(-1, 3), range(3, 6), range(6, 9))  # the level indices at each resolution
MAX_POINTS = 1024
CELL_SIZE = 3  # a descriptor cell's side in units of σ, as in OpenCV

Points = Int[np.ndarray, "P 3"]
Plane = Float[np.ndarray, "H W"]
Peaks = tuple[Plane, np.ndarray]  # a detector's response, and the mask of its maxima


@dataclass(frozen=True)
class DetectorParameters:
    """Noise thresholds, in grey levels. No benchmark is recorded as having set them."""

    min_laplacian: float = 1.0  # weaker LoG maxima are discarded
    min_harris_response: float = 0.01  # weaker corners are discarded


PARAMETERS = DetectorParameters()


class InterestSift(SizedExtractor, frozen=True, tag="sift-intr"):
    """Describes up to `MAX_POINTS` interest points by RootSIFT."""

    top_down: bool = True  # sort points by row; otherwise by strength, as in models of format 1

    is_expensive = True

    @property
    def group_widths(self) -> dict[DescriptorGroup, int]:
        """The width of each descriptor group, in order."""
        return {DescriptorGroup.SHAPE: N_CELLS**2 * N_ORIENTATIONS, DescriptorGroup.CONTRAST: 1}

    def __call__(self, images: Sequence[np.ndarray]) -> Patches:
        """Return the patches of images of any sizes."""
        return stack_trees(_extract_patches(image, self.top_down) for image in images)

    def extract_batch(self, pixels: UInt8[Array, "B H W 3"]) -> Patches:
        """Raise `HolisticError`, because the detectors are not traceable."""
        raise HolisticError("interest points are detected by OpenCV, which JAX cannot trace")


class Level(NamedTuple):
    """One scale, on the image downsampled by `step`. Lengths are in downsampled pixels."""

    number: int  # j
    step: int
    sigma: float
    blurred: Plane  # G_σ ∗ I
    lightly_blurred: Plane  # G_0.7σ ∗ I, at Harris's differentiation scale
    laplacians: tuple[Plane, ...]  # |σ²∇²(G_σ ∗ I)| at levels j − 1, j and j + 1


def compute_sigma(level: np.ndarray | int) -> np.ndarray:
    """Return the scale σ of a level, in image pixels."""
    return np.asarray(1.6 * 2.0 ** (level / 3))


def build_scale_space(grey: UInt8[np.ndarray, "H W"]) -> list[Level]:
    """Return every level of the image, from fine to coarse."""
    levels = []
    image: Plane = grey.astype(np.float32)
    for octave, numbers in enumerate(OCTAVES):
        step = 2**octave
        image = cv2.pyrDown(image) if octave else image
        pyramid_variance = (1 - step**-2) / 3  # of the blur that `pyrDown` has applied
        sigmas = (compute_sigma(np.arange(numbers.start - 1, numbers.stop + 1)) / step).tolist()
        blurred = [_blur_plane(image, math.sqrt(sigma**2 - pyramid_variance)) for sigma in sigmas]
        laplacians = tuple(
            np.abs(cv2.Laplacian(plane, -1, scale=sigma**2))
            for plane, sigma in zip(blurred, sigmas, strict=True)
        )
        for i, number in enumerate(numbers, 1):
            plane = _blur_plane(image, math.sqrt((0.7 * sigmas[i]) ** 2 - pyramid_variance))
            neighbours = laplacians[i - 1 : i + 2]
            levels.append(Level(number, step, sigmas[i], blurred[i], plane, neighbours))
    return levels


def detect_blobs(level: Level) -> Peaks:
    """Return the Laplacian of Gaussian, and its maxima in position and scale."""
    finer, response, coarser = level.laplacians
    local_maximum = _compute_local_maximum(np.maximum(np.maximum(finer, coarser), response))
    return response, (response >= local_maximum) & (response > PARAMETERS.min_laplacian)


def detect_corners(level: Level) -> Peaks:
    """Return Harris's det M − 0.04·(tr M)², and its maxima at which the Laplacian peaks in σ."""
    gain = 0.7 * level.sigma / 2
    dx, dy = (cv2.Sobel(level.lightly_blurred, -1, x, 1 - x, ksize=1, scale=gain) for x in (1, 0))
    xx, xy, yy = (_blur_plane(product, level.sigma) for product in (dx * dx, dx * dy, dy * dy))
    response = xx * yy - xy**2 - 0.04 * (xx + yy) ** 2
    finer, laplacian, coarser = level.laplacians
    is_peak = response >= _compute_local_maximum(response)
    is_peak &= response > PARAMETERS.min_harris_response
    return response, is_peak & (laplacian >= np.maximum(finer, coarser))


def detect_dog_points(grey: UInt8[np.ndarray, "H W"]) -> Points:
    """Return the points of OpenCV's SIFT detector, strongest first, one for each location."""
    # OpenCV doubles its input. Halving it first skips the scales below 1.6, which cost the most.
    detector = cv2.SIFT.create(0, 3, 0.01, 10, 1.6, enable_precise_upscale=True)
    keypoints = sorted(detector.detect(cv2.pyrDown(grey)), key=lambda point: -point.response)
    x, y, size = 2 * np.reshape(list({(*k.pt, k.size): 0 for k in keypoints}), (-1, 3)).T
    # `size` is twice the finer σ of a difference, which approximates the σ half a level above.
    level = np.clip(3 * np.log2(size / 2 / 1.6) + 0.5, OCTAVES[0][0], OCTAVES[-1][-1])
    return np.asarray(np.rint(np.stack([y, x, level], 1)), int)


def detect_interest_points(grey: UInt8[np.ndarray, "H W"], levels: Sequence[Level]) -> Points:
    """Return up to `MAX_POINTS` points, or a 4 × 4 grid if none is detected.

    The detectors' points are interleaved by rank, because their responses are not comparable.
    """
    corners, blobs = rank_peaks(levels, detect_corners), rank_peaks(levels, detect_blobs)
    detections = [points[:MAX_POINTS] for points in (corners, blobs, detect_dog_points(grey))]
    ranks = np.concatenate([np.arange(len(points)) for points in detections])
    if not len(ranks):
        rows, columns = (np.arange(1, 8, 2) * side // 8 for side in grey.shape)
        return np.array([(y, x, 0) for y in rows for x in columns])
    interleaved = np.concatenate(detections)[np.argsort(ranks, kind="stable")]
    return _remove_duplicates(interleaved)[:MAX_POINTS]


def _compute_histograms(levels: Sequence[Level], points: Points) -> Float[np.ndarray, "P 128"]:
    """Return SIFT histograms of size 2σ on the image blurred to σ, in `DenseSift`'s order.

    Each patch is resampled at intervals of σ, so gradients are in grey levels per σ.
    """
    side = (N_CELLS + 1) * CELL_SIZE  # the triangular weights extend half a cell on each side
    offsets = np.arange(side + 2, dtype=np.float32) - (side + 1) / 2
    centres = CELL_SIZE * (np.arange(N_CELLS, dtype=np.float32) - (N_CELLS - 1) / 2)
    weights = np.maximum(0, 1 - np.abs(offsets[1:-1] - centres[:, None]) / CELL_SIZE) / CELL_SIZE
    pooling = np.kron(weights, weights)
    histograms = np.zeros((len(points), N_CELLS**2, N_ORIENTATIONS), np.float32)
    for level in levels:
        if (is_at_level := points[:, 2] == level.number).any():
            coordinates = (points[is_at_level, :2] / level.step).astype(np.float32)
            y, x = coordinates.T[..., None] + level.sigma * offsets
            histograms[is_at_level] = pooling @ _bin_orientations(level.blurred, y, x)
    return histograms.reshape(len(points), -1)


def _bin_orientations(
    image: Plane, y: Float[np.ndarray, "P S+2"], x: Float[np.ndarray, "P S+2"]
) -> Float[np.ndarray, "P S*S 8"]:
    """Split the gradients on each grid y × x between two bins. They are zero outside `image`."""
    count, side = y.shape
    patches = cv2.remap(
        image, np.tile(x, side), y.repeat(side, 1), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    ).reshape(count, side, side)
    dx, dy = patches[:, 1:-1, 2:] - patches[:, 1:-1, :-2], patches[:, :-2] - patches[:, 2:]
    magnitude, angle = cv2.cartToPolar(dx.reshape(count, -1), dy[..., 1:-1].reshape(count, -1))
    row_mask = (y[:, 1:-1] > -0.5) & (y[:, 1:-1] < image.shape[0] - 0.5)
    column_mask = (x[:, 1:-1] > -0.5) & (x[:, 1:-1] < image.shape[1] - 0.5)
    weight = magnitude.ravel() / 2 * (row_mask[:, :, None] & column_mask[:, None]).ravel()
    octants = angle.ravel() * (N_ORIENTATIONS / math.tau)
    floor = np.floor(octants)
    upper_weight, lower_bin = weight * (octants - floor), floor.astype(np.int32)
    votes = np.zeros(len(lower_bin) * N_ORIENTATIONS, np.float32)
    starts, bit_mask = np.arange(0, len(votes), N_ORIENTATIONS), N_ORIENTATIONS - 1
    votes[starts + (lower_bin & bit_mask)] = weight - upper_weight
    votes[starts + (lower_bin + 1 & bit_mask)] = upper_weight
    return votes.reshape(count, -1, N_ORIENTATIONS)


_normalise_root_sift = jax.jit(normalise_root_sift)


def _extract_patches(image: np.ndarray, top_down: bool) -> Patches:
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    levels = build_scale_space(grey)
    points = detect_interest_points(grey, levels)
    if top_down:
        points = points[np.argsort(points[:, 0], kind="stable")]
    padding = ((0, MAX_POINTS - len(points)), (0, 0))
    descriptors = _normalise_root_sift(np.pad(_compute_histograms(levels, points), padding))
    positions = np.pad((points[:, :2] + 0.5) / grey.shape, padding).astype(np.float32)
    return Patches(np.asarray(descriptors), positions, np.arange(MAX_POINTS) < len(points))


def _remove_duplicates(points: Points) -> Points:
    """Remove each point that lies within σ, and within one level, of an earlier point."""
    sigma = compute_sigma(points[:, 2])
    earlier, later = KDTree(points[:, :2]).query_pairs(sigma.max(), output_type="ndarray").T
    dy, dx, level_difference = (points[earlier] - points[later]).T
    is_duplicate = (dy**2 + dx**2 <= sigma[later] ** 2) & (np.abs(level_difference) <= 1)
    return np.delete(points, later[is_duplicate], 0)


def rank_peaks(levels: Sequence[Level], detect_peaks: Callable[[Level], Peaks]) -> Points:
    """Return the peaks by descending response. Border peaks, caused by reflection, are omitted."""
    points, responses = [], []
    for level in levels:
        response, is_peak = (plane[1:-1, 1:-1] for plane in detect_peaks(level))
        y, x = np.unravel_index(np.flatnonzero(is_peak), is_peak.shape)
        number = np.full(len(y), level.number)
        points.append(np.stack([(y + 1) * level.step, (x + 1) * level.step, number], 1))
        responses.append(response[y, x])
    order = np.argsort(-np.concatenate(responses), kind="stable")
    return np.asarray(np.concatenate(points)[order])


def _blur_plane(plane: Plane, sigma: float) -> Plane:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


def _compute_local_maximum(response: Plane) -> Plane:
    return cv2.dilate(response, np.ones((3, 3), np.uint8))

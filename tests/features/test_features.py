"""SIFT on a grid and at interest points, and the DCT, against OpenCV, SciPy and geometry."""

import cv2
import jax
import numpy as np
import pytest
from scipy.fft import dctn
from scipy.spatial.distance import cdist
from skimage import data

from holistic_jax.errors import HolisticError
from holistic_jax.features import dct, grid, sift
from holistic_jax.features import interest_points as interest
from holistic_jax.features.dct import BlockDct
from holistic_jax.features.interest_points import InterestSift
from holistic_jax.features.sift import DenseSift

BASE_OPTIONS = {"size": 96, "enlarge": False, "step": 8, "colour": False}
SIFT, DCT = DenseSift(**BASE_OPTIONS, patch_sizes=(16,)), BlockDct(**BASE_OPTIONS)
COLOUR_SIFT = DenseSift(**BASE_OPTIONS | {"colour": True}, patch_sizes=(16, 32))
INTEREST_SIFT = InterestSift(enlarge=False)


@pytest.fixture(scope="module")
def astronaut():
    return cv2.resize(data.astronaut(), (256, 256), interpolation=cv2.INTER_AREA)


def crop_image(astronaut, height=96, width=96):
    return astronaut[10 : 10 + height, 60 : 60 + width].copy()


def to_grey(image):
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def extract_valid_patches(extractor, image):
    """Return the valid patches' descriptors, and their centres in pixels."""
    descriptors, positions, valid = (np.asarray(array)[0] for array in extractor([image])[:3])
    return descriptors[valid], positions[valid] * image.shape[:2]


def compute_opencv_similarity(histograms, grey, keypoints):
    """Return cosine similarities, after OpenCV's Gaussian window and its clipping at 0.2."""

    def normalise_rows(rows):
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)

    window = np.exp(-((np.arange(4) - 1.5) ** 2) / 8)
    actual = np.minimum(normalise_rows(histograms * np.outer(window, window).repeat(8)), 0.2)
    return (
        normalise_rows(actual) * normalise_rows(cv2.SIFT.create().compute(grey, keypoints)[1])
    ).sum(1)


def test_dense_sift_matches_opencv(astronaut, monkeypatch):
    monkeypatch.setattr(sift, "PARAMETERS", sift.SiftParameters(blur_sigma=1.52))
    image = crop_image(astronaut)
    extractor = DenseSift(**BASE_OPTIONS | {"size": 97}, patch_sizes=(16,))
    descriptors, centres = extract_valid_patches(extractor, image)
    keypoints = [cv2.KeyPoint(x, y, 16 / 6, 0) for y, x in centres.tolist()]
    cosines = compute_opencv_similarity(descriptors[:, :128] ** 2, to_grey(image), keypoints)
    assert np.median(cosines) > 0.995
    assert np.percentile(cosines, 10) > 0.97


def test_plain_sift_matches_opencv(astronaut, monkeypatch):
    monkeypatch.setattr(sift, "PARAMETERS", sift.SiftParameters(blur_sigma=1.52))
    image = crop_image(astronaut)
    extractor = DenseSift(**BASE_OPTIONS, patch_sizes=(16,), descriptor="plain")
    actual, centres = extract_valid_patches(extractor, image)
    keypoints = [cv2.KeyPoint(x, y, 16 / 6, 0) for y, x in centres.tolist()]
    expected = cv2.SIFT.create().compute(to_grey(image), keypoints)[1] / 512
    assert np.median(np.linalg.norm(actual - expected, axis=1)) < 0.1  # of unit vectors
    assert not extract_valid_patches(extractor, np.full_like(image, 131))[0].any()


def test_patch_centres_follow_step(astronaut):
    _, centres = extract_valid_patches(SIFT, crop_image(astronaut, 70, 96))
    expected = [(y, x) for y in range(8, 63, 8) for x in range(8, 89, 8)]
    np.testing.assert_allclose(centres, expected, atol=1e-4)


def test_descriptor_depends_only_on_local_pixels(astronaut):
    image = crop_image(astronaut)
    inverted = 255 - image
    inverted[34:63, 34:63] = image[34:63, 34:63]
    (before, centres), (after, _) = (
        extract_valid_patches(SIFT, image),
        extract_valid_patches(SIFT, inverted),
    )
    is_unchanged = np.abs(before - after).max(1) < 1e-5
    np.testing.assert_allclose(centres[is_unchanged], [[48, 48]], atol=1e-4)


@pytest.mark.usefixtures("disable_eviction")
def test_new_image_sizes_do_not_recompile(astronaut, caplog):
    extract_valid_patches(SIFT, crop_image(astronaut))
    sizes = {SIFT.working_size(30 + 3 * i, 200 - 3 * i - 40 * (i % 2)) for i in range(50)}
    assert len(sizes) >= 45
    for size in sizes:
        with jax.log_compiles():
            descriptors, centres = extract_valid_patches(SIFT, crop_image(astronaut, *size))
        assert len(centres) == (size[0] // 8 - 1) * (size[1] // 8 - 1)
        assert np.isfinite(descriptors).all()
    with jax.log_compiles():
        jax.jit(lambda: 0)()  # shows that compilations are logged
    assert caplog.text.count("Compiling ") == 1


def test_patch_size_larger_than_image_adds_no_patches(astronaut):
    extractor, reference = (
        DenseSift(**BASE_OPTIONS | {"size": 56}, patch_sizes=s) for s in ((16, 64), (16,))
    )
    for image in crop_image(astronaut, 48, 60), crop_image(astronaut, 60, 48):
        np.testing.assert_allclose(
            extract_valid_patches(extractor, image)[0],
            extract_valid_patches(reference, image)[0],
            atol=1e-5,
        )


@pytest.mark.parametrize("extractor", [SIFT, COLOUR_SIFT, DCT], ids=repr)
def test_canvas_transposition_preserves_descriptors(astronaut, extractor):
    """A portrait image is transposed on the canvas, and a square image is not."""
    square, centres = extract_valid_patches(extractor, crop_image(astronaut, 88, 88))
    portrait, portrait_centres = extract_valid_patches(extractor, crop_image(astronaut, 104, 88))
    count = np.sum(centres[:, 0] < 57)  # patches unaffected by the square's lower edge
    np.testing.assert_allclose(portrait_centres[:count], centres[:count], atol=1e-4)
    np.testing.assert_allclose(portrait[:count], square[:count], atol=1e-3)


@pytest.mark.parametrize("extractor", [SIFT, COLOUR_SIFT, DCT], ids=repr)
def test_descriptors_are_independent_of_batch(astronaut, extractor):
    small, wide = crop_image(astronaut, 61, 75), crop_image(astronaut, 64, 130)
    descriptors, positions, valid = (np.asarray(array)[1] for array in extractor([wide, small])[:3])
    expected, centres = extract_valid_patches(extractor, small)
    np.testing.assert_allclose(descriptors[valid], expected, atol=1e-3)
    np.testing.assert_array_equal(positions[valid] * small.shape[:2], centres)
    assert np.isfinite(descriptors).all()
    assert expected.shape[1] == sum(extractor.group_widths.values())


@pytest.mark.parametrize("extractor", [SIFT, COLOUR_SIFT, DCT, INTEREST_SIFT], ids=repr)
@pytest.mark.parametrize(("side", "grey_level"), [(16, 0), (96, 131)])
def test_flat_image_has_finite_descriptors(extractor, side, grey_level):
    patches = extractor([np.full((side, side, 3), grey_level, np.uint8)])
    assert patches.valid.any()
    assert np.isfinite(patches.descriptors).all()


@pytest.mark.parametrize("extractor", [SIFT, DCT], ids=repr)
def test_extract_batch_matches_call_and_uses_highest_precision(astronaut, extractor):
    image = crop_image(astronaut, 61, 75)
    traced = jax.jit(extractor.extract_batch).lower(image[None])
    for actual, expected in zip(
        traced.compile()(image[None])[:3], extractor([image])[:3], strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    products = [line for line in traced.as_text().splitlines() if "dot_general" in line]
    assert products or extractor is SIFT
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("colour", [False, True])
def test_dct_matches_scipy(astronaut, colour):
    image, extractor = crop_image(astronaut), BlockDct(**BASE_OPTIONS | {"colour": colour})
    layout, _, valid = grid._locate_windows(extractor, (96, 96))
    canvas = np.pad(image, [*extractor._compute_padding(image.shape), (0, 0)])
    actual = np.asarray(jax.jit(extractor.compute_coefficients)(canvas, layout.cells))[valid]
    planes = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    planes -= [0, 0.5, 0.5]
    corners = range(dct.PARAMETERS.grid_offset, 96 - 7, 8)
    blocks = [
        planes[y : y + 8, x : x + 8, : extractor.channel_count] for y in corners for x in corners
    ]
    zigzag = sorted(np.ndindex(8, 8), key=lambda uv: (sum(uv), uv[0] if sum(uv) % 2 else uv[1]))
    assert zigzag[:6] == [(0, 0), (0, 1), (1, 0), (2, 0), (1, 1), (0, 2)]
    u, v = np.transpose([uv for uv in zigzag if not colour or sum(uv) <= 8])
    expected = dctn(blocks, axes=(1, 2), norm="ortho")[:, u, v]
    np.testing.assert_allclose(actual, expected.reshape(len(blocks), -1), atol=0.01)

    plain = BlockDct(**BASE_OPTIONS | {"colour": colour}, descriptor="plain")
    luma_first = np.hstack([expected[..., 0], expected[..., 1:].reshape(len(blocks), -1)])
    np.testing.assert_allclose(extract_valid_patches(plain, image)[0], luma_first, atol=0.01)
    assert list(plain.group_widths.values()) == ([43, 86] if colour else [64])


@pytest.mark.parametrize("level", range(1, 9))
@pytest.mark.parametrize("shape", ["blob", "dark blob", "disc"])
def test_blob_detectors_recover_centre_and_scale(shape, level):
    y, x = np.ogrid[-64:64, -60:68]
    squared = (y**2 + x**2) / (2 * interest.compute_sigma(level) ** 2)  # 1 at the radius √2·σ
    intensities = {
        "blob": np.exp(-squared),
        "dark blob": 1 - np.exp(-squared),
        "disc": squared <= 1,
    }
    grey = np.rint(200.0 * intensities[shape]).astype(np.uint8)
    blobs = interest.rank_peaks(interest.build_scale_space(grey), interest.detect_blobs)
    assert blobs[0].tolist() == [64, 60, level]
    if level > 1:
        assert interest.detect_dog_points(grey)[0].tolist() == [64, 60, level]


def test_harris_detects_only_rectangle_corners():
    grey = np.zeros((128, 128), np.uint8)
    grey[30:90, 36:100] = 200
    points = interest.rank_peaks(interest.build_scale_space(grey), interest.detect_corners)
    corners = [(y, x) for y in (29.5, 89.5) for x in (35.5, 99.5)]
    scaled_distances = cdist(corners, points[:, :2]) / interest.compute_sigma(points[:, 2])
    assert scaled_distances.min(0).max() < 2
    assert scaled_distances.min(1).max() < 2


def test_interest_points_are_distinct_and_from_all_detectors(astronaut):
    grey = to_grey(astronaut)
    levels = interest.build_scale_space(grey)
    points = interest.detect_interest_points(grey, levels)
    assert 800 <= len(points) <= interest.MAX_POINTS
    is_near = cdist(points[:, :2], points[:, :2]) <= interest.compute_sigma(points[:, 2] - 1)
    assert np.sum(is_near & (np.abs(points[:, 2:] - points[:, 2]) <= 1)) == len(points)
    detected = (
        interest.rank_peaks(levels, interest.detect_corners),
        interest.rank_peaks(levels, interest.detect_blobs),
    )
    for detections in (*detected, interest.detect_dog_points(grey)):
        assert np.sum(cdist(detections, points).min(1) == 0) > 20


def test_descriptors_at_interest_points_match_opencv(astronaut):
    grey = to_grey(astronaut)
    points = interest.detect_interest_points(grey, interest.build_scale_space(grey))
    points = points[np.argsort(points[:, 0], kind="stable")]
    # The packed octave and layer make OpenCV describe a point on the image smoothed to its scale.
    keypoints = [
        cv2.KeyPoint(
            x, y, 2 * float(interest.compute_sigma(j)), 0, 0, max(j, 0) // 3 | max(j, 0) % 3 << 8
        )
        for y, x, j in points.tolist()
    ]
    descriptors, centres = extract_valid_patches(INTEREST_SIFT, astronaut)
    np.testing.assert_allclose(centres, points[:, :2] + 0.5, atol=1e-3)
    cosines = compute_opencv_similarity(descriptors[:, :128] ** 2, grey, keypoints)
    for level in np.unique(points[:, 2]):
        assert np.median(cosines[points[:, 2] == level]) > 0.97


def test_interest_sift_batches_mixed_image_sizes(astronaut):
    images = [crop_image(astronaut, 16, 130), crop_image(astronaut, 77, 17), crop_image(astronaut)]
    descriptors, positions, valid = INTEREST_SIFT(images)[:3]
    assert descriptors.shape == (3, interest.MAX_POINTS, sum(INTEREST_SIFT.group_widths.values()))
    assert np.isfinite(descriptors).all()
    assert 0 < positions[valid].min() <= positions.max() < 1
    np.testing.assert_array_equal(
        descriptors[2, valid[2]], extract_valid_patches(INTEREST_SIFT, images[2])[0]
    )


def test_interest_sift_extract_batch_raises(astronaut):
    with pytest.raises(HolisticError, match="cannot trace"):
        INTEREST_SIFT.extract_batch(astronaut[None])

import cv2
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from holistic_jax.data import near_duplicates
from holistic_jax.data.near_duplicates import (
    PERCEPTUAL_HASH_SHAPE,
    compute_perceptual_hash,
    group_near_duplicates,
    match_near_duplicates,
)
from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.images.reading import read_image


def compute_hashes(images):
    return np.stack([compute_perceptual_hash(np.ascontiguousarray(image)) for image in images])


def reencode_jpeg(image, quality=70):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)


def crop_image(image, top, bottom, left, right):
    """Crop each side by a percentage, and re-encode as JPEG."""
    height, width = image.shape[:2]
    rows = slice(round(height * top / 100), height - round(height * bottom / 100))
    columns = slice(round(width * left / 100), width - round(width * right / 100))
    return reencode_jpeg(np.ascontiguousarray(image[rows, columns]))


TRANSFORMS = {
    "re-encoded": reencode_jpeg,
    "enlarged": lambda image: cv2.resize(image, None, fx=2.3, fy=2.3),
    "aspect ratio changed": lambda image: cv2.resize(
        image, (100, 80), interpolation=cv2.INTER_AREA
    ),
    "darker": lambda image: image // 2,
    "grey": lambda image: np.repeat(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None], 3, 2),
    "a corner cropped": lambda image: crop_image(image, 3, 0, 3, 0),
    "one side cropped": lambda image: crop_image(image, 0, 0, 0, 3),
    "every side cropped": lambda image: crop_image(image, 3, 3, 3, 3),
}


@pytest.fixture(scope="module")
def scenes():
    return synthetic_scenes(5, seed=0, size=(128, 160))[0]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_image_is_grouped_with_its_original_only(scenes, transform):
    groups = group_near_duplicates(compute_hashes([*scenes, *map(TRANSFORMS[transform], scenes)]))
    assert groups.tolist() == 2 * list(range(len(scenes)))


def test_only_duplicates_of_reference_images_match(scenes):
    queries = [reencode_jpeg(scenes[0]), scenes[20], reencode_jpeg(scenes[20]), scenes[9]]
    is_match = match_near_duplicates(compute_hashes(queries), compute_hashes(scenes[:10]))
    assert is_match.tolist() == [True, False, False, True]


def test_empty_and_single_hash_inputs():
    empty = np.zeros((0, *PERCEPTUAL_HASH_SHAPE), np.uint8)
    single = draw_random_hashes(1, np.random.default_rng(0))
    assert (
        group_near_duplicates(empty).tolist() == match_near_duplicates(empty, single).tolist() == []
    )
    assert group_near_duplicates(single).tolist() == [0]
    assert match_near_duplicates(single, empty).tolist() == [False]


def test_blank_images_and_translated_shapes_do_not_match():
    blanks = [np.full((90, 70, 3), level, np.uint8) for level in (0, 37, 255)]
    translated = [
        cv2.circle(np.zeros((128, 128, 3), np.uint8), centre, 15, (255, 255, 255), -1)
        for centre in ((40, 40), (80, 50), (60, 90))
    ]
    assert group_near_duplicates(compute_hashes(blanks + translated)).tolist() == list(range(6))


def draw_random_hashes(count, rng):
    return rng.integers(0, 256, (count, *PERCEPTUAL_HASH_SHAPE), np.uint8)


@pytest.mark.parametrize("seed", range(3))
def test_groups_match_exhaustive_pairwise_comparison(seed):
    rng = np.random.default_rng(seed)
    bits = np.unpackbits(draw_random_hashes(300, rng), axis=2)
    for index in range(100, 300):  # chains of duplicates whose endpoints do not match
        bits[index] = rng.permutation(bits[index - rng.integers(1, 60)])
        bits[index] ^= rng.random(bits[index].shape) < 0.1
    bits = rng.permutation(bits)
    signs = bits.reshape(900, -1) * 2.0 - 1
    magnitudes, phases = (
        (1 - part @ part.T / part.shape[1]) / 2 for part in np.hsplit(signs, [256])
    )
    is_match = magnitudes <= near_duplicates.MATCHING.max_magnitude_distance
    is_match &= phases <= near_duplicates.MATCHING.max_phase_distance
    expected = connected_components(is_match.reshape(300, 3, 300, 3).any((1, 3)))[1]
    assert expected.max() == 99
    assert group_near_duplicates(np.packbits(bits, axis=2)).tolist() == expected.tolist()


def test_comparison_count_is_linear_for_identical_hashes(monkeypatch):
    comparison_counts, match_views = [], near_duplicates._match_views
    monkeypatch.setattr(
        near_duplicates,
        "_match_views",
        lambda *pair: comparison_counts.append(len(pair[0])) or match_views(*pair),
    )
    identical_hashes = np.repeat(draw_random_hashes(1, np.random.default_rng(0)), 3000, 0)
    assert not group_near_duplicates(identical_hashes).any()
    assert sum(comparison_counts) < 300 * len(identical_hashes)


def test_crops_of_real_images_are_grouped(real_data):
    images = [read_image(path) for path in sorted((real_data / "scene15/Coast").iterdir())[:50]]
    crops = (0, 3, 0, 3), (3, 0, 3, 0), (1, 2, 3, 0)
    hashes = compute_hashes(crop_image(image, *crop) for image in images for crop in crops)
    assert group_near_duplicates(hashes).tolist() == np.repeat(range(50), 3).tolist()

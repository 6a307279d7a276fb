from collections import Counter

import numpy as np
import pytest
from PIL import Image

from holistic_jax.data.dataset import load_dataset
from holistic_jax.data.synthetic import SCENES, synthetic_scenes, write_scenes
from holistic_jax.errors import HolisticError


@pytest.mark.parametrize("size", [(16, 16), (40, 300), (128, 160)])
def test_scenes_are_distinct_rgb_images_in_six_equal_classes(size):
    images, labels = synthetic_scenes(3, size=size)
    assert list(Counter(labels).values()) == [3] * 6
    assert all(image.shape == (*size, 3) and image.dtype == np.uint8 for image in images)
    assert len({image.tobytes() for image in images}) == 18


def test_scene_depends_on_seed_but_not_on_count():
    scenes = synthetic_scenes(1, seed=1)[0]
    np.testing.assert_array_equal(scenes, synthetic_scenes(2, seed=1)[0][::2])
    assert not np.array_equal(scenes, synthetic_scenes(1, seed=2)[0])


def test_texture_pairs_identify_a_class_but_single_textures_do_not():
    textures = Counter(name for pairs in SCENES.values() for name in set().union(*pairs))
    pairings = Counter(frozenset(pair) for pairs in SCENES.values() for pair in pairs)
    assert min(textures.values()) >= 2
    assert max(pairings.values()) == 1


def test_written_scenes_equal_generated_arrays(tmp_path):
    write_scenes(tmp_path / "new", per_class=2, seed=3)
    paths, labels = load_dataset(tmp_path / "new")
    images, expected = synthetic_scenes(2, seed=3)
    assert labels == expected
    np.testing.assert_array_equal([np.asarray(Image.open(path)) for path in paths], images)


@pytest.mark.parametrize("arguments", [{"per_class": 0}, {"seed": -1}, {"size": (8, 100)}])
def test_invalid_arguments_raise(arguments):
    with pytest.raises(HolisticError, match="synthetic scenes need"):
        synthetic_scenes(**arguments)


def test_unwritable_directory_raises_with_its_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HolisticError, match=r"file.*cannot be written"):
        write_scenes(tmp_path / "file", per_class=1)

"""Normalisation of user-supplied image collections."""

import os
from collections.abc import Iterable

import numpy as np

from holistic_jax.data.directories import find_images, report_videos
from holistic_jax.errors import HolisticError
from holistic_jax.images.reading import ImageSource
from holistic_jax.storage.inputs import FilePath


def to_image_list(images: Iterable[ImageSource]) -> list[ImageSource]:
    """Convert an iterable or a one-column table to a list. Raise for a single image."""
    shape: tuple[int, ...] = getattr(images, "shape", ())
    if len(shape) == 2 and (table := np.asarray(images)).dtype.kind not in "buif":
        if shape[1] != 1:
            raise HolisticError(f"a table of {shape[1]} columns; pass only the column of images")
        return list(table[:, 0].tolist())
    if is_single_image(images):
        raise HolisticError("expected a list of images; put a single path or array in a list")
    return list(images)


def is_single_image(value: object) -> bool:
    """Return whether `value` is anything other than a collection of images."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
    is_one_file = isinstance(value, str | os.PathLike | bytes | bytearray | memoryview)
    return is_one_array or is_one_file or hasattr(value, "read") or not isinstance(value, Iterable)


def find_unlabelled_images(paths: Iterable[FilePath]) -> list[str]:
    """Return the images under `paths`. Raise if a path has none, since a fit would ignore it."""
    images, videos = list[str](), list[str]()
    for path in paths:
        images += (path_images := list(find_images(path, videos=videos)))
        if not path_images and os.fspath(path) not in videos[-1:]:
            raise HolisticError(f"no unlabelled image was found in {path}")
    report_videos(videos)
    return images


def expand_unlabelled_sources(
    sources: Iterable[ImageSource] | FilePath | None,
) -> list[ImageSource]:
    """Return the images under one path, or in a list of images and directories."""
    if isinstance(sources, str | os.PathLike):
        return [*find_unlabelled_images([sources])]
    images: list[ImageSource] = []
    for source in () if sources is None else to_image_list(sources):
        if isinstance(source, str | os.PathLike) and os.path.isdir(source):
            images += find_unlabelled_images([source])
        else:
            images.append(source)
    return images

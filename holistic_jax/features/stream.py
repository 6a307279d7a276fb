"""Streams images through an extractor and a compiled function, on a pool of threads."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import batched, chain, tee
from typing import Any, NamedTuple

import jax
import numpy as np

from holistic_jax.errors import HolisticError, report_input
from holistic_jax.features.cache import active_cache, get_or_compute
from holistic_jax.features.patches import FeatureExtractor, Patches
from holistic_jax.features.pixel_statistics import compute_pixel_statistics, sample_thumbnail
from holistic_jax.images import reading
from holistic_jax.images.pixels import convert_to_srgb
from holistic_jax.images.reading import ImageSource, get_source_name
from holistic_jax.inference.arrays import is_cpu_backend
from holistic_jax.parallel.processes import map_across_processes
from holistic_jax.parallel.threads import check_not_forked, map_in_threads
from holistic_jax.progress import track_progress

ACCELERATOR_BATCH = 32
MIN_BATCHED_IMAGES = 256  # a CPU processes fewer images one at a time, which avoids padding


class DecodedImage(NamedTuple):
    """An image at its working size, or the reason why it is unreadable."""

    pixels: np.ndarray | None = None
    digest: bytes = b""  # the hash of the source, set only while a cache is active
    problem: str = ""  # the reason to report; a readable image can have one too
    source_pixels: np.ndarray | None = None  # before conversion to sRGB; models store their hash


class ImageUnavailableError(HolisticError):
    """An image that was readable in an earlier pass is no longer readable."""

    def __init__(self, source: ImageSource, name: str, problem: str) -> None:
        super().__init__(f"{name} changed while it was in use: {problem}")
        self.source, self.name, self.problem = source, name, problem


def load_image(extractor: FeatureExtractor, source: ImageSource) -> DecodedImage:
    """Decode `source` at the extractor's working size, through the active cache if there is one."""
    try:
        key = reading.hash_source(source) if active_cache.get() else b""
        size = extractor.working_size
        decode = functools.cache(lambda: reading.read_source_pixels(source, size))
        source_pixels = get_or_compute((key, size), lambda: decode()[0])
        icc_profile = get_or_compute((key, "icc"), lambda: np.frombuffer(decode()[1], np.uint8))
    except HolisticError as error:
        return DecodedImage(problem=str(error))
    pixels = convert_to_srgb(source_pixels, icc_profile.tobytes())
    problem = "one flat colour" if reading.is_flat(pixels) else ""
    return DecodedImage(pixels, key, problem, source_pixels)


def get_batch_size(extractor: FeatureExtractor, images: Iterable[object]) -> int:
    """Return the number of images in each call of the extractor."""
    if not is_cpu_backend():
        return ACCELERATOR_BATCH
    is_small_job = isinstance(images, Sized) and len(images) < MIN_BATCHED_IMAGES
    return 1 if is_small_job else extractor.cpu_batch_size


def map_images(
    process_batch: Callable[[dict[int, DecodedImage]], Iterable[Any]],
    extractor: FeatureExtractor,
    images: Iterable[ImageSource],
    label: str,
    raise_on_unreadable: bool = False,
) -> Iterator[tuple[ImageSource, Any]]:
    """Yield each image in order with its result, or with None if it is unreadable.

    `process_batch` receives the readable images by index, on any thread or process. Unreadable and
    flat images are reported. A later pass sets `raise_on_unreadable`, which reports nothing and
    raises `ImageUnavailableError` for an unreadable image. `label` names the progress bar.
    """

    def load_and_process(items: Iterable[tuple[int, ImageSource]]) -> list[tuple[str, Any]]:
        batch = {index: load_image(extractor, source) for index, source in items}
        readable = {index: image for index, image in batch.items() if image.pixels is not None}
        devices = jax.local_devices()
        with jax.default_device(devices[min(batch) // batch_size % len(devices)]):
            results = dict(zip(readable, process_batch(readable) if readable else (), strict=True))
        return [(image.problem, results.get(index)) for index, image in batch.items()]

    def process_shard(shard: Iterable[tuple[int, ImageSource]]) -> Iterator[tuple[str, Any]]:
        return chain.from_iterable(map_in_threads(load_and_process, batched(shard, batch_size)))

    def get_item_name(item: tuple[int, ImageSource]) -> str:
        return get_source_name(source=item[1], index=item[0])

    check_not_forked()
    batch_size = get_batch_size(extractor, images)
    inputs, items = tee(enumerate(images))
    results = map_across_processes(process_shard, inputs, get_item_name)
    results = track_progress(results, label, len(images) if isinstance(images, Sized) else None)
    for (problem, result), (index, source) in zip(results, items, strict=True):
        if raise_on_unreadable and result is None:
            raise ImageUnavailableError(source, get_source_name(source, index), problem)
        if problem and not raise_on_unreadable:
            report_input(get_source_name(source, index), problem, skipped=result is None)
        yield source, result


def map_patches(
    function: Callable[..., Any],
    extractor: FeatureExtractor,
    images: Iterable[ImageSource],
    label: str,
    *,
    raise_on_unreadable: bool = False,
    per_image_arguments: np.ndarray | None = None,
    postprocess: Callable[[int, Any], Any] = lambda index, row: row,
) -> Iterator[tuple[ImageSource, Any]]:
    """Yield each image with its row of `function(patches)`, which comes from `compile_batched`.

    The rows of `per_image_arguments` are passed as a second argument. `postprocess(index, row)`
    runs on the worker that computed the row. See `map_images` for the other parameters.
    """

    def process_batch(batch: dict[int, DecodedImage]) -> list[Any]:
        indices = list(batch) + [min(batch)] * (get_batch_size(extractor, images) - len(batch))
        patches = _extract_patches(extractor, [batch[index] for index in indices])
        arguments = [] if per_image_arguments is None else [per_image_arguments[indices]]
        leaves, structure = jax.tree.flatten(function(patches, *arguments))
        rows = zip(batch, *map(np.asarray, leaves), strict=False)  # omits the padding rows
        return [postprocess(index, jax.tree.unflatten(structure, row)) for index, *row in rows]

    return map_images(process_batch, extractor, images, label, raise_on_unreadable)


def apply_to_image(
    function: Callable[..., Any], extractor: FeatureExtractor, source: ImageSource
) -> Any:
    """Return a batched `function`'s row for one image, or raise `HolisticError` if unreadable."""
    check_not_forked()
    image = load_image(extractor, source)
    if image.pixels is None:
        raise HolisticError(f"{get_source_name(source, 0)}: {image.problem}")
    if image.problem:
        report_input(get_source_name(source, 0), image.problem, skipped=False)
    results = function(_extract_patches(extractor, [image]))
    return jax.tree.map(lambda rows: np.asarray(rows)[0], results)


def _extract_patches(extractor: FeatureExtractor, images: list[DecodedImage]) -> Patches:
    """Return the patches of a batch with its pixel statistics, through the cache if it applies."""
    cache = active_cache.get()
    arrays = [image.pixels for image in images if image.pixels is not None]
    statistics = compute_pixel_statistics(np.stack([sample_thumbnail(array) for array in arrays]))
    if cache is None or not (extractor.is_expensive or cache.all_patches):
        return extractor(arrays)._replace(pixel_statistics=statistics)
    rows = [row for image in images if (row := cache.get((image.digest, extractor))) is not None]
    if len(rows) < len(images):
        rows = list(np.asarray(_pack_patches(extractor(arrays))))
        for image, row in zip(images, rows, strict=True):
            cache.put((image.digest, extractor), row)
    patches: Patches = _unpack_patches(np.stack(rows))
    return patches._replace(pixel_statistics=statistics)


@jax.jit
def _pack_patches(patches: Patches) -> jax.Array:
    fields = patches.descriptors, patches.positions, patches.valid[..., None]
    return jax.numpy.concatenate(fields, -1, dtype=np.float16)


@jax.jit
def _unpack_patches(packed: jax.Array) -> Patches:
    packed = packed.astype(np.float32)
    return Patches(packed[..., :-3], packed[..., -3:-1], packed[..., -1] > 0)

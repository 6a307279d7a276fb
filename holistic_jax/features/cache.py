"""A cache of decoded images and patches in a temporary file, which bounds memory use."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO

import numpy as np

MAX_BYTES = 8 * 2**30


class FeatureCache:
    """An append-only array store, limited to `MAX_BYTES` or a quarter of the free disk space."""

    def __init__(self, file: IO[bytes], all_patches: bool) -> None:
        self.all_patches = all_patches
        self._file, self._size, self._lock = file, 0, threading.Lock()
        self._capacity = min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._entries: dict[Hashable, tuple[int, tuple[int, ...], np.dtype]] = {}

    def get(self, key: Hashable) -> np.ndarray | None:
        """Return the read-only array stored under `key`, or None."""
        if key not in self._entries:
            return None
        offset, shape, dtype = self._entries[key]
        with self._lock:
            self._file.seek(offset)
            content = self._file.read(int(np.prod(shape)) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(shape)

    def put(self, key: Hashable, array: np.ndarray) -> None:
        """Store `array` under `key`. Do nothing if the cache or the disk is full."""
        with self._lock, suppress(OSError):
            if self._size + array.nbytes <= self._capacity:
                self._file.seek(self._size)
                if self._file.write(np.ascontiguousarray(array).data) == array.nbytes:
                    self._entries[key] = self._size, array.shape, array.dtype
                    self._size += array.nbytes


active_cache: ContextVar[FeatureCache | None] = ContextVar("active_cache", default=None)


def get_or_compute(key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `compute()`, memoised under `key` if a cache is active."""
    if (cache := active_cache.get()) is None:
        return compute()
    if (array := cache.get(key)) is None:
        cache.put(key, array := compute())
    return array


@contextmanager
def cached_features(*, all_patches: bool = True) -> Iterator[None]:
    """Decode each image and extract its patches once for all calls in the `with` block.

    Parameters
    ----------
    all_patches : bool, default=True
        Cache the patches of every extractor. If False, cache only those of the expensive
        extractors (`sift-intr`, `dinov2` and `siglip`). Decoded pixels are always cached.

    Notes
    -----
    Patches are stored as float16, so results can differ slightly from uncached ones. The cache
    is a temporary file of at most 8 GiB, or a quarter of the free disk space; further images are
    recomputed. A nested block uses the outer block's cache and `all_patches`.
    """
    if active_cache.get() is not None:
        yield
        return
    with tempfile.TemporaryFile(buffering=0) as file:
        cache = FeatureCache(file, all_patches)
        with active_cache.set(cache):
            yield

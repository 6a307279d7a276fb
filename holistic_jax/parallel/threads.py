"""Thread pools and their resource limits. OpenCV and JAX release the GIL, so threads suffice."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from threading import Condition, Lock, RLock

import cv2
from threadpoolctl import ThreadpoolController

from holistic_jax.errors import HolisticError

MAX_THREADS = 16

_blas_lock = RLock()  # prevents one thread from restoring a limit that another has set
_get_thread_controller = cache(ThreadpoolController)
_get_first_pid = cache(os.getpid)  # a forked child inherits the cached value


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_workers: int = MAX_THREADS
) -> Iterator[Result]:
    """Yield `function(item)` in order, with about three pending items for each worker."""
    worker_count = min(cv2.getNumberOfCPUs(), max_workers)
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(worker_count)
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > 3 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class MemoryBudget:
    """A weighted semaphore that limits the bytes reserved by all threads to `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._available = capacity
        self._queue_lock = Lock()  # prevents small reservations from starving a large one
        self._released = Condition()

    @contextmanager
    def reserve_bytes(self, size: int) -> Iterator[None]:
        """Block until `size` bytes are available. A larger `size` than the capacity runs alone."""
        size = min(size, self._capacity)
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: self._available >= size)
            self._available -= size
        try:
            yield
        finally:
            with self._released:
                self._available += size
                self._released.notify()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Between small calls, NumPy's and SciPy's idle pools busy-wait."""
    with _blas_lock, _get_thread_controller().limit(limits=1, user_api="blas"):
        yield


def check_not_forked() -> None:
    """Raise in a forked child, which lacks JAX's threads. Call this before using JAX."""
    if _get_first_pid() != os.getpid():
        raise HolisticError(
            "this process was forked from one that uses JAX, and would deadlock; "
            "start the workers with multiprocessing.get_context('spawn')"
        )

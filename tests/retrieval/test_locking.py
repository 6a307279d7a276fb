"""An index that another connection has locked."""

import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from holistic_jax import HolisticError
from holistic_jax.retrieval import index_file

# These block a read, the start of a write transaction, and its commit.
LOCK_SCRIPTS = "BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN; SELECT count(*) FROM photos"


@pytest.fixture(params=LOCK_SCRIPTS)
def lock_holder(index, request):
    with closing(sqlite3.connect(index.path, check_same_thread=False)) as connection:
        connection.executescript(request.param)
        yield connection


def test_interrupt_is_raised_while_the_lock_is_held(index, lock_holder, image_paths):
    def raise_interrupt(*_):
        raise KeyboardInterrupt(lock_holder.in_transaction)

    def remove_with_interrupt():
        interrupt_timer.start()
        index.remove("photos")

    previous_handler = signal.signal(signal.SIGINT, raise_interrupt)
    interrupt_timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    release_timer = threading.Timer(10, lock_holder.rollback)
    try:
        release_timer.start()
        with pytest.raises(KeyboardInterrupt, match="True"):
            remove_with_interrupt()
    finally:
        interrupt_timer.cancel()
        release_timer.cancel()
        signal.signal(signal.SIGINT, previous_handler)
    lock_holder.rollback()
    assert index.paths() == image_paths


def test_write_succeeds_once_the_lock_is_released(index, lock_holder, image_paths):
    threading.Timer(0.3, lock_holder.rollback).start()
    assert index.remove(image_paths[0]) == 1
    assert index.paths() == image_paths[1:]


def test_lock_timeout_raises_and_changes_nothing(index, lock_holder, image_paths, monkeypatch):
    monkeypatch.setattr(index_file, "LOCK_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(HolisticError, match="has locked the index"):
        index.remove("photos")
    lock_holder.rollback()
    assert index.paths() == image_paths

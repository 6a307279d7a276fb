"""Makes Ctrl-C and SIGTERM end the process promptly, once half-written files are removed."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from holistic_jax.storage.outputs import remove_temporary_files

INTERRUPTED_EXIT_STATUS = 130
UNWIND_TIMEOUT_SECONDS = 1
_SIGNALS = signal.SIGINT, signal.SIGTERM
_SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides it


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block, then exit without waiting for threads.

    A watchdog thread exits if the block does not end in time: native code, such as a wait for
    another process, defers signal handlers, and Python drops an exception that is raised in a
    garbage-collector callback, of which JAX has one.
    """
    interrupted = False

    def handle_signal(*_: object) -> NoReturn:
        nonlocal interrupted
        interrupted = True
        sys.unraisablehook = lambda _: None
        raise KeyboardInterrupt

    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor)
    threading.Thread(target=_run_watchdog, args=[read_descriptor], daemon=True).start()
    signal.signal(signal.SIGTERM, handle_signal)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        if interrupted:
            _exit_process()
        for signal_number in _SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)


def _run_watchdog(wakeup_descriptor: int) -> NoReturn:
    while ord(os.read(wakeup_descriptor, 1)) not in _SIGNALS:
        pass
    time.sleep(UNWIND_TIMEOUT_SECONDS)
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    _exit_process()


def _exit_process() -> NoReturn:
    remove_temporary_files()
    os._exit(INTERRUPTED_EXIT_STATUS)

"""Times functions, and whole processes with their peak memory."""

import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from typing import NamedTuple


class ProcessResult(NamedTuple):
    seconds: float
    gib: float
    output: str
    cpu: float  # seconds, over all threads


def measure_min_seconds(
    *functions: Callable[[], object],
    rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return each function's minimum time. Alternating them spreads other load evenly."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            start = clock()
            function()
            best[index] = min(best[index], clock() - start)
    return best


def create_temporary_directory() -> Path:
    """An empty directory, which `python -m benchmarks` removes when the benchmark ends."""
    return Path(mkdtemp())


def get_default_environment() -> dict[str, str]:
    """Without the shell's tuning, so that every library runs as it does once installed."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JAX_", "XLA_", "OPENBLAS_", "PYTHONDONTWRITEBYTECODE"))
        and not name.endswith("_NUM_THREADS")
    }


def run_holistic(*arguments: str | Path, cache: Path | None = None) -> ProcessResult:
    """Run the command line, with an empty compilation cache unless one is given."""
    command = Path(sysconfig.get_path("scripts"), "holistic")
    return _run_process(
        [command, *arguments], JAX_COMPILATION_CACHE_DIR=str(cache or create_temporary_directory())
    )


def run_python(*arguments: str | Path) -> ProcessResult:
    return _run_process([sys.executable, *arguments])


def _run_process(command: list[str | Path], **variables: str) -> ProcessResult:
    """A child's peak memory starts at its parent's, so callers must stay small: no JAX."""
    with TemporaryFile() as output, TemporaryFile() as errors:
        environment, start = get_default_environment() | variables, time.perf_counter()
        child = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            name = " ".join(map(str, command[:2]))
            sys.exit(f"{errors.read().decode()}{name} ended with status {child.returncode}")
        unit = 1 if sys.platform == "darwin" else 1024
        gib, cpu = usage.ru_maxrss * unit / 2**30, usage.ru_utime + usage.ru_stime
        return ProcessResult(seconds, gib, output.read().decode(), cpu)

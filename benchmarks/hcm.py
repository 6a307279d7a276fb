"""The recipe `hcm` on Scene-15, against the time that 50 TFLOP of matrix products take here."""

from collections.abc import Iterator

import numpy as np

from benchmarks.scene_split import SceneSplit
from benchmarks.table import Row, format_duration, format_memory
from benchmarks.timing import create_temporary_directory, measure_min_seconds

FLOP_BUDGET = 50e12
MATRIX_SIDE = 4096


def measure_matmul_rate() -> float:
    """Float32 operations a second, by the faster of JAX and NumPy."""
    import jax.numpy as jnp  # only now, or it would count towards the job's memory

    matrix = np.random.default_rng(0).random((MATRIX_SIDE, MATRIX_SIDE), np.float32)
    on_device = jnp.asarray(matrix)
    times = measure_min_seconds(
        lambda: jnp.matmul(on_device, on_device, precision="highest").block_until_ready(),
        lambda: matrix @ matrix,
        rounds=5,
    )
    return 2 * MATRIX_SIDE**3 / min(times)


def measure_rows() -> Iterator[Row]:
    split = SceneSplit()
    run, rate = split.run_command_line("hcm", create_temporary_directory()), measure_matmul_rate()
    description = f"`fit` and `classify`, against 50 TFLOP at {rate / 1e9:.0f} GFLOP/s"
    yield format_duration(description, run.seconds, FLOP_BUDGET / rate, "at most 1×")
    yield format_memory("Peak memory", run.gib, target="under 3 GiB")
    yield Row("Accuracy on this split", f"{split.compute_accuracy(run):.1f}")

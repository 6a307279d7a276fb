"""Prints one benchmark's table, a row at a time."""

import sys
import warnings
from importlib import import_module

from benchmarks.datasets import MissingDataError
from benchmarks.table import COLUMNS, print_table
from holistic_jax import HolisticWarning

OPTIONAL_PEERS = {"cleanlab", "nongaussian_mixtures", "onnxruntime", "openvino", "skimage"}
OPTIONAL_PEERS |= {"evoc", "umap"}

if __name__ == "__main__":
    warnings.simplefilter("ignore", HolisticWarning)  # the data sets hold copies and rare words
    try:
        benchmark = import_module(f"benchmarks.{sys.argv[1]}")
        print_table(benchmark.measure_rows(), getattr(benchmark, "COLUMNS", COLUMNS))
    except MissingDataError as error:
        print(f"Skipped: {error}.")
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PEERS:
            raise
        print(f"Skipped: `{error.name}` is not installed.")

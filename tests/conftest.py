import gc
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits
from tiny_networks import write_network

from holistic_jax.data.synthetic import synthetic_scenes
from holistic_jax.errors import HolisticError

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

UNOPTIMISED = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"


def pytest_configure(config):
    """Compilation dominates the run time, so disable optimisation and share one cache."""
    os.environ.setdefault("XLA_FLAGS", UNOPTIMISED)
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache.name)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")
    gc.set_threshold(200_000)  # as the command line does: tracing allocates long-lived objects
    # Tests must not write to the user's cache, but they read the pretrained weights from it.
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    if not hasattr(config, "workerinput"):  # an xdist worker inherits the controller's directory
        os.environ["XDG_CACHE_HOME"] = cache.name
    # NumPy is loaded already, and must round as the subprocesses that read the variable do.
    threadpool_limits(int(os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")), "blas")


@pytest.fixture
def disable_eviction(monkeypatch):
    """Keep JAX's caches, which are otherwise cleared at a point that depends on earlier tests."""
    monkeypatch.setattr("holistic_jax.inference.compilation.MAX_MEMORY_MAPS", sys.maxsize)


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds scene15/, corel5k/ and formats/."""
    if not os.environ.get("HOLISTIC_DATA"):
        pytest.skip("HOLISTIC_DATA is not set")
    return Path(os.environ["HOLISTIC_DATA"]).resolve()


@pytest.fixture(scope="session")
def pretrained_siglip():
    """Skip the test unless the pinned weights are cached or can be downloaded."""
    from holistic_jax.features.siglip import CHECKPOINT

    try:
        for file in CHECKPOINT.files:
            CHECKPOINT.locate_file(CHECKPOINT.name, file=file)
    except HolisticError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def tiny_scenes():
    """Training images and labels: twelve of each of six classes."""
    return synthetic_scenes(12, seed=0, size=(64, 64))


@pytest.fixture(scope="session")
def tiny_unseen():
    return synthetic_scenes(10, seed=1, size=(64, 64))


@pytest.fixture(scope="session")
def tiny_model(tiny_scenes):
    """The `fast` recipe. Clones of it on six classes in colour compile nothing new."""
    from holistic_jax import ContextModel

    return ContextModel("fast", size=64, gaussians=8, max_patches=4000).fit(*tiny_scenes)


@pytest.fixture(scope="session")
def tiny_captions():
    """Six words for the six classes."""
    words = {"city": "ab", "coast": "bc", "farm": "cd", "lake": "de", "mountain": "ef", "park": "f"}
    return lambda labels: [list(words[name]) for name in labels]


@pytest.fixture(scope="session")
def tiny_annotator(tiny_model, tiny_scenes, tiny_captions):
    from sklearn.base import clone

    return clone(tiny_model).fit(tiny_scenes[0], tiny_captions(tiny_scenes[1]))


@pytest.fixture(scope="session")
def tiny_hcm(tiny_scenes):
    from holistic_jax import ContextModel

    settings = {"size": 64, "gaussians": 16, "max_patches": 1000, "subsets": 40, "dirichlets": 3}
    return ContextModel("hcm", **settings).fit(*tiny_scenes)


@pytest.fixture(scope="session")
def run_python():
    """Runs a program in a new process, and checks its exit status."""

    def run_program(program, *arguments, status=0):
        command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode == status, result.stderr
        return result

    return run_program


@pytest.fixture(scope="session")
def tiny_network(tmp_path_factory):
    """Return a function from a network's name to the directory of small random weights."""
    root = tmp_path_factory.mktemp("networks")

    def get_weights_directory(name):
        if not (root / name).exists():
            write_network(root / name)
        return str(root / name)

    return get_weights_directory

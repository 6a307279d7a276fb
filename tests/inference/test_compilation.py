"""Compilation at a lower optimisation level, and eviction of compiled code."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from holistic_jax.inference.compilation import compile_function, materialise_array

X = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)


@pytest.mark.parametrize("jit", [compile_function, partial(compile_function, optimization_level=0)])
def test_compiled_function_composes_with_jit_vmap_and_grad(jit):
    function = jit(
        lambda x, axis: jax.nn.softmax(materialise_array(2 * x), axis), static_argnames="axis"
    )
    expected = softmax(2 * X, 1)
    for actual in (
        function(X, axis=1),
        jax.jit(lambda x: function(x, axis=1))(X),
        jax.jit(lambda: function(X, axis=1))(),
        jax.vmap(lambda row: function(row, axis=0))(X),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    gradient = jax.grad(lambda x: jnp.log(function(x, axis=1)[:, 0]).sum())(X)
    np.testing.assert_allclose(gradient, 2 * (np.eye(7)[0] - expected), atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="memory maps are read from /proc")
def test_compiled_code_is_evicted_at_the_memory_map_limit(run_python):
    result = run_python(
        """
        import numpy as np
        from scipy.special import log_softmax
        from holistic_jax.inference import compilation, log_smn

        def count_maps_after(patch_counts):
            for patch_count in patch_counts:
                scores = np.random.default_rng(0).normal(size=(patch_count, 3)).astype("f4")
                np.testing.assert_allclose(log_smn(scores), log_softmax(scores.mean(0)), atol=1e-5)
                with open("/proc/self/maps") as maps:
                    yield len(maps.readlines())

        unbounded = list(count_maps_after(range(2, 10)))
        compilation.MAX_MEMORY_MAPS = unbounded[2]
        compilation.CHECK_INTERVAL = 2
        print(unbounded[0], unbounded[-1], max(list(count_maps_after(range(10, 20)))[2:]))
        """
    )
    initial, unbounded, bounded = map(int, result.stdout.split())
    assert initial < unbounded
    assert bounded < unbounded

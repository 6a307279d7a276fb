"""The low-precision product, on devices that have bfloat16 and on those that lack it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from holistic_jax.inference import precision


@pytest.mark.parametrize(
    ("device", "features", "expected"),
    [
        ({"platform": "cpu"}, {"AVX512BF16": True}, jnp.bfloat16),
        ({"platform": "cpu"}, {"AVX512BF16": False, "AVX2": True}, jnp.float32),
        ({"platform": "cpu"}, {}, jnp.float32),
        ({"platform": "gpu", "compute_capability": "7.5"}, {"AVX512BF16": True}, jnp.float32),
        ({"platform": "gpu", "compute_capability": "8.0"}, {}, jnp.bfloat16),
        ({"platform": "gpu", "compute_capability": "12.0"}, {}, jnp.bfloat16),
        ({"platform": "tpu"}, {}, jnp.bfloat16),
    ],
)
def test_bfloat16_is_selected_only_with_native_support(monkeypatch, device, features, expected):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(**device)])
    monkeypatch.setattr(precision, "_get_cpu_features", lambda: features)
    assert precision.get_fast_dtype() == expected


def test_numpy_exposes_the_avx512bf16_flag():
    assert "AVX512BF16" in precision._get_cpu_features()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_fast_matmul_rounds_factors_and_accumulates_in_float32(monkeypatch, dtype):
    monkeypatch.setattr(precision, "get_fast_dtype", lambda: dtype)
    a, b = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    product, backward = jax.vjp(lambda a: precision.fast_matmul(a, b), a)
    (gradient,) = backward(jnp.ones_like(product))

    a, b = (factor.astype(dtype).astype(float) for factor in (a, b))
    assert product.dtype == gradient.dtype == np.float32
    np.testing.assert_allclose(product, a @ b, atol=1e-4)
    np.testing.assert_allclose(gradient, np.ones((64, 64)) @ b.T, rtol=1e-2, atol=1e-4)

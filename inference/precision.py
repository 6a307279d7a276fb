"""Matrix products in bfloat16, for features and networks, where that is faster than float32.

Likelihoods use `arrays.matmul` instead.
"""

from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike


def get_fast_dtype() -> np.dtype:
    """Return the data type for low-precision products on the first local device.

    Returns
    -------
    dtype : numpy.dtype
        bfloat16 if the device multiplies it natively, otherwise float32.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        is_native = _get_cpu_features().get("AVX512BF16", False)
    else:  # among accelerators, only NVIDIA GPUs before Ampere lack bfloat16
        major_version = str(getattr(device, "compute_capability", "")).split(".")[0]
        is_native = major_version not in {"5", "6", "7"}
    return np.dtype("bfloat16" if is_native else "float32")


def fast_matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """Compute `a @ b` with float32 accumulation, from factors cast to `get_fast_dtype()`.

    Parameters
    ----------
    a : array-like of shape (..., N, M)
        Left factor. bfloat16 keeps two or three decimal digits of each entry.
    b : array-like of shape (..., M, P)
        Right factor.

    Returns
    -------
    product : float32 array of shape (..., N, P)
    """
    a, b = (jnp.asarray(factor, get_fast_dtype()) for factor in (a, b))
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _get_cpu_features() -> dict[str, bool]:
    """Return NumPy's private table of CPU features, or an empty one if it is absent."""
    return getattr(import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})

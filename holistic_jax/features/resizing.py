"""A traceable equivalent of the resizing in `read_image`, for a batch of images."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from holistic_jax.errors import HolisticError
from holistic_jax.images.pixels import composite_on_white
from holistic_jax.images.reading import WorkingSize, compute_target_size, resize_image

RANGE_TOLERANCE = 0.25  # gradient steps may move float pixels this far outside [0, 1]


def resize_batch(
    pixels: Shaped[Array, "*B H W 3"], working_size: WorkingSize
) -> tuple[Shaped[Array, "B h w 3"], tuple[int, ...]]:
    """Return grey, RGB or RGBA images as one RGB batch, and their original batch shape.

    Floats are scaled from [0, 1] to [0, 255] without rounding, so they remain differentiable.
    """
    if pixels.ndim >= 2 and pixels.shape[-1] > 4:
        pixels = pixels[..., None]
    is_float = jnp.issubdtype(pixels.dtype, jnp.floating)
    if not (is_float or pixels.dtype == np.uint8) or pixels.ndim < 3 or pixels.shape[-1] == 2:
        raise HolisticError(
            "expected uint8 images, or floats from 0 to 1, of shape (batch, height, width) or "
            f"(batch, height, width, 3), not {pixels.dtype} of shape {pixels.shape}"
        )
    batch_shape, (height, width) = pixels.shape[:-3], pixels.shape[-3:-1]
    batch = pixels.reshape(-1, *pixels.shape[-3:])
    batch = 255 * batch.astype(np.float32) if is_float else batch
    if batch.shape[-1] == 4 and is_float:
        batch = 255 - (255 - batch[..., :3]) * batch[..., 3:] / 255
    elif batch.shape[-1] == 4:
        batch = composite_on_white(batch)
    new_height, new_width = compute_target_size(height, width, working_size)
    if (new_height, new_width) != (height, width):
        # Resizing is linear along each axis, so resizing the identity gives its matrix.
        rows = resize_image(np.eye(height, dtype=np.float32), new_height, height, working_size)
        columns = resize_image(np.eye(width, dtype=np.float32), new_width, width, working_size)
        if not is_float and getattr(working_size, "interpolation", "area") == "bilinear":
            # Pillow rounds to 8 bits between its horizontal and vertical passes.
            horizontal = jnp.einsum("bhwc,xw->bhxc", batch, columns, precision="highest")
            batch, columns = jnp.floor(horizontal + 0.5), np.eye(new_width, dtype=np.float32)
        resized = jnp.einsum("yh,bhwc,xw->byxc", rows, batch, columns, precision="highest")
        batch = resized if is_float else jnp.floor(resized + 0.5).astype(np.uint8)
    return jnp.broadcast_to(batch, (*batch.shape[:3], 3)), batch_shape


def is_in_range(pixels: Shaped[Array, "*B H W 3"], count: int) -> Bool[Array, " count"] | np.bool_:
    """Return which of `count` images have values in range. Traced code cannot raise for them."""
    if pixels.dtype == np.uint8:
        return np.True_
    return jnp.all(jnp.abs(pixels.reshape(count, -1) - 0.5) <= 0.5 + RANGE_TOLERANCE, 1)

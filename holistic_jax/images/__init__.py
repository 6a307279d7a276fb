"""Image decoding, orientation and pixel formats, without JAX."""

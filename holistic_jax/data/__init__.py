"""Loading of images, class directories and label files, without importing JAX."""

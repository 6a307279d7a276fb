"""The entry point of `python -m holistic_jax`."""

from holistic_jax.cli import main

if __name__ == "__main__":
    main()

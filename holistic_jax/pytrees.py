"""Pytree helpers. Fitted layers are named tuples of arrays, which `jit` and files accept."""

from collections.abc import Iterable

import jax
import numpy as np


@jax.tree_util.register_static
class StaticInt(int):
    """An integer in a pytree that determines array shapes, and that `jit` must not trace."""


def stack_trees[Tree](trees: Iterable[Tree]) -> Tree:
    """Stack the leaves of pytrees with the same structure along a new first axis."""
    stack: Tree = jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
    return stack

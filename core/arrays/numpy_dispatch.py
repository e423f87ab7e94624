"""Runs a kernel in NumPy, whose call overhead on small arrays is below a framework's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trsolver.arrays.numpy_backend import NumpyBackend
from trsolver.arrays.trees import get_leaves, tree_map
from trsolver.backend import Array

_NUMPY_BACKEND = NumpyBackend()


def are_arrays_small(arguments: Any, max_size: int) -> bool:
    """Return whether every array in the tree `arguments` has at most `max_size` elements."""
    arrays = (leaf for leaf in get_leaves(arguments) if not isinstance(leaf, float))
    return all(math.prod(array.shape) <= max_size for array in arrays)


def run_in_numpy(
    kernel: Callable[..., Any], arguments: Any, from_numpy: Callable[[Any], Array]
) -> Any:
    """Run `kernel` on NumPy views of `arguments`.

    :param arguments: a tree of floats and of CPU tensors that have a `numpy` method.
    :param from_numpy: converts each array of the result to the framework's type.
    """
    views = tree_map(lambda leaf: leaf if isinstance(leaf, float) else leaf.numpy(), arguments)
    with np.errstate(all="ignore"):
        return tree_map(from_numpy, _NUMPY_BACKEND.run(kernel, *views))

"""Each namespace that trsolver patches must agree with `array_api_strict` at ranks 0 to 4."""

from itertools import product
from typing import NamedTuple

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose

from trsolver.arrays.numpy_backend import NumpyBackend
from trsolver.arrays.trees import tree_map

RANKS = range(5)
AXIS_SIZES = (2, 3, 4, 5)


class Library(NamedTuple):
    xp: object
    from_numpy: object


@pytest.fixture(params=["numpy", "torch", "tensorflow"])
def library(request):
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        from trsolver.adapters.torch.backend import TorchBackend

        return Library(TorchBackend().xp, module.tensor)
    if request.param == "tensorflow":
        from trsolver.adapters.tensorflow import namespace

        return Library(namespace, module.constant)
    return Library(NumpyBackend().xp, lambda array: array[()])  # rank 0 becomes a NumPy scalar


def get_shape(rank):
    return AXIS_SIZES[len(AXIS_SIZES) - rank :]


def create_array(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).uniform(0.5, 2, shape))


def assert_conforms(library, function_name, *arguments, **keywords):
    def call_function(xp, from_numpy):
        function = getattr(xp.linalg if function_name == "vector_norm" else xp, function_name)
        inputs = tree_map(lambda a: from_numpy(a) if isinstance(a, np.ndarray) else a, arguments)
        return function(*inputs, **keywords)

    def assert_equal(actual, expected):
        message = f"{function_name} with {keywords}"
        assert_allclose(
            np.asarray(actual), np.from_dlpack(expected), rtol=1e-12, strict=True, err_msg=message
        )

    actual = call_function(*library)
    expected = call_function(array_api_strict, array_api_strict.asarray)
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    tree_map(assert_equal, actual, expected)


@pytest.mark.parametrize("rank", RANKS)
def test_elementwise_functions(library, rank):
    a, b = create_array(get_shape(rank)), create_array(get_shape(rank), seed=1)
    for name in ("abs", "exp", "log", "sqrt", "ones_like", "zeros_like"):
        assert_conforms(library, name, a)
    for operands in ((a, b), (a, 1.1), (1.1, b), (a, create_array(()))):
        assert_conforms(library, "where", np.asarray(a > b), *operands)
    for name in ("maximum", "minimum"):
        assert_conforms(library, name, a, b)
        assert_conforms(library, name, create_array(()), b)
    for bounds in ({}, {"min": 0.9}, {"max": 1.1}, {"min": 0.9, "max": 1.1}):
        assert_conforms(library, "clip", a, **bounds)


@pytest.mark.parametrize("rank", RANKS)
def test_reductions(library, rank):
    array = create_array(get_shape(rank))
    axes = [None, *range(-rank, rank), *([(0, -1)] if rank > 1 else [])]
    for axis, keepdims in product(axes, (False, True)):
        assert_conforms(library, "all", np.asarray(array > 0.6), axis=axis, keepdims=keepdims)
        for name in ("sum", "mean", "max", "min", "vector_norm"):
            assert_conforms(library, name, array, axis=axis, keepdims=keepdims)


@pytest.mark.parametrize("rank", RANKS)
def test_shape_functions(library, rank):
    a, b = create_array(get_shape(rank)), create_array(get_shape(rank), seed=1)
    assert_conforms(library, "reshape", a, (1, -1))
    assert_conforms(library, "permute_dims", a, tuple(reversed(range(rank))))
    assert_conforms(library, "concat", [a, b], axis=None)
    for axis in range(-rank - 1, rank + 1):
        assert_conforms(library, "stack", [a, b], axis=axis)
    for axis in range(-rank, rank):
        assert_conforms(library, "concat", [a, b], axis=axis)
        assert_conforms(library, "unstack", a, axis=axis)
    if rank > 1:
        assert_conforms(library, "matrix_transpose", a)


@pytest.mark.parametrize(("left_rank", "right_rank"), list(product(RANKS[1:], repeat=2)))
def test_products_broadcast_over_batch_axes(library, left_rank, right_rank):
    left, right = create_array(get_shape(left_rank)), create_array(get_shape(right_rank), seed=1)
    assert_conforms(library, "vecdot", left, right)
    for axis in range(-min(left_rank, right_rank), 0):
        assert_conforms(library, "vecdot", left, right, axis=axis)
    assert_conforms(library, "matmul", left, right if right_rank == 1 else right.mT.copy())

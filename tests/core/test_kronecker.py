import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm

from trsolver import FunctionProblem, Kronecker, TRSolver
from trsolver.backend import Backend
from trsolver.problems.trainable import ParameterBlock

BACKEND = Backend(np)


def create_inverse(blocks, gradients):
    preconditioner = Kronecker()
    state = preconditioner.init_state(BACKEND, blocks, gradients[0])
    for gradient in gradients:
        with np.errstate(invalid="ignore"):
            unit = gradient / np.linalg.norm(gradient)
            state = preconditioner.update_state(BACKEND, blocks, state, unit)
    return preconditioner.create_inverse(BACKEND, blocks, state, gradients[0])


def to_dense_matrix(operator, size):
    return np.column_stack([operator(column) for column in np.eye(size)])


def test_preconditioner_approximates_root_of_gradient_covariance():
    rng = np.random.default_rng(0)
    left, right = (
        np.linalg.qr(rng.standard_normal((n, n)))[0] * np.geomspace(1, 5, n) for n in (12, 16)
    )
    gradients = [(left @ rng.standard_normal((12, 16)) @ right.T).ravel() for _ in range(200)]
    inverse = to_dense_matrix(create_inverse([ParameterBlock((12, 16), True)], gradients), 12 * 16)
    root = sqrtm(np.kron(left @ left.T, right @ right.T))
    assert np.linalg.cond(root) > 24
    assert np.linalg.cond(inverse @ root) < 1.8


def test_preconditioner_is_positive_definite_with_zero_gradient_block():
    rng = np.random.default_rng(0)
    blocks = [
        ParameterBlock((3, 4), True),
        ParameterBlock((3,), True),
        ParameterBlock((2, 2), True),
        ParameterBlock((), True),
    ]
    gradients = rng.standard_normal((3, 20)) * np.repeat([1, 1e-6, 0, 5], [12, 3, 4, 1])
    inverse = to_dense_matrix(create_inverse(blocks, gradients), 20)
    assert_allclose(inverse, inverse.T, atol=1e-9)
    assert np.linalg.eigvalsh(inverse).min() > 0


def test_problem_without_layers_is_refused():
    problem = FunctionProblem(lambda x: x @ x, [1.0], grad=lambda x: 2 * x, hvp=lambda x, v: 2 * v)
    with pytest.raises(ValueError, match="layers"):
        TRSolver(problem, "steihaug", preconditioner=Kronecker())

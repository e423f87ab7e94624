"""Matrices and functions with known solutions."""

import numpy as np
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar, rosen, rosen_der, rosen_hess_prod

from trsolver import FunctionProblem

THESIS_METHODS = ["step", "dogleg", "subspace", "low-cost"]
METHODS = ["auto", *THESIS_METHODS, "steihaug", "gltr"]
KINDS = ["definite", "indefinite", "singular", "hard", "identity"]
ROSENBROCK = rosen, [-1.2, 1.0], rosen_der, rosen_hess_prod


def create_quadratic(kind, size, seed):
    """Return a symmetric B and a unit g. For "hard", g is orthogonal to the lowest eigenvector."""
    rng = np.random.default_rng(seed)
    vectors = np.linalg.qr(rng.normal(size=(size, size)))[0]
    values, grad = rng.uniform(0.5, 10, size), rng.normal(size=size)
    if kind == "indefinite":
        values[: 1 + size // 3] *= -1
    elif kind == "singular":
        values[: size // 2] = 0
    elif kind == "hard":
        values[0], grad[0] = -3, 0
    elif kind == "identity":
        values[:] = 2
    matrix = vectors * values @ vectors.T
    return (matrix + matrix.T) / 2, vectors @ grad / np.linalg.norm(grad)


def generate_quadratics(kinds=KINDS):
    return st.builds(
        create_quadratic, st.sampled_from(kinds), st.integers(2, 12), st.integers(0, 10**6)
    )


RADII = st.floats(-3, 2).map(lambda exponent: 10**exponent)


def compute_model_decrease(matrix, grad, step):
    return -(grad @ step + step @ matrix @ step / 2)


def compute_cauchy_decrease(matrix, grad, radius):
    curvature = grad @ matrix @ grad
    length = min(
        radius / np.linalg.norm(grad), grad @ grad / curvature if curvature > 0 else np.inf
    )
    return compute_model_decrease(matrix, grad, -length * grad)


def compute_optimal_decrease(matrix, grad, radius):
    """By strong duality: the minimum of ½gᵀ(B + λI)⁻¹g + ½λΔ² over λ ≥ max(0, −λ_min)."""
    min_shift = max(0, -np.linalg.eigvalsh(matrix)[0])

    def compute_dual_bound(exponent):
        shift = min_shift + 10**exponent
        return (
            grad @ np.linalg.solve(matrix + shift * np.eye(len(grad)), grad) + shift * radius**2
        ) / 2

    return minimize_scalar(compute_dual_bound, bounds=(-11, 5), options={"xatol": 1e-10}).fun


def create_separable_case(value, slope, curvature, x0):
    return lambda x: value(x).sum(), x0, slope, lambda x, v: curvature(x) * v


def scale_case(case, loss_scale=1.0, units=1.0):
    loss, x0, grad, hvp = case

    def divide_by_units(x):
        return x / np.asarray(units, x.dtype)

    return (
        lambda x: loss_scale * loss(divide_by_units(x)),
        np.multiply(x0, units),
        lambda x: loss_scale * divide_by_units(grad(divide_by_units(x))),
        lambda x, v: loss_scale * divide_by_units(hvp(divide_by_units(x), divide_by_units(v))),
    )


def create_numpy_problem(case):
    loss, x0, grad, hvp = case
    return FunctionProblem(loss, x0, grad=grad, hvp=hvp)


SADDLE = (
    lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4,
    [0.0, 0.0],
    lambda p: np.array([2 * p[0], 4 * p[1] ** 3 - 2 * p[1]]),
    lambda p, v: np.array([2, 12 * p[1] ** 2 - 2]) * v,
)
X_MINUS_LOG = create_separable_case(
    lambda x: x - np.log(x), lambda x: 1 - 1 / x, lambda x: x**-2, [5.0]
)

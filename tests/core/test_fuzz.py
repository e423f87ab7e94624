"""Random problems with known minimizers. FUZZ_CASES overrides the number of cases."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from tests.core.fuzz_cases import draw_inexact_case
from trsolver import FunctionProblem, Status, TRSolver
from trsolver.selection.methods import METHODS

CASE_COUNT = int(os.environ.get("FUZZ_CASES", 0))

# Convex functions of z = A(x − x*) with the minimum 0 at z = 0, each with two derivatives.
ELEMENTWISE_LOSSES = [
    (lambda z: z * z, lambda z: 2 * z, lambda z: 2 + 0 * z),
    (lambda z: z**4, lambda z: 4 * z**3, lambda z: 12 * z * z),
    (lambda z: np.hypot(1, z) - 1, lambda z: z / np.hypot(1, z), lambda z: np.hypot(1, z) ** -3),
    (lambda z: np.expm1(z) - z, np.expm1, np.exp),
]


class FuzzCase(NamedTuple):
    problem: FunctionProblem
    method: str
    # (f(x) − f*) / (f(x0) − f*), computed in float64 from x*, without the problem's functions.
    compute_relative_gap: Callable
    gap_tolerance: float  # within it, x is a minimizer at the problem's precision
    injects_nan: bool
    loss_scale: float
    is_badly_scaled: bool


def draw_case(seed):
    rng = np.random.default_rng(seed)
    size, dtype = rng.choice([1, 2, 5, 20]), [np.float32, np.float64][rng.integers(2)]
    value, slope, curvature = ELEMENTWISE_LOSSES[rng.integers(len(ELEMENTWISE_LOSSES))]
    units = 10 ** (rng.choice([0, 3]) * rng.uniform(-1, 1, size))
    matrix = (np.linalg.qr(rng.normal(size=(size, size)))[0] / units).astype(dtype)
    minimizer, x0 = (units * rng.normal(size=(2, size))).astype(dtype)
    scale, offset = float(10.0 ** rng.integers(-8, 9)), float(rng.choice([0, 0, 1, -1]))
    nan_probabilities = rng.choice([0, 0, 0.02, 0.3]) * (rng.random(3) < 0.5)

    def inject_nan(function, probability):
        return lambda *args: function(*args) * (np.nan if rng.random() < probability else 1)

    def compute_z(x):
        return matrix @ (x - minimizer)

    loss, grad, hvp = map(
        inject_nan,
        (
            lambda x: scale * (value(compute_z(x)).sum() + offset),
            lambda x: scale * slope(compute_z(x)) @ matrix,
            lambda x, v: scale * (curvature(compute_z(x)) * (matrix @ v)) @ matrix,
        ),
        nan_probabilities,
    )
    method = str(rng.choice(["auto"] * 4 + list(METHODS)))
    problem = FunctionProblem(loss, x0, grad=grad, hvp=hvp, gnvp=hvp)
    if rng.random() < 0.2:
        value, offset = np.square, 0.0
        residuals = inject_nan(lambda x: scale**0.5 * compute_z(x), nan_probabilities[0] / 10)
        problem = FunctionProblem(x0=x0, residuals=residuals)

    def compute_gap(x):
        return value(compute_z(x.astype(np.float64))).sum()

    return FuzzCase(
        problem,
        method,
        lambda x: compute_gap(x) / compute_gap(x0),
        np.finfo(dtype).eps ** 0.5 * (1 + abs(offset) / compute_gap(x0)),
        nan_probabilities.any(),
        scale,
        (units != 1).any(),
    )


def get_max_relative_gap(case):
    """Return the largest gap that 150 iterations may leave. Returning x0 leaves a gap of 1."""
    if case.method in ("auto", "newton-cg"):
        return 0.0
    # The other methods do not rescale the variables, and the thesis's λ has the units of the loss.
    if case.method in ("steihaug", "gltr"):
        return 0.5 if case.is_badly_scaled else 0.0
    return 0.99 if case.is_badly_scaled or case.loss_scale < 1e-4 else 0.0


@pytest.mark.parametrize("seed", range(CASE_COUNT or 300))
def test_solver_approaches_known_minimizer(seed):
    case = draw_case(seed)
    result = TRSolver(case.problem, case.method, seed=seed).run(max_iter=150)
    gap = case.compute_relative_gap(result.x)
    assert np.isfinite(result.x).all()
    assert not result.success or gap <= case.gap_tolerance
    if case.injects_nan:  # a NaN may end the run, but never at a worse point than x0
        assert gap <= 1 + case.gap_tolerance
        if case.method == "auto" and result.status is not Status.NON_FINITE:
            assert gap <= case.gap_tolerance
        return
    assert gap <= max(get_max_relative_gap(case), case.gap_tolerance)
    assert result.status is Status.CONVERGED or (
        case.method != "auto" and result.status is Status.MAX_ITER
    )


def test_inexact_problems_are_solved_without_false_success():
    false_successes, unsolved, well_posed_count = [], [], 0
    for seed in range(CASE_COUNT or 100):
        case = draw_inexact_case(seed)
        result = case.solve_with_defaults()
        is_minimizer = case.is_well_posed and case.compute_gap(result.x) <= case.get_gap_tolerance()
        well_posed_count += case.is_well_posed
        if result.success and not is_minimizer:
            false_successes.append(seed)
        elif case.is_well_posed and not result.success:
            unsolved.append(seed)
    print(f"{well_posed_count=}, {false_successes=}, {unsolved=}")
    assert not false_successes
    assert len(unsolved) <= 0.02 * well_posed_count

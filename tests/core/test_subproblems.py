import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.core.reference_problems import (
    RADII,
    compute_cauchy_decrease,
    compute_model_decrease,
    compute_optimal_decrease,
    create_quadratic,
    generate_quadratics,
)
from trsolver.subproblems.dense import DenseSubproblem
from trsolver.subproblems.dogleg import Dogleg
from trsolver.subproblems.gltr import GLTR
from trsolver.subproblems.quadratic_model import QuadraticModel
from trsolver.subproblems.steihaug import Steihaug
from trsolver.subproblems.step import NewtonStep
from trsolver.subproblems.subspace import LowCostSubspace, Subspace

SOLVERS = [NewtonStep, Dogleg, Subspace, LowCostSubspace, Steihaug, GLTR]


def create_model(arrays, matrix, grad, tolerance=1e-4, iterations=30, **options):
    product = arrays.create_operator(matrix)
    return QuadraticModel(
        arrays.backend, arrays.from_numpy(grad), product, tolerance, iterations, **options
    )


@given(case=generate_quadratics(), radius=RADII)
def test_dense_step_is_optimal(case, radius):
    step = DenseSubproblem(*case).solve(radius)
    assert np.linalg.norm(step.vector) <= radius * (1 + 1e-12)
    assert step.decrease == pytest.approx(compute_model_decrease(*case, step.vector))
    assert step.decrease == pytest.approx(compute_optimal_decrease(*case, radius), rel=1e-6)


def test_dense_step_solves_exact_hard_case():
    step = DenseSubproblem(np.diag([-1.0, 1.0]), np.array([0.0, 1.0])).solve(2.0)
    assert_allclose(np.abs(step.vector), [3.75**0.5, 0.5])


@pytest.mark.parametrize("solver", SOLVERS)
@given(
    case=generate_quadratics(),
    radius=RADII,
    iterations=st.sampled_from([1, 3, 30]),
    preconditioned=st.booleans(),
    warm_started=st.booleans(),
)
def test_step_is_feasible_and_achieves_cauchy_decrease(
    arrays, solver, case, radius, iterations, preconditioned, warm_started
):
    matrix, grad = case
    rng = np.random.default_rng(0)
    preconditioner = rng.uniform(0.2, 5, len(grad)) if preconditioned else np.ones(len(grad))
    model = create_model(arrays, matrix, grad, iterations=iterations)
    model.precondition = (
        arrays.create_operator(np.diag(1 / preconditioner)) if preconditioned else None
    )
    model.warm_start = arrays.from_numpy(0.1 * rng.normal(size=len(grad))) if warm_started else None
    subproblem = solver(model)
    # Steihaug and GLTR measure the radius in the preconditioner's norm.
    norm_weights = np.sqrt(preconditioner) if solver in (Steihaug, GLTR) else np.ones(len(grad))
    tolerance = 30 * arrays.eps**0.5 if solver in (Subspace, LowCostSubspace) else 3000 * arrays.eps

    for current_radius in (radius, radius / 4, radius / 16):
        step = subproblem.solve(current_radius)
        p = arrays.to_numpy(step.vector)
        assert np.linalg.norm(norm_weights * p) == pytest.approx(step.norm, rel=1e-3)
        assert step.norm <= current_radius * (1 + 100 * arrays.eps)
        assert not step.on_boundary or step.norm == pytest.approx(current_radius, rel=1e-3)
        actual, slack = (
            compute_model_decrease(matrix, grad, p),
            tolerance * (step.norm + step.norm**2),
        )
        assert step.decrease == pytest.approx(actual, abs=slack)
        cauchy_decrease = compute_cauchy_decrease(
            matrix / np.outer(norm_weights, norm_weights), grad / norm_weights, current_radius
        )
        assert actual >= (0 if solver is NewtonStep else cauchy_decrease) - slack


@pytest.mark.parametrize("solver", SOLVERS)
@given(case=generate_quadratics(["definite"]))
def test_large_radius_gives_newton_step(arrays, solver, case):
    step = solver(create_model(arrays, *case, tolerance=1e-5)).solve(100.0)
    assert not step.on_boundary
    assert_allclose(arrays.to_numpy(step.vector), -np.linalg.solve(*case), atol=1e-3)


@given(case=generate_quadratics(["definite", "indefinite", "singular"]), radius=RADII)
def test_gltr_is_optimal_on_full_krylov_subspace(arrays, case, radius):
    step = GLTR(create_model(arrays, *case, tolerance=0.0)).solve(radius)
    achieved = compute_model_decrease(*case, arrays.to_numpy(step.vector))
    assert achieved == pytest.approx(compute_optimal_decrease(*case, radius), rel=1e-3)


@given(case=generate_quadratics(["definite"]), radius=RADII)
def test_subspace_step_is_optimal_in_its_span(arrays, case, radius):
    matrix, grad = case
    plane = np.linalg.qr(np.column_stack([grad, np.linalg.solve(matrix, grad)]))[0]
    step = Subspace(create_model(arrays, matrix, grad, tolerance=1e-6)).solve(radius)
    optimal_decrease = compute_optimal_decrease(plane.T @ matrix @ plane, plane.T @ grad, radius)
    assert compute_model_decrease(matrix, grad, arrays.to_numpy(step.vector)) == pytest.approx(
        optimal_decrease, rel=1e-3
    )


def test_dogleg_step_lies_on_second_segment(arrays):
    matrix, grad = np.diag([1.0, 10.0]), np.array([1.0, 1.0])
    cauchy, newton = -grad * 2 / 11, np.array([-1, -0.1])
    midpoint = (cauchy + newton) / 2
    step = Dogleg(create_model(arrays, matrix, grad)).solve(float(np.linalg.norm(midpoint)))
    assert_allclose(arrays.to_numpy(step.vector), midpoint, rtol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["definite", "indefinite"])
def test_smaller_radius_computes_no_new_product(arrays, solver, kind):
    model = create_model(arrays, *create_quadratic(kind, 10, 1))
    subproblem = solver(model)
    norm = subproblem.solve(10.0).norm
    products = model.product.calls
    for shrink in (0.9, 0.25, 0.01):
        subproblem.solve(shrink * norm)
    assert model.product.calls == products


@pytest.mark.parametrize("solver", [Dogleg, LowCostSubspace])
def test_small_radius_computes_one_product(arrays, solver):
    model = create_model(arrays, *create_quadratic("definite", 10, 1))
    solver(model).solve(1e-3)
    assert model.product.calls == 1

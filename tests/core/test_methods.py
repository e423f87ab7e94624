import math
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trsolver
from tests.core.reference_problems import (
    METHODS,
    ROSENBROCK,
    SADDLE,
    THESIS_METHODS,
    create_numpy_problem,
    create_quadratic,
    create_separable_case,
)
from trsolver import EisenstatWalker, FunctionProblem, Status, TRSolver

MOMENTA = [trsolver.FixedMomentum(), trsolver.SubspaceMomentum(), trsolver.AdaptiveMomentum()]


def create_diagonal_quadratic(curvature, x0):
    return create_separable_case(
        lambda x: curvature * x**2 / 2, lambda x: curvature * x, lambda x: curvature, x0
    )


@pytest.mark.parametrize("method", [*METHODS, "newton-cg"])
def test_method_solves_rosenbrock(arrays, method):
    result = TRSolver(arrays.problem(*ROSENBROCK), method).run()
    assert result.success
    assert_allclose(arrays.to_numpy(result.x), 1, atol=max(1e-6, 300 * arrays.eps))


@pytest.mark.parametrize("method", METHODS)
def test_method_reaches_tight_gtol_in_twenty_variables(method):
    loss, _, grad, hvp = ROSENBROCK
    problem = FunctionProblem(lambda x: loss(x) + 7, np.zeros(20), grad=grad, hvp=hvp)
    result = TRSolver(problem, method, forcing=EisenstatWalker(maximum=0.1)).run(gtol=1e-10)
    assert result.status is Status.CONVERGED
    assert np.linalg.norm(grad(result.x)) <= 1e-10
    assert result.loss == loss(result.x) + 7


@pytest.mark.parametrize("method", THESIS_METHODS)
@pytest.mark.parametrize("momentum", MOMENTA, ids=lambda part: type(part).__name__)
def test_momentum_changes_trajectory_but_not_minimizer(arrays, method, momentum):
    baseline = TRSolver(arrays.problem(*ROSENBROCK), method).run(max_iter=15)
    result = TRSolver(arrays.problem(*ROSENBROCK), method, momentum=momentum).run()
    assert_allclose(arrays.to_numpy(result.x), 1, atol=max(1e-6, 1000 * arrays.eps))
    assert result.history[14].loss != baseline.loss


def test_subspace_momentum_handles_underflowing_dot_products():
    problem = create_numpy_problem((SADDLE[0], [1.0, 0.0], *SADDLE[2:]))
    solver = TRSolver(problem, "step", radius=1.0, momentum=trsolver.SubspaceMomentum())
    assert abs(solver.run(max_iter=90).x[0]) < 1e-80


def test_fixed_momentum_follows_equation_3_8():
    problem = create_numpy_problem(create_diagonal_quadratic(1.0, [10.0]))
    solver = TRSolver(problem, "step", radius=1.0, momentum=trsolver.FixedMomentum(0.5))
    assert solver.run(max_iter=2).x == pytest.approx(10 - 1 - (2 + 0.5 * 1))


def test_adaptive_momentum_follows_equations_3_9_to_3_12():
    problem = create_numpy_problem(create_diagonal_quadratic(1.0, [10.0]))
    solver = TRSolver(problem, "step", radius=0.1, momentum=trsolver.AdaptiveMomentum())
    assert solver.run(max_iter=2).x == pytest.approx(9.7 - 0.2 * 0.2)  # β is the step's length


@pytest.mark.parametrize("method", THESIS_METHODS)
def test_radius_and_damping_follow_algorithms_6_and_11(method):
    history = TRSolver(create_numpy_problem(ROSENBROCK), method).run(max_iter=45).history
    assert (history[0].radius, history[0].damping) == (0.001, 0.1)
    assert not all(record.accepted for record in history)
    for record, next_record in pairwise(history):
        on_boundary = record.step_norm == pytest.approx(record.radius)
        assert record.accepted == (record.rho >= 0.25)
        grown = 2 * record.radius if record.rho > 0.75 and on_boundary else record.radius
        assert next_record.radius == pytest.approx(
            grown if record.accepted else record.step_norm / 4
        )
        decay = 0.9 if record.accepted and not on_boundary else 1
        assert next_record.damping == pytest.approx(decay * record.damping)


def test_initial_damping_exceeds_lowest_eigenvalue():
    record = TRSolver(
        create_numpy_problem(create_diagonal_quadratic(np.array([-5.0, 1, 2]), [1.0, 1, 1])),
        "dogleg",
    ).step()
    assert record.damping == pytest.approx(1.2 * 5)


def test_only_penalize_weights_moves_minimizer():
    case = create_separable_case(lambda x: (x - 1) ** 2 / 2, lambda x: x - 1, np.ones_like, [0.0])
    for penalize_weights, minimizer in ((False, 1.0), (True, 1 / 1.1)):
        damping = trsolver.LanczosDamping(decay=1.0, penalize_weights=penalize_weights)
        result = TRSolver(create_numpy_problem(case), "step", damping=damping).run(max_iter=40)
        assert result.x == pytest.approx(minimizer)
        assert result.loss == pytest.approx((minimizer - 1) ** 2 / 2)


def test_cg_iteration_limit_follows_thesis():
    problem = create_numpy_problem(create_diagonal_quadratic(np.logspace(0, 8, 300), np.ones(300)))
    settings = {"forcing": trsolver.FixedTolerance(0), "damping": None, "preconditioner": None}
    history = TRSolver(problem, "step", **settings).run(max_iter=131).history
    assert [history[k].cg_iterations for k in (0, 100, 130)] == [10, 10, 13]


def test_backtracking_returns_first_armijo_length():
    search = trsolver.Backtracking()
    assert search.find_step_length(lambda t: t - 6 * t * t, slope=-1.0) == 0.125
    assert search.find_step_length(lambda t: math.nan if t > 0.3 else t, slope=-1.0) == 0.25
    assert search.find_step_length(lambda t: -t, slope=-1.0) is None


def test_line_search_converges_with_infinite_radius():
    settings = {"radius": math.inf, "line_search": trsolver.Backtracking(), "damping": None}
    result = TRSolver(create_numpy_problem(ROSENBROCK), "step", **settings).run(gtol=1e-9)
    assert_allclose(result.x, 1, atol=1e-8)
    assert all(record.accepted for record in result.history)


def test_newton_cg_matches_dense_reference():
    loss, x0, grad, _ = ROSENBROCK

    def compute_gauss_newton_matrix(x):
        jacobian = np.array([[-20 * x[0], 10], [-1, 0]])
        return 2 * jacobian.T @ jacobian

    x, damping, lengths = np.array(x0), 1.0, set()
    problem = FunctionProblem(
        loss, x0, grad=grad, hvp=np.add, gnvp=lambda x, v: compute_gauss_newton_matrix(x) @ v
    )
    solver = TRSolver(problem, "newton-cg")
    for _ in range(15):
        g, damped = grad(x), compute_gauss_newton_matrix(x) + damping * np.eye(2)
        s = -g * (g @ g) / (g @ damped @ g)
        if np.linalg.norm(damped @ s + g) > 0.1 * np.linalg.norm(g):
            s = -np.linalg.solve(damped, g)
        t = next(t for t in 0.5 ** np.arange(30) if loss(x + t * s) <= loss(x) + 1e-4 * t * g @ s)
        rho = (loss(x + t * s) - loss(x)) / (
            t * g @ s + t * t * s @ compute_gauss_newton_matrix(x) @ s / 2
        )
        record = solver.step()
        assert (record.damping, record.rho) == pytest.approx((damping, rho))
        x, damping = x + t * s, damping * (2 / 3 if rho >= 0.75 else 3 / 2 if rho < 0.25 else 1)
        assert_allclose(solver.state.x, x, rtol=1e-7)
        lengths.add(t)
    assert len(lengths) > 1


@pytest.mark.parametrize("method", ["steihaug", "gltr"])
def test_custom_preconditioner_is_applied(method):
    matrix, grad = create_quadratic("definite", 12, 0)

    class ExactPreconditioner:
        def inverse(self, backend, grad, damping):
            return lambda r: np.linalg.solve(matrix, r)

    case = lambda x: x @ matrix @ x / 2 + grad @ x, np.zeros(12), lambda x: matrix @ x + grad
    problem = create_numpy_problem((*case, lambda x, v: matrix @ v))
    result = TRSolver(problem, method, preconditioner=ExactPreconditioner(), radius=100).run(
        max_iter=1
    )
    assert result.product_evaluations == 1
    assert_allclose(result.x, -np.linalg.solve(matrix, grad))

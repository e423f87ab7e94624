import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der, rosen_hess_prod

from trsolver import FunctionProblem, TRSolver
from trsolver.preconditioners.lbfgs import LbfgsHistory
from trsolver.subproblems.lbfgs_cg import LbfgsPreconditionedCg
from trsolver.subproblems.quadratic_model import QuadraticModel


def create_symmetric_matrix(lowest=0.1, size=12):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return (basis * np.linspace(lowest, 5, size)) @ basis.T, rng


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_lbfgs_inverse_matches_dense_bfgs(arrays, count, is_scaled):
    matrix, rng = create_symmetric_matrix()
    steps, scaling = rng.normal(size=(count, 12)), rng.uniform(1, 9, 12) ** is_scaled
    pairs = [(arrays.from_numpy(s), arrays.from_numpy(matrix @ s)) for s in steps]
    history = LbfgsHistory(capacity=5).add_pairs(arrays.backend, pairs, 1.0)
    apply = history.create_inverse(
        arrays.backend, arrays.from_numpy(scaling) if is_scaled else None
    )

    y = matrix @ steps[-1]
    factor = steps[-1] @ y / (y @ (scaling * y))
    inverse = np.diag(factor * scaling)
    for s in steps[-5:]:
        projection = np.eye(12) - np.outer(s, matrix @ s) / (s @ matrix @ s)
        inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ matrix @ s)
    r = rng.normal(size=12)
    assert_allclose(
        factor * arrays.to_numpy(apply(arrays.from_numpy(r))), inverse @ r, atol=500 * arrays.eps
    )


@pytest.mark.parametrize("lowest", [0.1, -1.0])
@pytest.mark.parametrize("radius", [0.1, 3.0, 100.0])
def test_step_respects_radius_and_reports_model_terms(arrays, lowest, radius):
    matrix, rng = create_symmetric_matrix(lowest)
    grad, scaling = rng.normal(size=12), rng.uniform(1, 4, 12)
    product = arrays.create_operator(matrix)
    model = QuadraticModel(arrays.backend, arrays.from_numpy(grad), product, 1e-2, 50)
    subproblem = LbfgsPreconditionedCg(model, arrays.from_numpy(scaling), 3)
    for bound in (radius, radius / 50):
        step = subproblem.solve(bound)
        p = arrays.to_numpy(step.vector)
        assert step.norm == pytest.approx(np.linalg.norm(p / scaling**0.5), rel=1e-4)
        assert step.norm <= bound * (1 + 1e-6)
        assert (step.slope, step.curvature) == pytest.approx((grad @ p, p @ matrix @ p), rel=2e-3)
        assert product.calls == model.iterations
    assert len(subproblem.pairs) <= 3


def count_evaluations(method, *functions, gtol):
    loss, x0, grad, hvp = functions
    result = TRSolver(FunctionProblem(loss, x0, grad=grad, hvp=hvp), method).run(gtol=gtol)
    assert np.linalg.norm(grad(result.x)) <= gtol
    return result.gradient_evaluations + result.product_evaluations


def test_lbfgs_preconditioner_reduces_evaluations():
    case = rosen, np.zeros(10), rosen_der, rosen_hess_prod
    assert count_evaluations("auto", *case, gtol=1e-8) < 0.8 * count_evaluations(
        "steihaug", *case, gtol=1e-8
    )


def test_step_extension_reduces_evaluations_on_quartic():
    case = lambda x: np.sum(x**4), np.ones(3), lambda x: 4 * x**3, lambda x, v: 12 * x**2 * v
    assert count_evaluations("auto", *case, gtol=1e-20) < 0.7 * count_evaluations(
        "steihaug", *case, gtol=1e-20
    )


def test_cancellation_in_loss_does_not_end_run_early():
    """The loss's roundoff is 1e-7, though its value is near zero."""

    def loss(x):
        return (1e9 + 3e8 * np.sin(1e4 * x[0]) + rosen(x)) - 3e8 * np.sin(1e4 * x[0]) - 1e9

    problem = FunctionProblem(loss, [-30.0, 20.0], grad=rosen_der, hvp=rosen_hess_prod)
    assert_allclose(TRSolver(problem).run().x, 1, atol=1e-10)

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der, rosen_hess_prod

from trsolver import FunctionProblem, TRSolver, check_derivatives

X0 = [-1.2, 1.0, 0.3, 0.8]


@pytest.mark.parametrize(
    ("grad", "hvp", "verdicts"),
    [
        (rosen_der, rosen_hess_prod, ["right", "right"]),
        (rosen_der, lambda x, v: 0.5 * rosen_hess_prod(x, v), ["right", "wrong"]),
        (rosen_der, lambda x, v: 0 * v, ["right", "wrong"]),
        (lambda x: 2 * rosen_der(x), lambda x, v: 2 * rosen_hess_prod(x, v), ["wrong", "right"]),
    ],
)
def test_check_derivatives_detects_wrong_derivative(arrays, grad, hvp, verdicts):
    check = check_derivatives(arrays.problem(rosen, X0, grad, hvp))
    assert [comparison.verdict for comparison in check] == verdicts


@pytest.mark.parametrize("seed", range(10))
def test_nonsmooth_loss_is_not_reported_wrong(arrays, seed):
    """Differences of this gradient include its discontinuities, which `hvp` omits."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(10 ** (1 + seed % 4), 6))
    problem = arrays.problem(
        lambda x: np.maximum(rows @ x, 0).mean() + 1e-3 * x @ x,
        rng.normal(size=6),
        lambda x: (rows @ x > 0) @ rows / len(rows) + 2e-3 * x,
        lambda x, v: 2e-3 * v,
    )
    assert "wrong" not in [
        comparison.verdict for comparison in check_derivatives(problem, seed=seed)
    ]


@pytest.mark.parametrize("method", ["auto", "steihaug"])
@pytest.mark.parametrize("factor", [-1.0, 1e9])
def test_wrong_hvp_falls_back_to_finite_differences(method, factor):
    def compute_wrong_hvp(x, v):
        return factor * rosen_hess_prod(x, v)

    result = TRSolver(
        FunctionProblem(rosen, X0[:2], grad=rosen_der, hvp=compute_wrong_hvp), method
    ).run()
    assert (result.success, "differences of gradients" in result.method) == (True, True)
    assert_allclose(result.x, 1, atol=1e-8)


def test_oscillating_loss_at_large_x_is_not_reported_wrong():
    problem = FunctionProblem(
        lambda x: np.sum(1e-3 * x * x + np.cos(x)),
        [1e9, -3e9, 2e9],
        grad=lambda x: 2e-3 * x - np.sin(x),
        hvp=lambda x, v: (2e-3 - np.cos(x)) * v,
    )
    assert check_derivatives(problem).hvp.verdict != "wrong"

"""Each `run` minimizes the function as it is when the run begins."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from trsolver import FunctionProblem, Status, TRSolver

INPUTS = np.random.default_rng(5).normal(size=(320, 2)).astype("float32")


def test_plain_function_with_changed_center():
    center = np.array([1.0, 2.0])
    solver = TRSolver(FunctionProblem(x0=[0.0, 0.0], residuals=lambda x: np.r_[x - center, 1]))
    solver.run()
    center[1] = -4
    result = solver.run()
    assert_allclose(result.x, center, atol=1e-7)
    assert (result.status, result.loss) == (Status.CONVERGED, pytest.approx(1 / 3))


def create_linear_problem(targets, **options):
    torch = pytest.importorskip("torch")
    from trsolver.adapters import TorchProblem

    torch.manual_seed(0)
    return TorchProblem(torch.nn.Linear(2, 1, bias=False), (INPUTS, targets), **options)


def test_one_target_changed_in_place():
    targets = INPUTS @ np.float32([[2], [3]])
    solver = TRSolver(create_linear_problem(targets), batch_size=320)
    solver.run()
    targets[7] += 100
    assert_allclose(solver.run().x, np.linalg.lstsq(INPUTS, targets)[0].ravel(), rtol=1e-4)


def test_mini_batch_goal_and_validation_use_changed_targets():
    targets = INPUTS @ np.float32([[2], [3]])
    problem = create_linear_problem(targets, validation=(INPUTS[:64], targets[:64]))
    solver = TRSolver(problem, batch_size=32)
    solver.run(target_loss=0.01, max_iter=500)
    targets *= -1
    assert_allclose(solver.run(target_loss=0.01, max_iter=500).x, [-2, -3], atol=0.2)


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_changed_constants_are_traced_again(framework):
    library = pytest.importorskip(framework)
    from trsolver import adapters

    center, options = np.float32([1, 2]), {"offset": 0.0}

    def compute_objective(weights, _):
        errors = weights[0] - center - options["offset"]
        return errors[0] ** 2 + errors[1] ** 2

    if framework == "jax":
        problem = adapters.JaxProblem([np.zeros(2, "float32")], objective=compute_objective)
    else:
        problem = adapters.TFProblem([library.Variable([0.0, 0.0])], objective=compute_objective)
    options["offset"] = 1.0  # after the problem's first trace
    solver = TRSolver(problem)
    assert_allclose(solver.run().x, [2, 3], rtol=1e-5)
    assert not problem.has_function_changed()
    center = np.float32([1, -5])
    assert_allclose(solver.run().x, [2, -4], rtol=1e-5)
    options["offset"] = 2.0
    assert_allclose(TRSolver(problem).run().x, [3, -3], rtol=1e-5)

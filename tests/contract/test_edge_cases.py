"""Degenerate and badly scaled problems, with each framework's own derivatives."""

import gc
import weakref

import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from tests.contract.reference import create_classification_data, split_into_batches
from trsolver import Status, TRSolver


def compute_rosenbrock(x, y):
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def test_start_at_minimum_converges_without_iterating(make_net):
    result = TRSolver(make_net.create_function_problem(lambda xp, x: x[0] ** 2, [0])).run()
    assert (result.status, result.iterations) == (Status.CONVERGED, 0)
    assert make_net.to_numpy(result.x) == 0


def test_start_at_saddle_converges_to_minimum(make_net):
    problem = make_net.create_function_problem(
        lambda xp, x: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, [0, 0]
    )
    result = TRSolver(problem).run()
    assert (result.status, result.loss) == (Status.CONVERGED, pytest.approx(-0.25))
    assert_allclose(abs(make_net.to_numpy(result.x)), [0, 0.5**0.5], atol=1e-8)


def test_nan_rejects_trial_point_and_fails_at_initial_point(make_net):
    def solve_from(start):
        return TRSolver(
            make_net.create_function_problem(lambda xp, x: x[0] - xp.log(x[0]), [start]), radius=10
        ).run()

    inside, outside = solve_from(5), solve_from(-5)
    assert (inside.history[0].accepted, inside.status) == (False, Status.CONVERGED)
    assert_allclose(make_net.to_numpy(inside.x), 1)
    assert (outside.status, "NaN" in outside.message) == (Status.NON_FINITE, True)
    assert make_net.to_numpy(outside.x) == -5


def test_linear_loss_is_reported_as_unbounded(make_net):
    result = TRSolver(make_net.create_function_problem(lambda xp, x: -x[0], [0])).run()
    assert (result.status, result.iterations < 100) == (Status.UNBOUNDED, True)
    assert -make_net.to_numpy(result.x)[0] == result.loss < -1e15


@pytest.mark.parametrize(("loss_scale", "variable_scale"), [(1e-8, 1e3), (1e8, 1e-3)])
def test_badly_scaled_problem_converges(make_net, loss_scale, variable_scale):
    problem = make_net.create_function_problem(
        lambda xp, x: loss_scale * compute_rosenbrock(x[0] / variable_scale, x[1] * variable_scale),
        [-1.2 * variable_scale, 1 / variable_scale],
    )
    result = TRSolver(problem).run()
    assert result.status is Status.CONVERGED
    assert_allclose(make_net.to_numpy(result.x), [variable_scale, 1 / variable_scale], rtol=1e-6)


def test_zero_gtol_ends_at_float32_precision_limit(make_net):
    problem = make_net.create_function_problem(
        lambda xp, x: compute_rosenbrock(x[0], x[1]) + xp.sum(x**4), [-1.2, 1], "float32"
    )
    result = TRSolver(problem).run(gtol=0)
    assert result.status is Status.PRECISION_LIMIT
    assert "no more progress is possible at this precision (float32)" in result.message
    expected = minimize(lambda x: compute_rosenbrock(*x) + sum(x**4), [0, 0], jac="cs", tol=1e-10).x
    assert_allclose(make_net.to_numpy(result.x), expected, rtol=1e-5)


def test_repeated_solvers_do_not_leak_objects(make_net):
    net = make_net([4, 3])
    problem, live_solvers = net.create_problem(create_classification_data(200)), weakref.WeakSet()
    snapshot = problem.create_snapshot()

    def count_objects_after_runs(run_count):
        for _ in range(run_count):
            problem.restore_snapshot(snapshot)
            live_solvers.add(solver := TRSolver(problem))
            solver.run(max_iter=2)
        del solver
        gc.collect()
        return len(gc.get_objects())

    assert count_objects_after_runs(3) + 100 > count_objects_after_runs(100)
    assert not live_solvers


class OversizedLoader:
    """A loader whose reported length exceeds any machine's memory."""

    def __init__(self, batches):
        self.batches, self.read_count = batches, 0

    def __len__(self):
        return 10**12

    def __iter__(self):
        for batch in self.batches:
            self.read_count += 1
            yield batch


@pytest.mark.parametrize("settings", [{"method": "newton-cg"}, {"batch_size": 10**13}])
def test_oversized_batch_raises_memory_error_before_loading(make_net, settings):
    loader = OversizedLoader(split_into_batches(create_classification_data(200), 20))
    with pytest.raises(MemoryError, match="GiB"):
        TRSolver(make_net([4, 3]).create_problem(loader), **settings).run()
    assert loader.read_count == 1


def test_auto_uses_mini_batches_when_loader_exceeds_memory_limit(make_net, monkeypatch):
    def is_full_batch():
        problem = make_net([4, 3]).create_problem(
            split_into_batches(create_classification_data(1000), 20)
        )
        result = TRSolver(problem).run(max_iter=3)
        return not result.loss_is_estimate

    assert is_full_batch()
    monkeypatch.setattr("trsolver.training.data.sampler.DEFAULT_MEMORY_LIMIT", 20_000)
    assert not is_full_batch()

import gc
import io
import signal
import subprocess
import sys
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trsolver
from tests.core.reference_problems import (
    METHODS,
    ROSENBROCK,
    X_MINUS_LOG,
    create_numpy_problem,
    create_separable_case,
)
from trsolver import FunctionProblem, Status, TRSolver
from trsolver.backend import Backend

CURVATURES = np.logspace(0, 4, 200)
ILL_CONDITIONED_QUADRATIC = create_separable_case(
    lambda x: CURVATURES * x**2 / 2, lambda x: CURVATURES * x, lambda x: CURVATURES, np.ones(200)
)


class CountingProblem:
    """Has only the four required members, and counts their calls."""

    def __init__(self, case):
        self._loss, x0, self._grad, self._hvp = case
        self.x0, self.calls = np.array(x0), Counter()

    def loss(self, x):
        self.calls["loss"] += 1
        return self._loss(x)

    def grad(self, x):
        self.calls["grad"] += 1
        return self._grad(x)

    def hvp(self, x, v):
        self.calls["hvp"] += 1
        return self._hvp(x, v)


@pytest.mark.parametrize("method", METHODS)
def test_evaluation_counts_match_calls(method):
    problem = CountingProblem(ROSENBROCK)
    result = TRSolver(problem, method).run()
    counts = result.loss_evaluations, result.gradient_evaluations, result.product_evaluations
    assert counts == (problem.calls["loss"], problem.calls["grad"], problem.calls["hvp"])


def test_sweep_counts_match_thesis():
    # A gradient, the first of two Lanczos products, the second, the Cauchy point, the trial.
    solver = TRSolver(create_numpy_problem(ROSENBROCK), "low-cost")
    assert solver.step().sweeps == 2 + 4 + 2 + 2 + 1
    assert solver.step().sweeps == 11 + 2 + 4 + 1


@pytest.mark.parametrize("method", ["auto", "step", "subspace", "gltr"])
def test_rejected_step_keeps_x_and_reuses_subproblem(method):
    problem = CountingProblem(X_MINUS_LOG)
    solver = TRSolver(problem, method, radius=100, damping=None)
    assert not solver.step().accepted
    assert solver.state.x == 5
    before = problem.calls.copy()
    solver.step()
    assert problem.calls - before == {"loss": 1}


def test_custom_linearizations_are_freed_without_gc():
    loss, _, grad, hvp = ROSENBROCK
    points = weakref.WeakSet()

    class Point:
        def __init__(self, x):
            self.loss, self.grad, self.hvp = loss(x), grad(x), lambda v: hvp(x, v)
            assert len(points) <= 1
            points.add(self)

    problem = CountingProblem(ROSENBROCK)
    problem.linearize = Point
    gc.disable()  # a graph must be freed with its point, by reference counting
    try:
        solver = TRSolver(problem, "dogleg")
        assert_allclose(solver.run().x, 1)
    finally:
        gc.enable()
    assert not points
    assert problem.calls.keys() == {"loss"}


def test_cg_reads_device_once_per_iteration():
    class CountingBackend(Backend):
        reads = 0

        def to_host(self, vector):
            self.reads += 1
            return super().to_host(vector)

    problem = CountingProblem(ILL_CONDITIONED_QUADRATIC)
    problem.backend = CountingBackend(np)
    settings = {"forcing": trsolver.FixedTolerance(0), "max_cg": 40, "damping": None}
    assert TRSolver(problem, "step", **settings).step().cg_iterations == 40
    assert problem.backend.reads <= 40 + 8


@pytest.mark.parametrize("method", METHODS)
def test_second_run_continues_trajectory(method):
    uninterrupted = TRSolver(create_numpy_problem(ROSENBROCK), method).run(max_iter=24)
    solver = TRSolver(create_numpy_problem(ROSENBROCK), method)
    first, second = solver.run(max_iter=12), solver.run(max_iter=12)
    assert (first.status, first.success, len(first.history)) == (Status.MAX_ITER, False, 12)
    assert [record.iteration for record in second.history] == list(range(1, 25))
    assert_allclose(second.x, uninterrupted.x, rtol=1e-9)


@pytest.mark.parametrize("limit", [1, 5, 50, 151])
def test_max_sweeps_is_never_exceeded(limit):
    result = TRSolver(create_numpy_problem(ILL_CONDITIONED_QUADRATIC), "subspace").run(
        max_sweeps=limit
    )
    assert result.status is Status.MAX_SWEEPS
    assert limit - 4 < result.sweeps <= limit
    assert result.loss == ILL_CONDITIONED_QUADRATIC[0](result.x)


def test_max_time_is_enforced_inside_cg(monkeypatch):
    problem = CountingProblem(ILL_CONDITIONED_QUADRATIC)
    clock = SimpleNamespace(perf_counter=lambda: float(problem.calls["hvp"]))
    monkeypatch.setattr("trsolver.problems.evaluation_counter.time", clock)
    solver = TRSolver(problem, "steihaug", radius=1e6, forcing=trsolver.FixedTolerance(0))
    result = solver.run(max_time=20)
    assert (result.status, problem.calls["hvp"]) == (Status.MAX_TIME, 20)


def test_target_loss_stops_at_first_point_below_it():
    result = TRSolver(create_numpy_problem(ROSENBROCK)).run(target_loss=0.5)
    assert (result.status, result.success) == (Status.TARGET_REACHED, True)
    assert result.history[-2].loss > 0.5 >= result.loss
    assert not TRSolver(create_numpy_problem(ROSENBROCK)).run(target_loss=-1).success


@pytest.mark.parametrize(
    ("curvature", "message"),
    [
        (lambda x: 10 + 1e9 * (x < 0.5), "Plateau: the loss's decrease"),
        (lambda x: 1e9, "still decreasing after 700 iterations"),
    ],
)
def test_slow_run_without_budget_ends_stalled(monkeypatch, curvature, message):
    monkeypatch.setattr("trsolver.minimizer.trust_region.verify_products", lambda *_: None)
    monkeypatch.setattr("trsolver.minimizer.termination._MAX_UNBUDGETED_ITERATIONS", 700)
    case = create_separable_case(lambda x: x**2 + 1, lambda x: 2 * x, curvature, [1000.0])
    result = TRSolver(create_numpy_problem(case), "steihaug").run()
    assert (result.status, result.success) == (Status.STALLED, False)
    assert message in result.message


def test_callback_receives_records_and_stops_run():
    records = []
    result = TRSolver(create_numpy_problem(ROSENBROCK)).run(
        callback=lambda record: records.append(record) or record.iteration == 3
    )
    assert result.status is Status.CALLBACK
    assert records == result.history
    assert len(records) == 3


@pytest.mark.parametrize("failing_call", [1, 7, 20, 33])
def test_run_continues_after_keyboard_interrupt(failing_call):
    class InterruptedProblem(CountingProblem):
        def hvp(self, x, v):
            product = super().hvp(x, v)
            if self.calls["hvp"] == failing_call:
                raise KeyboardInterrupt
            return product

    solver = TRSolver(InterruptedProblem(ROSENBROCK), "subspace")
    with pytest.raises(KeyboardInterrupt):
        solver.run()
    assert_allclose(solver.run().x, 1)


@pytest.mark.parametrize("signal_count", [1, 2])
def test_first_sigint_is_deferred_until_evaluation_ends(signal_count):
    class SignalingProblem(CountingProblem):
        def hvp(self, x, v):
            for _ in range(signal_count):
                signal.raise_signal(signal.SIGINT)
            return super().hvp(x, v)

    problem, before = (
        SignalingProblem(ROSENBROCK),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with pytest.raises(KeyboardInterrupt):
        TRSolver(problem).run()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert problem.calls["hvp"] == (signal_count == 1)


def test_functions_may_modify_arguments_in_place():
    loss, x0, grad, hvp = ROSENBROCK
    buffer, start = np.empty(2), np.array(x0)

    def wrap_in_place(function):
        def wrapped(x, *v):
            buffer[:] = function(x, *v)
            x[:] = np.nan
            return buffer

        return wrapped

    result = TRSolver(
        FunctionProblem(loss, start, grad=wrap_in_place(grad), hvp=wrap_in_place(hvp))
    ).run()
    assert_allclose(result.x, 1)
    assert_array_equal(start, x0)


def test_summary_reports_status_and_time_split():
    result = TRSolver(create_numpy_problem(ROSENBROCK), "dogleg").run(gtol=1e-8)
    for part in ("CONVERGED", "gtol=1e-08", "dogleg", f"{result.sweeps} sweeps", "solver "):
        assert part in str(result)
    assert sum(result.time_split.values()) == pytest.approx(result.time)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_requires_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    TRSolver(create_numpy_problem(ROSENBROCK)).run(max_iter=3)
    assert ("0/3" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "dog-leg"}, "'dogleg', 'subspace'"),
        ({"raduis": 1}, "no setting 'raduis'.*radius"),
        ({"curvature": "fisher"}, "'hessian', 'gauss-newton'"),
        ({"curvature": "gauss-newton"}, "gnvp="),
        ({"radius": 0}, "radius must be in"),
        ({"radius": np.nan}, "radius must be in"),
        ({"radius": np.inf}, "infinite radius"),
        ({"batch_size": 1.5}, "must be an integer"),
        ({"batch_size": 10}, "needs a problem with data"),
        ({"batch_size": 10, "curvature_samples": 20}, "cannot exceed"),
        ({"curvature_samples": 1.5}, "fraction"),
        ({"momentum": 0.9}, "FixedMomentum"),
        ({"forcing": trsolver.EisenstatWalker}, "must be an object"),
        ({"seed": -1}, "seed"),
        ({"memory_limit": "2GB"}, "bytes"),
    ],
)
def test_invalid_settings_raise_at_construction(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TRSolver(create_numpy_problem(ROSENBROCK), **settings)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"maxiter": 3}, "no setting 'maxiter'.*max_iter"),
        ({"max_iter": -1}, "max_iter"),
        ({"max_time": "1h"}, "max_time"),
        ({"gtol": -1.0}, "gtol"),
        ({"max_epochs": 1}, "with data"),
        ({"callback": 3}, "callback"),
    ],
)
def test_invalid_limits_raise(limits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TRSolver(create_numpy_problem(ROSENBROCK)).run(**limits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x0": [[1.0, 2.0]]}, "flat"),
        ({"x0": []}, "non-empty"),
        ({"x0": [np.nan, 1]}, "not finite"),
        ({"x0": np.ones(2, np.float16)}, "float32 or float64"),
        ({"loss": np.square}, "must be a scalar"),
        ({"grad": lambda x: x[:1]}, r"grad returned shape \(1,\)"),
        ({"hvp": lambda x, v: None}, "hvp returned None"),
        ({"grad": None}, "grad must be a function"),
    ],
)
def test_invalid_problems_raise(change, message):
    arguments = dict(zip(("loss", "x0", "grad", "hvp"), ROSENBROCK, strict=True)) | change
    with pytest.raises((TypeError, ValueError), match=message):
        TRSolver(FunctionProblem(**arguments)).run()


def test_missing_problem_members_raise():
    with pytest.raises(TypeError, match="lacks grad, hvp"):
        TRSolver(SimpleNamespace(x0=np.ones(2), loss=sum))


def test_solving_imports_no_framework():
    program = (
        "import sys, trsolver, trsolver.adapters\n"
        "derivatives = dict(grad=lambda x: 2 * x, hvp=lambda x, v: 2 * v)\n"
        "p = trsolver.FunctionProblem(lambda x: x @ x, [1], **derivatives)\n"
        "assert trsolver.TRSolver(p).run().success\n"
        "assert not {'torch', 'jax', 'tensorflow', 'keras'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

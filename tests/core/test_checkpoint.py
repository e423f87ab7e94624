import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.optimize import rosen, rosen_der, rosen_hess_prod

from trsolver import CheckpointError, FunctionProblem, Status, TRSolver
from trsolver.driver.resume import open_checkpoint
from trsolver.minimizer.strategies.gauss_newton import GaussNewtonState
from trsolver.minimizer.strategies.newton_krylov import NewtonKrylovState
from trsolver.selection.methods import METHODS

START = [-1.2, 1.0, -1.2, 1.0, 0.5]


def create_rosenbrock(start=START, loss=rosen):
    return FunctionProblem(loss, start, grad=rosen_der, hvp=rosen_hess_prod)


def compute_residuals(x):
    return np.r_[100 * (x[1:] - x[:-1] ** 2), 1 - x]


def create_interrupt_callback(iteration):
    def callback(record):
        if record.iteration == iteration:
            raise KeyboardInterrupt

    return callback


def get_trajectory(result):
    return [(record.loss, record.radius, record.accepted) for record in result.history]


def assert_resumes(make_solver, path, to_numpy, stops):
    uninterrupted = make_solver().run(max_iter=20)
    for iteration in stops:
        with pytest.raises(KeyboardInterrupt):
            make_solver().run(
                max_iter=20, checkpoint=path, callback=create_interrupt_callback(iteration)
            )
    records = []
    resumed = make_solver().run(max_iter=20, checkpoint=path, callback=records.append)
    assert len(records) < len(uninterrupted.history) - stops[0]
    assert get_trajectory(resumed) == get_trajectory(uninterrupted)
    assert_array_equal(to_numpy(resumed.x), to_numpy(uninterrupted.x))


@pytest.mark.parametrize("method", ["auto", *METHODS])
def test_resumed_run_matches_uninterrupted_run(arrays, method, tmp_path):
    problem = arrays.problem(rosen, START, rosen_der, rosen_hess_prod)
    assert_resumes(
        lambda: TRSolver(problem, method), tmp_path / "run", arrays.to_numpy, range(2, 14)
    )


def test_dense_steps_resume(tmp_path):
    problem = FunctionProblem(x0=START, residuals=compute_residuals)
    assert_resumes(lambda: TRSolver(problem), tmp_path / "new" / "run", np.asarray, [1, 2, 5])


def test_restarted_script_skips_finished_runs(tmp_path):
    def run_script(last):
        solver, records = TRSolver(create_rosenbrock()), []
        for count in (3, last):
            result = solver.run(
                max_iter=count, checkpoint=tmp_path / "run", callback=records.append
            )
        return result, len(records)

    (first, first_count), (again, repeated_count) = run_script(4), run_script(4)
    assert (first_count, repeated_count, again.status) == (7, 0, Status.MAX_ITER)
    assert (again.loss, get_trajectory(again)) == (first.loss, get_trajectory(first))
    longer, added_count = run_script(9)
    assert (added_count, longer.iterations) == (5, 12)


def set_future_version(path):
    with np.load(path) as stored:
        manifest = json.loads(stored["trsolver"].tobytes()) | {"version": 99}
    with path.open("wb") as file:
        np.savez(file, trsolver=np.frombuffer(json.dumps(manifest).encode(), np.uint8))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[1000] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("modify_file", "solver", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), None, "truncated"),
        (lambda path: path.write_bytes(b""), None, "truncated"),
        (lambda path: path.write_text("my notes"), None, "not a checkpoint"),
        (flip_bit, None, "corrupt"),
        (set_future_version, None, "version 99"),
        (Path.touch, lambda: TRSolver(create_rosenbrock([1.0, 2.0])), "its size: 5; here: 2"),
        (Path.touch, lambda: TRSolver(create_rosenbrock(), "gltr"), "its method: auto"),
        (Path.touch, lambda: TRSolver(create_rosenbrock(loss=np.sum)), "another function"),
    ],
)
def test_invalid_checkpoint_raises_and_is_unchanged(modify_file, solver, message, tmp_path):
    path = tmp_path / "run"
    TRSolver(create_rosenbrock()).run(max_iter=3, checkpoint=path)
    modify_file(path)
    content, solver = path.read_bytes(), solver() if solver else TRSolver(create_rosenbrock())
    for _ in range(2):
        with pytest.raises(CheckpointError, match=message):
            solver.run(checkpoint=path)
    assert path.read_bytes() == content


def test_failed_write_keeps_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    TRSolver(create_rosenbrock()).run(max_iter=3, checkpoint=tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            TRSolver(create_rosenbrock()).run(max_iter=9, checkpoint=tmp_path / "run")
    assert (
        TRSolver(create_rosenbrock()).run(max_iter=3, checkpoint=tmp_path / "run").iterations == 3
    )


@pytest.mark.parametrize("name", ["function", "residuals"])
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_each_version_resumes_from_stored_state(name, version, tmp_path):
    problem = create_rosenbrock()
    if name == "residuals":
        problem = FunctionProblem(x0=START, residuals=compute_residuals)
    source = Path(__file__).parents[1] / "checkpoints" / f"v{version}-{name}.npz"
    with np.load(source) as arrays:
        tree = json.loads(arrays["trsolver"].tobytes())["tree"]["dict"]
        (stored,) = tree["minimizer" if version == 4 else "region"]["dict"]["state"].values()
        stored_x = arrays[stored["x"]["host"]]

    solver = TRSolver(problem)
    open_checkpoint(solver._context, source)
    assert_array_equal(solver.state.x, stored_x)
    assert (solver.state.loss, solver.state.radius) == (stored["loss"], stored["radius"])
    expected_type = NewtonKrylovState if name == "function" else GaussNewtonState
    assert isinstance(solver.state.strategy, expected_type)

    records = []
    path = shutil.copy(source, tmp_path)
    result = TRSolver(problem).run(checkpoint=path, callback=records.append)
    assert (records[0].iteration, result.history[0].iteration, result.success) == (4, 1, True)
    assert records[0].grad_norm == pytest.approx(np.linalg.norm(problem.grad(stored_x)))

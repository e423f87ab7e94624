import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.contract import reference
from tests.contract.test_residuals import create_terms
from trsolver import CheckpointError, TRSolver

DATA = reference.create_classification_data(1100)


class ShuffledLoader:
    def __init__(self, data, batch_size):
        self.data, self.batch_size = data, batch_size

    def __iter__(self):
        order = np.random.permutation(len(self.data[0]))
        return iter(
            reference.split_into_batches([part[order] for part in self.data], self.batch_size)
        )


def create_loader_case(batch_size, row_count=1100):
    return lambda net: net.create_problem(
        ShuffledLoader(reference.create_classification_data(row_count), batch_size)
    )


CASES = {
    "arrays": (
        {"norm": True, "dropout": 0.2},
        lambda net: net.create_problem(
            DATA, validation=reference.create_classification_data(200, seed=2)
        ),
        {"batch_size": 128},
    ),
    "small batches": ({}, create_loader_case(50), {"batch_size": 128}),
    "large batches": ({}, create_loader_case(700), {"batch_size": 128}),
    "a loader as one batch": ({}, create_loader_case(50, row_count=200), {}),
    "dogleg": ({}, lambda net: net.create_problem(DATA), {"method": "dogleg", "batch_size": 128}),
}


def create_interrupt_callback(iteration):
    def interrupt(record):
        if record.iteration == iteration:
            raise KeyboardInterrupt

    return interrupt


def summarize_history(result):
    return [(record.loss, record.radius, record.accepted) for record in result.history]


def assert_resumes(create_solver, path, interrupted_iterations=(3, 9, 14)):
    def run_solver(**options):
        np.random.seed(0)
        net, solver = create_solver()
        return net, solver.run(max_iter=24, **options)

    net, expected = run_solver()
    for iteration in interrupted_iterations:
        with pytest.raises(KeyboardInterrupt):
            run_solver(checkpoint=path, callback=create_interrupt_callback(iteration))
    records = []
    resumed_net, resumed = run_solver(checkpoint=path, callback=records.append)
    assert len(records) <= 24 - interrupted_iterations[0]
    assert summarize_history(resumed) == summarize_history(expected)
    assert (resumed.validation_loss or 0) == pytest.approx(expected.validation_loss or 0, rel=0.05)
    assert_array_equal(resumed_net.get_weights(), net.get_weights())


@pytest.mark.parametrize("case", CASES)
def test_resumed_run_equals_uninterrupted_run(make_net, case, tmp_path):
    net_options, create_problem, settings = CASES[case]
    is_torch = make_net.__name__ == "TorchNet"
    if not is_torch and case not in ("arrays", "a loader as one batch"):
        pytest.skip("the adapters share this code, and each new solver recompiles")

    def create_solver():
        net = make_net((4, 8, 3), **net_options)
        return net, TRSolver(create_problem(net), **settings)

    assert_resumes(create_solver, tmp_path / "run", (3, 9, 14) if is_torch else (9,))


def test_batch_size_growth_resumes(make_net, tmp_path):
    if make_net.__name__ != "TorchNet":
        pytest.skip("the adapters share this code, and each new solver recompiles")
    points = np.linspace(0, 1, 4096)[:, None]

    def create_solver():
        net = make_net((1, 16, 16, 1))
        return net, TRSolver(net.create_problem(None, residuals=create_terms(net, points)))

    assert_resumes(create_solver, tmp_path / "run")


def test_finished_run_restores_weights_and_rejects_another_model(make_net, tmp_path):
    def train_net(widths):
        net = make_net(widths, norm=True)
        TRSolver(net.create_problem(DATA)).run(max_iter=5, checkpoint=tmp_path / "run")
        return np.concatenate([net.get_weights(), *net.get_statistics()])

    assert_array_equal(train_net((4, 3)), train_net((4, 3)))
    with pytest.raises(CheckpointError, match="another model"):
        train_net((4, 2, 3))

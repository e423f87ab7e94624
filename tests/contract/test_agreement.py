"""The three adapters agree when they start from the same float64 weights and data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.contract.model_factories import MODEL_FACTORIES
from tests.contract.reference import create_classification_data
from trsolver import TRSolver
from trsolver.selection.methods import METHODS


@pytest.fixture(scope="module")
def nets_and_problems():
    nets = [make_net([4, 6, 5, 3]) for make_net in MODEL_FACTORIES.values()]
    return [
        (net, net.create_problem(create_classification_data(300), weight_decay=1e-3))
        for net in nets
    ]


def test_loss_gradient_and_products_agree(nets_and_problems):
    values = []
    for net, problem in nets_and_problems:
        x, v = net.x0, np.cos(10 * net.x0)  # elementwise, so it is the same vector in each layout
        vectors = problem.grad(x), problem.hvp(x, v), problem.gnvp(x, v)
        values.append(np.hstack([problem.loss(x), *map(net.to_reference_layout, vectors)]))
    for other in values[1:]:
        assert_allclose(other, values[0], rtol=0, atol=1e-10)


def align_random_vectors(net, backend, monkeypatch):
    """Permute each Lanczos start vector into the network's layout, so that all use the same one."""
    indices = np.argsort(net.to_reference_layout(np.arange(len(net.x0))))
    draw_normal = backend.draw_normal

    def draw_permuted(rng, like):
        return backend.from_host(net.to_numpy(draw_normal(rng, like))[indices], like)

    monkeypatch.setattr(backend, "draw_normal", draw_permuted)


@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize("batch_size", [100, 300])
def test_first_ten_iterates_agree(nets_and_problems, method, batch_size, monkeypatch):
    trajectories = []
    for net, problem in nets_and_problems:
        align_random_vectors(net, problem.backend, monkeypatch)
        snapshot = problem.create_snapshot()
        solver = TRSolver(problem, method, batch_size=batch_size)
        iterates = (solver.step() and problem.x0 for _ in range(10))
        trajectories.append(list(map(net.to_reference_layout, iterates)))
        problem.restore_snapshot(snapshot)
    assert not np.allclose(trajectories[0][0], trajectories[0][-1], atol=0.005)
    for trajectory in trajectories[1:]:
        assert_allclose(trajectory, trajectories[0], rtol=0, atol=1e-6)

"""Shifted and scaled problems through each adapter. FUZZ_ADAPTER_CASES sets the number of cases."""

import os

import numpy as np
import pytest

from trsolver import Status, TRSolver


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_ADAPTER_CASES", 2))))
def test_adapter_reaches_known_minimizer(make_net, seed):
    rng = np.random.default_rng([2, seed])
    units = 10 ** rng.uniform(-4, 4, 2)
    minimizer = units * 10 ** rng.uniform(0, 5, 2) * rng.normal(size=2)
    scale, offset = 10.0 ** int(rng.integers(-8, 9)), float(rng.choice([0, 1, 1e8]))

    def compute_loss(xp, x):
        first, second = ((x[i] - float(minimizer[i])) / float(units[i]) for i in range(2))
        return scale * (offset + first**2 + 25 * (second - first**2) ** 2)

    x0 = minimizer + units * rng.normal(size=2)
    result = TRSolver(make_net.create_function_problem(compute_loss, x0)).run()
    assert result.status is Status.CONVERGED
    assert np.abs((make_net.to_numpy(result.x) - minimizer) / units).max() < 1e-5

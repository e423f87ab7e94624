"""One `StepStrategy` for each algorithm."""

from typing import Any

import numpy as np

from trsolver.minimizer.method import Algorithm
from trsolver.minimizer.sampling import Sampling
from trsolver.minimizer.strategies.base import StepStrategy
from trsolver.minimizer.strategies.gauss_newton import GaussNewtonStrategy
from trsolver.minimizer.strategies.named import NamedMethodStrategy
from trsolver.minimizer.strategies.newton_krylov import NewtonKrylovStrategy

_STRATEGIES: dict[Algorithm, type[StepStrategy[Any, Any]]] = {
    Algorithm.NAMED: NamedMethodStrategy,
    Algorithm.NEWTON_KRYLOV: NewtonKrylovStrategy,
    Algorithm.GAUSS_NEWTON: GaussNewtonStrategy,
    # Completes the iteration in which a mini-batch's Jacobian proves invalid.
    Algorithm.STOCHASTIC: NamedMethodStrategy,
}


def create_strategy(sampling: Sampling, rng: np.random.Generator) -> StepStrategy[Any, Any]:
    """Return the strategy for the current method of `sampling`."""
    return _STRATEGIES[sampling.method.algorithm](sampling, rng)

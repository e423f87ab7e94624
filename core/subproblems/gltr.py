"""Gould, Lucidi, Roma and Toint's Lanczos trust-region method.

With a preconditioner M, the radius bounds ‖p‖ in M's norm.
"""

from dataclasses import replace

import numpy as np

from trsolver.krylov.lanczos import Lanczos
from trsolver.subproblems.dense import DenseSubproblem
from trsolver.subproblems.quadratic_model import QuadraticModel, Step


class GLTR:
    """Minimizes `model` exactly over a Krylov subspace, which thesis Alg. 10 builds from g.

    The subspace grows until the step for the first radius converges. Later radii reuse it.
    """

    def __init__(self, model: QuadraticModel) -> None:
        self._model = model
        self._lanczos = Lanczos(model.backend, model.product, model.grad, model.precondition)
        self._dense: DenseSubproblem | None = None

    def solve(self, radius: float) -> Step:
        if self._dense is None:
            self._dense = self._extend_subspace(radius)
        projected = self._dense.solve(radius)
        return replace(projected, vector=self._lanczos.basis.combine_vectors(projected.vector))

    def _extend_subspace(self, radius: float) -> DenseSubproblem:
        model, lanczos = self._model, self._lanczos
        while True:
            # A convergence test costs an eigendecomposition, so grow by 10% between tests.
            dimension = len(lanczos.alphas)
            lanczos.run(min(dimension + 1 + dimension // 10, model.max_iterations))
            dimension = model.iterations = len(lanczos.alphas)
            grad = np.zeros(dimension)
            grad[0] = lanczos.start_norm
            dense = DenseSubproblem(lanczos.build_tridiagonal(), grad)
            residual_norm = lanczos.betas[-1] * abs(dense.solve(radius).vector[-1])
            if (
                residual_norm <= model.tolerance * lanczos.start_norm
                or lanczos.is_exhausted
                or dimension >= model.max_iterations
            ):
                return dense

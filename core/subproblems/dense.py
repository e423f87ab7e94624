"""The exact trust-region step for a small dense model, on the host in float64."""

import numpy as np
from numpy.typing import NDArray

from trsolver.backend import Array
from trsolver.subproblems.quadratic_model import Step

_MAX_NEWTON_ITERATIONS = 100


class DenseSubproblem:
    """Computes one eigendecomposition, then solves the secular equation for each radius.

    This replaces the thesis's quartic equation (§3.6.3), and works in any dimension.

    :param matrix: the symmetric B. Only its lower triangle is read.
    :param grad: the vector g.
    """

    def __init__(self, matrix: NDArray[np.float64], grad: NDArray[np.float64]) -> None:
        self._eigenvalues, self._eigenvectors = np.linalg.eigh(matrix)
        self._grad = self._eigenvectors.T @ grad

    def solve(self, radius: float) -> Step:
        """Return the global minimizer of the model within `radius`."""
        eigenvalues, right_side = self._eigenvalues, -self._grad / radius
        # In the eigenbasis, p / Δ is y = right_side / (gaps + shift), for the smallest shift ≥ 0
        # that gives ‖y‖ ≤ 1. Measuring the shift from the lowest eigenvalue avoids cancellation.
        gaps = eigenvalues - min(eigenvalues[0], 0.0)
        shift = max(0.0, float(np.max(np.abs(right_side) - gaps)))
        for _ in range(_MAX_NEWTON_ITERATIONS):
            shifted = np.where(gaps + shift > 0, gaps + shift, np.inf)
            y = right_side / shifted
            norm = float(np.linalg.norm(y))
            if norm <= 1 + 1e-14:
                break
            # Newton's method on 1/‖y‖ = 1 converges monotonically from below.
            min_shifted = float(shifted.min())
            shift += min_shifted * (norm - 1) * norm**2 / float(y @ (y * (min_shifted / shifted)))

        if norm > 1:
            y = y / norm
        elif shift == 0 and eigenvalues[0] < 0:
            # The hard case: g is orthogonal to the lowest eigenvector.
            y[0] = np.sqrt(1 - norm**2)
        y = radius * y
        vector: Array = self._eigenvectors @ y
        return Step(
            vector,
            norm=float(np.linalg.norm(y)),
            slope=float(self._grad @ y),
            curvature=float(y @ (eigenvalues * y)),
            on_boundary=bool(shift > 0 or eigenvalues[0] < 0 or norm >= 1),
        )

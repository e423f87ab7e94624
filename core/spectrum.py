"""The eigenvalues of a problem's curvature, estimated from matrix-vector products."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trsolver.backend import Array
from trsolver.errors import check_choice, check_count, check_number, require_finite_product
from trsolver.krylov.lanczos import Lanczos
from trsolver.problems.function_problem import (
    get_backend,
    get_curvature_product,
    get_initial_point,
    linearize,
    require_curvature,
)
from trsolver.problems.protocols import CURVATURES, Curvature, Problem
from trsolver.reporting.plots import plot_density

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from scipy.sparse.linalg import LinearOperator


class Estimate(NamedTuple):
    """A `value`, with an error bound or a standard error."""

    value: float
    error: float


class Density(NamedTuple):
    """A spectral density: the fraction ``weights[i]`` of the eigenvalues is near ``nodes[i]``."""

    nodes: NDArray[np.float64]
    weights: NDArray[np.float64]

    def smoothed(self, grid: Any, width: float | None = None) -> NDArray[np.float64]:
        """Return the density convolved with a Gaussian.

        :param grid: the points at which it is evaluated.
        :param width: the Gaussian's standard deviation; by default 1% of the range of `nodes`.
        """
        width = width or 0.01 * float(np.ptp(self.nodes) or np.abs(self.nodes).max() or 1.0)
        distances = (np.asarray(grid, dtype=np.float64)[..., None] - self.nodes) / width
        return np.asarray(np.exp(-(distances**2) / 2) @ self.weights / (width * math.tau**0.5))


class Spectrum:
    """Estimates the eigenvalues of a problem's curvature at one point.

    :param problem: the problem, which is linearized once.
    :param x: the point; by default ``problem.x0``, which for a model is its current weights.
    :param curvature: ``"hessian"`` or ``"gauss-newton"``.
    :param seed: the seed of the random probe vectors.

    >>> from trsolver import FunctionProblem
    >>> d = np.array([-1.0, 2.0, 5.0])
    >>> problem = FunctionProblem(
    ...     lambda x: x @ (d * x) / 2, np.ones(3), grad=lambda x: d * x, hvp=lambda x, v: d * v
    ... )
    >>> [round(estimate.value, 6) for estimate in Spectrum(problem).extremes()]
    [-1.0, 5.0]
    """

    def __init__(
        self,
        problem: Problem,
        x: Array | None = None,
        *,
        curvature: Curvature = "hessian",
        seed: int = 0,
    ) -> None:
        check_choice("curvature", curvature, CURVATURES)
        self._backend = get_backend(problem)
        require_curvature(problem, curvature)
        self._x = get_initial_point(problem, self._backend)
        if x is not None:
            if tuple(np.shape(x)) != tuple(self._x.shape):
                raise ValueError(f"x must have shape {tuple(self._x.shape)}, not {np.shape(x)}.")
            is_on_host = isinstance(x, np.ndarray | list | tuple)
            self._x = self._backend.from_host(x, self._x) if is_on_host else x
        self._product = get_curvature_product(linearize(problem, self._x), curvature)
        self._rng = np.random.default_rng(seed)

    def extremes(
        self, tolerance: float = 1e-4, max_iterations: int = 100
    ) -> tuple[Estimate, Estimate]:
        """Estimate the lowest and the highest eigenvalue by Lanczos (thesis Alg. 10).

        :param tolerance: the target for both errors, relative to the largest absolute eigenvalue.
        :param max_iterations: the limit on the number of products.
        :return: two pairs ``(value, error)``. An eigenvalue lies within `error` of each `value`.
        """
        check_number("tolerance", tolerance, "[0, 1)")
        check_count("max_iterations", max_iterations)
        start = self._backend.draw_normal(self._rng, self._x)
        lanczos = Lanczos(self._backend, self._product, start).run(min(10, max_iterations))
        while True:
            values, vectors = lanczos.compute_ritz_pairs()
            errors = lanczos.betas[-1] * np.abs(vectors[-1])
            has_converged = max(errors[0], errors[-1]) <= tolerance * np.abs(values).max()
            if has_converged or lanczos.is_exhausted or len(values) >= max_iterations:
                lowest, highest = (Estimate(float(values[i]), float(errors[i])) for i in (0, -1))
                return lowest, highest
            lanczos.run_iteration()

    def trace(self, samples: int = 100) -> Estimate:
        """Return Hutchinson's estimate of the trace, and its standard error.

        :param samples: the number of products. With at least one per variable, the trace is exact.
        """
        check_count("samples", samples, minimum=2)
        backend, variable_count = self._backend, self._x.shape[0]
        if variable_count <= samples:
            probes = (backend.from_host(row, self._x) for row in np.eye(variable_count))
        else:
            probes = (backend.draw_signs(self._rng, self._x) for _ in range(samples))
        values = np.array([backend.compute_dots((v, self._product(v)))[0] for v in probes])
        require_finite_product(*values)
        if variable_count <= samples:
            return Estimate(float(values.sum()), 0.0)
        return Estimate(float(values.mean()), float(values.std(ddof=1) / samples**0.5))

    def density(self, iterations: int = 50, samples: int = 8) -> Density:
        """Estimate the spectral density by stochastic Lanczos quadrature.

        :param iterations: the number of Lanczos iterations for each probe vector.
        :param samples: the number of probe vectors.
        """
        check_count("iterations", iterations)
        check_count("samples", samples)
        nodes, weights = [], []
        for _ in range(samples):
            start = self._backend.draw_signs(self._rng, self._x)
            values, vectors = (
                Lanczos(self._backend, self._product, start).run(iterations).compute_ritz_pairs()
            )
            nodes.append(values)
            weights.append(vectors[0] ** 2 / samples)
        order = np.argsort(np.concatenate(nodes))
        return Density(np.concatenate(nodes)[order], np.concatenate(weights)[order])

    def plot(self, iterations: int = 50, samples: int = 8) -> "Figure":
        """Plot ``density(iterations, samples)``, on a logarithmic scale that shows outliers."""
        density = self.density(iterations, samples)
        return plot_density(density.nodes, density.weights, density.smoothed)

    def linear_operator(self) -> "LinearOperator[Any]":
        """Return the curvature as a SciPy operator, which takes and returns NumPy arrays."""
        from scipy.sparse.linalg import LinearOperator  # slow to import, and seldom needed

        backend, variable_count = self._backend, self._x.shape[0]
        dtype = np.dtype(f"float{backend.get_bit_count(self._x)}")

        def apply_product(v: NDArray[Any]) -> NDArray[Any]:
            product = self._product(backend.from_host(np.array(v).ravel(), self._x))
            return np.array(backend.to_host(product), dtype=dtype)

        return LinearOperator(
            (variable_count, variable_count),
            matvec=apply_product,
            rmatvec=apply_product,
            dtype=dtype,
        )

"""The quadratic model at a point, and the directions that several subproblem solvers share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from trsolver.backend import Array, Backend, Namespace, Operator, linear_combination
from trsolver.errors import require_finite_product
from trsolver.krylov.cg import ConjugateGradient

_KernelTerms = Sequence[tuple[float, Array, Array]]  # each is (c, v, Bv)


class Direction(NamedTuple):
    """A vector v with Bv, so that evaluating the model on combinations needs no product."""

    vector: Array
    product: Array


@dataclass(frozen=True)
class Step:
    """A solution p of the subproblem, with the model's terms at p."""

    vector: Array
    norm: float  # in the norm that the radius bounds
    slope: float  # gᵀp
    curvature: float  # pᵀBp
    on_boundary: bool
    alternative_step: "Step | None" = None  # replaces this step if its loss is lower
    radius_growth_exponent: float = 1.0  # applied to `RadiusRule.grow` after this step

    @property
    def decrease(self) -> float:
        """The predicted reduction, −m(p)."""
        return -(self.slope + 0.5 * self.curvature)

    def scale_to_length(self, length: float, backend: Backend) -> "Step":
        """Return the step `length`·p."""
        return Step(
            backend.combine_vectors((length, self.vector)),
            length * self.norm,
            length * self.slope,
            length * length * self.curvature,
            self.on_boundary and length == 1,
        )


class Subproblem(Protocol):
    """The trust-region subproblem at one point."""

    def solve(self, radius: float) -> Step:
        """Return an approximate minimizer of the model subject to ‖p‖ ≤ `radius`."""


@dataclass
class QuadraticModel:
    """m(p) = gᵀp + ½pᵀBp (thesis Eq. 3.5), with the settings of its Krylov solver.

    :param grad: the vector g, which must be nonzero.
    :param product: applies B.
    :param tolerance: the forcing term η.
    :param max_iterations: the limit on CG or Lanczos iterations.
    :param precondition: applies M⁻¹.
    :param warm_start: the initial iterate of CG.
    """

    backend: Backend
    grad: Array
    product: Operator
    tolerance: float
    max_iterations: int
    precondition: Operator | None = None
    warm_start: Array | None = None
    iterations: int = 0  # Krylov iterations so far
    solution: Array | None = None  # CG's final iterate, which is the next point's warm start

    @cached_property
    def gradient_direction(self) -> Direction:
        """The steepest descent direction, −g."""
        negative_grad = self.backend.combine_vectors((-1, self.grad))
        return Direction(negative_grad, self.product(negative_grad))

    @cached_property
    def _gradient_dots(self) -> tuple[float, float]:
        """gᵀg and gᵀBg."""
        negative_grad, product = self.gradient_direction
        norm_squared, curvature = self.backend.compute_dots(
            (negative_grad, negative_grad), (negative_grad, product)
        )
        require_finite_product(curvature)
        return norm_squared, curvature

    def compute_cauchy_point(self, radius: float) -> tuple[float, bool]:
        """Return the Cauchy point as a multiple of −g, and whether it is on the boundary."""
        norm_squared, curvature = self._gradient_dots
        boundary_length = radius / math.sqrt(norm_squared)
        if curvature <= 0 or norm_squared / curvature >= boundary_length:
            return boundary_length, True
        return norm_squared / curvature, False

    def compute_cauchy_decrease(self, radius: float) -> float:
        """Return −m(p) at the Cauchy point, without forming p."""
        length, _ = self.compute_cauchy_point(radius)
        norm_squared, curvature = self._gradient_dots
        return length * (norm_squared - 0.5 * length * curvature)

    def compute_cauchy_step(self, radius: float) -> Step:
        """Return the minimizer along −g within `radius` (Alg. 7 and 9, lines 1 and 3)."""
        length, on_boundary = self.compute_cauchy_point(radius)
        return self.create_step((length, self.gradient_direction), on_boundary=on_boundary)

    def is_cauchy_step_sufficient(self, radius: float) -> bool:
        """Alg. 7 and 9, lines 2 and 4: whether ‖p‖ ≥ Δ or ‖Bp + g‖ ≤ η‖g‖ at the Cauchy point."""
        length, on_boundary = self.compute_cauchy_point(radius)
        if on_boundary:
            return True
        residual = self.backend.add_scaled(self.grad, self.gradient_direction.product, length)
        return self.backend.norm(residual) <= self.tolerance * math.sqrt(self._gradient_dots[0])

    @cached_property
    def newton_directions(self) -> tuple[Direction, Direction | None]:
        """The inexact Newton step, and the direction of curvature ≤ 0 if one terminated CG."""
        cg = ConjugateGradient(
            self.backend, self.product, self.grad, self.precondition, self.warm_start
        )
        if self.precondition is None and not cg.is_warm_started:
            cg.run_iteration(self.gradient_direction.product)
        cg.solve(self.tolerance, self.max_iterations)
        self.iterations, self.solution = cg.iterations, cg.x
        newton = Direction(cg.x, self.backend.add_scaled(cg.residual, self.grad, -1))
        if cg.met_negative_curvature:
            return newton, Direction(cg.direction, cg.direction_product)
        return newton, None

    def combine_directions(self, *terms: tuple[float, Direction]) -> Direction:
        """Return the sum of coefficient·direction over `terms`."""
        return Direction(*self.backend.run(_combine_terms, _flatten_terms(terms)))

    def create_step(self, *terms: tuple[float, Direction], on_boundary: bool) -> Step:
        """Return the step that is the sum of coefficient·direction over `terms`."""
        p, scalars = self.backend.run(_evaluate_terms, self.grad, _flatten_terms(terms))
        norm_squared, slope, curvature = self.backend.to_host(scalars)
        return Step(p, math.sqrt(norm_squared), slope, curvature, on_boundary)

    def extend_to_boundary(self, start: Direction, direction: Direction, radius: float) -> Step:
        """Return the step on the boundary from an interior `start` along `direction`."""
        p, d = start.vector, direction.vector
        pp, pd, dd = self.backend.compute_dots((p, p), (p, d), (d, d))
        length = compute_distance_to_boundary(pp, pd, dd, radius)
        return self.create_step((1, start), (length, direction), on_boundary=True)


def _flatten_terms(terms: Sequence[tuple[float, Direction]]) -> _KernelTerms:
    return tuple((float(c), *direction) for c, direction in terms)


def _combine_terms(xp: Namespace, terms: _KernelTerms) -> tuple[Array, Array]:
    return (
        linear_combination(xp, [(c, vector) for c, vector, _ in terms]),
        linear_combination(xp, [(c, product) for c, _, product in terms]),
    )


def _evaluate_terms(xp: Namespace, grad: Array, terms: _KernelTerms) -> tuple[Array, Array]:
    p, bp = _combine_terms(xp, terms)
    return p, xp.stack([xp.vecdot(p, p), xp.vecdot(grad, p), xp.vecdot(p, bp)])


def compute_distance_to_boundary(pp: float, pd: float, dd: float, radius: float) -> float:
    """Return the root τ ≥ 0 of ‖p + τd‖ = `radius` from pᵀp, pᵀd and dᵀd, without cancellation."""
    if dd <= 0:
        return 0.0
    slack = max(radius * radius - pp, 0.0)
    root = math.hypot(pd, math.sqrt(dd) * math.sqrt(slack))
    return slack / (pd + root) if pd > 0 else (root - pd) / dd

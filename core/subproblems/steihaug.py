"""Steihaug and Toint's truncated CG: thesis Alg. 5, terminated at the trust region's boundary.

With a preconditioner M, the radius bounds ‖p‖ in M's norm.
"""

import math
from dataclasses import dataclass, replace

from trsolver.backend import Array
from trsolver.krylov.cg import ConjugateGradient
from trsolver.subproblems.quadratic_model import QuadraticModel, Step, compute_distance_to_boundary

_VERTEX_NORM_RATIO = 2.0


@dataclass(frozen=True)
class _PathVertex:
    """An iterate x of CG, and the segment s that leads to it from the previous stored vertex."""

    x: Array
    norm_squared: float = 0.0  # xᵀMx
    curvature: float = 0.0  # xᵀBx, which equals −gᵀx
    segment_dot: float = 0.0  # (x − s)ᵀMs
    segment_norm_squared: float = 0.0  # sᵀMs


class Steihaug:
    """Follows CG's iterates for `model`, whose norms increase, until one leaves the region.

    It stores the first iterate and one for each doubling of the norm. A smaller radius is solved
    on the piecewise linear path through those, along which the model also decreases monotonically.
    Norms and model values are recurrences in CG's scalars, which hold because its directions are
    conjugate and its residuals orthogonal.
    """

    def __init__(self, model: QuadraticModel) -> None:
        self._model = model
        self._cg = ConjugateGradient(
            model.backend, model.product, model.grad, model.precondition, natural_norm=True
        )
        self._path = [_PathVertex(self._cg.x)]
        # For CG's direction d and iterate x, and the start v of the last segment: dᵀMd, xᵀMd, vᵀMd.
        self._dd, self._xd, self._vd = self._cg.residual_norm_squared, 0.0, 0.0

    def solve(self, radius: float) -> Step:
        model, cg, path, radius_squared = self._model, self._cg, self._path, radius * radius
        while path[-1].norm_squared < radius_squared:
            if cg.is_finished(model.tolerance, model.max_iterations):
                break
            self._extend_path(radius_squared)
        model.iterations = cg.iterations

        last = path[-1]
        if last.norm_squared >= radius_squared and len(path) > 1:
            end = next(i for i in range(1, len(path)) if path[i].norm_squared >= radius_squared)
            return self._intersect_segment(path[end - 1], path[end], radius)
        if cg.met_negative_curvature:
            tau = self._find_boundary(last, cg.direction, self._xd, self._dd, radius)
            p = model.backend.add_scaled(last.x, cg.direction, tau)
            slope = -(last.curvature + tau * cg.residual_norm_squared)
            curvature = last.curvature + tau * tau * cg.curvature
            return Step(p, radius, slope, curvature, on_boundary=True)
        norm = math.sqrt(last.norm_squared)
        return Step(last.x, norm, -last.curvature, last.curvature, on_boundary=False)

    def _extend_path(self, radius_squared: float) -> None:
        """Run one CG iteration, and make its iterate the last vertex."""
        cg, path, last = self._cg, self._path, self._path[-1]
        descent_rate = cg.residual_norm_squared  # −gᵀd
        cg.run_iteration()
        if cg.met_negative_curvature:
            return
        alpha, beta = cg.alpha, cg.beta
        norm_squared = last.norm_squared + alpha * (2 * self._xd + alpha * self._dd)
        starts_segment = (
            len(path) == 1
            or norm_squared >= radius_squared
            or last.norm_squared >= _VERTEX_NORM_RATIO**2 * path[-2].norm_squared
        )
        if starts_segment:
            self._vd, last = self._xd, replace(last, segment_dot=0.0, segment_norm_squared=0.0)
        else:
            path.pop()  # the new iterate replaces the end of the last segment
        segment_increment = alpha * (2 * (self._xd - self._vd) + alpha * self._dd)
        path.append(
            _PathVertex(
                cg.x,
                norm_squared,
                curvature=last.curvature + alpha * descent_rate,
                segment_dot=last.segment_dot + alpha * self._vd,
                segment_norm_squared=last.segment_norm_squared + segment_increment,
            )
        )
        self._xd, self._vd = beta * (self._xd + alpha * self._dd), beta * self._vd
        self._dd = cg.residual_norm_squared + beta * beta * self._dd

    def _intersect_segment(self, start: _PathVertex, end: _PathVertex, radius: float) -> Step:
        """Return the step where the segment from `start` to `end` crosses the boundary."""
        backend, segment_curvature = self._model.backend, end.curvature - start.curvature
        segment = None if self._model.precondition else backend.add_scaled(end.x, start.x, -1)
        tau = self._find_boundary(start, segment, end.segment_dot, end.segment_norm_squared, radius)
        p = backend.combine_vectors((1 - tau, start.x), (tau, end.x))
        slope = -(start.curvature + tau * segment_curvature)
        curvature = start.curvature + tau * tau * segment_curvature
        return Step(p, radius, slope, curvature, on_boundary=True)

    def _find_boundary(
        self, start: _PathVertex, d: Array, xd: float, dd: float, radius: float
    ) -> float:
        """Return τ ≥ 0 with ‖x + τd‖ = `radius`, for x = `start.x`, given xᵀMd and dᵀMd."""
        x, xx = start.x, start.norm_squared
        if self._model.precondition is None:  # with M = I, avoid the recurrences' rounding errors
            xx, xd, dd = self._model.backend.compute_dots((x, x), (x, d), (d, d))
        return compute_distance_to_boundary(xx, xd, dd, radius)

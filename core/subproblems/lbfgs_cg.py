"""Truncated CG with an L-BFGS preconditioner, which also collects pairs for the next one."""

import math
from dataclasses import replace

from trsolver.backend import Array, multiply
from trsolver.krylov.cg import ConjugateGradient
from trsolver.subproblems.quadratic_model import QuadraticModel, Step, compute_distance_to_boundary

_EXTRAPOLATION_FACTOR = 0.7  # of CG's last α


class LbfgsPreconditionedCg:
    """Bounds ‖p / √scaling‖, a norm that stays fixed while the preconditioner changes.

    CG runs for the first radius only. For a smaller radius, that step is scaled down.

    :param scaling: the diagonal of the initial M⁻¹, or None for the identity.
    :param max_pairs: the maximum length of `pairs`.
    """

    def __init__(self, model: QuadraticModel, scaling: Array | None, max_pairs: int) -> None:
        self._max_pairs = max_pairs
        self._model, self._norm_weights = model, None if scaling is None else 1 / scaling
        self._first_step: Step | None = None
        self.pairs: list[tuple[Array, Array]] = []  # (d, Bd) at evenly spaced CG iterations

    def solve(self, radius: float) -> Step:
        step = self._first_step = self._first_step or self._run_truncated_cg(radius)
        if step.norm <= radius:
            return step
        return replace(
            step.scale_to_length(radius / step.norm, self._model.backend), on_boundary=True
        )

    def _run_truncated_cg(self, radius: float) -> Step:
        model, backend = self._model, self._model.backend
        cg = ConjugateGradient(
            backend, model.product, model.grad, model.precondition, natural_norm=True
        )
        if not 0 < cg.residual_norm_squared < math.inf:  # M⁻¹ is not numerically positive definite
            cg = ConjugateGradient(backend, model.product, model.grad)
        max_iterations = min(model.max_iterations, 2 * cg.x.shape[0] + 2)
        xbx, stride = 0.0, 1  # xᵀBx, which equals −gᵀx at CG's iterates
        while True:
            x, d, descent_rate = cg.x, cg.direction, cg.residual_norm_squared  # the last is −gᵀd
            is_finished = cg.iterations > 0 and cg.is_finished(model.tolerance, max_iterations)
            if is_finished:
                # The next direction needs no product, so step along it with an estimated α.
                descent_rate = max(descent_rate, 0.0)
                alpha = cg.alpha * _EXTRAPOLATION_FACTOR if descent_rate else 0.0
                dbd = descent_rate / cg.alpha
            else:
                cg.run_iteration()
                model.iterations, dbd = cg.iterations, cg.curvature
                alpha = math.inf if cg.met_negative_curvature else cg.alpha
                if dbd > 0 and (cg.iterations - 1) % stride == 0:
                    self.pairs.append((d, cg.direction_product))
                    if len(self.pairs) > self._max_pairs:
                        self.pairs, stride = self.pairs[::2], 2 * stride
                if alpha < math.inf and self._compute_norm_squared(cg.x) < radius * radius:
                    xbx += alpha * descent_rate
                    continue

            xx, xd, dd = self._compute_weighted_dots(x, d)
            distance = compute_distance_to_boundary(xx, xd, dd, radius)
            tau, on_boundary = min(alpha, distance), alpha >= distance and dd > 0
            norm = radius if on_boundary else math.sqrt(max(xx + tau * (2 * xd + tau * dd), 0.0))
            slope, curvature = -(xbx + tau * descent_rate), xbx + tau * tau * dbd
            return Step(backend.add_scaled(x, d, tau), norm, slope, curvature, on_boundary)

    def _compute_norm_squared(self, x: Array) -> float:
        return self._model.backend.compute_dots((x, self._apply_weights(x)))[0]

    def _apply_weights(self, vector: Array) -> Array:
        weights = self._norm_weights
        return vector if weights is None else self._model.backend.run(multiply, weights, vector)

    def _compute_weighted_dots(self, x: Array, d: Array) -> list[float]:
        weighted_x, weighted_d = self._apply_weights(x), self._apply_weights(d)
        return self._model.backend.compute_dots((x, weighted_x), (x, weighted_d), (d, weighted_d))

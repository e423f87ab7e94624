"""The inexact Newton step, truncated to the radius (thesis §3.6.1)."""

import math

from trsolver.subproblems.quadratic_model import QuadraticModel, Step


class NewtonStep:
    """Always decreases `model`, but possibly by less than the Cauchy point does.

    The radius may be infinite, which gives line 2 of Alg. 3.
    """

    def __init__(self, model: QuadraticModel) -> None:
        self._model = model

    def solve(self, radius: float) -> Step:
        model = self._model
        newton, negative_curvature = model.newton_directions
        step = model.create_step((1, newton), on_boundary=False)
        if step.norm >= radius:
            # A warm start can end with gᵀp > 0 only where pᵀBp < 0. The model is then lower at −p.
            factor = math.copysign(radius / step.norm, -step.slope)
            return model.create_step((factor, newton), on_boundary=True)
        if negative_curvature is None:
            return step
        if math.isfinite(radius):
            return model.extend_to_boundary(newton, negative_curvature, radius)
        if step.slope < 0:
            return step
        return model.create_step((1, model.gradient_direction), on_boundary=False)

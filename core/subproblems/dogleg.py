"""The dogleg method (thesis Alg. 7, §3.6.2)."""

from dataclasses import replace

from trsolver.subproblems.quadratic_model import QuadraticModel, Step


class Dogleg:
    """Minimizes `model` on the path from 0 through the Cauchy point to the inexact Newton step.

    There are two additions to Alg. 7: the path continues along a direction of negative curvature
    that terminated CG, and the step's model decrease is never below the Cauchy point's.
    """

    def __init__(self, model: QuadraticModel) -> None:
        self._model = model

    def solve(self, radius: float) -> Step:
        model = self._model
        cauchy_step = model.compute_cauchy_step(radius)  # line 1
        if model.is_cauchy_step_sufficient(radius):  # lines 2 to 5
            return cauchy_step

        newton, negative_curvature = model.newton_directions  # line 7
        step = model.create_step((1, newton), on_boundary=False)
        if step.norm > radius:  # lines 15 and 16
            cauchy_length, _ = model.compute_cauchy_point(radius)
            cauchy = model.combine_directions((cauchy_length, model.gradient_direction))
            second_segment = model.combine_directions((1, newton), (-1, cauchy))
            step = model.extend_to_boundary(cauchy, second_segment, radius)
        elif negative_curvature is not None:
            step = model.extend_to_boundary(newton, negative_curvature, radius)

        # A truncated or preconditioned Newton step can be worse than the Cauchy point.
        if not step.decrease >= cauchy_step.decrease:
            return cauchy_step
        # The caller evaluates the loss at both steps, for lines 9 to 13.
        return step if step.on_boundary else replace(step, alternative_step=cauchy_step)

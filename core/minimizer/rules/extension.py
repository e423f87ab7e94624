"""Extends a step at whose end the loss still decreases steeply, as it does on a quartic."""

import math
from dataclasses import replace

from trsolver.minimizer.evaluator import Linearization, TrialPoint
from trsolver.subproblems.quadratic_model import Step

_MIN_SLOPE_RATIO = 0.25  # final over initial slope; a Newton step on a quartic has 0.3
_MIN_FACTOR, _MAX_FACTOR = 2.0, 4.0
_MAX_TRIALS = 10


def extend_step(
    point: Linearization, step: Step, trial: TrialPoint, max_norm: float
) -> tuple[Step, TrialPoint]:
    """Return the longer step with its trial point, or else `step` and `trial` themselves.

    :param trial: the linearized end of `step`.
    :param max_norm: bounds the extended step.
    """
    backend, length = point.backend, 1.0
    for _ in range(_MAX_TRIALS):
        assert trial.linearization is not None
        initial_slope, final_slope = backend.compute_dots(
            (point.grad, step.vector), (trial.linearization.grad, step.vector)
        )
        if not final_slope < _MIN_SLOPE_RATIO * initial_slope < 0:
            break
        factor = _minimize_cubic(
            -trial.reduction / (length * initial_slope), final_slope / initial_slope
        )
        next_length = length * min(max(factor, _MIN_FACTOR), _MAX_FACTOR)
        if next_length * step.norm > max_norm:
            break
        candidate = point.evaluator.linearize_trial(point, step.vector, next_length)
        if not candidate.reduction > trial.reduction:
            break
        length, trial = next_length, candidate
    if length > 1:
        vector = backend.combine_vectors((length, step.vector))
        step = replace(step, vector=vector, norm=length * step.norm)
    return step, trial


def _minimize_cubic(reduction: float, final_slope: float) -> float:
    """The cubic has this reduction and final slope on [0, 1], in units of its initial slope."""
    a, b = 2 * reduction - 1 - final_slope, 2 + final_slope - 3 * reduction
    denominator = b + math.sqrt(b * b + 3 * a) if b * b + 3 * a >= 0 else 0.0
    return 1 / denominator if denominator > 0 else math.inf

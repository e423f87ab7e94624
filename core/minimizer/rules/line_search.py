"""Backtracking line search (thesis Alg. 2)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trsolver.errors import check_count, check_number


@dataclass(frozen=True)
class Backtracking:
    """Shortens a step until it meets Armijo's condition.

    :param sufficient_decrease: the required fraction of the reduction that the slope predicts.
    :param shrink: multiplies the step length after each failed trial.
    :param max_trials: the step is rejected after this many trials.
    """

    sufficient_decrease: float = 1e-4
    shrink: float = 0.5
    max_trials: int = 30

    def __post_init__(self) -> None:
        check_number("sufficient_decrease", self.sufficient_decrease, "(0, 1)")
        check_number("shrink", self.shrink, "(0, 1)")
        check_count("max_trials", self.max_trials)

    def find_step_length(
        self, compute_reduction: Callable[[float], float], slope: float
    ) -> float | None:
        """Return the first of 1, shrink, shrink², ... that meets the condition, or None.

        :param compute_reduction: maps a step length to the reduction of the loss.
        :param slope: the directional derivative along the step.
        """
        length = 1.0
        for _ in range(self.max_trials):
            reduction = compute_reduction(length)
            if 0 < reduction < math.inf and reduction >= -self.sufficient_decrease * length * slope:
                return length
            length *= self.shrink
        return None

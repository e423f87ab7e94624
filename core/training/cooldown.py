"""Detects a plateau of mini-batch training, and then lowers the radius to average out the noise."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

from trsolver.minimizer.limits import Limits
from trsolver.minimizer.monitor import LossHistory
from trsolver.minimizer.termination import describe_decrease

MAX_ROUNDS = 3
_ROUND_SCALE = 0.1
_MAX_UNBUDGETED_STEPS = 200_000
_MIN_PLATEAU_STEPS = 300
_MAX_STEPS_WITH_NOISE_MARGIN = 1500
_EARLY_STEPS = slice(10, 30)  # the reference for the total decrease; the first loss is arbitrary


@dataclass
class Cooldown:
    """Each round lowers the radius linearly: to a tenth, or to zero if the run ends with it."""

    round_count: int = 0  # of finished rounds
    length: int = 0  # of the current round, in steps
    remaining: int = 0
    # Why the last round started. A checkpoint does not store it.
    reason: str = "Plateau: the cooldown that began before the checkpoint has finished."

    @property
    def is_running(self) -> bool:
        return self.length > 0

    def start_round(self, step_count: int, reason: str) -> None:
        self.length = self.remaining = max(step_count, 1)
        self.reason = reason

    def count_step(self) -> None:
        self.remaining = max(self.remaining - 1, 0)

    def finish_round(self) -> None:
        self.round_count, self.length = self.round_count + 1, 0

    def is_last_round(self, limits: Limits) -> bool:
        """Whether the run ends with the current round."""
        return not limits.has_budget and (self.round_count + 1 >= MAX_ROUNDS or not limits.has_goal)

    def get_radius_scale(self, limits: Limits) -> float:
        fraction = self.remaining / self.length if self.length else 1.0
        final_scale = 0.0 if self.is_last_round(limits) else _ROUND_SCALE
        return _ROUND_SCALE**self.round_count * (final_scale + (1 - final_scale) * fraction)


def detect_training_plateau(limits: Limits, history: LossHistory, epochs: float) -> str | None:
    """Return the evidence for a plateau on small batches, whose noise can hide a slow decrease."""
    losses, count = history.losses, len(history.losses)
    if count < _MIN_PLATEAU_STEPS or not history.is_plateau_check_due:
        return None
    if count >= _MAX_UNBUDGETED_STEPS and not limits.has_budget:
        return f"Reached {_MAX_UNBUDGETED_STEPS:,} steps, the limit without a budget."
    mean_loss, decrease = history.compare_last_thirds()
    total_decrease, upper_bound = fmean(losses[_EARLY_STEPS]) - mean_loss, decrease
    if count < _MAX_STEPS_WITH_NOISE_MARGIN:  # add two standard errors
        upper_bound += 2 * stdev(losses[-(count // 3) :]) / math.sqrt(count / 6)
    # A loss that tends to zero has no plateau relative to itself. So after three epochs, a
    # decrease that is small relative to the total one counts too.
    tolerance = 0.0 if epochs < 3 else min(max(3e-3, count / 150_000), 0.03)
    threshold = max(0.01 * min(abs(mean_loss), total_decrease), tolerance * total_decrease, 0.0)
    return describe_decrease(decrease, threshold, count // 3) if upper_bound <= threshold else None

"""What depends on the step count or the budget alone."""

from typing import Any

from trsolver.stochastic.config import StochasticConfig


def is_root_update_due(config: StochasticConfig, step_index: Any) -> Any:
    """`step_index` counts from 0. It may be an int, or an integer array that is being traced."""
    return (step_index < config.warmup_steps) | (step_index % config.root_interval == 0)


def get_schedule_scale(budget_fraction: float) -> float:
    """The radius's multiplier once this fraction of the budget is used."""
    return max(1.0 - budget_fraction, 0.0)

"""Rejects the success of a supervised model that has not fitted its data."""

from trsolver.driver.context import SolverContext
from trsolver.problems.supervised import FitStatistics, SupervisedProblem, is_multilayer
from trsolver.reporting.result import Status, Termination

# Losses, as fractions of the constant predictor's. A lower one counts as fitted: at any scale of
# the inputs, at any scale of the targets, and for well-scaled data.
_MAX_LOSS_FOR_UNSCALED_INPUTS, _MAX_LOSS_FOR_UNSCALED_TARGETS, _MAX_LOSS = 0.05, 0.5, 0.999
_MAX_COLUMN_RATIO = 300
_MIN_SCALE, _MAX_SCALE = 1e-2, 1e3
_FAILURE_STATUSES = (Status.STALLED, Status.PRECISION_LIMIT, Status.UNBOUNDED)


def check_fit(context: SolverContext, termination: Termination) -> Termination:
    """Turn a success with a poor fit into `STALLED`, and name the scale if it causes a failure."""
    model, status = context.model, termination.status
    if not (model and isinstance(model, SupervisedProblem)):
        return termination
    # The minimum of a single layer is the best fit that exists, at any scale.
    is_local_minimum = status is Status.CONVERGED and is_multilayer(model.blocks)
    if not (status is Status.PLATEAU or is_local_minimum or status in _FAILURE_STATUSES):
        return termination
    with context.counter.time_section("validation"):
        fit = model.measure_fit()
    cause = _describe_scale(fit) if fit else None
    if status in _FAILURE_STATUSES:
        return Termination(status, f"{termination.message} {cause}") if cause else termination
    if fit and not cause and status is Status.PLATEAU and _exceeds_fraction(fit, _MAX_LOSS):
        cause = (
            "Check that the inputs determine the targets, that the scale of both is near 1, and "
            "that the model's outputs suit the loss."
        )
    if model.all_reduce_max(cause is None)[0] or fit is None:  # fitted in any process
        return termination
    return Termination(
        Status.STALLED,
        f"Training stalled at a loss of {fit.loss:.4g}, where a constant predictor has "
        f"{fit.constant_loss:.4g}. {cause}",
    )


def _exceeds_fraction(fit: FitStatistics, fraction: float) -> bool:
    return fit.loss >= fit.constant_loss - (1 - fraction) * abs(fit.constant_loss)


def _describe_scale(fit: FitStatistics) -> str | None:
    """Return None unless the fit is poor and the scale of the data explains that."""
    smallest, largest = fit.input_scales or (1.0, 1.0)
    has_unequal_columns = largest > _MAX_COLUMN_RATIO * smallest
    ignores_column = has_unequal_columns and not fit.uses_smallest_input
    causes = []
    if (ignores_column and _exceeds_fraction(fit, _MAX_LOSS_FOR_UNSCALED_INPUTS)) or (
        (has_unequal_columns or _is_extreme(largest)) and _exceeds_fraction(fit, _MAX_LOSS)
    ):
        causes.append(
            f"The inputs' scales range from {smallest:.2g} to {largest:.2g}: standardize them."
        )
    if _is_extreme(fit.target_scale or 1) and _exceeds_fraction(
        fit, _MAX_LOSS_FOR_UNSCALED_TARGETS
    ):
        causes.append(f"The targets' scale is {fit.target_scale:.2g}: standardize them.")
    return " ".join(causes) or None


def _is_extreme(scale: float) -> bool:
    return not _MIN_SCALE <= scale <= _MAX_SCALE

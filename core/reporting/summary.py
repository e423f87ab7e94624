"""Composes the message and the method description of a `Result`."""

import math
from dataclasses import replace

from trsolver.errors import NonFiniteError
from trsolver.reporting.progress import logger
from trsolver.reporting.result import Status, Termination


def describe_non_finite(
    error: NonFiniteError, iteration_count: int, is_deterministic: bool
) -> Termination:
    """Return the termination for `error`, and log it as a warning.

    :param iteration_count: the number of completed iterations.
    :param is_deterministic: False if the value was computed on a random batch.
    """
    location = "at the current point" if is_deterministic else "on the current batch"
    time = f"after iteration {iteration_count}" if iteration_count else "at the start"
    message = (
        f"{error} This occurred {time}, {location}. Check the data for NaN, and the loss for a "
        "logarithm, square root or division at zero. The weights are the last accepted ones."
    )
    logger.warning("%s", message)
    return Termination(Status.NON_FINITE, message)


def finalize_termination(
    termination: Termination,
    loss: float,
    iteration_count: int,
    is_deterministic: bool,
    hvp_fallback_reason: str | None,
) -> Termination:
    """Log the end of a run, and return `termination` as it is to be reported.

    :param loss: the final loss. If it is not finite, the status becomes `NON_FINITE`.
    :param hvp_fallback_reason: why finite differences replaced the products, if they did.
        It is appended to the message.
    """
    if not math.isfinite(loss) and termination.status is not Status.NON_FINITE:
        error = NonFiniteError(f"The loss is not finite: it is {loss}.")
        termination = describe_non_finite(error, iteration_count, is_deterministic)
    if hvp_fallback_reason:
        termination = replace(termination, message=f"{termination.message} {hvp_fallback_reason}")
    status = termination.status.name
    logger.info("%s after %d iterations, at a loss of %g.", status, iteration_count, loss)
    return termination


def describe_method(
    requested: str,
    selected: str,
    curvature: str | None,
    batch_size: int | None,
    hvp_fallback_reason: str | None,
) -> str:
    """Return the text of `Result.method`.

    :param requested: the user's `method` argument.
    :param selected: the name of the method that ran last.
    :param curvature: the type of its curvature products, or None if it uses none.
    """
    parts = [f"auto ({selected})" if requested == "auto" else selected]
    if hvp_fallback_reason:
        parts.append("curvature from differences of gradients")
    elif curvature:
        parts.append(f"{curvature} curvature")
    if batch_size:
        parts.append(f"batches of {batch_size:,}")
    return ", ".join(parts)

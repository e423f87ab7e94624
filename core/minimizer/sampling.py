"""The interface through which the minimizer gets the function and the method for each point."""

from collections.abc import Sequence
from typing import Protocol

from trsolver.backend import Array
from trsolver.minimizer.evaluator import Linearization, TrialPoint
from trsolver.minimizer.method import Method
from trsolver.problems.trainable import ParameterBlock


class Sampling(Protocol):
    """Supplies a problem, or successive samples of its data.

    `method` and `is_deterministic` may change in any call of one of the functions.
    """

    hvp_fallback_reason: str | None  # set if differences of gradients replace the products
    products_are_checked: bool
    batch_size: int | None
    blocks: Sequence[ParameterBlock]

    @property
    def method(self) -> Method: ...

    @property
    def is_deterministic(self) -> bool:
        """Whether every point is evaluated on the same function."""

    @property
    def is_batch_growing(self) -> bool:
        """Whether a larger batch is still to come."""

    def linearize(self, x: Array, loss: float | None) -> Linearization:
        """Linearize at `x`, on a new sample if it is not deterministic. `loss` may be known."""

    def finish_iteration(
        self, point: Linearization, accepted: TrialPoint | None
    ) -> Linearization | None:
        """Return the linearization at the `accepted` point, if the next iteration can reuse it."""

    def disable_products(self, reason: str) -> None:
        """Use differences of gradients from the next linearization on."""

    def report_invalid_jacobian(self) -> None:
        """Report that the Jacobian is unavailable, or inconsistent with the loss."""

"""Rules for the forcing term η: CG stops at ‖Bp + g‖ ≤ η‖g‖ (thesis Alg. 3, line 2)."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from trsolver.errors import check_number


@runtime_checkable
class Forcing(Protocol):
    """The type of the `forcing` setting."""

    def tolerance(self, grad_norm: float, last_grad_norm: float, last_tolerance: float) -> float:
        """Return η for a point with this `grad_norm`.

        :param last_grad_norm: the gradient norm at the previous point, or 0 at the first.
        :param last_tolerance: η at the previous point, or 0 at the first.
        """


@dataclass(frozen=True)
class FixedTolerance:
    """A constant forcing term.

    :param value: η, in [0, 1).
    """

    value: float = 0.1

    def __post_init__(self) -> None:
        check_number("FixedTolerance's value", self.value, "[0, 1)")

    def tolerance(self, grad_norm: float, last_grad_norm: float, last_tolerance: float) -> float:
        return self.value


@dataclass(frozen=True)
class EisenstatWalker:
    """Eisenstat and Walker's choice 2 (thesis Eq. 3.2): ηₖ = γ(‖gₖ‖ / ‖gₖ₋₁‖)^μ.

    :param initial: η at the first point, in (0, 1).
    :param gamma: the factor γ, in (0, 1].
    :param mu: the exponent μ, in (1, 2].
    :param maximum: the upper bound on η, in (0, 1).
    :param safeguard: whether ηₖ is at least γηₖ₋₁^μ while that exceeds 0.1.
    """

    initial: float = 0.1
    gamma: float = 1.0
    mu: float = (1 + 5**0.5) / 2
    maximum: float = 0.9
    safeguard: bool = False

    def __post_init__(self) -> None:
        check_number("initial", self.initial, "(0, 1)")
        check_number("gamma", self.gamma, "(0, 1]")
        check_number("mu", self.mu, "(1, 2]")
        check_number("maximum", self.maximum, "(0, 1)")

    def tolerance(self, grad_norm: float, last_grad_norm: float, last_tolerance: float) -> float:
        if last_grad_norm == 0:
            return min(self.initial, self.maximum)
        eta: float = self.gamma * min(grad_norm / last_grad_norm, 1e6) ** self.mu
        lower_bound = self.gamma * last_tolerance**self.mu
        if self.safeguard and lower_bound > 0.1:
            eta = max(eta, lower_bound)
        return min(eta, self.maximum)

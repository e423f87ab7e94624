"""Rules for λ, the multiple of the identity that is added to the curvature."""

from collections.abc import Callable
from dataclasses import dataclass

from trsolver.errors import check_count, check_number


class Damping:
    """The base rule, λ = 0."""

    # Whether ½λ‖w‖² is added to the objective, as thesis Eq. 3.7 prints it.
    penalize_weights: bool = False
    # Whether the predicted reduction in ρ includes the term ½λ‖p‖².
    is_in_prediction: bool = True
    minimum_under_noise: float = 0.0

    def get_initial_damping(self, estimate_lowest_eigenvalue: Callable[[int], float]) -> float:
        """``estimate_lowest_eigenvalue(k)`` runs k Lanczos iterations."""
        return 0.0

    def update_damping(
        self, damping: float, rho: float, is_accepted: bool, on_boundary: bool
    ) -> float:
        """Return the λ that follows a step with ratio `rho`."""
        return damping


@dataclass(frozen=True)
class LanczosDamping(Damping):
    """λ starts above the most negative eigenvalue and decays on interior steps (thesis Alg. 11).

    :param iterations: the number of Lanczos iterations that estimate the eigenvalue.
    :param margin: the initial λ is this multiple of the eigenvalue's magnitude.
    :param least_initial: a lower bound on the initial λ.
    :param decay: multiplies λ after each accepted step inside the trust region.
    :param minimum_under_noise: on mini-batches, λ does not decay below this.
    :param penalize_weights: also add ½λ‖w‖² to the objective, as thesis Eq. 3.7 prints it.
        This moves the minimizer.
    """

    iterations: int = 10
    margin: float = 1.2
    least_initial: float = 0.1
    decay: float = 0.9
    minimum_under_noise: float = 1e-4
    penalize_weights: bool = False

    def __post_init__(self) -> None:
        check_count("iterations", self.iterations)
        check_number("margin", self.margin, "[1, inf)")
        check_number("least_initial", self.least_initial, "[0, inf)")
        check_number("decay", self.decay, "(0, 1]")
        check_number("minimum_under_noise", self.minimum_under_noise, "[0, inf)")

    def get_initial_damping(self, estimate_lowest_eigenvalue: Callable[[int], float]) -> float:
        return max(-self.margin * estimate_lowest_eigenvalue(self.iterations), self.least_initial)

    def update_damping(
        self, damping: float, rho: float, is_accepted: bool, on_boundary: bool
    ) -> float:
        return self.decay * damping if is_accepted and not on_boundary else damping


@dataclass(frozen=True)
class LevenbergMarquardt(Damping):
    """Adapts λ by ρ, which it measures against the undamped model.

    :param start: the initial λ.
    :param boost: multiplies λ if ρ < 0.25.
    :param drop: multiplies λ if ρ ≥ 0.75.
    :param minimum_under_noise: on mini-batches, λ does not decrease below this.
    """

    start: float = 1.0
    boost: float = 3 / 2
    drop: float = 2 / 3
    minimum_under_noise: float = 1e-8
    is_in_prediction = False

    def __post_init__(self) -> None:
        check_number("start", self.start, "(0, inf)")
        check_number("boost", self.boost, "[1, inf)")
        check_number("drop", self.drop, "(0, 1]")
        check_number("minimum_under_noise", self.minimum_under_noise, "[0, inf)")

    def get_initial_damping(self, estimate_lowest_eigenvalue: Callable[[int], float]) -> float:
        return self.start

    def update_damping(
        self, damping: float, rho: float, is_accepted: bool, on_boundary: bool
    ) -> float:
        if rho >= 0.75:
            return self.drop * damping
        return damping if rho >= 0.25 else self.boost * damping

"""The radius update (thesis Alg. 6)."""

import math
from dataclasses import dataclass

from trsolver.errors import check_number
from trsolver.subproblems.quadratic_model import Step


@dataclass(frozen=True)
class RadiusRule:
    """Accepts a step and updates the radius by ρ, the actual over the predicted reduction.

    :param reject_below: a step with a smaller ρ is rejected.
    :param grow_above: the radius grows after a step on the boundary with a larger ρ.
    :param shrink: after a rejection, the radius is this fraction of the step's norm.
    :param grow: the factor by which the radius grows.
    :param maximum: the largest radius.
    :param minimum_under_noise: the smallest radius on mini-batches, where sampling noise alone
        can reject several steps in a row.
    """

    reject_below: float = 0.25
    grow_above: float = 0.75
    shrink: float = 0.25
    grow: float = 2.0
    maximum: float = math.inf
    minimum_under_noise: float = 1e-8

    def __post_init__(self) -> None:
        check_number("reject_below", self.reject_below, "(0, 1)")
        check_number("grow_above", self.grow_above, f"[{self.reject_below}, 1)")
        check_number("shrink", self.shrink, "(0, 1)")
        check_number("grow", self.grow, "(1, inf)")
        check_number("maximum", self.maximum, "(0, inf]")
        check_number("minimum_under_noise", self.minimum_under_noise, f"(0, {self.maximum}]")

    def is_acceptable(self, rho: float) -> bool:
        return rho >= self.reject_below

    def update_radius(self, radius: float, rho: float, step: Step) -> float:
        """Return the radius that follows `step`, which `radius` bounded."""
        if not self.is_acceptable(rho):
            return self.shrink * min(radius, step.norm or radius)
        if rho > self.grow_above and step.on_boundary:
            return min(float(self.grow**step.radius_growth_exponent) * radius, self.maximum)
        return radius

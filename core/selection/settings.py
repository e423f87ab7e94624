"""Validates the user's settings, and applies them to a method."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

from trsolver.errors import check_choice, check_count, check_keywords, check_number
from trsolver.krylov.forcing import Forcing
from trsolver.minimizer.method import Method
from trsolver.minimizer.rules.damping import Damping
from trsolver.minimizer.rules.line_search import Backtracking
from trsolver.minimizer.rules.momentum import Momentum
from trsolver.minimizer.rules.radius import RadiusRule
from trsolver.preconditioners import Preconditioner
from trsolver.preconditioners.kronecker import Kronecker
from trsolver.problems.protocols import CURVATURES, Curvature
from trsolver.stochastic.config import StochasticConfig
from trsolver.subproblems.step import NewtonStep

_DATA_SETTINGS = {"batch_size", "curvature_samples"}


class Settings(TypedDict, total=False):
    """None selects the method's default for a scalar setting, and disables an optional rule."""

    curvature: Curvature | None
    batch_size: int | None
    curvature_samples: float | None
    radius: float | None
    max_cg: int | None
    warm_start: bool | None
    forcing: Forcing
    radius_rule: RadiusRule
    damping: Damping | None
    preconditioner: Preconditioner | Kronecker | None
    momentum: Momentum | None
    line_search: Backtracking | None
    stochastic: StochasticConfig


class _RuleSetting(NamedTuple):
    types: type | tuple[type, ...]
    example: str  # for the error message
    is_optional: bool = False
    disabled_value: Any = None


_RULE_SETTINGS = {
    "forcing": _RuleSetting(Forcing, "FixedTolerance(0.1)"),
    "radius_rule": _RuleSetting(RadiusRule, "RadiusRule()"),
    "damping": _RuleSetting(Damping, "LanczosDamping()", True, Damping()),
    "preconditioner": _RuleSetting((Preconditioner, Kronecker), "FisherDiagonal()", True),
    "momentum": _RuleSetting(Momentum, "FixedMomentum()", True, Momentum()),
    "line_search": _RuleSetting(Backtracking, "Backtracking()", True),
    "stochastic": _RuleSetting(StochasticConfig, "StochasticConfig()"),
}


def validate_settings(settings: Mapping[str, Any], has_data: bool) -> dict[str, Any]:
    """Return the settings as field values of `Method`, or raise `TypeError` or `ValueError`."""
    valid_names = ("method", "memory_limit", "seed", *Settings.__annotations__)
    check_keywords("TRSolver", settings, valid_names)
    fields = {name: value for name, value in settings.items() if value is not None}
    for name, rule in _RULE_SETTINGS.items():
        if name not in settings:
            continue
        value = settings[name]
        if value is None and rule.is_optional:
            fields[name] = rule.disabled_value
        elif isinstance(value, type) or not isinstance(value, rule.types):
            raise TypeError(
                f"{name} must be an object such as trsolver.{rule.example}, not {value!r}."
            )
    _normalize_scalars(fields)
    if not has_data and (names := fields.keys() & _DATA_SETTINGS):
        raise ValueError(f"{' and '.join(sorted(names))} needs a problem with data.")
    if not has_data and isinstance(fields.get("preconditioner"), Kronecker):
        raise ValueError("Kronecker() needs a model's layers. Use it with an adapter.")
    return fields


def apply_settings(method: Method, fields: Mapping[str, Any]) -> Method:
    """Override the fields of `method` with the result of `validate_settings`."""
    method = replace(method, **fields)
    if method.radius == math.inf and (
        method.line_search is None
        or method.subproblem is not NewtonStep
        or type(method.momentum).adjust_step is not Momentum.adjust_step
    ):
        raise ValueError(
            "An infinite radius needs method 'step' or 'newton-cg' with a line_search, "
            "and no SubspaceMomentum."
        )
    return method


def _normalize_scalars(fields: dict[str, Any]) -> None:
    if "curvature" in fields:
        check_choice("curvature", fields["curvature"], CURVATURES)
    for name in fields.keys() & {"batch_size", "max_cg"}:
        check_count(name, fields[name])
        fields[name] = int(fields[name])
    if "radius" in fields:
        check_number("radius", fields["radius"], "(0, inf]")
        fields["radius"] = float(fields["radius"])
    if not isinstance(fields.get("warm_start", True), bool):
        raise TypeError(f"warm_start must be True or False, not {fields['warm_start']!r}.")
    if "curvature_samples" in fields:
        samples = fields["curvature_samples"] = _parse_sample_count(fields["curvature_samples"])
        if samples > fields.get("batch_size", math.inf):
            raise ValueError(
                f"curvature_samples={samples} cannot exceed batch_size={fields['batch_size']}: "
                "they are a subset of the batch."
            )


def _parse_sample_count(value: Any) -> float:
    """An int is a count, and a float is a fraction of the batch."""
    if isinstance(value, Integral):
        check_count("curvature_samples", value)
        return int(value)
    check_number("curvature_samples, as a fraction of the batch,", value, "(0, 1]")
    return float(value)

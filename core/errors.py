"""Exceptions, and argument checks whose messages give the argument's `name` and `value`."""

import importlib.util
import math
from collections.abc import Collection
from numbers import Integral, Real


class NonFiniteError(FloatingPointError):
    """A loss, gradient or curvature product at an accepted point is NaN or infinite."""


class NoSecondDerivativeError(ValueError):
    """An operation of the model has a missing or incorrect second derivative.

    The solver catches this, and continues with finite differences of gradients.
    """


class CheckpointError(ValueError):
    """A checkpoint file cannot be resumed from.

    :param path: the file, which is left unmodified.
    :param problem: a predicate that completes "The checkpoint `path` ...".
    """

    def __init__(self, path: object, problem: str) -> None:
        super().__init__(
            f"The checkpoint {path} {problem}. It was not modified: move it, or pass another path."
        )


def require_finite_product(*values: float) -> None:
    """Raise `NonFiniteError` unless all `values`, which derive from a product, are finite."""
    if not all(map(math.isfinite, values)):
        raise NonFiniteError("A curvature product is not finite (NaN or infinite).")


def require_package(name: str, purpose: str) -> None:
    """Raise unless the optional package `name`, which `purpose` needs, is installed."""
    if importlib.util.find_spec(name) is None:
        raise ModuleNotFoundError(f"{purpose} needs {name}: pip install {name}", name=name)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Check that `value` is one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from: {', '.join(map(repr, choices))}.")


def check_keywords(name: str, keywords: Collection[str], valid_keywords: Collection[str]) -> None:
    """Check that the callable `name` accepts all of `keywords`."""
    for keyword in keywords:
        if keyword not in valid_keywords:
            raise TypeError(
                f"{name} has no setting {keyword!r}. It takes: {', '.join(valid_keywords)}."
            )


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Check that `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}.")


def check_number(name: str, value: object, interval: str) -> None:
    """Check `value` against an `interval` in mathematical notation, such as ``"(0, 1]"``."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    lower, upper = map(float, interval[1:-1].split(","))
    number = float(value)
    meets_lower = number >= lower if interval[0] == "[" else number > lower
    meets_upper = number <= upper if interval[-1] == "]" else number < upper
    if not (meets_lower and meets_upper):
        raise ValueError(f"{name} must be in {interval}, not {value!r}.")

"""Translates each framework's missing-derivative errors to `NoSecondDerivativeError`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from trsolver.errors import NoSecondDerivativeError

_NO_DERIVATIVE_PATTERN = re.compile(
    r".*(derivative for .* is not implemented|once_differentiable|use_reentrant=True"
    r"|recompute_grad tried|do not support JVP|cannot be differentiated"
    r"|Differentiation rule|No gradient defined|gradient registry).*"
)


@contextmanager
def translate_second_derivative_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError) as error:
        if not (match := _NO_DERIVATIVE_PATTERN.search(str(error))):
            raise
        raise NoSecondDerivativeError(
            f"The model has no second derivative: {match[0].strip(' .'):.160}."
        ) from error

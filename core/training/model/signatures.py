"""Binds a batch's inputs to the signature of a user's function."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any


def inspect_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without evaluating annotations, which may contain undefined names."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def bind_inputs(
    function: Callable[..., Any], inputs: Any, leading: int = 0
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return ``(args, kwargs)`` for calling `function` on `inputs`.

    A tuple, list or mapping is unpacked if the signature accepts that, and is one argument
    otherwise.

    :param leading: the number of positional arguments before the inputs.
    """
    if isinstance(inputs, Mapping | tuple | list):
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
        try:
            inspect_signature(function).bind_partial(*[None] * leading, *args, **kwargs)
        except (TypeError, ValueError):
            pass
        else:
            return args, kwargs
    return (inputs,), {}


def filter_keywords(function: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """Return the `keywords` that are named parameters of `function`."""
    names = inspect_signature(function).parameters
    return {name: value for name, value in keywords.items() if name in names}

"""Code shared by Flax's linen and NNX modules."""

from collections.abc import Callable
from typing import Any

from trsolver.adapters.jax.models import get_mode_keywords
from trsolver.training.model.signatures import bind_inputs, filter_keywords

BATCH_NORM_STATISTICS = ("mean", "var")  # BatchNorm's names for its running statistics


def create_module_caller(training: bool) -> Callable[[Any, Any], Any]:
    """Return a function of a module and its inputs that calls it in the mode of `training`."""

    def call_module(module: Any, inputs: Any) -> Any:
        forward = type(module).__call__
        args, kwargs = bind_inputs(forward, inputs, leading=1)
        return module(*args, **kwargs, **filter_keywords(forward, **get_mode_keywords(training)))

    return call_module

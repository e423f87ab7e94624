"""Problems built from a model and its data. Each adapter imports its framework on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trsolver.adapters.jax import JaxProblem
    from trsolver.adapters.tensorflow import TFProblem
    from trsolver.adapters.torch import TorchProblem

__all__ = ["JaxProblem", "TFProblem", "TorchProblem"]

_FRAMEWORKS = {"TorchProblem": "torch", "JaxProblem": "jax", "TFProblem": "tensorflow"}


def __getattr__(name: str) -> Any:
    if name not in _FRAMEWORKS:
        raise AttributeError(
            f"No adapter is named {name!r}. The adapters are {', '.join(__all__)}."
        )
    framework = _FRAMEWORKS[name]
    try:
        importlib.import_module(framework)
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        raise ModuleNotFoundError(
            f"{name} needs {framework}, which is not installed. Install the extra "
            f"trsolver[{framework}]: in a clone, pip install '.[{framework}]'.",
            name=framework,
        ) from error
    return getattr(importlib.import_module(f"{__name__}.{framework}"), name)

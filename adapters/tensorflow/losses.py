"""Converts Keras's losses to the form that the core expects."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trsolver.adapters.shared.engine import WeightedLoss


class _FunctionLoss(keras.losses.Loss):  # type: ignore[misc]
    """Reduces the per-sample losses of `function` as `keras.Model.compile` does."""

    def __init__(self, function: Callable[[Any, Any], Any], dtype: str) -> None:
        super().__init__(name="loss", dtype=dtype)
        self._function = function

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self._function(y_true, y_pred)


def is_from_keras(loss: Any) -> bool:
    """Return whether `loss` is a name, an instance or a built-in function of a Keras loss."""
    return isinstance(loss, str | keras.losses.Loss) or _is_built_in(loss)


def as_keras_loss(loss: Any, dtype: tf.DType) -> Any:
    """Convert `loss` to a `keras.losses.Loss` that computes in `dtype` where possible."""
    loss = keras.losses.get(loss)
    if not isinstance(loss, keras.losses.Loss):
        return _FunctionLoss(loss, dtype.name)
    # Keras computes a loss in float32 even for a float64 model.
    if loss.dtype != dtype.name and _is_built_in(type(loss)):
        return type(loss).from_config({**loss.get_config(), "dtype": dtype.name})
    return loss


def wrap_keras_loss(loss: Any, dtype: tf.DType) -> WeightedLoss:
    """Reorder the arguments of a Keras `loss`, and cast its result to `dtype`."""
    return lambda outputs, targets, weights: tf.cast(loss(targets, outputs, weights), dtype)


def get_keras_mask(outputs: Any) -> Any:
    """Return the mask that a layer attached to `outputs`, or None. Keras's losses apply it."""
    return getattr(outputs, "_keras_mask", None)


def get_ignored_class(loss: Any) -> int | None:
    """Return the `ignore_class` argument of a Keras `loss`, or None."""
    is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
    return loss.get_config().get("ignore_class") if is_sparse else None


def has_composite_loss(model: Any) -> bool:
    """Return whether `model` overrides `compute_loss`, or has several or weighted losses."""
    if not isinstance(model, keras.Model):
        return False
    return (
        type(model).compute_loss is not keras.Model.compute_loss
        or isinstance(getattr(model, "loss", None), list | tuple | dict)
        # The public `get_compile_config` serializes the loss, which fails for some callables.
        or bool(model.compiled and model._compile_loss and model._compile_loss._user_loss_weights)
    )


def _is_built_in(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("keras.")

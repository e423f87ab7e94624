"""Applies Keras's masks and sample weights, whose axes are the leading axes of the outputs."""

from typing import Any

import numpy as np
import tensorflow as tf

from trsolver.adapters.shared.engine import Loss, WeightedLoss
from trsolver.adapters.tensorflow.losses import get_keras_mask
from trsolver.arrays.trees import tree_map
from trsolver.training.model.task import IGNORED_LABEL


def compute_weighted_mean(loss: Loss, outputs: Any, targets: Any, weights: Any) -> tf.Tensor:
    """Return the mean of ``weights[i] * loss(outputs[i], targets[i])`` over each index i."""
    weight_shape = list(weights.shape)
    while len(weight_shape) > 1 and weight_shape[-1] == 1:
        weight_shape.pop()
    rank = len(weight_shape)

    def split_elements(leaf: tf.Tensor) -> tf.Tensor:
        """Return one batch for each weight, with the rank of `leaf`."""
        if leaf.shape[:rank] != weight_shape:
            raise ValueError(
                f"Sample weights or a mask of shape {weights.shape} do not match the leading axes "
                f"of outputs or targets of shape {leaf.shape}."
            )
        return tf.reshape(leaf, [-1, *[1] * rank, *leaf.shape[rank:]])

    elements = tree_map(split_elements, (outputs, targets))
    element_losses = tf.vectorized_map(lambda pair: loss(*pair), elements, warn=False)
    return tf.reduce_mean(tf.cast(tf.reshape(weights, [-1]), element_losses.dtype) * element_losses)


def apply_output_mask(loss: WeightedLoss) -> WeightedLoss:
    """Make `loss` a mean over the unmasked outputs, if a layer has attached a mask to them."""

    def compute_masked_loss(outputs: Any, targets: Any, weights: Any) -> Any:
        if (mask := get_keras_mask(outputs)) is None:
            return loss(outputs, targets, weights)
        if targets.dtype.is_integer:
            mask &= tf.reshape(tf.cast(targets, tf.int64), mask.shape) != IGNORED_LABEL
        factors = tf.cast(mask, outputs.dtype)
        factors = tf.math.divide_no_nan(factors, tf.reduce_mean(factors))
        if weights is not None:
            shape = _get_broadcast_shape(weights, len(mask.shape))
            factors *= tf.reshape(tf.cast(weights, factors.dtype), shape)
        return loss(outputs, targets, factors)

    return compute_masked_loss


def compute_denominator(
    mask: Any, targets: Any, ignored_class: int | None, weights: Any, divides_by_weights: bool
) -> float | None:
    """Return the denominator of a batch's mean, or None if the core's default is right.

    :param mask: the outputs' mask as a NumPy array, or None.
    :param ignored_class: the value of `targets` that the loss ignores, or None.
    :param divides_by_weights: whether the denominator sums the unmasked `weights`.
    """
    if ignored_class is not None:
        is_valid = np.asarray(targets) != ignored_class
        mask = is_valid if mask is None else mask & is_valid.reshape(mask.shape)
    if mask is None:
        has_element_weights = weights is not None and weights.ndim > 1 and not divides_by_weights
        return float(weights.size) if has_element_weights else None
    if divides_by_weights and weights is not None:
        return float((mask * weights.reshape(_get_broadcast_shape(weights, mask.ndim))).sum())
    return float(mask.sum())


def _get_broadcast_shape(weights: Any, rank: int) -> list[int]:
    """Return the shape of `weights` with trailing axes of length 1 added or removed."""
    return [*weights.shape, *[1] * rank][:rank]

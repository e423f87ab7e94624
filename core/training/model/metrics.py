"""Metrics on held-out data."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trsolver.arrays.trees import convert_tree
from trsolver.backend import to_numpy
from trsolver.problems.trainable import Metrics
from trsolver.training.data.batches import (
    Batch,
    count_rows,
    get_leaves,
    get_row_signature,
    is_array,
    tree_map,
)
from trsolver.training.model.engine import Engine, OutputActivation
from trsolver.training.model.loss_inference import find_class_axes
from trsolver.training.model.task import IGNORED_LABEL, get_logits, split_batch

_MAX_BUFFERED_VALUES = 2**26  # outputs and targets passed to one call of a metric


def compute_metrics(engine: Engine, batches: Iterable[Batch], metrics: Metrics) -> dict[str, float]:
    """Return the value of each metric over `batches`.

    Batches are concatenated up to `_MAX_BUFFERED_VALUES`, because a metric such as AUC or F1 is not
    a mean over rows.
    """
    totals = np.zeros((len(metrics), 2))
    for outputs, targets, activation in _iterate_predictions(engine, batches):
        for total, (name, metric) in zip(totals, metrics.items(), strict=True):
            if isinstance(metric, str):
                is_correct = _compare_predictions(engine, outputs, targets, activation)
                total += is_correct.sum(), is_correct.size
                continue
            value = engine.compute_metric(metric, *tree_map(engine.to_device, (outputs, targets)))
            if (values := to_numpy(value)).dtype.kind not in "fiub":
                raise TypeError(f"The metric {name!r} must return numbers, not {value!r:.80}.")
            total += count_rows(targets) * values.mean(dtype=float), count_rows(targets)
    flat_sums = engine.process_group.all_reduce_sum_scalars(*totals.ravel())
    sums = np.reshape(flat_sums, totals.shape).tolist()
    return {name: a / b if b else math.nan for name, (a, b) in zip(metrics, sums, strict=True)}


def _iterate_predictions(
    engine: Engine, batches: Iterable[Batch]
) -> Iterator[tuple[Any, Any, OutputActivation]]:
    buffer: list[tuple[Any, Any]] = []
    value_count, activation = 0, None
    for batch in batches:
        inputs, targets, _ = split_batch(
            engine.task.get_term(batch)[1] if engine.task.terms else batch
        )
        outputs, activation = engine.probe_outputs(tree_map(engine.to_device, inputs))
        pair = get_logits(outputs), inputs if targets is None else targets
        pair = convert_tree(to_numpy, pair)
        if buffer and (
            value_count > _MAX_BUFFERED_VALUES
            or get_row_signature(pair) != get_row_signature(buffer[0])
        ):
            yield *_concat_predictions(buffer), activation
            buffer, value_count = [], 0
        buffer.append(pair)
        value_count += sum(leaf.size for leaf in get_leaves(pair))
    yield *_concat_predictions(buffer), activation


def _concat_predictions(pairs: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    outputs, targets = tree_map(lambda *arrays: np.concatenate(arrays), *pairs)
    if is_array(outputs) and is_array(targets) and outputs.shape == (*targets.shape, 1):
        return outputs, targets[..., None]  # prevents broadcasting in outputs - targets
    return outputs, targets


def _compare_predictions(
    engine: Engine, outputs: Any, targets: Any, activation: OutputActivation
) -> Any:
    """Return whether each valid label is predicted correctly."""
    if not (is_array(outputs) and is_array(targets)):
        raise _create_accuracy_error("the outputs or the targets are not a single array")
    if engine.task.weighted_loss is None and targets.size > len(targets):
        raise _create_accuracy_error(
            "the model's own loss may shift the labels against the outputs"
        )
    if outputs.size == targets.size:
        return _compare_dense_targets(outputs.reshape(targets.shape), targets, activation)
    if not np.array_equal(targets, np.round(targets)):
        raise _create_accuracy_error("the targets are not classes")
    if len(axes := find_class_axes(engine, outputs, targets)) != 1:
        raise _create_accuracy_error(
            f"outputs of shape {outputs.shape} do not match labels of shape {targets.shape}"
        )
    return (outputs.argmax(axes[0]).reshape(targets.shape) == targets)[targets != IGNORED_LABEL]


def _compare_dense_targets(outputs: Any, targets: Any, activation: OutputActivation) -> Any:
    if targets.ndim > 1 and targets.shape[-1] > 1 and np.allclose(targets.sum(-1), 1, atol=1e-4):
        return outputs.argmax(-1) == targets.argmax(-1)
    if not np.isin(targets, (0, 1)).all():
        raise _create_accuracy_error("the targets are not classes")
    is_probability = activation == "sigmoid" or (outputs.min() >= 0 and outputs.max() <= 1)
    return (outputs > (0.5 if is_probability else 0)) == targets


def _create_accuracy_error(reason: str) -> ValueError:
    return ValueError(f"Cannot compute the accuracy: {reason}. Pass a metric function.")

"""The order of a loader's rows: shuffling, epoch numbers, and the detection of sorted labels."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trsolver.training.data.batches import (
    Batch,
    concat_batches,
    count_rows,
    get_row_signature,
    has_dtype_kind,
    is_numeric,
    is_rectangular,
    read_values,
    take_rows,
)

_MAX_SHUFFLED_BYTES = 2**28  # of the batches that are concatenated to shuffle their rows
_MAX_RUNS_PER_CLASS = 2  # sorted data has one run of equal labels per class
_MIN_SHUFFLED_RUN_RATIO = 20  # the runs expected after shuffling, relative to those observed


def set_loader_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on the loader, its samplers and its dataset, where they define it."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = [
        loader,
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        getattr(loader, "sampler", None),
        getattr(loader, "dataset", None),
    ]
    for owner in {id(owner): owner for owner in owners}.values():
        if callable(set_epoch := getattr(owner, "set_epoch", None)):
            set_epoch(epoch)


def shuffle_batches(
    batches: Sequence[Batch], rng: np.random.Generator, bytes_per_row: float, mixes_rows: bool
) -> Iterator[Batch]:
    """Yield `batches` in random order. With `mixes_rows`, also exchange rows among them."""
    order = rng.spawn(1)[0].permutation(len(batches))
    if not (
        mixes_rows
        and all(map(is_rectangular, batches))
        and len(set(map(get_row_signature, batches))) == 1
    ):
        yield from (batches[i] for i in order)
        return
    group_size = max(int(_MAX_SHUFFLED_BYTES / bytes_per_row / count_rows(batches[0])), 1)
    for start in range(0, len(order), group_size):
        # In stored order, a single group's permutation does not depend on the batch size.
        group = [batches[i] for i in np.sort(order[start : start + group_size])]
        rows, ends = concat_batches(group), np.cumsum(list(map(count_rows, group)))
        for index in np.split(rng.permutation(count_rows(rows)), ends[:-1]):
            yield take_rows(rows, index)


class LabelOrderMonitor:
    """Counts the runs of equal class labels in one epoch, until they show that it is not sorted."""

    def __init__(self) -> None:
        self._class_counts: Counter[float] = Counter()
        self._run_count, self._last_label = 0, math.nan
        self._is_active, self._is_sorted = True, False

    def observe_epoch(
        self, batches: Iterable[Batch], get_targets: Callable[[Batch], Any]
    ) -> Iterator[Batch]:
        """Yield `batches`, and record the labels that ``get_targets(batch)`` returns."""
        for batch in batches:
            if self._is_active:
                self._record_labels(get_targets(batch))
            yield batch
        if self._is_active:
            counts = np.array(list(self._class_counts.values()))
            expected_runs = counts.sum() - counts @ counts / counts.sum()
            self._is_sorted = expected_runs > _MIN_SHUFFLED_RUN_RATIO * self._run_count
            self._is_active = False

    def reject_sorted_order(self) -> None:
        if self._is_sorted:
            raise ValueError(
                f"The loader yields its rows sorted by class: {self._class_counts.total():,} "
                f"labels form {self._run_count} runs, so mini-batches in this order are biased. "
                "Shuffle the loader, or pass arrays or a data set that can be indexed."
            )

    def _record_labels(self, targets: Any) -> None:
        if not (is_numeric(targets) and 1 <= len(targets.shape) <= 2):
            self._is_active = False
            return
        values = read_values(targets).reshape(len(targets), -1)
        is_binary = bool(np.isin(values, (0, 1)).all())
        is_one_hot = is_binary and values.shape[1] > 1 and bool((values.sum(1) == 1).all())
        is_index = values.shape[1] == 1 and (is_binary or has_dtype_kind(values, "integral"))
        if not (is_one_hot or is_index):
            self._is_active = False
            return
        labels = values.argmax(1) if is_one_hot else values[:, 0]
        self._run_count += int((labels[1:] != labels[:-1]).sum() + (labels[0] != self._last_label))
        self._last_label = labels[-1]
        self._class_counts.update(labels.tolist())
        self._is_active = self._run_count <= _MAX_RUNS_PER_CLASS * len(self._class_counts)

"""Buffers a loader's batches across epochs, and saves and restores the read position."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trsolver.training.data.batches import (
    Batch,
    count_rows,
    get_row_signature,
    is_rectangular,
    take_rows,
)
from trsolver.training.data.ordering import LabelOrderMonitor, set_loader_epoch, shuffle_batches
from trsolver.training.data.sources import LoaderSource
from trsolver.training.model.engine import Engine


class _BufferedBatch(NamedTuple):
    batch: Batch
    epoch: int
    batch_index: int
    row_indices: Any = None  # the rows of the loader's batch that remain, or None for all


class LoaderReader:
    """Reads ahead in a loader and returns a requested number of rows.

    An epoch's order depends only on its number and on the random state at its start, so those and
    a batch index define a position.

    :param source: the loader.
    :param engine: reads and writes the random state that the loader shuffles with.
    :param rng: shuffles the rows of a batch that is split.
    :param is_sample_separable: whether the loss allows batches to be split and concatenated.
    """

    def __init__(
        self,
        source: LoaderSource,
        engine: Engine,
        rng: np.random.Generator,
        is_sample_separable: bool,
    ) -> None:
        self._source, self._engine, self._rng = source, engine, rng
        self.can_rebatch = self._is_sample_separable = is_sample_separable
        self._shuffle_seed = int(rng.bit_generator.seed_seq.generate_state(1)[0])
        self._order_monitor = LabelOrderMonitor()
        self._row_signature = (
            get_row_signature(source.get_first_batch()) if is_sample_separable else None
        )
        self._iterator: Iterator[Batch] | None = None
        self._buffer: deque[_BufferedBatch] = deque()
        self._epoch = self._batch_index = 0
        self._epoch_states: dict[int, Any] = {}
        self._full_batch_state: Any = None
        self._repeats_full_batch = False

    def fill_buffer(self, size: int) -> bool:
        """Buffer more than `size` rows. Return False if the loader has at most `size` rows."""
        source = self._source
        buffered_rows = sum(count_rows(entry.batch) for entry in self._buffer)
        while not (source.is_size_known and source.size <= size):
            if buffered_rows > size:
                return True
            source.require_memory_for(size if source.size < math.inf else buffered_rows)
            # If the loader raises, its iterator is discarded and the next call starts a new epoch.
            iterator, self._iterator = self._iterator or self._begin_epoch(), None
            for batch in iterator:
                self._update_can_rebatch(batch)
                self._buffer.append(_BufferedBatch(batch, self._epoch, self._batch_index))
                buffered_rows, self._iterator = buffered_rows + count_rows(batch), iterator
                self._batch_index += 1
                break
        self._buffer.clear()
        self._iterator = None
        return False

    def take_rows(self, size: int) -> list[Batch]:
        """Remove `size` rows from the buffer, rounded up to whole batches unless `can_rebatch`."""
        self._order_monitor.reject_sorted_order()
        batches, requested_rows = [], size
        while size > 0:
            entry = self._buffer.popleft()
            batch, row_indices = entry.batch, entry.row_indices
            if self.can_rebatch and count_rows(batch) > size:
                # A batch may be sorted, so shuffle it before slicing to avoid biased samples.
                if row_indices is None and count_rows(batch) >= 2 * requested_rows:
                    row_indices = self._rng.permutation(count_rows(batch))
                    batch = take_rows(batch, row_indices)
                row_indices = np.arange(count_rows(batch)) if row_indices is None else row_indices
                remainder = entry._replace(
                    batch=take_rows(batch, slice(size, None)), row_indices=row_indices[size:]
                )
                self._buffer.appendleft(remainder)
                batch = take_rows(batch, slice(size))
            batches.append(batch)
            size -= count_rows(batch)
        return batches

    def take_all_rows(self) -> list[Batch]:
        """Read one complete epoch, without using the buffer."""

        def read_epoch() -> list[Batch]:
            self._full_batch_state = self._get_random_state()
            self._source.require_memory_for(math.inf)
            batches, row_count = [], 0
            for batch in self._source:
                self._update_can_rebatch(batch)
                batches.append(batch)
                self._source.require_memory_for(row_count := row_count + count_rows(batch))
            return batches

        repeats, self._repeats_full_batch = self._repeats_full_batch, False
        return (
            self._read_with_random_state(self._full_batch_state, read_epoch)
            if repeats
            else read_epoch()
        )

    def get_position(self) -> dict[str, Any]:
        """Return the read position. The keys are part of the checkpoint format."""
        return {
            "now": self._get_random_state(),
            "starts": list(self._epoch_states.items()),
            "start_of_all": self._full_batch_state,
            "pass": (self._epoch, self._batch_index if self._iterator else None),
            "waiting": [entry[1:] for entry in self._buffer],
            "counted": self._source.counted_rows,
            "regroups": self.can_rebatch,
        }

    def restore_position(self, position: dict[str, Any], repeats_full_batch: bool) -> None:
        """Replay the buffered epochs up to the saved batch index."""
        self._epoch_states, self._full_batch_state = (
            dict(position["starts"]),
            position["start_of_all"],
        )
        self._repeats_full_batch = repeats_full_batch and self._full_batch_state is not None
        self._epoch, next_index = position["pass"]
        self._batch_index, self._iterator = next_index or 0, None
        self.can_rebatch = position["regroups"]
        buffered = {(epoch, index): rows for epoch, index, rows in position["waiting"]}
        batch_counts = {epoch: index + 1 for epoch, index in buffered}
        batch_counts |= {self._epoch: next_index} if next_index else {}
        self._buffer.clear()
        for epoch, batch_count in batch_counts.items():
            self._engine.set_random_state(self._source.batches, self._epoch_states[epoch])
            batches = self._read_shuffled_epoch(epoch)
            for index, batch in zip(range(batch_count), batches, strict=False):
                if (epoch, index) in buffered:
                    row_indices = buffered[epoch, index]
                    batch = batch if row_indices is None else take_rows(batch, row_indices)
                    self._buffer.append(_BufferedBatch(batch, epoch, index, row_indices))
            self._iterator = batches if next_index else None
        self._source.counted_rows = position["counted"]
        self._engine.set_random_state(self._source.batches, position["now"])

    def _begin_epoch(self) -> Iterator[Batch]:
        self._epoch, self._batch_index = self._epoch + 1, 0
        buffered_epochs = {entry.epoch for entry in self._buffer}
        self._epoch_states = {epoch: self._epoch_states[epoch] for epoch in buffered_epochs}
        self._epoch_states[self._epoch] = self._get_random_state()
        batches = self._read_shuffled_epoch(self._epoch)
        if self._epoch > 1 or not self._is_sample_separable:
            return batches
        return self._order_monitor.observe_epoch(batches, self._engine.task.get_targets)

    def _read_shuffled_epoch(self, epoch: int) -> Iterator[Batch]:
        source = self._source
        if isinstance(source.batches, list):
            rng = np.random.default_rng([self._shuffle_seed, epoch])
            return shuffle_batches(
                list(source), rng, source.buffered_bytes_per_row, self._is_sample_separable
            )
        set_loader_epoch(self._training_loader, epoch - 1)
        return source.read_epoch(self._training_loader)

    @cached_property
    def _training_loader(self) -> Any:
        seed = self._shuffle_seed if self._is_sample_separable else None
        return self._engine.create_training_loader(self._source.batches, seed)

    def _read_with_random_state(
        self, random_state: Any, read_epoch: Callable[[], list[Batch]]
    ) -> list[Batch]:
        current_state = self._get_random_state()
        self._engine.set_random_state(self._source.batches, random_state)
        batches = read_epoch()
        self._engine.set_random_state(self._source.batches, current_state)
        return batches

    def _get_random_state(self) -> Any:
        return self._engine.get_random_state(self._source.batches)

    def _update_can_rebatch(self, batch: Batch) -> None:
        self.can_rebatch = (
            self.can_rebatch
            and is_rectangular(batch)
            and get_row_signature(batch) == self._row_signature
        )

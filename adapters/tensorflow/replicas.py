"""The replicas of a `MirroredStrategy`. Each evaluates separate chunks on its local variables."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from typing import Any

import tensorflow as tf


class Replicas:
    """The replicas that hold `variables`. Without a strategy there is one, and no thread runs."""

    def __init__(self, variables: Iterable[Any]) -> None:
        mirrored = [v for v in variables if isinstance(v, tf.distribute.DistributedValues)]
        self._strategy = mirrored[0].distribute_strategy if mirrored else None
        self.devices = [copy.device for copy in mirrored[0].values] if mirrored else [None]
        if self._strategy and self._strategy.num_replicas_in_sync != len(self.devices):
            raise ValueError(
                "TFProblem supports only a single-machine MirroredStrategy, but the strategy has "
                f"{self._strategy.num_replicas_in_sync} replicas and {len(self.devices)} are local."
            )
        self.locks = [threading.Lock() for _ in self.devices]
        self._scratch_variables: dict[tuple[int, int], tf.Variable] = {}
        self._thread_local = threading.local()
        self._worker_pool, self._trace_pool = (
            ThreadPoolExecutor(len(self.devices)),
            ThreadPoolExecutor(1),
        )

    @property
    def current_index(self) -> int:
        """The index of the calling thread's replica."""
        return getattr(self._thread_local, "replica", 0)

    def get_copies(self, variable: Any) -> list[tf.Variable]:
        """Return each replica's copy of `variable`, which may itself be one of the copies."""
        if self._strategy is None:
            return [variable]
        container = self._strategy.extended.value_container(variable)
        if not isinstance(container, tf.distribute.DistributedValues):
            raise ValueError(f"{variable.name} is not mirrored. Create it in the strategy's scope.")
        return list(container.values)

    def get_handles(self, variables: Iterable[Any], replica: int) -> dict[int, tf.Tensor]:
        """Map the ids of captured handles of `variables` to the handles that `replica` uses.

        A traced forward pass reads the first copy of a variable and writes all copies. With these
        replacements it accesses only the replica's device.
        """
        replacements = {}
        for first, *others in map(self.get_copies, variables):
            if others:
                replacements[id(first.handle)] = (first, *others)[replica].handle
            if others and not first.trainable:
                replacements |= {
                    id(other.handle): self._get_scratch_variable(first, replica).handle
                    for other in others
                }
        return replacements

    def map_items[T](self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """Yield `function` of each of `items` in order, with one item per replica at a time."""

        def call_on_replica(replica: int, item: Any) -> T:
            self._thread_local.replica = replica
            with tf.device(self.devices[replica]):
                return function(item)

        if len(self.devices) == 1:
            yield from map(function, items)
            return
        remaining = iter(items)
        while group := list(islice(remaining, len(self.devices))):
            futures = [
                self._worker_pool.submit(call_on_replica, *pair) for pair in enumerate(group)
            ]
            for future in futures:
                future.exception()  # every replica restores its variables before any raises
            yield from (future.result() for future in futures)

    def trace_exclusively[T](self, build: Callable[[], T]) -> T:
        """Call `build` on a single thread outside the strategy's scope.

        Inside the scope, Keras would divide each loss by the replica count.
        """

        def build_on_first_device() -> T:
            with tf.device(self.devices[0]) if self._strategy else nullcontext():
                return build()

        if self._strategy is None and not tf.distribute.has_strategy():
            return build()
        return self._trace_pool.submit(build_on_first_device).result()

    def _get_scratch_variable(self, variable: tf.Variable, replica: int) -> tf.Variable:
        """Return a variable that receives the writes of `replica` to other replicas' copies."""
        key = id(variable), replica
        if key not in self._scratch_variables:
            with tf.device(self.devices[replica]):
                self._scratch_variables[key] = tf.Variable(variable.read_value(), trainable=False)
        return self._scratch_variables[key]

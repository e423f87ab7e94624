"""Replays the gradient and the update from CUDA graphs, which saves the cost of each launch."""

import logging
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trsolver.adapters.torch.binding import ModuleBinding
from trsolver.training.data.batches import Batch, get_leaves, tree_map
from trsolver.training.model.workspace import Gradient

logger = logging.getLogger("trsolver")

_WARMUP_CALLS = 2  # libraries choose algorithms and allocate in their first calls
_CHECK_INTERVAL = 256  # replays between comparisons with an eager pass
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-5, 0.05  # backward passes add in no fixed order
_MAX_MEMORY_FRACTION = 0.45  # a graph keeps its activations beside those of an eager pass


class CapturedKernel:
    """A kernel of `training.kernels`. It is pure and reads nothing, so it needs no check."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._device, self._call_count = function, device, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def discard_graph(self) -> None:
        self._graph = None

    def __call__(self, donated: Any, *inputs: Any) -> Any:
        self._call_count += 1
        if donated is None or self._call_count <= _WARMUP_CALLS:
            return self._function(donated, *inputs)
        if self._graph is None:
            self._capture(donated, inputs)
        assert self._graph is not None
        _copy_changed(self._arguments, get_leaves((donated, inputs)))
        self._graph.replay()
        return self._donated, tree_map(Tensor.clone, self._outputs)

    def _capture(self, donated: Any, inputs: Any) -> None:
        targets = get_leaves(donated)

        def make_static(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return targets[0].new_full((), leaf)
            # Autograd may return one tensor, or an expanded one, for several parameters.
            owns_storage = (
                leaf.untyped_storage().nbytes() == leaf.nbytes and leaf.data_ptr() not in seen
            )
            seen.add(leaf.data_ptr())
            return leaf if owns_storage else leaf.clone()

        def run_kernel() -> Any:
            results, outputs = self._function(donated, *static_inputs)
            _copy_changed(targets, get_leaves(results))
            return outputs

        seen: set[int] = set()
        static_inputs = tree_map(make_static, inputs)
        self._donated, self._arguments = donated, get_leaves((donated, static_inputs))
        self._graph, self._outputs = _capture_graph(run_kernel, self._device)


class CapturedGradient:
    """The user's forward and backward pass, for one signature of batch. Others run eagerly."""

    def __init__(
        self,
        differentiate: Callable[[Batch], Gradient],
        binding: ModuleBinding,
        device: torch.device,
    ) -> None:
        self._differentiate, self._binding, self._device = differentiate, binding, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._call_count = self._replay_count = 0
        self._is_disabled = False
        self._batch: Batch = None
        self._result: Any = None

    def __call__(self, batch: Batch, seed: int) -> Gradient:
        self._call_count += 1
        if not (self._graph or self._is_disabled) and self._call_count > _WARMUP_CALLS:
            self._disable_for(self._find_capture_blocker(batch, seed) or self._capture(batch))
        if self._graph is None or _get_batch_signature(batch) != self._signature:
            return self._run_eagerly(batch, seed)
        is_checked = self._replay_count % _CHECK_INTERVAL == 0
        self._replay_count += 1
        expected = None
        if is_checked:
            with self._restore_buffers():
                expected = self._run_eagerly(batch, seed)
        _copy_changed(get_leaves(self._batch), get_leaves(batch))
        with self._binding.fork_rng(seed, training=True):
            self._graph.replay()
        if expected and not _is_close(self._result, expected):
            self._disable_for("a replay differs from an eager pass")
            return expected
        return cast(Gradient, self._result)

    def _disable_for(self, reason: str | None) -> None:
        if reason:
            logger.info("The gradient runs without a CUDA graph, because %s.", reason)
            self._is_disabled = True
            self._graph = self._result = self._batch = None

    def _run_eagerly(self, batch: Batch, seed: int) -> Gradient:
        with self._binding.fork_rng(seed, training=True):
            return self._differentiate(batch)

    @contextmanager
    def _restore_buffers(self) -> Iterator[None]:
        buffers = [buffer.detach().clone() for buffer in self._binding.read_buffers()]
        try:
            yield
        finally:
            self._binding.write_buffers(buffers)

    def _find_capture_blocker(self, batch: Batch, seed: int) -> str | None:
        """What a replay would freeze or skip shows in an eager pass."""
        if not all(isinstance(leaf, Tensor) for leaf in get_leaves(batch)):
            return "the batch holds more than tensors"
        buffers, host_states = self._binding.read_buffers(), _read_host_random_states()
        try:
            with (
                self._restore_buffers(),
                _forbid_synchronization(),
                self._binding.fork_rng(seed, training=True),
            ):
                state = torch.get_rng_state()
                self._differentiate(batch)
                draws_on_host = not torch.equal(state, torch.get_rng_state())
        except RuntimeError:  # any other cause is raised again by the eager pass that follows
            return "the model waits for the device"
        if draws_on_host or host_states != _read_host_random_states():
            return "the model draws random numbers on the host"
        if any(
            old is not new for old, new in zip(buffers, self._binding.read_buffers(), strict=True)
        ):
            return "the model replaces its buffers"
        if _measure_memory_fraction(self._device) > _MAX_MEMORY_FRACTION:
            return "the model takes most of the device's memory"
        return None

    def _capture(self, batch: Batch) -> str | None:
        self._signature, self._batch = (
            _get_batch_signature(batch),
            tree_map(lambda t: t.detach().clone(), batch),
        )
        try:
            self._graph, self._result = _capture_graph(
                lambda: self._differentiate(self._batch), self._device
            )
        except RuntimeError as error:
            return f"its capture failed: {error!s:.200}"
        return None


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _measure_memory_fraction(device: torch.device) -> float:
    total_bytes: int = torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.max_memory_allocated(device) / total_bytes


@cache
def _get_capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _capture_graph[T](
    function: Callable[[], T], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, T]:
    """`torch.cuda.graph` would also collect garbage and empty the cache, which takes longer."""
    graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        # A generator's graph state must not be an inference tensor.
        with torch.inference_mode(False):
            graph.capture_begin(capture_error_mode="thread_local")  # loaders have other threads
        try:
            result = function()
        finally:
            graph.capture_end()
    torch.cuda.current_stream(device).wait_stream(stream)
    return graph, result


def _copy_changed(targets: Sequence[Tensor], values: Sequence[Any]) -> None:
    pairs = [(t, value) for t, value in zip(targets, values, strict=True) if t is not value]
    tensors = [pair for pair in pairs if isinstance(pair[1], Tensor)]
    if tensors:
        torch._foreach_copy_([target for target, _ in tensors], [v.detach() for _, v in tensors])
    for target, value in pairs:
        if not isinstance(value, Tensor):
            target.fill_(value)


def _get_batch_signature(batch: Batch) -> Hashable:
    def describe_leaf(leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None

    signature: Hashable = tree_map(describe_leaf, batch)
    return signature


def _read_host_random_states() -> Hashable:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def _is_close(actual: Gradient, expected: Gradient) -> bool:
    errors = torch._foreach_norm(torch._foreach_sub(actual[1], expected[1]))
    error, norm = (
        torch.stack(norms).norm() for norms in (errors, torch._foreach_norm(expected[1]))
    )
    is_same_loss = torch.isclose(actual[0], expected[0], rtol=_LOSS_TOLERANCE, atol=0)
    return bool(is_same_loss & (error <= _GRADIENT_TOLERANCE * norm))

"""A peer's whole training step, either eager or replayed from a CUDA graph."""

from collections import deque
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from benchmarks.time_to_target.optimizers import OPTIMIZERS
from benchmarks.time_to_target.records import Setting
from benchmarks.workloads import Workload

EAGER_STEPS_BEFORE_CAPTURE = 2
MAX_QUEUED_STEPS = 3


@cache
def get_capture_stream() -> torch.cuda.Stream:
    """One stream for all runs, because cuBLAS allocates a workspace for each."""
    return torch.cuda.Stream()


class PeerTrainer:
    def __init__(self, workload: Workload, peer: str, setting: Setting, uses_graph: bool) -> None:
        self.workload, self.optimizer = workload, OPTIMIZERS[peer](workload.model, setting)
        inputs = workload.train[0]
        self.batches = iterate_indices(len(inputs), setting.batch_size, inputs.device)
        self.indices = next(self.batches).clone()  # the graph reads this address
        self.events: deque[torch.cuda.Event] = deque()
        self.graph = self.capture_graph() if uses_graph and inputs.is_cuda else None

    def run_eager_step(self) -> None:
        model, (inputs, targets) = self.workload.model, self.workload.train
        model.zero_grad(set_to_none=True)
        self.workload.loss(model(inputs[self.indices]), targets[self.indices]).backward()
        self.optimizer.step()

    def capture_graph(self) -> torch.cuda.CUDAGraph:
        stream, graph = get_capture_stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # These allocate the optimizer's state. The learning rate is still 0.
            for _ in range(EAGER_STEPS_BEFORE_CAPTURE):
                self.run_eager_step()
        torch.cuda.current_stream().wait_stream(stream)
        self.workload.model.zero_grad(set_to_none=True)
        with torch.cuda.graph(graph, stream=stream):
            self.run_eager_step()
        return graph

    def run_step(self, schedule_scale: float) -> None:
        self.indices.copy_(next(self.batches))
        self.optimizer.set_schedule_scale(schedule_scale)
        if self.graph is None:
            self.run_eager_step()
        else:
            self.graph.replay()
        if self.indices.is_cuda:
            # The schedule follows the host's clock, so the device must not fall far behind.
            self.events.append(torch.cuda.current_stream().record_event())
            if len(self.events) > MAX_QUEUED_STEPS:
                self.events.popleft().synchronize()


def iterate_indices(row_count: int, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    batch_size = min(batch_size, row_count)
    while True:
        order = torch.randperm(row_count, device=device)
        for start in range(0, row_count - batch_size + 1, batch_size):
            yield order[start : start + batch_size]

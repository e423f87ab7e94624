"""The time of one step and the peak device memory, at a given batch size."""

import gc
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu.peers import PeerTrainer
from benchmarks.gpu.runners import build_solver, get_step_count, read_clock
from benchmarks.gpu.workloads import WorkloadFactory
from benchmarks.time_to_target.records import Setting
from benchmarks.workloads import Workload

PEER_STEP_COUNTS = (5, 25)  # warm-up, timed
SOLVER_STEP_COUNTS = (100, 10, 110)  # warm-up, short call, long call
SMOKE_SOLVER_STEP_COUNTS = (3, 2, 8)


def measure_peer(factory: WorkloadFactory, batch_size: int, peer: str, uses_graph: bool) -> dict:
    def time_step(workload: Workload) -> float:
        trainer = PeerTrainer(workload, peer, Setting(1e-4, batch_size, 0.1), uses_graph)
        for step_count in PEER_STEP_COUNTS:
            start = read_clock(factory.device)
            for _ in range(step_count):
                trainer.run_step(1.0)
        return (read_clock(factory.device) - start) / step_count

    return measure_step(factory, batch_size, time_step)


def measure_solver(factory: WorkloadFactory, batch_size: int) -> dict:
    def time_step(workload: Workload) -> float:
        solver, calls = build_solver(workload, seed=0, batch_size=batch_size), []
        previous_total = 0
        for max_iter in SMOKE_SOLVER_STEP_COUNTS if factory.is_smoke else SOLVER_STEP_COUNTS:
            start = read_clock(factory.device)
            total = get_step_count(solver.run(max_iter=max_iter))
            calls.append((read_clock(factory.device) - start, total - previous_total))
            previous_total = total
        # The difference cancels the fixed cost of a call, and keeps periodic work.
        _, (short_seconds, short_count), (long_seconds, long_count) = calls
        if long_count <= short_count:
            raise RuntimeError(f"The solver stopped early: (seconds, steps) of each call: {calls}.")
        return (long_seconds - short_seconds) / (long_count - short_count)

    return measure_step(factory, batch_size, time_step)


def measure_step(
    factory: WorkloadFactory, batch_size: int, time_step: Callable[[Workload], float]
) -> dict:
    """The peak is of allocated memory, over that of the weights and the data."""
    gc.collect()
    workload, is_cuda, peak_bytes = factory.build_workload(0), factory.device.type == "cuda", 0
    if is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        loaded_bytes = torch.cuda.memory_allocated()
    seconds = time_step(workload)
    if is_cuda:
        peak_bytes = torch.cuda.max_memory_allocated() - loaded_bytes
    return {"batch_size": batch_size, "milliseconds": 1e3 * seconds, "mib": peak_bytes / 2**20}


PEER_MEASUREMENTS = {
    f"{title}, {mode}": partial(measure_peer, peer=peer, uses_graph=mode == "graph")
    for peer, title in (("adamw", "AdamW"), ("muon", "Muon"))
    for mode in ("eager", "graph")
}

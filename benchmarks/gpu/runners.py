"""Timed runs on the device.

One rule holds for every optimizer. The clock starts with the model and the data on the device, and
counts construction, eager warm-up steps and graph capture. What a process pays only once, such as
imports and loading kernels, is paid by an untimed run on another instance of the model.
"""

import gc
import time

import torch

from benchmarks.gpu.peers import PeerTrainer
from benchmarks.gpu.workloads import WorkloadFactory
from benchmarks.time_to_target.records import RunResult, Setting
from benchmarks.time_to_target.schedule import compute_schedule_scale
from benchmarks.workloads import Workload

SOLVER_WARMUP_ITERATIONS = 40
MAX_SOLVER_WARMUP_RUNS = 2


def read_clock(device: torch.device) -> float:
    """The time at which the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def build_solver(workload: Workload, **options):
    from trsolver import TRSolver
    from trsolver.adapters import TorchProblem

    problem = TorchProblem(workload.model, workload.train, loss=workload.loss, cuda_graphs=True)
    return TRSolver(problem, **options)


def get_step_count(result) -> int:
    return result.history[-1].iteration if result.history else 0


class Runner:
    def __init__(self, factory: WorkloadFactory) -> None:
        self.factory, self.device = factory, factory.device
        self.warmed_up: set[tuple[str, float]] = set()

    def build_workload(self, seed: int) -> Workload:
        gc.collect()  # destroying an earlier graph during a capture would invalidate the capture
        return self.factory.build_workload(seed)

    def run_peer(self, peer: str, seed: int, seconds: float, setting: Setting) -> RunResult:
        if (peer, setting.batch_size) not in self.warmed_up:
            PeerTrainer(self.build_workload(seed), peer, setting, uses_graph=False).run_step(0.0)
            self.warmed_up.add((peer, setting.batch_size))
        workload = self.build_workload(seed)
        start = read_clock(self.device)
        trainer = PeerTrainer(workload, peer, setting, uses_graph=True)
        loop_start, step_count = read_clock(self.device), 0
        while (now := time.perf_counter()) < start + seconds:
            progress = (now - loop_start) / (start + seconds - loop_start)
            trainer.run_step(compute_schedule_scale(progress))
            step_count += 1
        elapsed = read_clock(self.device) - start
        return RunResult(workload.compute_scores()["test_loss"], elapsed, step_count)

    def warm_up_solver(self, seconds: float) -> None:
        """Its batch size depends on `seconds`, and one-time costs can use up a whole run."""
        for _ in range(MAX_SOLVER_WARMUP_RUNS):
            result = build_solver(self.build_workload(0), seed=0).run(
                max_time=seconds, callback=lambda r: r.iteration >= SOLVER_WARMUP_ITERATIONS
            )
            if get_step_count(result) >= SOLVER_WARMUP_ITERATIONS:
                break

    def run_solver(self, seed: int, seconds: float) -> RunResult:
        if ("trsolver", seconds) not in self.warmed_up:
            self.warm_up_solver(seconds)
            self.warmed_up.add(("trsolver", seconds))
        workload = self.build_workload(seed)
        start = read_clock(self.device)
        result = build_solver(workload, seed=seed).run(max_time=seconds)
        elapsed = read_clock(self.device) - start
        return RunResult(workload.compute_scores()["test_loss"], elapsed, get_step_count(result))

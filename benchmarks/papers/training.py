"""Trains one run in segments, and saves after each so that it can be resumed."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.papers.experiments import TUNED_SETTINGS, Run
from trsolver import Status, TRSolver
from trsolver.adapters import TorchProblem
from trsolver.minimizer.state import SolverState

MEMORY_LIMIT = 6 * 2**30  # enough to cache the graphs of the slides' whole subsample


class SecondOrderTrainer:
    def __init__(self, run: Run, workload: workloads.Workload, seed: int, saved: dict | None):
        problem = TorchProblem(
            workload.model, workload.train, loss=workload.loss, weight_decay=run.weight_decay
        )
        self.solver = TRSolver(
            problem, run.optimizer, memory_limit=MEMORY_LIMIT, seed=seed, **run.settings
        )
        if saved:
            self.solver.state = SolverState(**saved)
        self.iterations = self.sweeps = 0
        self.iterations_per_segment = {"cifar": 1, "cifar6": 1, "resnet18": 5}.get(run.model, 20)

    def train_segment(self, max_sweeps: int) -> tuple[int, int, float, bool]:
        """Return the iterations and sweeps used, the training loss, and whether the run ended."""
        result = self.solver.run(
            max_iter=self.iterations_per_segment, max_sweeps=max_sweeps, progress=False
        )
        increments = result.iterations - self.iterations, result.sweeps - self.sweeps
        self.iterations, self.sweeps = result.iterations, result.sweeps
        return *increments, result.loss, result.status is not Status.MAX_ITER

    def get_state(self) -> dict:
        return asdict(self.solver.state)


class FirstOrderTrainer:
    def __init__(self, run: Run, workload: workloads.Workload, seed: int, saved: dict | None):
        learning_rate, batch_size = TUNED_SETTINGS[run.model][run.optimizer]
        optimizer_class = torch.optim.SGD if run.optimizer == "sgd" else torch.optim.Adam
        self.optimizer = optimizer_class(workload.model.parameters(), lr=learning_rate, fused=True)
        if saved:
            self.optimizer.load_state_dict(saved)
        self.workload = workload
        self.batches = self.iterate_batches(batch_size, torch.Generator().manual_seed(seed))

    def iterate_batches(self, batch_size: int, generator: torch.Generator):
        inputs, targets = self.workload.train
        while True:
            for index in torch.randperm(len(inputs), generator=generator).split(batch_size):
                yield inputs[index], targets[index]

    def train_segment(self, max_sweeps: int) -> tuple[int, int, float, bool]:
        step_count, loss_sum = min(250, max_sweeps // 2), 0.0
        for _ in range(step_count):
            inputs, targets = next(self.batches)
            self.optimizer.zero_grad()
            loss = self.workload.loss(self.workload.model(inputs), targets)
            loss.backward()
            self.optimizer.step()
            loss_sum += loss.item()
        return step_count, 2 * step_count, loss_sum / step_count, max_sweeps - 2 * step_count < 2

    def get_state(self) -> dict:
        return self.optimizer.state_dict()


def get_best_score(curve: list[dict]) -> float:
    if "accuracy" in curve[0]:
        return max(point["accuracy"] for point in curve)
    return min(point["test_loss"] for point in curve)


def has_reached_published(curve: list[dict], published: float | None) -> bool:
    if published is None:
        return False
    if "accuracy" in curve[0]:
        return get_best_score(curve) >= published
    return float(f"{get_best_score(curve):.2g}") <= published  # published to two digits


def train_run(run: Run, seed: int, options) -> None:
    directory: Path = options.out / run.experiment
    directory.mkdir(parents=True, exist_ok=True)
    stem = directory / f"{run.model}_{run.label}_{seed}"
    path, setup = Path(f"{stem}.pt"), repr((run.optimizer, run.settings))
    saved = torch.load(path, map_location=options.device) if path.exists() else None
    if saved and saved["setup"] != setup:
        raise SystemExit(f"{path} has different settings. Pass another --out directory.")

    workload = workloads.load_workload(run.model, options.data, seed).to(options.device)
    if saved:
        workload.model.load_state_dict(saved["model"])
    initial_point = {"iteration": 0, "sweeps": 0, "time": 0.0, "train_loss": None}
    curve = saved["curve"] if saved else [initial_point | workload.compute_scores()]
    trainer_class = FirstOrderTrainer if run.optimizer in ("sgd", "adam") else SecondOrderTrainer
    # A resumed run must not see the same batches again.
    trainer = trainer_class(
        run, workload, seed + 1000 * curve[-1]["iteration"], saved and saved["trainer"]
    )

    is_finished = False
    while not (
        is_finished
        or (last := curve[-1])["sweeps"] + 1 >= min(run.max_sweeps, options.max_sweeps)
        or last["iteration"] == run.max_iter
        or last["time"] >= options.max_time
        or (options.stop_at_published and has_reached_published(curve, run.published))
    ):
        start_time = time.perf_counter()
        remaining_sweeps = min(run.max_sweeps, options.max_sweeps) - last["sweeps"]
        iterations, sweeps, loss, is_finished = trainer.train_segment(remaining_sweeps)
        point = {
            "iteration": last["iteration"] + iterations,
            "sweeps": last["sweeps"] + sweeps,
            "time": last["time"] + time.perf_counter() - start_time,
            "train_loss": loss,
        }
        curve.append(point | workload.compute_scores())
        temporary_path = Path(f"{stem}.partial")
        state = {"model": workload.model.state_dict(), "trainer": trainer.get_state()}
        torch.save({"setup": setup, "curve": curve, **state}, temporary_path)
        temporary_path.replace(path)
        summary = {"model": run.model, "label": run.label, "published": run.published}
        Path(f"{stem}.json").write_text(json.dumps(summary | {"setup": setup, "curve": curve}))
        print(stem.name, *(f"{key} {value:.5g}" for key, value in curve[-1].items()), flush=True)

"""Kills a run at random moments, and compares its result with that of an uninterrupted run.

python -m benchmarks.crash_recovery
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trsolver import TRSolver
from trsolver.adapters import TorchProblem
from trsolver.checkpoint import manager


def train_model(path: Path | None, max_iter: int, step_event=None):
    torch.manual_seed(0)
    inputs = torch.randn(3000, 8)
    data = TensorDataset(inputs, (inputs.prod(1) > 0).long())
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    solver = TRSolver(TorchProblem(model, DataLoader(data, 48, shuffle=True)), batch_size=64)
    callback = step_event and (lambda _: step_event.set())
    return solver.run(max_iter=max_iter, checkpoint=path, callback=callback)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kill_count, rng = parser.parse_args().kills, random.Random(0)
    torch.set_num_threads(1)
    # Write almost continuously, so that some kills interrupt a write.
    manager._MIN_WRITE_INTERVAL = 0.0
    manager._MAX_WRITE_TIME_FRACTION = 0.9
    uninterrupted = train_model(None, 40 * kill_count)
    context, interrupted_write_count = multiprocessing.get_context("fork"), 0
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "run"
        for _ in range(kill_count):
            step_event = context.Event()
            process = context.Process(target=train_model, args=(path, 40 * kill_count, step_event))
            process.start()
            assert step_event.wait(60), "The process took no step within 60 s."
            time.sleep(rng.uniform(0, 0.15))
            process.kill()
            process.join()
            interrupted_write_count += path.with_name("run.partial").exists()
        resumed = train_model(path, 40 * kill_count)
    print(f"{kill_count} kills, {interrupted_write_count} of them during a write")
    print(
        "bitwise identical weights"
        if torch.equal(resumed.x, uninterrupted.x)
        else "DIFFERENT weights"
    )


if __name__ == "__main__":
    main()

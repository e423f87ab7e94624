"""Compares the throughput of one and two single-threaded processes under torchrun.

python -m benchmarks.processes --data DIRECTORY
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed

from benchmarks import workloads
from trsolver import TRSolver
from trsolver.adapters import TorchProblem

RUNS = {
    "auto": ({}, 200),
    "auto, batch 1,000": ({"batch_size": 1000}, 40),
    "subspace": ({"method": "subspace", "radius": 1.0}, 8),
}


def run_worker(directory: Path) -> None:
    distributed.init_process_group("gloo")
    rank, world_size, sent_bytes = distributed.get_rank(), distributed.get_world_size(), []
    all_reduce = distributed.all_reduce
    distributed.all_reduce = lambda tensor, group: (
        sent_bytes.append(tensor.nbytes) or all_reduce(tensor, group=group)
    )
    for name, (settings, iterations) in RUNS.items():
        workload = workloads.load_workload("lenet", directory)
        shard = tuple(part[rank::world_size] for part in workload.train)
        solver = TRSolver(
            TorchProblem(workload.model, shard, process_group=distributed.group.WORLD), **settings
        )
        solver.step()
        sent_bytes.clear()
        before = solver.run(max_iter=0)
        after = solver.run(max_iter=iterations)
        seconds, sweeps = after.time - before.time, after.sweeps - before.sweeps
        batch_size = after.history[-1].batch_size
        throughput = batch_size * sweeps / seconds
        if rank == 0:
            print(
                f"{world_size} | {name} | batch {batch_size}, "
                f"{throughput:,.0f} sample sweeps per second "
                f"| per iteration: {sum(sent_bytes) / iterations / 1000:,.0f} kB "
                f"in {len(sent_bytes) / iterations:.1f} all-reduces"
            )
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    directory = parser.parse_args().data
    if "RANK" in os.environ:
        torch.set_num_threads(1)
        return run_worker(directory)
    for process_count in (1, 2):
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={process_count}",
        ]
        command = [*torchrun, "--master-addr=127.0.0.1", "-m", "benchmarks.processes"]
        subprocess.run([*command, "--data", directory], check=True)
    return None


if __name__ == "__main__":
    main()

"""Peak memory of one newton-cg iteration on `cifar`, by chunk size and subsample size.

python -m benchmarks.memory [--data DIRECTORY]

It reads the peak resident set size from Linux's /proc. Each cell runs in a new process.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import workloads
from benchmarks.memory_use import read_resident_mib, reset_peak_memory
from trsolver import TRSolver
from trsolver.adapters import TorchProblem

SUBSAMPLE_FRACTIONS, CHUNK_SIZES = (0.01, 0.05, 0.1), (256, 512, 1024)


def measure_peak_mib(
    directory: Path | None, row_count: int, fraction: float, chunk_size: int
) -> float:
    workload = workloads.load_workload("cifar", directory)
    sample_count = round(fraction * len(workload.train[0]))
    data = tuple(part[:row_count] for part in workload.train)
    baseline_mib = reset_peak_memory()
    problem = TorchProblem(workload.model, data, loss=workload.loss, chunk_size=chunk_size)
    TRSolver(problem, "newton-cg", curvature_samples=sample_count, max_cg=1).step()
    return read_resident_mib("VmHWM") - baseline_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory with cifar10.npz")
    parser.add_argument("--rows", type=int, default=50_000, help="for the loss and gradient")
    args = parser.parse_args()
    print("| Subsample |", " | ".join(f"Chunks of {chunk_size}" for chunk_size in CHUNK_SIZES), "|")
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        for fraction in SUBSAMPLE_FRACTIONS:
            peaks = (
                pool.submit(measure_peak_mib, args.data, args.rows, fraction, c).result()
                for c in CHUNK_SIZES
            )
            print(
                f"| {fraction:.0%} |",
                " | ".join(f"{peak:,.0f} MiB" for peak in peaks),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()

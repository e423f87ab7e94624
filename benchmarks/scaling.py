"""Memory over a long run, and time and memory at ten times the data or the weights.

python -m benchmarks.scaling
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import reference_models
from benchmarks.memory_use import read_resident_mib, reset_peak_memory
from trsolver import TRSolver

SIZES = {"base": (50_000, 256), "10x data": (500_000, 256), "10x weights": (50_000, 820)}
BATCH_SIZE = 256


def create_problem(framework: str, row_count: int, width: int):
    values = np.random.default_rng(0).standard_normal((row_count, 9), np.float32)
    inputs = values[:, :8].copy()
    reference_models.WIDTHS["small"] = [8, width, width, 1]
    return reference_models.MODEL_FACTORIES[framework]("small").create_problem(
        (inputs, np.sin(inputs[:, :1]) + values[:, 8:])
    )


def measure_memory_growth(framework: str, method: str) -> str:
    resident_mib = {}

    def record_memory(record):
        if record.iteration in (1000, 5000):
            resident_mib[record.iteration] = read_resident_mib("VmRSS")

    settings = {} if method == "auto" else {"max_cg": 3}
    solver = TRSolver(create_problem(framework, 50_000, 64), method, batch_size=64, **settings)
    solver.run(max_iter=5000, callback=record_memory)
    return f"{resident_mib[5000] - resident_mib[1000]:+.1f} MiB from iteration 1,000 to 5,000"


def measure_time_and_memory(framework: str, method: str, size: str) -> str:
    problem, iteration_count = (
        create_problem(framework, *SIZES[size]),
        150 if method == "auto" else 20,
    )
    baseline_mib = reset_peak_memory()
    solver = TRSolver(problem, method, batch_size=BATCH_SIZE)
    times = [
        record.time
        for record in solver.run(max_iter=iteration_count).history[iteration_count // 3 :]
    ]
    ms = 1000 * (times[-1] - times[0]) / (len(times) - 1)
    return f"{size} {ms:.1f} ms, {read_resident_mib('VmHWM') - baseline_mib:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--frameworks",
        nargs="+",
        choices=reference_models.MODEL_FACTORIES,
        default=list(reference_models.MODEL_FACTORIES),
    )
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        for framework in parser.parse_args().frameworks:
            for method in ("auto", "subspace"):
                jobs = [pool.submit(measure_memory_growth, framework, method)]
                jobs += [
                    pool.submit(measure_time_and_memory, framework, method, size) for size in SIZES
                ]
                print(framework, method, *(job.result() for job in jobs), sep=" | ", flush=True)


if __name__ == "__main__":
    main()

"""Trains through one adapter, and reports the solver's overhead as a fraction of the time.

python -m benchmarks.adapters {torch,jax,tensorflow} [--data DIRECTORY]
"""

from pathlib import Path

import numpy as np

from benchmarks.reference_models import MODEL_FACTORIES, load_arrays
from benchmarks.timing import create_timing_parser
from trsolver import TRSolver

TARGET_ACCURACY = 0.95


def train_lenet_to_target(framework: str, directory: Path | None) -> None:
    reference = MODEL_FACTORIES[framework]("lenet")
    train, (x_test, y_test) = load_arrays("lenet", directory, framework)
    problem, accuracy = reference.create_problem(train), 0.0

    def has_reached_target(record) -> bool:
        nonlocal accuracy
        if record.iteration % 10 == 0:
            outputs = np.concatenate([reference.predict(problem, x) for x in np.split(x_test, 20)])
            accuracy = np.mean(outputs.argmax(1) == y_test)
        return accuracy >= TARGET_ACCURACY

    result = TRSolver(problem).run(callback=has_reached_target, progress=False)
    seconds = result.time - result.time_split["callbacks"]
    print(
        f"lenet    auto      {accuracy:.2%} after {result.sweeps:,} sweeps, {seconds:.1f} s, "
        f"solver {result.time_split['solver'] / seconds:.1%}",
        flush=True,
    )


def print_time_split(
    framework: str, name: str, method: str, directory: Path | None, seconds: float
) -> None:
    """The solver's time includes compiling its kernels."""
    problem = MODEL_FACTORIES[framework](name).create_problem(
        load_arrays(name, directory, framework)[0]
    )
    result = TRSolver(problem, method).run(max_time=seconds, progress=False)
    fractions = (
        f"{section} {section_seconds / result.time:.1%}"
        for section, section_seconds in result.time_split.items()
        if section_seconds
    )
    print(f"{name:8} {method:9} {result.iterations} iterations:", ", ".join(fractions), flush=True)


def main() -> None:
    parser = create_timing_parser(__doc__, seconds=20)
    parser.add_argument("framework", choices=MODEL_FACTORIES)
    args = parser.parse_args()
    train_lenet_to_target(args.framework, args.data)
    for name, method in (("lenet", "subspace"), ("deep-ae", "auto"), ("deep-ae", "subspace")):
        print_time_split(args.framework, name, method, args.data, args.seconds)


if __name__ == "__main__":
    main()

"""Times every method through every interface, on a function that no constant was fitted on.

python -m benchmarks.interfaces [--sizes 10 1e4 1e7]
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import scipy.optimize

import trsolver
from benchmarks.timing import time_interleaved
from trsolver import FunctionProblem, TRSolver, adapters
from trsolver.selection.methods import METHODS

STIFFNESS = 3.0


def create_initial_point(size: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(1.5, 3, size)


def compute_residuals(concat, x):
    """A double-well term for each variable, and a quadratic coupling between neighbours."""
    return concat([x * x - 1, STIFFNESS * (x[1:] - x[:-1])], 0)


def compute_loss(x):
    wells, differences = x * x - 1, x[1:] - x[:-1]
    return (wells @ wells + STIFFNESS**2 * (differences @ differences)) / (2 * len(x) - 1)


def add_coupling_term(diagonal_term, v):
    coupling = 2 * STIFFNESS**2 * (v[1:] - v[:-1])
    diagonal_term[1:] += coupling
    diagonal_term[:-1] -= coupling
    return diagonal_term / (2 * len(v) - 1)


def compute_gradient(x):
    return add_coupling_term(4 * x * (x * x - 1), x)


def compute_hvp(x, v):
    return add_coupling_term((12 * x * x - 4) * v, v)


def compute_gnvp(x, v):
    return add_coupling_term(8 * x * x * v, v)


# A runner solves from x0, and returns the iteration count.


def create_function_runner(x0):
    problem = FunctionProblem(
        compute_loss, x0, grad=compute_gradient, hvp=compute_hvp, gnvp=compute_gnvp
    )
    return lambda method, iteration_count, **s: (
        TRSolver(problem, method, **s).run(max_iter=iteration_count).iterations
    )


def create_minimize_runner(x0):
    def solve(method, iteration_count, **settings):
        options = {"maxiter": iteration_count, **settings}
        return trsolver.minimize(
            compute_loss, x0, (), method, compute_gradient, hessp=compute_hvp, options=options
        ).nit

    return solve


def create_optimizer_runner(x0):
    import torch

    from trsolver.adapters.torch import TROptimizer

    def solve(method, iteration_count, **settings):
        x = torch.tensor(x0, requires_grad=True)
        optimizer = TROptimizer([x], max_iter=iteration_count, method=method, **settings)

        def closure():
            optimizer.zero_grad()
            (value := compute_residuals(torch.cat, x).square().mean()).backward()
            return value

        optimizer.step(closure)
        return optimizer.result.iterations

    return solve


def create_adapter_runner(framework, x0):
    if framework == "torch":
        import torch

        weights, concat, mean = [torch.tensor(x0, requires_grad=True)], torch.cat, torch.mean
        create_problem = partial(adapters.TorchProblem, weights)
    elif framework == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        create_problem, concat, mean = (
            partial(adapters.JaxProblem, [x0]),
            jax.numpy.concatenate,
            jax.numpy.mean,
        )
    else:
        import tensorflow as tf

        create_problem, concat, mean = (
            partial(adapters.TFProblem, [tf.Variable(x0)]),
            tf.concat,
            tf.reduce_mean,
        )
    objective_problem = create_problem(
        objective=lambda w, _: mean(compute_residuals(concat, w[0]) ** 2)
    )
    residual_problem, snapshot = (
        create_problem(residuals=lambda w, _: compute_residuals(concat, w[0])),
        objective_problem.create_snapshot(),
    )

    def solve(method, iteration_count, **settings):
        problem = residual_problem if method == "newton-cg" else objective_problem
        problem.restore_snapshot(snapshot)
        return TRSolver(problem, method, **settings).run(max_iter=iteration_count).iterations

    return solve


INTERFACES = {
    "`FunctionProblem`": create_function_runner,
    "`minimize`": create_minimize_runner,
    "`TorchProblem`": partial(create_adapter_runner, "torch"),
    "`TROptimizer`": create_optimizer_runner,
    "`JaxProblem`": partial(create_adapter_runner, "jax"),
    "`TFProblem`": partial(create_adapter_runner, "tensorflow"),
}


def time_row(interface: str, size: int) -> list[str]:
    """Return the milliseconds per iteration of each method, excluding compilation."""
    x0, cells, is_large = create_initial_point(size), [], size > 10**6
    solve = INTERFACES[interface](x0)
    for method in ("auto", *METHODS):
        if method == "newton-cg" and interface in ("`minimize`", "`TROptimizer`"):
            cells.append("")  # these interfaces have no Gauss-Newton product
            continue
        # The thesis's methods would spend these iterations on growing their initial radius.
        # Their damping depends on the scale of the loss, which is a mean here.
        settings = {"damping": None} | ({} if method == "newton-cg" else {"radius": size**0.5 / 2})
        run = partial(solve, method, 2 if is_large else 5, **settings)
        if is_large and interface in ("`JaxProblem`", "`TFProblem`"):
            run()
        start_time, iterations = time.perf_counter(), run()
        milliseconds = (
            1000 * (time.perf_counter() - start_time)
            if is_large
            else time_interleaved({"": run}, 0.3)[""]
        )
        cells.append(f"{float(f'{milliseconds / iterations:.2g}'):g}")
    return cells


def compare_with_trust_ncg() -> None:
    x0 = create_initial_point(10)
    solve = partial(
        scipy.optimize.minimize, compute_loss, x0, jac=compute_gradient, hessp=compute_hvp, tol=1e-8
    )
    solvers = {
        "SciPy's trust-ncg": partial(solve, method="trust-ncg"),
        **{
            name: partial(solve, method=trsolver.minimize, options={"method": name})
            for name in ("auto", "steihaug")
        },
    }
    for name, ms in time_interleaved(solvers, 3).items():
        iteration_count = solvers[name]().nit
        print(f"{name}: {iteration_count} iterations of {1000 * ms / iteration_count:.0f} µs")


def measure_import_time() -> float:
    program = (
        "import time; t = time.perf_counter(); import trsolver; print(time.perf_counter() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)]
    return float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="*", default=[10, 1e4, 1e7])
    options = parser.parse_args()
    print(f"import trsolver: {measure_import_time():.2f} s")
    compare_with_trust_ncg()
    print("| Variables | Interface |", " | ".join(f"`{name}`" for name in ("auto", *METHODS)), "|")
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        for size in map(int, options.sizes):
            for interface in INTERFACES:
                cells = pool.submit(time_row, interface, size).result()
                print(f"| {size:,} | {interface} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

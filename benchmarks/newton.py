"""Full-batch PyTorch problems of 1e3 to 1e6 variables, against pytorch-minimize's Newton methods.

python -m benchmarks.newton
"""

import argparse
import math
import time
import warnings
from contextlib import suppress
from statistics import geometric_mean

import torch
import torchmin

from trsolver import TRSolver
from trsolver.adapters import TorchProblem

BASELINE_METHODS = ("newton-cg", "trust-ncg", "trust-krylov")
GRADIENT_REDUCTION = 1e-8
TIMEOUT_FACTOR = 5  # a baseline is stopped at this multiple of trsolver's time


def create_rosenbrock(size):
    """Independent pairs, from randomly perturbed initial points."""

    def compute_loss(x):
        return (100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2).sum()

    return compute_loss, torch.tensor([-1.2, 1.0]).repeat(size // 2) + 0.1 * torch.randn(size)


def create_denoising(size):
    """Smoothed total variation of a noisy image."""
    side = math.isqrt(size)
    axis = torch.linspace(-1, 1, side)
    noisy = (axis**2 + axis[:, None] ** 2 < 0.4) + 0.2 * torch.randn(side, side)

    def compute_loss(x):
        image = x.view(side, side)
        squares = image.diff(dim=0)[:, :-1] ** 2 + image.diff(dim=1)[:-1] ** 2
        return ((image - noisy) ** 2).sum() / 2 + 0.3 * (squares + 1e-3).sqrt().sum()

    return compute_loss, noisy.flatten()


def create_logistic(size):
    """Ridge logistic regression on sparse features with skewed frequencies."""
    row_count = max(size // 4, 2000)
    features = (size * torch.rand(row_count, 16) ** 3).long()
    signs = (torch.randn(size)[features].sum(1) + torch.randn(row_count)).sign()

    def compute_loss(x):
        margins = signs * x.index_select(0, features.flatten()).view_as(features).sum(1)
        return torch.nn.functional.softplus(-margins).sum() + 0.05 * x @ x

    return compute_loss, torch.zeros(size)


PROBLEMS = {
    "rosenbrock": create_rosenbrock,
    "denoising": create_denoising,
    "logistic": create_logistic,
}


def compute_gradient_norm(loss, x) -> float:
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        return float(torch.autograd.grad(loss(x), x)[0].norm())


def time_trsolver(loss, x0, tolerance) -> float:
    x, start_time = x0.clone().requires_grad_(), time.perf_counter()
    TRSolver(TorchProblem([x], objective=lambda model, _: loss(model[0]))).run(gtol=tolerance)
    seconds = time.perf_counter() - start_time
    return seconds if compute_gradient_norm(loss, x) <= tolerance else math.inf


def time_baseline(method, loss, x0, tolerance, timeout) -> float:
    """The method's own tolerances are disabled, and the convergence check is not timed."""
    start_time, seconds = time.perf_counter(), math.inf

    def check_convergence(x):
        nonlocal start_time, seconds
        elapsed = time.perf_counter() - start_time
        if compute_gradient_norm(loss, x) <= tolerance:
            seconds = elapsed
        if seconds < math.inf or elapsed > timeout:
            raise TimeoutError
        start_time = time.perf_counter() - elapsed

    options = {"xtol": 0.0} if method == "newton-cg" else {"gtol": 0.0, "max_trust_radius": 1e100}
    with suppress(TimeoutError, RuntimeError), warnings.catch_warnings(action="ignore"):
        torchmin.minimize(
            loss, x0, method, max_iter=10**6, options=options, callback=check_convergence
        )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[1e3, 1e4, 1e5, 1e6])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    time_trsolver(*create_rosenbrock(10), 1e-3)  # warm-up: imports and first allocations

    print("| Problem | Variables | trsolver |", " | ".join(BASELINE_METHODS), "| Speed-up |")
    ratios = []
    for name in options.problems:
        for size in map(int, options.sizes):
            torch.manual_seed(0)
            loss, x0 = PROBLEMS[name](size)
            arguments = loss, x0, GRADIENT_REDUCTION * compute_gradient_norm(loss, x0)
            repeats = range(3 if size < 10**5 else 1)
            trsolver_time = min(time_trsolver(*arguments) for _ in repeats)
            timeout, baseline_times = TIMEOUT_FACTOR * trsolver_time, []
            for method in BASELINE_METHODS:
                baseline_times.append(
                    min(
                        time_baseline(method, *arguments, min([timeout, *baseline_times]))
                        for _ in repeats
                    )
                )
            ratios.append(min(timeout, *baseline_times) / trsolver_time)
            cells = " | ".join(
                f"{s:.3g}" if s < math.inf else "slower" for s in (trsolver_time, *baseline_times)
            )
            print(f"| {name} | {size:,} | {cells} | {ratios[-1]:.2f} |", flush=True)
    print(f"Geometric mean: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()

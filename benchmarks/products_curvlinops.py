"""Times a repeated curvature product in PyTorch against curvlinops and a double backward.

python -m benchmarks.products_curvlinops [--data DIRECTORY]
"""

from pathlib import Path
from statistics import geometric_mean

import torch
from curvlinops import GGNLinearOperator, HessianLinearOperator

from benchmarks import workloads
from benchmarks.products_by_hand import create_double_backward_product
from benchmarks.timing import create_timing_parser, time_interleaved
from trsolver.adapters import TorchProblem

BATCH_SIZE = 1000


def time_products(
    name: str, curvature: str, directory: Path | None, seconds: float, device: str
) -> dict[str, float]:
    workload = workloads.load_workload(name, directory).to(device)
    model, loss = workload.model, workload.loss
    batch = tuple(part[:BATCH_SIZE].clone() for part in workload.train)
    problem = TorchProblem(model, batch, loss=loss)
    point = problem.linearize(problem.x0)
    v = torch.randn_like(problem.x0)
    weights = list(model.parameters())
    parts = [
        p.view_as(w) for p, w in zip(v.split([w.numel() for w in weights]), weights, strict=True)
    ]

    operator = HessianLinearOperator if curvature == "hessian" else GGNLinearOperator
    baseline = operator(model, loss, weights, [batch], check_deterministic=False)
    product = point.hvp if curvature == "hessian" else point.gnvp
    actual, expected = product(v), baseline @ v
    assert (actual - expected).norm() < 1e-3 * expected.norm(), "the products disagree"

    functions = {"trsolver": lambda: product(v), "curvlinops": lambda: baseline @ v}
    if curvature == "hessian":
        double_backward = create_double_backward_product(model, loss, *batch)
        functions["double backward"] = lambda: double_backward(parts)
    synchronize = problem.backend.synchronize
    return time_interleaved(
        {label: lambda f=f: (f(), synchronize(v)) for label, f in functions.items()}, seconds
    )


def main() -> None:
    parser = create_timing_parser(__doc__, seconds=10)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for curvature in ("hessian", "gauss-newton"):
        speedups = []
        for name in ("lenet", "deep-ae", "aem"):
            times = time_products(name, curvature, args.data, args.seconds, args.device)
            speedups.append(times["curvlinops"] / times["trsolver"])
            cells = (
                f"{label} {ms:.1f} ms ({ms / times['trsolver']:.2f}x)"
                for label, ms in times.items()
            )
            print(f"{curvature:13}{name:9}", *cells, sep="  ", flush=True)
        print(f"{curvature}: {geometric_mean(speedups):.2f}x faster than curvlinops")


if __name__ == "__main__":
    main()

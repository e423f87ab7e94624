"""Compares both ways to train a DeepXDE model with DeepXDE's L-BFGS, at equal run time.

DDE_BACKEND=pytorch python -m benchmarks.deepxde_routes
"""

import argparse
from statistics import median

import deepxde as dde

from examples import deepxde_heat as heat


def train_with_lbfgs(model, seconds: float, adam_steps: int = 0) -> None:
    """The tolerances are disabled, and the time limit is checked every 100 iterations."""
    timer = dde.callbacks.Timer(seconds / 60)
    if adam_steps:
        model.compile("adam", lr=1e-3, verbose=0)
        model.train(iterations=adam_steps, callbacks=[timer], verbose=0)
    dde.optimizers.set_LBFGS_options(gtol=0, maxiter=10**9)
    dde.optimizers.LBFGS_options.update(iter_per_step=100, fun_per_step=1000)
    model.compile("L-BFGS", verbose=0)
    model.train(callbacks=[timer], verbose=0)


TRAINERS = {
    "DeepXDE's L-BFGS": train_with_lbfgs,
    "1,000 Adam steps, then its L-BFGS": lambda model, seconds: train_with_lbfgs(
        model, seconds, 1000
    ),
    "TROptimizer": lambda m, s: heat.train_by_closure(m, 10**9, [dde.callbacks.Timer(s / 60)]),
    "residuals=": lambda model, seconds: heat.train_by_residuals(model, max_time=seconds),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name, train in TRAINERS.items():
        errors = []
        for seed in range(options.seeds):
            train(model := heat.build_model(seed), options.seconds)
            errors.append(heat.compute_relative_error(model))
        print(f"{name}: median relative error {median(errors):.1e}", flush=True)


if __name__ == "__main__":
    main()

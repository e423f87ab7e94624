"""A heat equation in DeepXDE, trained through a closure or, more accurately, through residuals.

DDE_BACKEND=pytorch python deepxde_heat.py {residuals,closure}
"""

import argparse

import deepxde as dde
import numpy as np
import torch

from trsolver import Term, TRSolver
from trsolver.adapters.torch import TorchProblem, TROptimizer


def compute_pde_residuals(points, u):
    x, t = points[:, :1], points[:, 1:]
    source = (np.pi**2 - 1) * torch.exp(-t) * torch.sin(np.pi * x)
    return dde.grad.jacobian(u, points, j=1) - dde.grad.hessian(u, points, j=0) - source


def compute_exact_solution(points):
    return np.sin(np.pi * points[:, :1]) * np.exp(-points[:, 1:])


def build_model(seed=0):
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(seed)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, compute_exact_solution, lambda _, on_boundary: on_boundary),
        dde.icbc.IC(domain, compute_exact_solution, lambda _, on_initial: on_initial),
    ]
    data = dde.data.TimePDE(domain, compute_pde_residuals, conditions, 600, 100, 100)
    return dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))


def train_by_closure(model, step_count, callbacks=None):
    """`compile` takes the optimizer in place of "L-BFGS". Each step is 20 iterations."""
    model.compile(TROptimizer(model.net.parameters()), verbose=0)
    model.train(iterations=step_count, callbacks=callbacks, verbose=0)


def train_by_residuals(model, **limits):
    """Express the same loss as `Term`s, which give Gauss-Newton one residual per point."""

    def compute_interior_residuals(net, points):
        residuals = model.data.pde(points.requires_grad_(), net(points))
        dde.grad.clear()
        return residuals

    def compute_condition_residuals(net, batch):
        return net(batch[0]) - batch[1]

    terms = [Term(compute_interior_residuals, model.data.train_x_all, name="pde")]
    for condition in model.data.bcs:
        points = condition.collocation_points(model.data.train_x_all)
        terms.append(
            Term(
                compute_condition_residuals,
                (points, compute_exact_solution(points)),
                name=type(condition).__name__,
            )
        )
    return TRSolver(TorchProblem(model.net, residuals=terms)).run(**limits)


def compute_relative_error(model):
    points = np.random.default_rng(1).uniform([-1, 0], [1, 1], (5000, 2))
    predicted = model.net(torch.as_tensor(points)).detach().cpu().numpy()
    return dde.metrics.l2_relative_error(compute_exact_solution(points), predicted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interface", choices=["residuals", "closure"])
    model = build_model()
    if parser.parse_args().interface == "closure":
        train_by_closure(model, step_count=5)
    else:
        print(train_by_residuals(model, max_iter=100))
    print(f"relative error {compute_relative_error(model):.2e}")

"""Solves u_t + u u_x = ν u_xx with a network, and compares it with Cole and Hopf's solution."""

import argparse
from math import pi

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from trsolver import TRSolver
from trsolver.adapters import TorchProblem

VISCOSITY = 0.01 / pi


def predict_solution(net, points):
    """This ansatz satisfies the initial and boundary conditions for any network output."""
    t, x = points.unbind(1)
    return -torch.sin(pi * x) + t * (1 - x * x) * net(points)[:, 0]


def compute_residuals(net, points):
    u = predict_solution(net, points.requires_grad_())
    u_t, u_x = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 1]
    return u_t + u * u_x - VISCOSITY * u_xx


def compute_exact_solution(t, x):
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    origin = x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes
    weights = weights * np.exp(-np.cos(pi * origin) / (2 * pi * VISCOSITY))
    return -(weights * np.sin(pi * origin)).sum(-1) / weights.sum(-1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--max-iter", type=int, default=190)
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
hidden = [layer for width in (2, 20, 20, 20) for layer in (nn.Linear(width, 20), nn.Tanh())]
net = nn.Sequential(*hidden, nn.Linear(20, 1))
points = torch.quasirandom.SobolEngine(2, scramble=True).draw(4000)
points[:, 1] = 2 * points[:, 1] - 1
points[2000:, 1] *= 0.1  # concentrate half of the points near the shock

problem = TorchProblem(net, points, residuals=compute_residuals)
result = TRSolver(problem).run(max_iter=parser.parse_args().max_iter)
print(result)

t, x = np.meshgrid(np.linspace(0, 1, 100), np.linspace(-1, 1, 256))
grid, expected = torch.tensor(np.c_[t.ravel(), x.ravel()]), compute_exact_solution(t, x)
predicted = predict_solution(net, grid).detach().numpy().reshape(t.shape)
print(f"relative error {np.linalg.norm(predicted - expected) / np.linalg.norm(expected):.2e}")

figure, axes = plt.subplots(1, 3, figsize=(13, 3.5), layout="constrained")
for panel, title, values in ((axes[0], "u", predicted), (axes[1], "error", predicted - expected)):
    limit = np.abs(values).max()
    figure.colorbar(panel.pcolormesh(t, x, values, cmap="RdBu", vmin=-limit, vmax=limit))
    panel.set(title=title, xlabel="t", ylabel="x")
axes[2].semilogy(*zip(*((record.time, record.loss) for record in result.history), strict=True))
axes[2].set(title="loss", xlabel="seconds")
figure.savefig("burgers.png")

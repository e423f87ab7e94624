"""Estimates an oscillator's friction and stiffness from 20 noisy positions at t ≤ 1."""

import matplotlib.pyplot as plt
import torch
from torch import nn

from trsolver import Term, TRSolver
from trsolver.adapters import TorchProblem

FRICTION, STIFFNESS = 2.0, 101.0


def compute_exact_solution(t):
    return torch.exp(-t) * torch.cos(10 * t)


def compute_ode_residuals(net, t):
    u = net(t.requires_grad_())
    velocity = torch.autograd.grad(u.sum(), t, create_graph=True)[0]
    acceleration = torch.autograd.grad(velocity.sum(), t, create_graph=True)[0]
    return acceleration + friction * velocity + stiffness * u


def compute_data_residuals(net, batch):
    times, positions = batch
    return net(times) - positions


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
friction, stiffness = nn.Parameter(torch.tensor(0.0)), nn.Parameter(torch.tensor(30.0))
t, times = torch.linspace(0, 2, 200)[:, None], torch.linspace(0, 1, 20)[:, None]
positions = compute_exact_solution(times) + 0.01 * torch.randn(20, 1)

terms = [
    Term(compute_ode_residuals, t, weight=1e-4, name="motion"),
    Term(compute_data_residuals, (times, positions), name="data"),
]
problem = TorchProblem(net, residuals=terms, params=[*net.parameters(), friction, stiffness])
print(TRSolver(problem).run(max_iter=200))
print(
    f"friction {friction.item():.3f} of {FRICTION}, stiffness {stiffness.item():.2f} of {STIFFNESS}"
)
print(f"relative error {abs(stiffness.item() / STIFFNESS - 1):.2e}")

plt.plot(t, compute_exact_solution(t), color="0.8", linewidth=4, label="exact")
plt.plot(t, net(t).detach(), label="network")
plt.plot(times, positions, "o", label="measured")
plt.xlabel("t")
plt.legend()
plt.savefig("inverse_problem.png")

"""Trains LeNet5 on MNIST from a DataLoader."""

import argparse
from pathlib import Path

import torch
from data import load_mnist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trsolver import TRSolver
from trsolver.adapters import TorchProblem

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a directory with mnist.npz (default: download)")
parser.add_argument("--method", default="auto")
parser.add_argument("--max-sweeps", type=int, help="default: run until a plateau")
args = parser.parse_args()

x, y, x_test, y_test = map(torch.from_numpy, load_mnist(args.data))
loader = DataLoader(TensorDataset(x[:, None], y), batch_size=128, shuffle=True)
torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
    nn.Flatten(),
    *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
)

print(TRSolver(TorchProblem(model, loader), args.method).run(max_sweeps=args.max_sweeps))
with torch.no_grad():
    print(f"test accuracy {(model(x_test[:, None]).argmax(1) == y_test).float().mean():.2%}")

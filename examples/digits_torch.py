"""Trains a small network on scikit-learn's handwritten digits, with no settings."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from trsolver import TRSolver
from trsolver.adapters import TorchProblem

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


def predict(x):
    return model(torch.as_tensor(x)).detach().numpy()


images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)

print(TRSolver(TorchProblem(model, (x, y))).run())
print(f"test accuracy {(predict(x_test).argmax(1) == y_test).mean():.1%}")

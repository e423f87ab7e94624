"""Trains a small network on scikit-learn's handwritten digits, with no settings."""

from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from trsolver import TRSolver
from trsolver.adapters import JaxProblem

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 10, rngs=rngs))


def predict(x):
    return model(x)


images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)

print(TRSolver(JaxProblem(model, (x, y))).run())
print(f"test accuracy {(predict(x_test).argmax(1) == y_test).mean():.1%}")

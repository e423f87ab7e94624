"""Trains a small network on scikit-learn's handwritten digits, with no settings."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from trsolver import TRSolver
from trsolver.adapters import TFProblem

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(64, "tanh"), keras.layers.Dense(10)])


def predict(x):
    return model(x).numpy()


images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)

print(TRSolver(TFProblem(model, (x, y))).run())
print(f"test accuracy {(predict(x_test).argmax(1) == y_test).mean():.1%}")

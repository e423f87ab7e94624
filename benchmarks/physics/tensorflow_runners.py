"""The equations in TensorFlow, with nested tapes."""

from functools import partial
from types import SimpleNamespace

import keras
import tensorflow as tf

from benchmarks.physics.equations import Equation
from benchmarks.physics.trace import ErrorTrace
from trsolver import Term, TRSolver
from trsolver.adapters import TFProblem


def compute_derivatives(u, points, axes):
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(points)
        with tf.GradientTape() as inner:
            inner.watch(points)
            value = u(points)
        gradients = tf.unstack(inner.gradient(value, points), axis=1)
    return value, gradients, [outer.gradient(gradients[axis], points)[:, axis] for axis in axes]


OPS = SimpleNamespace(sin=tf.sin, compute_derivatives=compute_derivatives)


class Network:
    def __init__(self, equation: Equation, seed: int, dtype: str) -> None:
        *hidden, last = equation.widths[1:]
        layers = [keras.layers.Dense(width, "tanh", dtype=dtype) for width in hidden]
        self.model = keras.Sequential(
            [keras.Input((2,), dtype=dtype), *layers, keras.layers.Dense(last, dtype=dtype)]
        )
        self.model.set_weights([w for layer in equation.create_weights(seed) for w in layer])
        self.equation, self.grid = equation, tf.constant(equation.grid.astype(dtype))
        self.terms = [
            Term(partial(self.compute_residual, residual), points, name=name)
            for name, (residual, points) in equation.terms.items()
        ]

    def evaluate_solution(self, model, points):
        return self.equation.ansatz(lambda points: model(points)[:, 0], points, OPS)

    def compute_residual(self, function, model, points):
        return function(partial(self.evaluate_solution, model), points, OPS)

    def compute_relative_error(self) -> float:
        return self.equation.compute_relative_error(
            self.evaluate_solution(self.model, self.grid).numpy()
        )


def run_trsolver(network: Network, trace: ErrorTrace):
    solver = TRSolver(TFProblem(network.model, residuals=network.terms))
    return solver.run(
        max_time=10 * trace.seconds,
        callback=lambda _: trace.record_and_check_timeout(network.compute_relative_error),
    )

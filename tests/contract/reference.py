"""A small tanh network in NumPy, with complex-step derivatives that are exact to rounding."""

from itertools import pairwise

import numpy as np


def create_initial_weights(widths, seed=0):
    """Return a matrix of shape [inputs, outputs] and a bias for each layer."""
    rng = np.random.default_rng(seed)
    shapes = [shape for a, b in pairwise(widths) for shape in ((a, b), (b,))]
    return [rng.normal(size=shape) / np.sqrt(shape[0]) for shape in shapes]


def flatten_arrays(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def forward(x, widths, inputs, output_is_first=False):
    """With `output_is_first`, the flat `x` holds each matrix as [outputs, inputs]."""
    for layer, (a, b) in enumerate(pairwise(widths)):
        matrix, bias, x = np.split(x, [a * b, a * b + b])
        matrix = matrix.reshape(b, a).T if output_is_first else matrix.reshape(a, b)
        inputs = (np.tanh(inputs) if layer else inputs) @ matrix + bias
    return inputs


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def compute_cross_entropies(logits, labels):
    return -np.log(np.take_along_axis(softmax(logits), labels[..., None], -1))[..., 0]


def compute_jacobian(function, x):
    return np.stack([function(x + 1e-30j * row).imag * 1e30 for row in np.eye(len(x))], -1)


def compute_hessian_product(function, x, v, step=1e-5):
    upper, lower = (compute_jacobian(function, x + h * v) for h in (step, -step))
    return (upper - lower) / (2 * step)


def create_classification_data(row_count=60, seed=1):
    """Three overlapping classes in four features."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=row_count)
    return rng.normal(size=(row_count, 4)) + 1.5 * np.eye(4)[labels], labels


def create_regression_data(row_count=60, seed=1):
    """A noisy linear function of four features."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(row_count, 4))
    return inputs, inputs @ [1.0, -2, 0.5, 0] + 0.3 * rng.normal(size=row_count)


def split_into_batches(data, batch_size):
    starts = range(0, len(data[0]), batch_size)
    return [tuple(array[i : i + batch_size] for array in data) for i in starts]

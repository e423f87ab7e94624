"""The same models in each framework."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import datasets
from examples import data
from trsolver import adapters

WIDTHS = {
    "small": [8, 128, 128, 1],
    "tabular": [8, 128, 128, 1],
    "deep-ae": [784, 256, 128, 64, 16, 64, 128, 256, 784],
}
LINEAR_LAYERS = {"small": {2}, "tabular": {2}, "deep-ae": {3, 7}}


@dataclass
class ReferenceModel:
    model: Any
    loss: Callable
    create_problem: Callable[[tuple], Any]
    predict: Callable[[Any, np.ndarray], np.ndarray]  # from the problem and inputs
    params: Any = None


def load_arrays(name: str, directory: Path | None, framework: str) -> tuple[tuple, tuple]:
    """Return the training and the test data. `small` is only timed, so its data is random."""
    if name == "small":
        values = np.random.default_rng(0).standard_normal((20_000, 9), np.float32)
        return ((values[:, :8].copy(), values[:, 8:].copy()),) * 2
    if name == "tabular":
        parts = datasets.load_housing(directory)
        return parts[:2], parts[2:]
    x, y, x_test, y_test = data.load_mnist(directory)
    if name == "deep-ae":
        return (x.reshape(-1, 784),) * 2, (x_test.reshape(-1, 784),) * 2
    x, x_test = (
        np.expand_dims(np.pad(images, ((0, 0), (2, 2), (2, 2))), 1 if framework == "torch" else 3)
        for images in (x, x_test)
    )
    return (x, y), (x_test, y_test)


def build_torch_model(name: str) -> ReferenceModel:
    import torch

    from benchmarks.workloads import MODELS

    nn = torch.nn
    torch.manual_seed(0)
    if name == "small":
        layers = [m for a, b in pairwise(WIDTHS[name]) for m in (nn.Linear(a, b), nn.Tanh())]
        model = nn.Sequential(*layers[:-1])
    else:
        model = MODELS[name]()
    losses = {"small": nn.MSELoss, "lenet": nn.CrossEntropyLoss, "deep-ae": nn.BCEWithLogitsLoss}
    loss = losses[name]()
    return ReferenceModel(
        model,
        loss,
        lambda data: adapters.TorchProblem(model, data, loss=loss),
        lambda _, x: model(torch.from_numpy(x)).detach().numpy(),
    )


def build_jax_model(name: str, seed: int = 0) -> ReferenceModel:
    import jax
    import optax
    from flax import linen as nn

    activation = nn.gelu if name == "tabular" else nn.tanh

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            if name == "lenet":
                for width in (6, 16):
                    x = nn.max_pool(nn.relu(nn.Conv(width, (5, 5), padding=0)(x)), (2, 2), (2, 2))
                x = nn.relu(nn.Dense(120)(x.reshape(len(x), -1)))
                x = nn.relu(nn.Dense(84)(x))
                return nn.Dense(10)(x)
            for i, width in enumerate(WIDTHS[name][1:]):
                x = nn.Dense(width)(x)
                x = x if i in LINEAR_LAYERS[name] else activation(x)
            return x

    compute_sample_losses = {
        "small": optax.squared_error,
        "tabular": optax.squared_error,
        "lenet": optax.softmax_cross_entropy_with_integer_labels,
        "deep-ae": optax.sigmoid_binary_cross_entropy,
    }[name]

    def compute_loss(outputs, targets):
        return compute_sample_losses(outputs, targets).mean()

    model, shape = Net(), (1, 32, 32, 1) if name == "lenet" else (1, WIDTHS[name][0])
    params = model.init(jax.random.key(seed), np.zeros(shape, np.float32))
    apply = jax.jit(model.apply)
    return ReferenceModel(
        model,
        compute_loss,
        lambda data: adapters.JaxProblem(model, data, params=params, loss=compute_loss),
        lambda problem, x: np.asarray(apply(problem.params, x)),
        params,
    )


def build_tensorflow_model(name: str, seed: int = 0) -> ReferenceModel:
    import keras
    from keras import layers, losses

    keras.utils.set_random_seed(seed)
    activation = "gelu" if name == "tabular" else "tanh"
    if name == "lenet":
        model_layers = [keras.Input((32, 32, 1))]
        for width in (6, 16):
            model_layers += [layers.Conv2D(width, 5, activation="relu"), layers.MaxPooling2D()]
        model_layers += [
            layers.Flatten(),
            layers.Dense(120, "relu"),
            layers.Dense(84, "relu"),
            layers.Dense(10),
        ]
    else:
        model_layers = [keras.Input((WIDTHS[name][0],))]
        for i, width in enumerate(WIDTHS[name][1:]):
            model_layers.append(
                layers.Dense(width, None if i in LINEAR_LAYERS[name] else activation)
            )
    model = keras.Sequential(model_layers)
    loss = {
        "small": losses.MeanSquaredError(),
        "tabular": losses.MeanSquaredError(),
        "lenet": losses.SparseCategoricalCrossentropy(from_logits=True),
        "deep-ae": losses.BinaryCrossentropy(from_logits=True),
    }[name]
    return ReferenceModel(
        model,
        loss,
        lambda data: adapters.TFProblem(model, data, loss=loss),
        lambda _, x: model(x).numpy(),
    )


MODEL_FACTORIES = {
    "torch": build_torch_model,
    "jax": build_jax_model,
    "tensorflow": build_tensorflow_model,
}

"""Times a repeated Hessian product against direct implementations in each framework.

python -m benchmarks.products_by_hand {torch,jax,tensorflow} [--data DIRECTORY]
"""

from pathlib import Path

import numpy as np

from benchmarks.reference_models import MODEL_FACTORIES, ReferenceModel, load_arrays
from benchmarks.timing import create_timing_parser, time_interleaved

BATCH_SIZE = 1000


def split_like(v, weights) -> list[np.ndarray]:
    ends = np.cumsum([np.prod(w.shape, dtype=int) for w in weights])[:-1]
    return [p.reshape(w.shape) for p, w in zip(np.split(np.array(v), ends), weights, strict=True)]


def create_double_backward_product(model, loss, inputs, targets):
    import torch

    weights = list(model.parameters())
    grads = torch.autograd.grad(loss(model(inputs), targets), weights, create_graph=True)
    return lambda parts: torch.autograd.grad(grads, weights, parts, retain_graph=True)


def create_torch_baselines(reference: ReferenceModel, inputs, targets, v) -> dict:
    import torch

    parts = [torch.from_numpy(part) for part in split_like(v, list(reference.model.parameters()))]
    product = create_double_backward_product(
        reference.model, reference.loss, *map(torch.from_numpy, (inputs, targets))
    )
    return {"double backward": lambda: product(parts)}


def create_jax_baselines(reference: ReferenceModel, inputs, targets, v) -> dict:
    import jax

    weights, structure = jax.tree.flatten(reference.params)
    arguments = jax.device_put((reference.params, inputs, targets))
    tangent = jax.device_put(jax.tree.unflatten(structure, split_like(v, weights)))

    def create_gradient_function(inputs, targets):
        return jax.grad(
            lambda params: reference.loss(reference.model.apply(params, inputs), targets)
        )

    forward = jax.jit(lambda p, *batch: jax.linearize(create_gradient_function(*batch), p)[1])(
        *arguments
    )
    reverse = jax.jit(lambda p, *batch: jax.vjp(create_gradient_function(*batch), p)[1])(*arguments)
    apply = jax.jit(lambda linear_map, tangent: linear_map(tangent))
    return {
        "reused linearize": lambda: jax.tree.leaves(jax.block_until_ready(apply(forward, tangent))),
        "reused vjp": lambda: jax.tree.leaves(jax.block_until_ready(apply(reverse, tangent))),
    }


def create_tensorflow_baselines(reference: ReferenceModel, inputs, targets, v) -> dict:
    import tensorflow as tf

    weights = [variable.value for variable in reference.model.trainable_variables]
    parts = [tf.constant(part) for part in split_like(v, weights)]
    batch = tf.constant(inputs), tf.constant(targets)

    def compute_gradient(inputs, targets):
        with tf.GradientTape() as tape:
            loss = reference.loss(targets, reference.model(inputs, training=True))
        return tape.gradient(loss, weights)

    def compute_nested_product(inputs, targets, parts):
        with tf.GradientTape() as tape:
            grads = compute_gradient(inputs, targets)
        return tape.gradient(grads, weights, parts)

    def create_persistent_product(function):
        with tf.GradientTape(persistent=True) as tape:
            grads = function(*batch)
        return lambda: tape.gradient(grads, weights, parts)

    graph, xla = (
        tf.function(compute_nested_product),
        tf.function(compute_nested_product, jit_compile=True),
    )
    return {
        "persistent tape over a graph": create_persistent_product(tf.function(compute_gradient)),
        "persistent eager tape": create_persistent_product(compute_gradient),
        "nested tapes in a graph": lambda: graph(*batch, parts),
        "nested tapes under XLA": lambda: xla(*batch, parts),
    }


BASELINE_FACTORIES = {
    "torch": create_torch_baselines,
    "jax": create_jax_baselines,
    "tensorflow": create_tensorflow_baselines,
}


def compare_products(framework: str, name: str, directory: Path | None, seconds: float) -> None:
    reference = MODEL_FACTORIES[framework](name)
    batch = tuple(part[:BATCH_SIZE] for part in load_arrays(name, directory, framework)[0])
    problem = reference.create_problem(batch)
    point = problem.linearize(problem.x0)
    v = problem.backend.draw_normal(np.random.default_rng(0), problem.x0)
    baselines = BASELINE_FACTORIES[framework](reference, *batch, np.asarray(v))
    actual = np.asarray(point.hvp(v))
    for label, baseline in baselines.items():
        expected = np.concatenate([np.asarray(part).ravel() for part in baseline()])
        assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected), (
            f"{label} disagrees"
        )

    times = time_interleaved(
        {"trsolver": lambda: problem.backend.synchronize(point.hvp(v)), **baselines}, seconds
    )
    best_time = min(times[label] for label in baselines)
    cells = (f"{label} {ms:.2f} ms" for label, ms in times.items())
    print(
        f"{name:8} {times['trsolver'] / best_time:.2f} of the best:", ", ".join(cells), flush=True
    )


def main() -> None:
    parser = create_timing_parser(__doc__, seconds=10)
    parser.add_argument("framework", choices=MODEL_FACTORIES)
    args = parser.parse_args()
    for name in ("small", "lenet", "deep-ae"):
        compare_products(args.framework, name, args.data, args.seconds)


if __name__ == "__main__":
    main()

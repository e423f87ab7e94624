import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.contract import reference
from tests.contract.reference import (
    create_classification_data,
    create_regression_data,
    split_into_batches,
)

WIDTHS = [4, 5, 3]


def assert_derivatives_match(net, problem, loss):
    """Compare the loss, gradient and Hessian product with `loss`, away from the model's weights."""
    rng = np.random.default_rng(2)
    x, v = net.x0 + 0.1 * rng.normal(size=len(net.x0)), rng.normal(size=len(net.x0))
    point = problem.linearize(x)
    assert point.loss == pytest.approx(loss(x), rel=1e-12)
    assert problem.loss(x) == pytest.approx(loss(x), rel=1e-12)
    assert_allclose(net.to_numpy(point.grad), reference.compute_jacobian(loss, x), atol=1e-10)
    product = point.hvp(problem.backend.from_host(v, point.grad))
    assert_allclose(net.to_numpy(product), reference.compute_hessian_product(loss, x, v), atol=1e-6)
    assert_array_equal(net.get_weights(), net.x0)


@pytest.mark.parametrize("softmax", [False, True])
def test_inferred_cross_entropy_and_its_gauss_newton_product(make_net, softmax):
    net, (inputs, labels) = make_net(WIDTHS, softmax=softmax), create_classification_data()
    problem = net.create_problem((inputs, labels))
    assert "cross-entropy" in problem.description
    assert_derivatives_match(
        net,
        problem,
        lambda x: reference.compute_cross_entropies(net.forward(x, inputs), labels).mean(),
    )

    x, v = net.x0, np.cos(np.arange(len(net.x0)))
    jacobians = reference.compute_jacobian(lambda x: net.forward(x, inputs), x)
    p = reference.softmax(net.forward(x, inputs))
    loss_hessians = p[:, :, None] * (np.eye(3) - p[:, None, :])
    dense = np.einsum("nci,ncd,ndj->ij", jacobians, loss_hessians, jacobians) / len(inputs)
    assert_allclose(net.to_numpy(problem.gnvp(x, v)), dense @ v, atol=1e-10)


def test_problem_methods_agree_with_linearization(make_net):
    net = make_net(WIDTHS)
    problem = net.create_problem(
        split_into_batches(create_classification_data(), 25), weight_decay=0.1
    )
    x = problem.x0
    point = problem.linearize(x)
    first_product = net.to_numpy(point.hvp(x))
    problem.loss(2 * x)  # evaluating another point must not invalidate the cached graph
    assert_array_equal(net.to_numpy(point.hvp(x)), first_product)
    assert_allclose(net.to_numpy(problem.hvp(x, x)), first_product, atol=1e-13)
    assert_allclose(net.to_numpy(problem.grad(x)), net.to_numpy(point.grad), atol=1e-13)
    assert_allclose(net.to_numpy(problem.gnvp(x, x)), net.to_numpy(point.gnvp(x)), atol=1e-13)


@pytest.mark.parametrize("has_explicit_loss", [False, True])
def test_vector_targets_are_not_broadcast_against_column_outputs(make_net, has_explicit_loss):
    net, (inputs, targets) = make_net([4, 1]), create_regression_data()
    broadcasting_loss = (lambda z, y: net.xp.mean((z - y) ** 2)) if has_explicit_loss else None
    problem = net.create_problem((inputs, targets), broadcasting_loss)
    expected = np.mean((net.forward(net.x0, inputs)[:, 0] - targets) ** 2)
    assert problem.loss(net.x0) == pytest.approx(expected)


def test_loss_that_reshapes_outputs_receives_original_targets(make_net):
    net, (inputs, targets) = make_net([4, 1]), create_regression_data()
    problem = net.create_problem(
        (inputs, targets), lambda z, y: net.xp.mean((z[:, 0] - 2 * y) ** 2)
    )
    expected = np.mean((net.forward(net.x0, inputs)[:, 0] - 2 * targets) ** 2)
    assert problem.loss(net.x0) == pytest.approx(expected)


def test_missing_targets_select_reconstruction_loss(make_net):
    net, (inputs, _) = make_net([4, 2, 4]), create_regression_data()
    expected = np.mean((net.forward(net.x0, inputs) - inputs) ** 2)
    assert net.create_problem(inputs).loss(net.x0) == pytest.approx(expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("form", ["loss", "objective"])
def test_partial_last_batch_is_weighted_by_its_size(make_net, reduction, form):
    net, (inputs, labels) = make_net(WIDTHS), create_classification_data(37)

    def compute_loss(z, y):
        return getattr(net.xp, reduction)(net.compute_cross_entropies(z, y))

    def compute_objective(model, batch):
        return compute_loss(net.call_model(model, batch[0]), batch[1])

    options = {"loss": compute_loss} if form == "loss" else {"objective": compute_objective}
    problem = net.create_problem(split_into_batches((inputs, labels), 16), **options)
    reduce = getattr(np, reduction)
    assert_derivatives_match(
        net,
        problem,
        lambda x: reduce(reference.compute_cross_entropies(net.forward(x, inputs), labels)),
    )


@pytest.mark.parametrize("has_explicit_loss", [False, True])
def test_chunks_are_weighted_by_label_weights(make_net, has_explicit_loss):
    rng = np.random.default_rng(0)
    net = make_net(WIDTHS)
    inputs, labels = rng.normal(size=(24, 6, 4)), rng.integers(3, size=(24, 6))
    labels[:8], labels[8:14, 2:] = 0, 0  # every label of one chunk is ignored

    def compute_weighted_loss(z, y):
        weights = net.cast_like(y, z)
        return net.xp.sum(weights * net.compute_cross_entropies(z, y)) / net.xp.sum(weights)

    weights = labels if has_explicit_loss else labels > 0
    data = inputs[::-1], (labels if has_explicit_loss else np.where(labels, labels, -100))[::-1]
    problem = net.create_problem(
        data, compute_weighted_loss if has_explicit_loss else None, chunk_size=8
    )
    assert_derivatives_match(
        net,
        problem,
        lambda x: (
            np.sum(weights * reference.compute_cross_entropies(net.forward(x, inputs), labels))
            / weights.sum()
        ),
    )


def test_sample_weights_and_selective_weight_decay(make_net):
    net, (inputs, labels) = make_net(WIDTHS), create_classification_data()
    weights = np.linspace(0, 2, 60)
    problem = net.create_problem(
        (inputs, labels, weights),
        weight_decay=lambda name, parameter: 0.0 if name.endswith("bias") else 0.3,
        chunk_size=25,
    )
    decay = reference.flatten_arrays(
        [np.full(w.shape, 0.3 * (w.ndim > 1)) for w in net.initial_weights]
    )
    assert_derivatives_match(
        net,
        problem,
        lambda x: (
            np.mean(weights * reference.compute_cross_entropies(net.forward(x, inputs), labels))
            + decay @ x**2 / 2
        ),
    )


def test_dict_batches_are_converted_to_the_model_dtype(make_net):
    net, (inputs, labels) = make_net(WIDTHS, "float32"), create_classification_data()
    batches = [
        {"features": x, "label": y.astype(np.uint8), "id": ["a"] * len(y)}
        for x, y in split_into_batches((inputs, labels), 20)
    ]
    problem = net.create_problem(batches)
    assert net.to_numpy(problem.grad(problem.x0)).dtype == np.float32
    expected = reference.compute_cross_entropies(net.forward(net.x0, inputs), labels).mean()
    assert problem.loss(problem.x0) == pytest.approx(expected, rel=1e-5)


def test_linearization_is_consistent_under_dropout_and_batch_norm(make_net):
    net = make_net(WIDTHS, norm=True, dropout=0.5)
    problem = net.create_problem(create_classification_data())
    sampler, before = problem.create_sampler(np.random.default_rng(0), 2**30), net.get_statistics()
    sample, other = (sampler.draw_sample(None, "hessian", 1.0) for _ in range(2))
    x = problem.x0
    u, v = (problem.backend.draw_normal(np.random.default_rng(seed), x) for seed in (0, 1))
    point = sample.linearize(x)
    assert sample.loss(x) == pytest.approx(point.loss, rel=1e-12)
    assert other.loss(x) != pytest.approx(point.loss)
    for product in (point.hvp, point.gnvp):
        assert net.to_numpy(u) @ net.to_numpy(product(v)) == pytest.approx(
            net.to_numpy(v) @ net.to_numpy(product(u))
        )
    difference = (sample.grad(x + 1e-6 * v) - sample.grad(x - 1e-6 * v)) / 2e-6
    assert_allclose(net.to_numpy(point.hvp(v)), net.to_numpy(difference), atol=1e-6)
    assert_array_equal(net.get_statistics(), before)


def test_graphs_are_cached_only_within_memory_limit(make_net, monkeypatch):
    net = make_net(WIDTHS)
    problem = net.create_problem(create_classification_data(), chunk_size=15)
    calls, linearize = [], problem._engine.linearize
    monkeypatch.setattr(problem._engine, "linearize", lambda *a: calls.append(1) or linearize(*a))
    products = {}
    for limit, expected_rebuild_count in ((2**30, 0), (1, 4)):
        sample = problem.create_sampler(np.random.default_rng(0), limit).draw_sample(
            None, "hessian", 1.0
        )
        point = sample.linearize(problem.x0)
        calls.clear()
        products[limit] = net.to_numpy(point.hvp(problem.x0))
        assert len(calls) == expected_rebuild_count
    assert_allclose(*products.values(), atol=1e-13)

"""Model kinds, layers and derivatives that are specific to JAX."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.frameworks.assertions import (
    DROPOUT_MAX_FRACTION,
    FEATURES,
    IMAGES,
    LABELS,
    TOKENS,
    assert_products_match_differences,
    assert_trains,
)
from trsolver import TRSolver, adapters

jax = pytest.importorskip("jax")
nn, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
eqx = pytest.importorskip("equinox")
jax.config.update("jax_enable_x64", True)
jnp, JaxProblem, KEY = jax.numpy, adapters.JaxProblem, jax.random.key(0)
DATA, SHIFTED_FEATURES = (FEATURES, LABELS), 5 + 3 * FEATURES


class ConvolutionalModel(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(3, (3, 3))(x)))
        x = nn.LayerNorm()(nn.avg_pool(nn.max_pool(x, (2, 2), (2, 2)), (2, 2)))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(x).reshape(len(x), -1))


class SequenceModel(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.RNN(nn.LSTMCell(4, param_dtype=jnp.float64))(nn.Embed(7, 4)(x))
        return nn.Dense(3)((x + nn.MultiHeadAttention(2)(x)).mean(1))


@pytest.mark.parametrize(
    ("module", "inputs"), [(ConvolutionalModel(), IMAGES), (SequenceModel(), TOKENS)]
)
def test_linen_layers_have_correct_products_and_train(module, inputs):
    variables = jax.jit(lambda: module.init(KEY, inputs, False))()
    variables = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), variables)
    problem = JaxProblem(module, (inputs, LABELS), params=variables)
    assert_products_match_differences(problem)
    assert_trains(problem)
    assert jax.tree.structure(problem.params) == jax.tree.structure(variables)


def test_function_with_custom_vjp_and_integer_leaf_trains():
    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    sine.defvjp(lambda x: (sine(x), x), lambda x, grad: (jnp.cos(x) * grad,))
    params = {"w": np.cos(np.arange(12.0)).reshape(4, 3), "gain": 1.0, "order": np.array([2, 0, 1])}
    problem = JaxProblem(
        lambda p, x: p["gain"] * sine(x @ p["w"])[:, p["order"]], DATA, params=params
    )
    assert_products_match_differences(problem)
    assert_trains(problem)
    assert problem.params["gain"] != 1
    assert problem.params["order"].tolist() == [2, 0, 1]


def test_objective_receives_key_and_updates_state_on_accepted_steps():
    def objective(params, batch, key, state):
        noisy = batch + 0.1 * jax.random.normal(key, batch.shape)
        return jnp.mean(jnp.cosh(noisy - params)), state + 1

    problem = JaxProblem(None, FEATURES, params=np.ones(4), state=np.array(0), objective=objective)
    result = TRSolver(problem).run(max_iter=10)
    assert result.loss_is_estimate
    assert problem.state == sum(record.accepted for record in result.history)


def test_pytree_with_objective_converges():
    problem = JaxProblem(
        {"x": jnp.zeros(2)}, objective=lambda p, _: jnp.sum((p["x"] - 3) ** 4 + p["x"])
    )
    assert TRSolver(problem).run().success
    assert_allclose(problem.params["x"], 3 - 0.25 ** (1 / 3))


def build_nnx_model():
    rngs = nnx.Rngs(0)
    layers = [nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 8, rngs=rngs), nnx.tanh]
    return nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))


def test_nnx_module_is_trained_in_place_and_keeps_its_mode():
    model = build_nnx_model()
    problem = JaxProblem(model, (SHIFTED_FEATURES, LABELS), validation=(SHIFTED_FEATURES, LABELS))
    result = TRSolver(problem).run(max_iter=60)
    assert result.loss_is_estimate
    assert problem.model is model
    assert not model.layers[3].deterministic
    assert_allclose(model.layers[0].mean[...], SHIFTED_FEATURES.mean(0), rtol=1e-4)
    model.eval()
    loss = -jax.nn.log_softmax(model(SHIFTED_FEATURES))[np.arange(12), LABELS].mean()
    assert result.validation_loss == pytest.approx(float(loss), rel=1e-4)
    assert problem.loss(problem.x0) == pytest.approx(float(loss), rel=1e-4)
    assert loss < 0.7


def test_nnx_filter_selects_trainable_parameters():
    model = build_nnx_model()
    initial_kernel = np.array(model.layers[1].kernel[...])
    assert_trains(
        JaxProblem(model, DATA, params=nnx.All(nnx.Param, nnx.Not(nnx.PathContains(1)))),
        max_fraction=DROPOUT_MAX_FRACTION,
    )
    assert_array_equal(model.layers[1].kernel[...], initial_kernel)


def test_equinox_filter_selects_trainable_parameters():
    model = eqx.nn.MLP(4, 3, 8, 1, jnp.tanh, key=KEY)
    problem = JaxProblem(model, DATA, params=lambda leaf: eqx.is_array(leaf) and leaf.ndim == 2)
    assert_products_match_differences(problem)
    assert_trains(problem)
    assert_array_equal(problem.model.layers[0].bias, model.layers[0].bias)
    assert (jax.vmap(problem.model)(FEATURES).argmax(1) == LABELS).all()


def test_equinox_batch_norm_is_recalibrated_and_dropout_rate_is_constant():
    def build_model():
        norm = eqx.nn.BatchNorm(4, "rows", mode="batch")
        return eqx.nn.Sequential([norm, eqx.nn.Dropout(0.1), eqx.nn.Linear(4, 3, key=KEY)])

    model, state = eqx.nn.make_with_state(build_model)()
    problem = JaxProblem(model, (SHIFTED_FEATURES, LABELS), state=state)
    assert_trains(problem, max_fraction=0.8)  # a linear model cannot separate these classes
    norm = eqx.nn.inference_mode(problem.model).layers[0]
    normalized = jax.vmap(lambda x: norm(x, problem.state)[0])(SHIFTED_FEATURES)
    assert_allclose(normalized.mean(0), norm.bias, atol=1e-6)
    assert problem.model.layers[1].p == 0.1
    with pytest.raises(ValueError, match="pass state="):
        JaxProblem(model, DATA)


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_final_softmax_loss_is_exact_when_probabilities_underflow(library):
    if library == "nnx":
        linear = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        model = nnx.Sequential(linear, nnx.softmax)
    else:
        linear = eqx.nn.Linear(4, 3, key=KEY)
        model = eqx.nn.Sequential([linear, eqx.nn.Lambda(jax.nn.softmax)])
    with_softmax, without_softmax = (
        JaxProblem(m, (1e4 * FEATURES, LABELS)) for m in (model, linear)
    )
    assert with_softmax.loss(with_softmax.x0) == pytest.approx(
        without_softmax.loss(without_softmax.x0)
    )


@pytest.mark.parametrize("model", [lambda params, x: x, nn.Dense(3)])
def test_missing_params_raises_value_error(model):
    with pytest.raises(ValueError, match="needs params="):
        JaxProblem(model, DATA)


def create_custom_vjp_square(backward):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, grad: (2 * backward(x) * grad,))
    return square


def copy_by_host_callback(x):
    return jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(
    ("square", "uses_finite_differences"),
    [
        (create_custom_vjp_square(jax.lax.stop_gradient), True),
        (create_custom_vjp_square(copy_by_host_callback), True),
        (jax.jit(jax.checkpoint(jnp.square)), False),
    ],
    ids=["stop_gradient", "callback", "compiled and checkpointed"],
)
def test_invalid_second_derivative_falls_back_to_finite_differences(
    square, uses_finite_differences
):
    def objective(w, _):
        return jnp.sum(square(w["x"]) - 2 * w["x"]) + w["y"]  # linear in y, and z is unused

    weights = {"x": np.array([0.5, 2.0, -1.0]), "y": 0.0, "z": 7.0}
    problem = JaxProblem(weights, objective=objective, weight_decay=lambda n, _: float(n == "y"))
    result = TRSolver(problem).run()
    assert (result.success, "differences" in result.method) == (True, uses_finite_differences)
    assert_allclose(result.x, [1, 1, 1, -1, 7], atol=1e-9)


def test_float64_input_trains_in_float32_when_x64_is_disabled():
    jax.config.update("jax_enable_x64", False)
    try:
        problem = JaxProblem(lambda w, x: x @ w, (FEATURES, FEATURES[:, 0]), params=np.ones(4))
        result = TRSolver(problem).run()
        assert not jax.config.jax_enable_x64
    finally:
        jax.config.update("jax_enable_x64", True)
    assert (result.success, result.x.dtype) == (True, np.float32)
    assert_allclose(result.x, [1, 0, 0, 0], atol=1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_training_on_gpu():
    problem = JaxProblem(build_nnx_model(), DATA)
    assert_trains(problem, max_fraction=DROPOUT_MAX_FRACTION)
    assert problem.x0.device.platform == "gpu"

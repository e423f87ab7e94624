"""Model kinds, layers, losses and data sets that are specific to TensorFlow and Keras."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.contract import reference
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
from trsolver.adapters.shared.engine import Call

tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
layers, TFProblem, DATA = keras.layers, adapters.TFProblem, (FEATURES, LABELS)


@pytest.fixture(autouse=True)
def _use_float64():
    keras.utils.set_random_seed(0)
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


def build_convolutional_model():
    return keras.Sequential(
        [
            *(layers.Conv2D(3, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()),
            *(layers.MaxPooling2D(), layers.AveragePooling2D(2), layers.LayerNormalization()),
            *(layers.Dropout(0.2), layers.Flatten(), layers.Dense(3)),
        ]
    )


def build_sequence_model():
    tokens = keras.Input((5,), dtype="int64")
    x = layers.LSTM(4, return_sequences=True)(layers.Embedding(7, 4)(tokens))
    x = x + layers.MultiHeadAttention(2, 2)(x, x)
    return keras.Model(tokens, layers.Dense(3)(layers.Flatten()(x)))


def build_mlp(activation=None, **options):
    hidden = layers.Dense(5, "tanh", **options)
    return keras.Sequential([keras.Input((4,)), hidden, layers.Dense(3, activation)])


@pytest.mark.parametrize(
    ("build_model", "inputs"), [(build_convolutional_model, IMAGES), (build_sequence_model, TOKENS)]
)
def test_keras_layers_have_correct_products_and_train(build_model, inputs):
    problem = TFProblem(build_model(), (inputs, LABELS))
    assert_products_match_differences(problem)
    assert_trains(problem)


def test_compiled_loss_includes_softmax_regularizers_and_sample_weights():
    model, weights = (
        build_mlp("softmax", kernel_regularizer=keras.regularizers.L2(0.25)),
        np.arange(12.0),
    )
    model.compile(loss="sparse_categorical_crossentropy")
    problem = TFProblem(model, tf.data.Dataset.from_tensor_slices((*DATA, weights)).batch(5))
    assert_products_match_differences(problem)
    expected = model.evaluate(*DATA, sample_weight=weights, verbose=0)
    assert problem.loss(problem.x0) == pytest.approx(expected, rel=1e-6)

    x = problem.x0.numpy()
    jacobians = reference.compute_jacobian(lambda x: reference.forward(x, [4, 5, 3], FEATURES), x)
    probabilities = model(FEATURES).numpy()
    output_hessians = (
        weights[:, None, None] * probabilities[:, :, None] * (np.eye(3) - probabilities[:, None, :])
    )
    gauss_newton_matrix = np.einsum("nci,ncd,ndj->ij", jacobians, output_hessians, jacobians) / 12
    gauss_newton_matrix[range(20), range(20)] += 0.5
    assert_allclose(problem.gnvp(x, np.cos(x)), gauss_newton_matrix @ np.cos(x), atol=1e-10)


def test_loss_receives_targets_before_outputs():
    model, targets = build_mlp(), 2 + np.abs(FEATURES[:, :3])
    problem = TFProblem(model, (FEATURES, targets), loss=keras.losses.MeanAbsolutePercentageError())
    expected = 100 * np.mean(np.abs(targets - model(FEATURES).numpy()) / targets)
    assert problem.loss(problem.x0) == pytest.approx(expected)


def test_weighted_losses_of_two_outputs_match_keras():
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    model = keras.Model({"a": a, "b": b}, [layers.Dense(3, "softmax")(a), layers.Dense(1)(b)])
    model.compile(loss=["sparse_categorical_crossentropy", "mse"], loss_weights=[1, 3])
    data = {"a": FEATURES, "b": FEATURES**2}, (LABELS, FEATURES[:, :1] ** 2)
    problem = TFProblem(model, data)
    assert problem.loss(problem.x0) == pytest.approx(model.evaluate(*data, verbose=0)[0], rel=1e-6)
    # The regression has an exact solution, but a linear model cannot separate the classes.
    assert_trains(problem, max_fraction=0.4)


class CustomModule(tf.Module):
    def __init__(self):
        self.matrix = tf.Variable(np.cos(np.arange(24.0)).reshape(4, 6))
        self.frozen = tf.Variable(np.ones(6), trainable=False)
        self.unused = tf.Variable(np.ones(2))
        self.output_layer = layers.Dense(3)

    def compute_hidden(self, x):
        return tf.tanh(x @ self.matrix + self.frozen)

    def __call__(self, x, training=False):
        x = self.compute_hidden(x)
        return self.output_layer(tf.nn.dropout(x, 0.1) if training else x)


class NestedFunctionModule(CustomModule):
    compute_hidden = tf.function(CustomModule.compute_hidden)


@pytest.mark.parametrize("module_class", [CustomModule, NestedFunctionModule])
def test_module_with_stateful_dropout_and_keras_layer_trains(module_class):
    model = module_class()
    problem = TFProblem(model, DATA)
    assert problem.x0.shape == (24 + 2 + 21,)
    assert_products_match_differences(problem)
    assert_trains(problem, max_fraction=DROPOUT_MAX_FRACTION)
    assert_array_equal(model.frozen, np.ones(6))
    assert_array_equal(model.unused, np.ones(2))


def test_moments_have_correct_second_derivative():
    class StandardizedModule(CustomModule):
        def compute_hidden(self, x):
            x = super().compute_hidden(x)
            mean, variance = tf.nn.moments(x, 0)
            return (x - mean) / tf.sqrt(variance)

    class NestedStandardizedModule(StandardizedModule):
        compute_hidden = tf.function(StandardizedModule.compute_hidden)

    assert_products_match_differences(TFProblem(StandardizedModule(), DATA))
    assert_products_match_differences(TFProblem(NestedStandardizedModule(), DATA))


def test_stateful_random_operation_in_nested_function_is_rejected():
    class NestedDropoutModule(CustomModule):
        compute_hidden = tf.function(lambda self, x: tf.nn.dropout(x @ self.matrix, 0.5))

    with pytest.raises(ValueError, match="RandomUniform operation is stateful"):
        TFProblem(NestedDropoutModule(), DATA)


def test_variables_are_restored_after_graph_error():
    x = tf.Variable(np.array([5.0]))

    def objective(variables, _):
        return tf.reduce_sum(
            variables[0] - tf.debugging.check_numerics(tf.math.log(variables[0]), "")
        )

    problem = TFProblem([x], objective=objective)
    with pytest.raises(tf.errors.InvalidArgumentError):
        problem.loss(tf.constant([-5.0], tf.float64))
    assert x.numpy() == 5
    result = TRSolver(problem, radius=10).run()  # its first trial point raises that error
    assert not result.history[0].accepted
    assert isinstance(result.x, tf.Tensor)
    assert x.numpy() == pytest.approx(1)


def test_training_changes_neither_frozen_layer_nor_numpy_mode():
    model = build_mlp()
    model.layers[0].trainable = False
    initial_kernel = model.layers[0].kernel.numpy()
    assert_trains(TFProblem(model, DATA))
    assert_array_equal(model.layers[0].kernel.numpy(), initial_kernel)
    assert not hasattr(tf.constant(1.0), "astype")  # TensorFlow's NumPy mode adds this method


@pytest.mark.parametrize(
    ("transform", "message"),
    [(lambda d: d, "Call batch"), (lambda _: tf.data.Dataset.counter().batch(4), "is infinite")],
)
def test_unbatched_and_infinite_datasets_are_rejected(transform, message):
    with pytest.raises(ValueError, match=message):
        TFProblem(build_mlp(), transform(tf.data.Dataset.from_tensor_slices(DATA)))


def square_with_numpy_gradient(x):
    @tf.custom_gradient
    def square(x):
        return (
            x * x,
            lambda grad: (
                2 * grad * tf.ensure_shape(tf.numpy_function(np.copy, [x], x.dtype), x.shape)
            ),
        )

    return square(x)


@pytest.mark.parametrize(
    ("square", "uses_finite_differences"),
    [
        (square_with_numpy_gradient, True),
        (tf.custom_gradient(lambda x: (x * x, lambda grad: 2 * tf.stop_gradient(x) * grad)), True),
        (tf.function(tf.square, jit_compile=True), None),
        (tf.recompute_grad(lambda x: x * x), None),
        (tf.square, False),
    ],
    ids=["numpy", "stop_gradient", "xla", "recomputed", "plain"],
)
def test_invalid_second_derivative_falls_back_to_finite_differences(
    square, uses_finite_differences
):
    def objective(w, _):
        return tf.reduce_sum(square(tf.identity(w[0])) - 2 * w[0]) + w[1]  # linear in w[1]

    weights = [tf.Variable(np.array([0.5, 2.0, -1.0])), tf.Variable(np.array(0.0))]
    decay = lambda _, w: float(w.shape == ())  # noqa: E731
    result = TRSolver(TFProblem(weights, objective=objective, weight_decay=decay)).run()
    assert result.success
    assert uses_finite_differences in (None, "differences" in result.method)
    assert_allclose(result.x, [1, 1, 1, -1], atol=1e-9)


def test_shared_layer_in_xla_compiled_model_trains():
    x, shared_layer = keras.Input((4,)), layers.Dense(4, "tanh")
    model = keras.Model(x, layers.Dense(3, "softmax")(shared_layer(shared_layer(x))))
    model.compile(loss="sparse_categorical_crossentropy", jit_compile=True)
    problem = TFProblem(model, DATA)
    assert problem.x0.shape == (35,)
    assert_products_match_differences(problem)
    assert_trains(problem)


@pytest.mark.parametrize("ignored_class", [None, 2])
def test_chunks_are_weighted_by_keras_mask(ignored_class):
    model = keras.Sequential([layers.Embedding(7, 4, mask_zero=True), layers.Dense(3)])
    tokens, labels = np.sort(TOKENS % 4, axis=0), TOKENS % 3
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored_class)
    problem = TFProblem(model, (tokens, labels), loss=loss, chunk_size=3)
    token_losses = reference.compute_cross_entropies(model(tokens).numpy(), labels)
    assert problem.loss(problem.x0) == pytest.approx(
        token_losses[(tokens > 0) & (labels != ignored_class)].mean(), rel=1e-6
    )


def test_keras_metric_is_reset_before_each_evaluation():
    model, metric = build_mlp(), keras.metrics.SparseCategoricalAccuracy()
    result = TRSolver(TFProblem(model, DATA, validation=DATA)).run(max_iter=8, metrics=[metric])
    assert result.history[0].metrics[metric.name] < result.metrics[metric.name]
    assert result.metrics[metric.name] == pytest.approx(
        np.mean(np.argmax(model(FEATURES), 1) == LABELS)
    )


@pytest.mark.gpu
@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")
@pytest.mark.parametrize(
    ("build_model", "inputs"), [(build_convolutional_model, IMAGES), (build_sequence_model, TOKENS)]
)
def test_training_on_gpu(build_model, inputs):
    problem = TFProblem(build_model(), (inputs, LABELS))
    assert_trains(problem)
    assert "GPU" in problem.x0.device


@pytest.mark.parametrize(
    "build_model",
    [
        build_mlp,
        NestedFunctionModule,
        lambda: keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5)]),
    ],
    ids=["only reads", "nested function", "statistics and seeds"],
)
def test_mini_batch_gradient_equals_flat_gradient_away_from_model_weights(build_model):
    problem = TFProblem(build_model(), DATA)
    engine, initial_x = problem._engine, problem.x0
    batch = engine.to_device(FEATURES), engine.to_device(LABELS), None
    call = Call(initial_x + 0.1 * tf.cos(9 * initial_x), engine.read_state(), batch, seed=3)
    expected_loss, expected_gradient, expected_state = engine.compute_gradient(call)

    weights = engine._variables.split_vector(call.x)
    loss, gradients, state = engine._compute_parameter_gradients(call._replace(x=weights))
    assert_allclose(loss, expected_loss, rtol=1e-12)
    assert_allclose(np.concatenate(gradients, axis=None), expected_gradient, atol=1e-12)
    for actual, expected in zip(state, expected_state, strict=True):
        assert_allclose(actual, expected, rtol=1e-12)
    assert_array_equal(problem.x0, initial_x)
    for actual, expected in zip(engine.read_state(), call.state, strict=True):
        assert_array_equal(actual, expected)

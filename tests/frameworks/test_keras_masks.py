"""Masks, sample weights, constraints and repeated data sets have their Keras meaning."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
from trsolver import TRSolver  # noqa: E402
from trsolver.adapters import TFProblem  # noqa: E402
from trsolver.adapters.tensorflow.data import convert_dataset  # noqa: E402

RNG = np.random.default_rng(4)
LENGTHS = np.r_[[5] * 4, RNG.integers(1, 6, 8), [1] * 4]
TOKENS = RNG.integers(1, 7, (16, 5)) * (np.arange(5) < LENGTHS[:, None])
LABELS = RNG.integers(0, 3, (16, 5))
WEIGHTS = {"none": None, "rows": np.arange(1, 17)[:, None], "positions": RNG.uniform(0, 2, (16, 5))}


def build_tagger(mask_zero, output_size=3, activation=None):
    keras.utils.set_random_seed(0)
    initializer = keras.initializers.RandomNormal(stddev=1.0)
    embedding = keras.layers.Embedding(7, 3, initializer, mask_zero=mask_zero)
    dense = keras.layers.Dense(output_size, activation)
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding, dense])


def compute_chunked_loss(model, targets, weights, **options):
    data = (TOKENS, targets) if weights is None else (TOKENS, targets, weights)
    problem = TFProblem(model, data, chunk_size=4, **options)
    return problem.loss(problem.x0)


@pytest.mark.parametrize(
    ("mask_zero", "weights"), [(True, "none"), (True, "rows"), (False, "positions")]
)
def test_inferred_cross_entropy_equals_keras(mask_zero, weights):
    model, weights = build_tagger(mask_zero, activation="softmax"), WEIGHTS[weights]
    expected = keras.losses.SparseCategoricalCrossentropy()(LABELS, model(TOKENS), weights)
    assert compute_chunked_loss(model, LABELS, weights) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("reduction", "weights"), [("mean", "positions"), ("mean_with_sample_weight", "rows")]
)
def test_ignored_class_with_weights_equals_keras(reduction, weights):
    model, weights = build_tagger(False), WEIGHTS[weights]
    labels = np.where(TOKENS > 0, LABELS, 9)
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=9, reduction=reduction)
    expected = float(loss(labels, model(TOKENS), weights))
    assert compute_chunked_loss(model, labels, weights, loss=loss) == pytest.approx(expected, 1e-5)


def test_inferred_regression_ignores_padding():
    model, targets = build_tagger(True, 1), np.where(TOKENS > 0, TOKENS / 3, 50.0)[..., None]
    assert TRSolver(TFProblem(model, (TOKENS, targets)), batch_size=16).run(max_iter=20).loss < 1e-6


def test_constraint_is_refused_unless_frozen():
    layer = keras.layers.Dense(2, bias_constraint=keras.constraints.MaxNorm())
    model = keras.Sequential([keras.Input((5,)), layer, keras.layers.Dense(5)])
    with pytest.raises(ValueError, match="bias has the constraint MaxNorm"):
        TFProblem(model, TOKENS / 7)
    layer.trainable = False
    TFProblem(model, TOKENS / 7)


def create_generator_dataset():
    signature = tf.TensorSpec((), tf.int64)
    return tf.data.Dataset.from_generator(lambda: range(10), output_signature=signature)


@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda: tf.data.Dataset.range(10).batch(4).repeat(),
        lambda: tf.data.Dataset.range(10).shuffle(10).repeat().batch(4).prefetch(1),
        lambda: create_generator_dataset().repeat().filter(lambda x: x >= 0).batch(4),
        lambda: tf.data.Dataset.range(10).repeat().take(10).batch(4),
    ],
)
def test_repeated_dataset_yields_one_epoch(create_dataset):
    dataset = convert_dataset(create_dataset())
    for _ in range(2):
        assert sorted(np.concatenate(list(dataset.take(9)))) == list(range(10))


def test_repeated_dataset_is_shuffled_in_each_epoch():
    dataset = convert_dataset(tf.data.Dataset.range(30).shuffle(30, seed=0).repeat().batch(30))
    first, second = (next(iter(dataset)).numpy().tolist() for _ in range(2))
    assert first != second

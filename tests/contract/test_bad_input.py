import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.contract.model_factories import MODEL_FACTORIES
from tests.contract.reference import create_classification_data, create_regression_data
from trsolver import TRSolver, adapters

INPUTS, LABELS = create_classification_data()
ONE_HOT = np.eye(3)[LABELS]


@pytest.mark.parametrize(
    ("output_count", "data", "options", "message"),
    [
        (3, [], {}, "empty"),
        (3, (INPUTS[:0], LABELS[:0]), {}, "empty"),
        (3, None, {}, "data is missing"),
        (3, "train.csv", {}, "arrays or a loader"),
        (3, iter([]), {}, "empty"),
        (3, [INPUTS, INPUTS], {}, "Pass a tuple"),
        (3, (INPUTS, LABELS.astype(str)), {}, "targets are strings"),
        (3, (INPUTS, list(map(str, LABELS))), {}, "targets are strings"),
        (3, (np.ma.masked_less(INPUTS, 0), LABELS), {}, "numpy.ma"),
        (3, (INPUTS, np.full_like(LABELS, -100)), {}, "Every label in data is ignored"),
        (3, [(INPUTS, LABELS, np.zeros(60))] * 2, {}, "Every label in data is ignored"),
        (3, (INPUTS, LABELS[:50]), {}, r"lengths \[60, 50\]"),
        (3, (INPUTS, LABELS, LABELS), {}, "sample weights"),
        (3, {"a": INPUTS, "b": LABELS}, {}, "Cannot identify the targets"),
        (3, INPUTS, {}, "no targets"),
        (3, (INPUTS, LABELS + 1), {}, "class index 3 is out of range"),
        (3, (INPUTS, LABELS * 1.0), {}, "convert them to integers"),
        (3, (INPUTS, ONE_HOT), {}, "one-hot.*loss="),
        (1, (INPUTS, LABELS % 2), {}, "0/1.*loss="),
        (1, (INPUTS, LABELS % 2 * 1.0), {}, "0 or 1.*loss="),
        (3, (INPUTS, ONE_HOT), {"loss": lambda z, y: (z - y) ** 2}, "must be a scalar"),
        (3, (INPUTS, LABELS), {"loss": max, "objective": max}, "not both"),
        (3, (INPUTS, LABELS), {"weight_decay": -1}, "weight_decay"),
        (3, (INPUTS, LABELS), {"validation": []}, "empty"),
    ],
)
def test_invalid_input_raises_without_modifying_the_model(
    make_net, output_count, data, options, message
):
    if message == "sample weights" and make_net is MODEL_FACTORIES["tensorflow"]:
        pytest.skip("Keras allows integer sample weights")
    net = make_net([4, output_count])
    with pytest.raises((TypeError, ValueError), match=message):
        net.create_problem(data, **options)
    assert_array_equal(net.get_weights(), net.x0)


def test_half_precision_raises_type_error(make_net):
    with pytest.raises(TypeError, match="float32"):
        make_net([4, 3], "float16").create_problem((INPUTS, LABELS))


def test_gauss_newton_with_objective_raises_value_error(make_net):
    net = make_net([4, 1])
    problem = net.create_problem(
        create_regression_data(), objective=lambda m, b: net.xp.mean(net.call_model(m, b[0]) ** 2)
    )
    for settings in ({"curvature": "gauss-newton"}, {"method": "newton-cg"}):
        with pytest.raises(ValueError, match="Pass loss="):
            TRSolver(problem, **settings)
    with pytest.raises(ValueError, match="Pass loss="):
        problem.gnvp(problem.x0, problem.x0)


@pytest.mark.parametrize("other_framework", MODEL_FACTORIES)
def test_wrong_adapter_error_names_the_correct_adapter(make_net, other_framework):
    names = {"torch": "TorchProblem", "jax": "JaxProblem", "tensorflow": "TFProblem"}
    if MODEL_FACTORIES[other_framework] is make_net:
        pytest.skip("this adapter is the correct one")
    pytest.importorskip(other_framework)
    expected_name = next(
        names[framework] for framework, net in MODEL_FACTORIES.items() if net is make_net
    )
    model = make_net([4, 3]).model
    with pytest.raises(TypeError, match=f"Use trsolver.adapters.{expected_name}"):
        getattr(adapters, names[other_framework])(model, (INPUTS, LABELS))

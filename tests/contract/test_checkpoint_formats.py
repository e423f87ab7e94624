"""Files of every format version load with their stored values.

A model's file holds the run of `create_solver`, interrupted after 5 of 9 steps. A function's file
was interrupted after 3 iterations, and a `TROptimizer` state was saved after 5.
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag
from scipy.optimize import rosen, rosen_der, rosen_hess_prod

from tests.contract import reference
from tests.contract.model_factories import MODEL_FACTORIES, TorchNet
from tests.contract.test_checkpoint import DATA, ShuffledLoader
from trsolver import FunctionProblem, Kronecker, Status, TRSolver
from trsolver.driver.resume import open_checkpoint

DIRECTORY = Path(__file__).parents[1] / "checkpoints"


class TransposedTorchNet(TorchNet):
    """The PyTorch model of the stored files, whose matrices are [inputs, outputs]."""

    output_is_first = False

    def create_layer(self, matrix, bias):
        torch = self.xp

        class Dense(torch.nn.Module):
            def forward(self, x):
                return x @ self.kernel + self.bias

        layer = Dense()
        layer.kernel, layer.bias = (torch.nn.Parameter(torch.tensor(w)) for w in (matrix, bias))
        return layer


STORED_MODELS = {
    "torch": TransposedTorchNet,
    "jax": MODEL_FACTORIES["jax"],
    "keras": MODEL_FACTORIES["tensorflow"],
}


@pytest.fixture(params=STORED_MODELS)
def framework(request):
    return request.param


def create_solver(framework, **settings):
    net = STORED_MODELS[framework]((4, 3), norm=True)
    problem = net.create_problem(
        ShuffledLoader(DATA, 300), validation=reference.create_classification_data(100, seed=2)
    )
    return net, TRSolver(problem, batch_size=128, **settings)


def copy_file(name, version, directory):
    return shutil.copy(DIRECTORY / f"v{version}-{name}.npz", directory)


def read_tree(path):
    """Decode a file to dicts, lists and NumPy arrays, independently of the package's reader."""

    def decode(value):
        if isinstance(value, list):
            return list(map(decode, value))
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag in ("array", "host"):
            return arrays[content]
        return decode(content) if tag == "tuple" else {k: decode(v) for k, v in content.items()}

    with np.load(path) as arrays:
        return decode(json.loads(arrays["trsolver"].tobytes())["tree"])


def read_state(path):
    tree = read_tree(path)
    return tree["minimizer" if "minimizer" in tree else "region"]["state"]


def read_optimizer_state(state_dict):
    return read_tree(io.BytesIO(state_dict["trsolver"].numpy().tobytes()))["state"]


def list_keys(tree, prefix=""):
    if isinstance(tree, list):
        return {key for item in tree for key in list_keys(item, prefix)}
    if not isinstance(tree, dict):
        return {prefix}
    return {key for name, item in tree.items() for key in list_keys(item, f"{prefix}/{name}")}


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_model_resumes_from_stored_weights(framework, version, tmp_path):
    path, records, iterates = copy_file(framework, version, tmp_path), [], []
    history, state = read_tree(path)["history"], read_state(path)
    stored_weights = state["x"] if version >= 4 else state["drift"]["average"]
    net, solver = create_solver(framework)

    def save_iterate(record):
        records.append(record)
        iterates.append(net.get_weights())

    result = solver.run(max_iter=9, checkpoint=path, callback=save_iterate)
    assert (records[0].iteration, result.iterations) == (6, 9)
    for key, column in history.items():
        assert [getattr(record, key) for record in result.history[:5]] == column
    assert records[0].step_norm == pytest.approx(result.history[4].step_norm, rel=0.7)
    distance = np.linalg.norm(iterates[0] - stored_weights)
    assert distance == pytest.approx(records[0].step_norm, rel=1e-9)


@pytest.mark.parametrize("version", [4, 5])
def test_model_loads_stored_values(framework, version, tmp_path):
    path = copy_file(framework, version, tmp_path)
    expected = read_state(path)["x"]
    net, solver = create_solver(framework)
    open_checkpoint(solver._context, path)
    assert not np.array_equal(expected, net.x0)
    assert_array_equal(net.get_weights(), expected)
    assert_array_equal(net.to_numpy(solver.state.x), expected)
    assert_array_equal(net.get_statistics(), read_tree(path)["model"][0][:2])
    stored_groups = read_state(path)["training"]["optimizer"]["groups"]
    for group, stored in zip(solver.state.training.optimizer.groups, stored_groups, strict=True):
        assert_array_equal(net.to_numpy(group.momentum), stored["momentum"])
        stored_roots = stored.get("factors", stored)["inverse_roots"]
        for root, stored_root in zip(group.inverse_roots, stored_roots, strict=True):
            assert_array_equal(net.to_numpy(root), stored_root)


@pytest.mark.parametrize("name", ["function", "residuals"])
@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_function_resumes_from_stored_point(name, version, tmp_path):
    def compute_residuals(x):
        return np.r_[100 * (x[1:] - x[:-1] ** 2), 1 - x]

    x0 = [-1.2, 1.0, -1.2, 1.0, 0.5]
    if name == "function":
        problem = FunctionProblem(rosen, x0, grad=rosen_der, hvp=rosen_hess_prod)
    else:
        problem = FunctionProblem(x0=x0, residuals=compute_residuals)
    path = copy_file(name, version, tmp_path)
    stored, solver = read_state(path), TRSolver(problem)
    result = solver.run(max_iter=3, checkpoint=path, callback=pytest.fail)
    assert_array_equal(result.x, stored["x"])
    assert result.loss == stored["loss"] == pytest.approx(problem.loss(result.x), rel=1e-12)
    result = solver.run()
    assert (result.status, result.history[3].radius) == (Status.CONVERGED, stored["radius"])
    assert_allclose(result.x, 1, atol=1e-8)


@pytest.mark.parametrize("version", [2, 3, 4, 5])  # version 1 predates `TROptimizer`
def test_optimizer_resumes_from_stored_values(version):
    torch = pytest.importorskip("torch")
    from trsolver.adapters.torch import TROptimizer

    nn = torch.nn
    inputs, labels = map(torch.tensor, reference.create_classification_data())
    weights, state_dict = torch.load(DIRECTORY / f"v{version}-optimizer.pt")
    stored = read_optimizer_state(state_dict)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    optimizer = TROptimizer(model.parameters())
    optimizer.load_state_dict(state_dict)  # before the model's, so x can only come from the file

    loaded = read_optimizer_state(optimizer.state_dict())
    assert_array_equal(loaded["x"], reference.flatten_arrays(weights.values()))
    assert (loaded["loss"], loaded["radius"]) == (stored["loss"], stored["radius"])
    stored_pairs = stored["lbfgs" if version >= 4 else "secants"]["pairs"]
    for actual, expected in zip(loaded["lbfgs"]["pairs"], stored_pairs, strict=True):
        assert_array_equal(np.hstack([*actual.values()]), np.hstack([*expected.values()]))

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    model.load_state_dict(weights)
    assert optimizer.step(closure).item() == pytest.approx(stored["loss"], rel=1e-12)
    first_record = optimizer.result.history[0]
    assert (first_record.iteration, first_record.radius) == (6, stored["radius"])
    assert optimizer.result.loss < stored["loss"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_migration_keeps_stored_values(framework, version, tmp_path):
    path = copy_file(framework, version, tmp_path)
    old = read_tree(path)
    net, solver = create_solver(framework)
    open_checkpoint(solver._context, path)
    state, old_state = solver.state, old["region"]["state"]
    assert_array_equal(net.get_weights(), old_state["drift"]["average"])
    assert_array_equal(net.to_numpy(state.x), old_state["drift"]["average"])
    assert_array_equal(net.get_statistics(), old["model_progress"][0][:2])

    matrix, vector = state.training.optimizer.groups
    (left, right), (_, diagonal) = old_state["factors"]["covariances"]
    # A root's inverse square is its normalized covariance plus a multiple of the identity.
    roots = [*matrix.inverse_roots, vector.inverse_roots[1]]
    for root, covariance in zip(roots, (left, right, np.diag(diagonal)), strict=True):
        inverse = np.linalg.matrix_power(block_diag(*net.to_numpy(root)[0]), -2)
        damping = inverse - covariance / np.mean(np.diag(covariance))
        assert_allclose(damping, damping[0, 0] * np.eye(len(damping)), atol=1e-9)
    momentum = reference.flatten_arrays(
        [net.to_numpy(matrix.momentum), net.to_numpy(vector.momentum)]
    )
    ratios = momentum / old_state["drift"]["momentum"]
    assert_allclose(ratios, abs(ratios[0]))

    # The reader's position gives the old run's sixth batch: rows 640 to 768 of its first pass.
    _, position = old["region"]["sampling"]["place"]
    (_, start), (_, batch_index, remaining) = position["starts"][0], position["waiting"][0]
    numpy_state = (start[0] if framework == "torch" else start)[0]
    generator = np.random.RandomState()
    generator.set_state(tuple(numpy_state))
    rows = generator.permutation(len(DATA[0]))[300 * batch_index + remaining[:128]]
    (chunk,) = solver._context.sampling.draw_gradient_sample().chunks
    assert_array_equal(chunk.load()[0], DATA[0][rows])


def test_version_3_kronecker_preconditioner_resumes(tmp_path):
    path = copy_file("torch-kronecker", 3, tmp_path)
    old = read_state(path)
    net, solver = create_solver("torch", method="steihaug", preconditioner=Kronecker(2))
    open_checkpoint(solver._context, path)
    assert_array_equal(net.get_weights(), old["x"])
    blocks = net.to_numpy(solver.state.strategy.kronecker.factors[0].covariances[0])[0]
    assert_array_equal(np.diagonal(blocks, 0, 1, 2).ravel(), old["factors"]["covariances"][0][0])
    result = solver.run(max_iter=9, checkpoint=path)
    assert result.iterations == 9
    assert result.history[-1].loss < result.history[0].loss


def test_written_keys_are_those_of_version_5(framework, tmp_path):
    expected = list_keys(read_tree(copy_file(framework, 5, tmp_path)))
    path = tmp_path / "new.npz"
    _, solver = create_solver(framework)
    solver.run(max_iter=9, checkpoint=path, callback=lambda record: record.iteration == 5)
    assert list_keys(read_tree(path)) == expected

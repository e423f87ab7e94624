"""A checkpoint resumes its own problem exactly, and raises `CheckpointError` otherwise."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.contract.test_checkpoint import ShuffledLoader, create_interrupt_callback
from trsolver import CheckpointError, FunctionProblem, TRSolver

torch = pytest.importorskip("torch")
from trsolver.adapters import TorchProblem  # noqa: E402

INPUTS = np.random.default_rng(3).normal(size=(400, 3))
TARGETS = np.sin(INPUTS[:, :1]) + 2 * INPUTS[:, 1:2]


def create_solver(data=(INPUTS, TARGETS), activation=torch.nn.Tanh, seed=0, **options):
    layers = torch.nn.Linear(3, 6), activation(), torch.nn.Linear(6, 1)
    model = torch.nn.Sequential(*layers).double()
    model[0].bias.requires_grad_(False)  # differs in each model, until a checkpoint restores it
    return model, TRSolver(TorchProblem(model, data, **options), seed=seed, batch_size=32)


@pytest.fixture(autouse=True)
def set_seeds():
    torch.manual_seed(1)
    np.random.seed(1)


class AugmentedLoader:
    """Draws rows and noise from a generator that no checkpoint restores."""

    def __init__(self, seed, targets=TARGETS):
        self.rng, self.targets = np.random.default_rng(seed), targets

    def __iter__(self):
        for rows in self.rng.permutation(400).reshape(10, 40):
            yield INPUTS[rows] + 0.05 * self.rng.normal(size=(40, 3)), self.targets[rows]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (INPUTS, TARGETS + (np.arange(400) == 201)[:, None])}, "targets"),
        ({"data": (INPUTS[::-1] + 0.1, TARGETS[::-1] + 0.2)}, "other inputs"),
        ({"activation": torch.nn.Softsign}, "loss on fixed rows"),
        ({"loss": torch.nn.functional.l1_loss}, "loss on fixed rows"),
        ({"weight_decay": 1e-4}, "weight_decay"),
        ({"weight_decay": lambda name, _: 0.1 * ("weight" in name)}, "weight_decay"),
        ({"seed": 7}, "seed"),
    ],
)
def test_other_problem_raises_and_model_is_unchanged(change, message, tmp_path):
    options = {"loss": torch.nn.functional.mse_loss}
    create_solver(**options)[1].run(max_iter=4, checkpoint=tmp_path / "run")
    model, solver = create_solver(**options | change)
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    with pytest.raises(CheckpointError, match=message):
        solver.run(max_iter=4, checkpoint=tmp_path / "run")
    assert torch.equal(torch.nn.utils.parameters_to_vector(model.parameters()), expected)


def test_shuffled_loader_is_compared_on_the_same_rows(tmp_path):
    def train_model(**options):
        solver = create_solver(ShuffledLoader((INPUTS, TARGETS), 50), **options)[1]
        return solver.run(max_iter=2, checkpoint=tmp_path / "run")

    assert train_model().loss == train_model().loss
    with pytest.raises(CheckpointError, match="loss on fixed rows"):
        train_model(activation=torch.nn.Softsign)


def test_other_loader_length_raises(tmp_path):
    batches = [(INPUTS[i : i + 40], TARGETS[i : i + 40]) for i in range(0, 400, 40)]
    create_solver(batches)[1].run(max_iter=2, checkpoint=tmp_path / "run")
    with pytest.raises(CheckpointError, match="loader_lengths"):
        create_solver(batches[:-1])[1].run(checkpoint=tmp_path / "run")


def test_augmented_data_resumes_unless_its_targets_differ(tmp_path):
    path = tmp_path / "run"
    for seed in range(1, 4):
        result = create_solver(AugmentedLoader(seed))[1].run(max_iter=30 * seed, checkpoint=path)
        assert result.iterations == 30 * seed
    with pytest.raises(CheckpointError, match="loss on fixed rows"):
        create_solver(AugmentedLoader(0, -TARGETS))[1].run(checkpoint=path)


def test_loss_that_a_callback_anneals_resumes(tmp_path):
    def train_model(max_iter):
        factors = [1.0]
        solver = create_solver(loss=lambda z, y: factors[-1] * ((z - y) ** 2).mean())[1]
        return solver.run(
            max_iter=max_iter, checkpoint=tmp_path / "run", callback=lambda _: factors.append(0.5)
        )

    assert train_model(3).history == train_model(6).history[:3]


def test_script_that_changes_its_loss_between_runs_resumes_exactly(tmp_path):
    def run_script(**options):
        torch.manual_seed(2)
        factors = [1.0]
        solver = create_solver(loss=lambda z, y: ((z - factors[-1] * y) ** 2).mean())[1]
        solver.run(max_iter=3, **options)
        factors.append(2.0)
        return solver.run(max_iter=6, **options)

    with pytest.raises(KeyboardInterrupt):
        run_script(checkpoint=tmp_path / "run", callback=create_interrupt_callback(5))
    assert_array_equal(run_script(checkpoint=tmp_path / "run").x, run_script().x)


def test_exception_in_validation_resumes_exactly(tmp_path):
    def train_model(failing_call=None, **options):
        calls = []

        def compute_metric(outputs, targets):
            calls.append(None)
            if len(calls) == failing_call:
                raise OSError("The metric failed.")
            return 0.0

        torch.manual_seed(2)
        solver = create_solver(validation=(INPUTS[:96], TARGETS[:96]))[1]
        return solver.run(max_iter=30, metrics=compute_metric, **options)

    expected = train_model()
    with pytest.raises(OSError, match="The metric failed"):
        train_model(4, checkpoint=tmp_path / "run")
    resumed = train_model(checkpoint=tmp_path / "run")
    for name in ("loss", "validation_loss"):
        actual, reference = ([getattr(r, name) for r in x.history] for x in (resumed, expected))
        assert actual == reference
    assert_array_equal(resumed.x, expected.x)


def solve_quartic(**options):
    problem = FunctionProblem(lambda x: (x**4).sum(), [1.0, 2.0], grad=lambda x: 4 * x**3)
    return TRSolver(problem).run(max_iter=3, **options)


def test_corrupt_headers_raise_or_resume_exactly(tmp_path):
    path = tmp_path / "run"
    expected, content = solve_quartic(checkpoint=path), path.read_bytes()
    directory_start = content.index(b"PK\x01\x02")
    for index in [*range(100), *range(directory_start, directory_start + 60), *range(-22, 0)]:
        for mask in (0x01, 0x0C, 0xFF):
            corrupt = bytearray(content)
            corrupt[index] ^= mask
            path.write_bytes(corrupt)
            try:
                assert_array_equal(solve_quartic(checkpoint=path).x, expected.x)
            except CheckpointError:
                assert path.read_bytes() == corrupt


def test_concurrent_runs_share_one_path(tmp_path):
    expected = solve_quartic()
    with ThreadPoolExecutor(4) as pool:
        paths = [tmp_path / f"run{index // 4}" for index in range(20)]
        for result in pool.map(lambda path: solve_quartic(checkpoint=path), paths):
            assert_array_equal(result.x, expected.x)
    assert set(tmp_path.iterdir()) == set(paths)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_state_of_extension_dtype_is_restored(dtype, tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    from trsolver.adapters import JaxProblem

    def create_problem(value):
        def compute_objective(weights, _, state):
            return ((weights - state.astype(weights.dtype)) ** 4).sum(), state

        return JaxProblem(
            jnp.zeros(2), objective=compute_objective, state=jnp.full(2, value, dtype)
        )

    with pytest.raises(KeyboardInterrupt):
        TRSolver(create_problem(1.5)).run(
            checkpoint=tmp_path / "run", callback=create_interrupt_callback(1)
        )
    problem = create_problem(0)
    TRSolver(problem).run(max_iter=1, checkpoint=tmp_path / "run")
    assert (problem.state.dtype, problem.state.tolist()) == (dtype, [1.5, 1.5])

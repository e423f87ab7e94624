"""The update reads no value on the host, so it can be compiled and captured."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.stochastic.steps import SHAPES, create_arrays, create_layout, run_steps, take_step
from trsolver import StochasticConfig, TRSolver
from trsolver.stochastic.schedule import is_root_update_due
from trsolver.stochastic.state import init_state
from trsolver.stochastic.update import compute_update, update_inverse_roots

CONFIG = StochasticConfig(max_block_size=4, warmup_steps=3)
LAYOUT = create_layout(SHAPES)
PARAMETERS, *GRADIENTS = create_arrays(SHAPES, 11)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["pure", "in place"])
def torch_namespace(request, torch):
    import array_api_compat.torch

    from trsolver.adapters.torch.in_place import InPlaceNamespace

    return array_api_compat.torch if request.param == "pure" else InPlaceNamespace()


def record_operations(function):
    from torch.utils._python_dispatch import TorchDispatchMode

    operations = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(str(operation))
            return operation(*args, **(kwargs or {}))

    with Recorder():
        function()
    return operations


def test_update_runs_on_meta_device(torch, torch_namespace):
    arrays = [torch.empty(shape, device="meta") for shape in SHAPES]
    state = init_state(torch_namespace, CONFIG, LAYOUT, arrays)
    updates, _ = take_step(torch_namespace, CONFIG, LAYOUT, state, arrays, 0)
    assert [(u.device.type, tuple(u.shape)) for u in updates] == [("meta", s) for s in SHAPES]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Dynamo detected a call to a")
def test_update_compiles_to_one_graph(torch, torch_namespace):
    step = partial(take_step, torch_namespace, CONFIG, LAYOUT, step_index=0)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    state = init_state(torch_namespace, CONFIG, LAYOUT, list(map(torch.tensor, PARAMETERS)))
    expected = run_steps(np, CONFIG, LAYOUT, PARAMETERS, GRADIENTS[:1])[0]
    updates, _ = compiled(state, list(map(torch.tensor, GRADIENTS[0])))
    assert_allclose(torch.cat([update.ravel() for update in updates]), expected, rtol=1e-8)


def test_update_runs_inside_scan():
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    bound = jax.numpy, CONFIG, LAYOUT

    def step(state, inputs):
        index, gradients = inputs
        fit_roots = partial(update_inverse_roots, *bound, gradients=gradients)
        state = jax.lax.cond(is_root_update_due(CONFIG, index), fit_roots, lambda same: same, state)
        updates, state = compute_update(*bound, state, gradients, 1.0)
        return state, jax.numpy.concat([update.ravel() for update in updates])

    stacked = [np.stack(arrays) for arrays in zip(*GRADIENTS, strict=True)]
    state = jax.jit(partial(init_state, *bound))(PARAMETERS)
    _, actual = jax.lax.scan(step, state, (np.arange(len(GRADIENTS)), stacked))
    assert_allclose(actual, run_steps(np, CONFIG, LAYOUT, PARAMETERS, GRADIENTS), rtol=1e-7)


def test_operation_count_is_independent_of_layer_count(torch):
    from trsolver.adapters.torch.in_place import InPlaceNamespace

    def count_operations(layer_count, max_group_size):
        shapes, xp = [(8, 4), (8,), (4, 8), (4,)] * layer_count, InPlaceNamespace()
        arrays, layout = [torch.ones(s) for s in shapes], create_layout(shapes, max_group_size)
        state = init_state(xp, CONFIG, layout, arrays)
        return len(record_operations(lambda: take_step(xp, CONFIG, layout, state, arrays, 0)))

    assert count_operations(24, np.inf) == count_operations(6, np.inf)
    assert count_operations(24, 1) > 3 * count_operations(6, 1)


def test_run_reads_from_device_at_most_once_in_five_steps(torch):
    from torch.overrides import TorchFunctionMode

    from trsolver.adapters import TorchProblem

    reads = []
    conversions = {"item", "tolist", "numpy", "cpu", "equal", "__array__"}
    conversions |= {"__bool__", "__float__", "__int__", "__index__"}

    class ReadCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            # Converting the result of `cpu()` reads the host's copy, and not the device again.
            if not (function.__name__ == "__array__" and reads[-1:] == ["cpu"]):
                reads.extend({function.__name__} & conversions)
            return function(*args, **(kwargs or {}))

    nn, inputs = torch.nn, torch.randn(5000, 16)
    layers = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4)
    problem = TorchProblem(nn.Sequential(*layers), (inputs, inputs[:, :4].argmax(1)))
    with ReadCounter():
        result = TRSolver(problem).run(max_iter=400)
    assert "stochastic" in result.method
    assert 400 / 8 <= len(reads) <= 400 / 5

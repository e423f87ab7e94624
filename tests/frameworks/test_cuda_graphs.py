"""Captured steps must equal eager ones, and a model that cannot be captured must run eagerly."""

import logging
import random

import pytest

from trsolver import TRSolver

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.frameworks import graph_emulation  # noqa: E402
from trsolver.adapters import TorchProblem  # noqa: E402
from trsolver.adapters.torch import cuda_graphs  # noqa: E402
from trsolver.adapters.torch.engine import TorchEngine  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")


@pytest.fixture(autouse=True)
def _emulate_graphs_without_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(TorchEngine, "_supports_graphs", lambda _: True)
        monkeypatch.setattr(TorchEngine, "get_accelerator_bytes", lambda _: 2**30)
        monkeypatch.setattr(cuda_graphs, "_capture_graph", graph_emulation.capture_graph)
        monkeypatch.setattr(
            cuda_graphs, "_forbid_synchronization", graph_emulation.forbid_synchronization
        )
        monkeypatch.setattr(cuda_graphs, "_measure_memory_fraction", lambda _: 0.0)


class Network(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh())
        self.body.append(nn.Dropout(0.1 if DEVICE == "cuda" else 0.0))
        self.head, self.transform, self.call_count = nn.Linear(32, 4), transform, 0
        self.unused = nn.Parameter(torch.ones(3, 3))

    def forward(self, inputs):
        self.call_count += 1
        return self.head(self.transform(self, self.body(inputs)))


def train(transform=lambda _, hidden: hidden, **options):
    torch.manual_seed(0)
    model, inputs = Network(transform).double().to(DEVICE), torch.randn(4000, 8)
    problem = TorchProblem(model, (inputs, inputs[:, :4].argmax(1)), cuda_graphs=True)
    return model, TRSolver(problem, batch_size=100).run(max_iter=100, **options)


def test_captured_run_equals_eager_run(monkeypatch):
    captured, result = train()
    monkeypatch.setattr(cuda_graphs, "_WARMUP_CALLS", 10**9)
    eager, _ = train()
    assert captured.call_count < eager.call_count - 80
    assert result.loss < 0.5
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=1e-6, atol=1e-6)


def synchronize_device(_, hidden):
    """It waits for the device in a way that only the capture itself refuses."""
    torch.cuda.synchronize()
    return hidden


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda _, hidden: hidden if hidden.sum() > -1e9 else -hidden, "waits for the device"),
        (lambda _, hidden: hidden * (1 + 1e-9 * random.random()), "random numbers on the host"),
        (lambda _, hidden: hidden * (1 + 1e-9 * torch.rand(())), "random numbers on the host"),
        (lambda model, hidden: hidden * (1 + 0.02 * model.call_count * model.training), "differs"),
        pytest.param(synchronize_device, "CUDA graph", marks=[pytest.mark.gpu, requires_gpu]),
    ],
)
def test_model_that_cannot_be_captured_runs_eagerly(transform, reason, caplog):
    with caplog.at_level(logging.INFO, "trsolver"):
        model, result = train(transform)
    assert reason in caplog.text
    assert model.call_count > 100
    assert result.loss < 0.5


def test_callback_changes_take_effect():
    factor = [1.0]

    def silence_hidden_layer(record):
        factor[0] = float(record.iteration < 50)

    _, result = train(lambda _, hidden: factor[0] * hidden, callback=silence_hidden_layer)
    assert result.history[49].loss < 0.7
    assert result.history[50].loss > 1.3


def test_callback_may_rebind_parameters():
    models = []

    def rebind_parameters(record):
        for parameter in models[0].parameters() if record.iteration == 20 else ():
            parameter.data = parameter.data.clone()

    _, found = train(
        lambda model, hidden: models.append(model) or hidden, callback=rebind_parameters
    )
    torch.testing.assert_close(found.x, train()[1].x, rtol=1e-6, atol=1e-6)


def test_outer_autocast_trains():
    torch.manual_seed(0)
    model, inputs = Network(lambda _, hidden: hidden).to(DEVICE), torch.randn(4000, 8)
    problem = TorchProblem(model, (inputs, inputs[:, :4].argmax(1)), cuda_graphs=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = TRSolver(problem, batch_size=100).run(max_iter=100)
    assert result.loss < 0.5
    assert model.call_count < 40

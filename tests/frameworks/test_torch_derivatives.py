"""Operations whose second derivative is missing or wrong."""

from functools import partial

import pytest
from numpy.testing import assert_allclose

from tests.contract.reference import create_classification_data
from tests.frameworks.assertions import FEATURES, IMAGES, LABELS, TOKENS, assert_trains
from trsolver import TRSolver, adapters, check_derivatives

torch = pytest.importorskip("torch")
nn, TorchProblem = torch.nn, adapters.TorchProblem


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def call_with_reentrant_checkpointing(function, x):
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, x, use_reentrant=True)


class SquareWithDetachedBackward(Square):
    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0].detach() * grad


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (Square.apply, "Square is marked once_differentiable"),
        (SquareWithDetachedBackward.apply, "off the gradient's differences"),
        (partial(call_with_reentrant_checkpointing, torch.square), "use_reentrant=True"),
    ],
)
def test_missing_or_wrong_hvp_falls_back_to_finite_differences(function, reason):
    def run_solver(function):
        x = torch.tensor([0.5, 2.0, -1.0], dtype=torch.float64, requires_grad=True)
        problem = TorchProblem([x], objective=lambda w, _: (function(w[0]) - 2 * w[0]).sum())
        return TRSolver(problem).run()

    result = run_solver(function)
    assert (result.success, "differences of gradients" in result.method) == (True, True)
    assert reason in result.message
    assert_allclose(result.x, 1, atol=1e-10)
    assert "differences" not in run_solver(torch.square).method


def test_embedding_bag_trains_with_finite_differences():
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(7, 6), nn.ReLU(), nn.Linear(6, 3))
    assert_trains(TorchProblem(model, (TOKENS, LABELS)))


class DoubleWithNumpyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return torch.tensor(2 * grad.detach().numpy())


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.function = nn.Linear(4, 8), nn.Linear(8, 3), function

    def forward(self, x):
        return self.last(self.function(self.first(x).relu()))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"method": "steihaug", "curvature": "gauss-newton"}, "asymmetric"),
        ({"method": "steihaug", "curvature_samples": 0.5}, "off the gradient's differences"),
    ],
)
def test_gauss_newton_and_subsampled_products_are_checked(settings, reason):
    def run_solver(function):
        return TRSolver(
            TorchProblem(Net(function).double(), create_classification_data(200)), **settings
        ).run(max_iter=40)

    assert reason in run_solver(DoubleWithNumpyBackward.apply).message
    assert "differences" not in run_solver(lambda x: 2 * x).method


@pytest.mark.parametrize("seed", range(4))
def test_float32_relu_network_passes_derivative_check(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    problem = TorchProblem(model.append(nn.Linear(72, 3)), (IMAGES.transpose(0, 3, 1, 2), LABELS))
    assert "wrong" not in [part.verdict for part in check_derivatives(problem, seed=seed)]
    assert "differences" not in TRSolver(problem).run().method


def test_finite_differences_train_float32_relu_network():
    result = TRSolver(TorchProblem(Net(Square.apply), (FEATURES, LABELS))).run(max_iter=60)
    assert "differences" in result.method
    assert result.loss < 1e-3


@pytest.mark.filterwarnings("ignore")
def test_model_with_compiled_layer_trains():
    model = Net(torch.tanh)
    model.last.compile(backend="aot_eager")
    assert_trains(TorchProblem(model, (FEATURES, LABELS)))


def test_gradient_of_tied_hooked_and_unused_weights():
    torch.manual_seed(0)
    tied, hooked, unused = (torch.randn(200, 200, requires_grad=True) for _ in range(3))
    hooked.register_hook(lambda grad: 2 * grad)

    def objective(*_):
        return (tied @ tied.T).sin().mean() + (hooked.T[:5] * tied[:5]).sum()

    problem = adapters.TorchProblem([tied, hooked, unused], objective=objective)
    actual = problem.grad(problem.x0)
    expected = [*torch.autograd.grad(objective(), [tied, hooked]), torch.zeros_like(unused)]
    assert torch.equal(actual, torch.cat([part.flatten() for part in expected]))

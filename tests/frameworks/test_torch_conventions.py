"""PyTorch features that change how a model is built, evaluated or differentiated."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from trsolver import Status, TRSolver, adapters
from trsolver.errors import NoSecondDerivativeError

torch = pytest.importorskip("torch")
from trsolver.adapters.torch import TROptimizer  # noqa: E402

nn, TorchProblem, mse_loss = torch.nn, adapters.TorchProblem, torch.nn.functional.mse_loss
INPUTS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
TARGETS = 2 * INPUTS[:, :2] - 1


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def assert_fits(problem, max_loss=1e-6):
    assert TRSolver(problem).run(max_iter=40).loss < max_loss


@pytest.mark.parametrize(
    "options", [{}, {"residuals": lambda model, batch: model(batch[0]) - batch[1]}], ids=len
)
def test_lazy_layers_are_built_from_the_data(options):
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    problem = TorchProblem(model, (INPUTS, TARGETS), **options)
    assert model.training
    assert model[0].num_batches_tracked == 0
    assert_fits(problem)


def test_expanded_buffer_is_supported():
    model = nn.Linear(4, 2)
    model.register_buffer("positions", torch.arange(3).expand(5, 3))
    assert_fits(TorchProblem(model, (INPUTS, TARGETS)))


def test_tuple_outputs_are_passed_to_the_loss():
    def compute_loss(outputs, targets):
        return mse_loss(outputs[0], targets)

    problem = TorchProblem(nn.LSTMCell(4, 2), (INPUTS, TARGETS.tanh() / 4), loss=compute_loss)
    assert_fits(problem, max_loss=problem.loss(problem.x0) / 10)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_annotations_are_not_evaluated():
    class Model(nn.Linear):
        def forward(self, left: UndefinedType, right):  # noqa: F821
            return super().forward(left + right)

    assert_fits(TorchProblem(Model(4, 2), ((INPUTS, INPUTS), TARGETS)))


def test_bfloat16_outputs_train_with_the_inferred_loss():
    class Model(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    assert_fits(TorchProblem(Model(4, 2), (INPUTS, TARGETS)), max_loss=1e-3)
    assert_fits(TorchProblem(Model(4, 2), (INPUTS, TARGETS.argmax(1))), max_loss=0.1)


@pytest.mark.parametrize(("scale", "returns_float"), [(2.0**16, True), (1000.0, False)])
def test_closure_with_grad_scaler_and_scheduler(scale, returns_float):
    model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = TROptimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def closure():
        optimizer.zero_grad()
        loss = mse_loss(model(INPUTS), TARGETS)
        scaler.scale(loss).backward()
        return loss.item() if returns_float else loss

    for _ in range(2):
        optimizer.step(closure)
        scheduler.step()
    assert mse_loss(model(INPUTS), TARGETS) < 1e-9


def test_keras_model_on_the_torch_backend_is_refused():
    keras_layer = type("Layer", (nn.Linear,), {"__module__": "keras.src.layers.layer"})
    with pytest.raises(TypeError, match="KERAS_BACKEND=tensorflow"):
        TorchProblem(keras_layer(4, 2), (INPUTS, TARGETS))


class PaddedEncoder(nn.TransformerEncoder):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def forward(self, x):
        return super().forward(x, src_key_padding_mask=(torch.arange(5) > 2).expand(len(x), 5))


class GradModeDependentModel(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) + torch.is_grad_enabled()


@pytest.mark.parametrize("model_type", [PaddedEncoder, GradModeDependentModel])
def test_loss_equals_the_loss_of_the_gradient(model_type):
    problem = TorchProblem(model_type().eval(), INPUTS.reshape(8, 5, 4))
    assert problem.loss(problem.x0) == pytest.approx(problem.linearize(problem.x0).loss, rel=1e-5)


def test_decorated_once_differentiable_function_is_detected():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        @torch.autograd.function.once_differentiable
        def backward(ctx, cotangent):
            return 2 * ctx.saved_tensors[0] * cotangent

    problem = TorchProblem(
        nn.Linear(4, 2), INPUTS, objective=lambda model, x: Square.apply(model(x)).mean()
    )
    with pytest.raises(NoSecondDerivativeError, match="Square"):
        problem.hvp(problem.x0, problem.x0)


def test_concurrent_solvers_match_sequential_solvers():
    class Model(nn.Linear):
        def forward(self, x):
            time.sleep(1e-4)  # switches threads between seeding and dropout
            return super().forward(nn.functional.dropout(x, 0.3, self.training))

    def train_model(model):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(INPUTS, TARGETS), 8)
        return TRSolver(TorchProblem(model, loader), batch_size=8).run(max_iter=20).x

    torch.manual_seed(1)
    expected = train_model(Model(4, 2))
    models = [torch.manual_seed(1) and Model(4, 2) for _ in range(2)]
    with ThreadPoolExecutor(2) as executor:
        assert all(torch.equal(x, expected) for x in executor.map(train_model, models))


def test_max_time_interrupts_a_jacobian():
    backward_times = []

    def delay_backward(_):
        backward_times.append(time.perf_counter())
        time.sleep(0.01)

    def compute_residuals(model, x):
        outputs = model(x)
        if outputs.requires_grad:
            outputs.register_hook(delay_backward)
        return outputs - 1

    problem = TorchProblem(nn.Linear(4, 300).double(), INPUTS[:4], residuals=compute_residuals)
    assert TRSolver(problem).run(max_time=0.5).status is Status.MAX_TIME
    assert len(backward_times) < 100  # one Jacobian needs at least 300

"""An optimizer closure, which calls `backward()` itself, as a `Problem`."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trsolver.adapters.torch import derivatives
from trsolver.adapters.torch.backend import TorchBackend
from trsolver.adapters.torch.binding import GLOBAL_STATE_LOCK, ModuleBinding
from trsolver.adapters.torch.parameters import flatten_tensors
from trsolver.adapters.torch.process_group import reject_distributed_modules
from trsolver.backend import Operator
from trsolver.errors import NoSecondDerivativeError
from trsolver.training.model.second_derivatives import translate_second_derivative_errors

_NO_LOSS_MESSAGE = "The closure must return the loss, but it returned None."


@dataclass
class ClosurePoint:
    x: Tensor
    closure_result: Any
    loss: float
    grad: Tensor
    hvp: Operator


class ClosureProblem:
    """The function that a closure computes. Its random numbers are fixed within one step.

    :param tensors: the trainable tensors.
    """

    backend = TorchBackend()
    has_gauss_newton = False

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._binding = tensors, ModuleBinding([], tensors)
        self._closure: Any = None
        self._initial_point: ClosurePoint | None = None
        self._hvp_fallback_reason: str | None = None
        self._closure_grads: list[tuple[Tensor, int]] = []  # (grad, version) after the last call
        self._loss_scale, self._modifies_gradient = 1.0, False
        self.data_version = self._seed = 0

    @property
    def x0(self) -> Tensor:
        return flatten_tensors(self._tensors)

    def begin_step(self, closure: Callable[[], Any]) -> tuple[Any, float] | None:
        """Evaluate `closure`. Return its result and that as a float, or None if it returns None."""
        with GLOBAL_STATE_LOCK, reject_distributed_modules():
            self._seed = int(torch.randint(2**62, (), device="cpu"))
            self._reject_accumulation(closure)
            self._closure = closure
            self._initial_point = self._evaluate(self.x0, retains_graph=True)
        return (
            (self._initial_point.closure_result, self._initial_point.loss)
            if self._initial_point
            else None
        )

    def end_step(self, x: Tensor) -> None:
        """Copy `x` into the tensors, and release the closure and its graph."""
        self._closure = self._initial_point = None
        with torch.no_grad():  # increments the version counters, as other optimizers do
            for tensor, view in zip(self._tensors, self._binding.create_views(x), strict=True):
                tensor.copy_(view)

    def loss(self, x: Tensor) -> float:
        return _require_point(self._evaluate(x, retains_graph=False)).loss

    def grad(self, x: Tensor) -> Tensor:
        return _require_point(self._evaluate(x, retains_graph=False)).grad

    def hvp(self, x: Tensor, v: Tensor) -> Tensor:
        product: Tensor = self.linearize(x).hvp(v)
        return product

    def linearize(self, x: Tensor) -> ClosurePoint:
        initial_point, self._initial_point = self._initial_point, None
        if initial_point and torch.equal(initial_point.x, x):
            return initial_point
        return _require_point(self._evaluate(x, retains_graph=True))

    def _reject_accumulation(self, closure: Callable[[], Any]) -> None:
        """Raise if the closure adds to external gradients. It may clear them instead."""
        closure_grads = {(id(grad), version) for grad, version in self._closure_grads}
        grads = ((tensor, tensor.grad) for tensor in self._tensors)
        external = [
            t for t, g in grads if g is not None and (id(g), g._version) not in closure_grads
        ]
        if not external:
            return
        is_accumulated: dict[int, bool] = {}

        def record_accumulation(tensor: Tensor, _: Tensor) -> None:
            is_accumulated.setdefault(
                id(tensor), tensor.grad is not None and bool(tensor.grad.any())
            )

        with ExitStack() as hooks, self._binding.fork_rng(self._seed, True), torch.enable_grad():
            for tensor in external:
                hooks.enter_context(
                    derivatives.register_gradient_hook(tensor, partial(record_accumulation, tensor))
                )
            closure()
        if any(is_accumulated.values()):
            raise ValueError(
                "The closure adds to gradients that were computed outside it, and TROptimizer does "
                "not support gradient accumulation. Call zero_grad() and evaluate every batch "
                "inside the closure. In Lightning, set accumulate_grad_batches=1."
            )

    def _evaluate(self, x: Tensor, retains_graph: bool) -> ClosurePoint | None:
        binding, tensors, weights = self._binding, self._tensors, self._binding.create_views(x)
        backward = _DifferentiableBackward(tensors, retains_graph and not self._hvp_fallback_reason)
        for tensor in tensors:
            tensor.grad = None
        try:
            with (
                binding.swap_parameters(
                    weights, [], is_first_order=bool(self._hvp_fallback_reason)
                ),
                binding.fork_rng(self._seed, training=True),
                torch.enable_grad(),
                backward,
            ):
                closure_result = self._closure()
        except NoSecondDerivativeError as error:
            self._hvp_fallback_reason = str(error)
            return self._evaluate(x, retains_graph=False)
        finally:
            self._closure_grads = [(t.grad, t.grad._version) for t in tensors if t.grad is not None]
        if all(tensor.grad is None for tensor in tensors):
            if closure_result is None:
                return None
            raise ValueError("Every .grad is None. The closure must call backward() on the loss.")
        if closure_result is None:
            raise ValueError(_NO_LOSS_MESSAGE)
        grad = flatten_tensors(derivatives.get_stored_gradients(tensors))
        if backward.grads and not _are_equal(grad, flatten_tensors(backward.grads)):
            self._hvp_fallback_reason = "The closure changes the gradient after backward()."
            self._modifies_gradient = True
        loss = float(
            closure_result.detach() if isinstance(closure_result, Tensor) else closure_result
        )
        if loss and math.isfinite(loss) and not self._modifies_gradient:
            self._loss_scale = _find_loss_scale(backward.losses, closure_result, loss)
        scale = 1.0 if self._modifies_gradient else self._loss_scale

        def hvp(v: Tensor) -> Tensor:
            if self._hvp_fallback_reason or not backward.grads:
                raise NoSecondDerivativeError(
                    self._hvp_fallback_reason or "The closure does not call backward()."
                )
            with translate_second_derivative_errors(), binding.swap_parameters(weights, []):
                products = derivatives.compute_vjp(backward.grads, tensors, binding.create_views(v))
                return flatten_tensors(products).div_(scale)

        return ClosurePoint(x, closure_result, loss, grad.div_(scale), hvp)


class _DifferentiableBackward(TorchFunctionMode):
    """Intercepts `backward()` to build a differentiable gradient for Hessian products."""

    def __init__(self, tensors: Sequence[Tensor], is_enabled: bool) -> None:
        self._tensors, self._is_enabled = tensors, is_enabled
        self.grads: list[Tensor] = []
        self.losses: list[Tensor] = []  # the scalars that backward() was called on

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **kwargs)
        grad_outputs = kwargs.get("gradient", kwargs.get("grad_tensors"))
        losses, cotangents = ([v] if isinstance(v, Tensor) else v for v in (args[0], grad_outputs))
        if cotangents is None:
            self.losses.extend(losses)
        if not self._is_enabled:
            return func(*args, **kwargs)
        with translate_second_derivative_errors():
            grads = derivatives.compute_differentiable_gradient(losses, self._tensors, cotangents)
        for tensor, grad in zip(self._tensors, grads, strict=True):
            tensor.grad = (
                grad.detach().clone() if tensor.grad is None else tensor.grad + grad.detach()
            )
        self.grads = [*map(torch.add, self.grads, grads)] if self.grads else [*grads]
        return None


def _find_loss_scale(backward_losses: Sequence[Tensor], closure_result: Any, loss: float) -> float:
    """Return the factor by which a `GradScaler` multiplied `loss` before `backward()`, or 1."""
    if len(backward_losses) != 1 or (scaled := backward_losses[0]) is closure_result:
        return 1.0
    ratio, node = float(scaled.detach()) / loss, scaled.grad_fn
    if node is None or node.name() != "MulBackward0" or not 0 < ratio < math.inf:
        return 1.0
    operands = [operand for operand, _ in node.next_functions if operand is not None]
    is_multiple = operands == [getattr(closure_result, "grad_fn", None)]
    # A detached result has no graph to compare, but the scaler's default factors are powers of 2.
    return ratio if is_multiple or math.frexp(ratio)[0] == 0.5 else 1.0


def _require_point(point: ClosurePoint | None) -> ClosurePoint:
    if point is None:
        raise ValueError(_NO_LOSS_MESSAGE)
    return point


def _are_equal(left: Tensor, right: Tensor) -> bool:
    return not bool(((left - right).abs() > 0).any())  # NaN counts as equal; the solver reports it

"""A faster second derivative for convolutions.

PyTorch's implementation computes every term, including the one for the input data and those that
Gauss-Newton omits. It computes the weight term by a slow convolution over the batch axis.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

_GEOMETRY_ATTRIBUTES = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_MAX_MERGED_CHANNELS = (
    4  # Kernels pad a small channel count to the SIMD width, so doubling it adds no cost.
)

Grads = tuple[Tensor | None, ...]


@contextmanager
def override_convolution_derivatives(nodes: Iterable[Node], only_cotangent: bool) -> Iterator[None]:
    """Within the context, gradients from the convolutions in `nodes` use this derivative.

    :param only_cotangent: differentiate only with respect to the cotangent, as Gauss-Newton does.
    """
    hook = partial(_replace_derivative, only_cotangent)
    handles = [node.register_hook(hook) for node in nodes if node.name() == "ConvolutionBackward0"]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _replace_derivative(only_cotangent: bool, grads: Grads, _: Grads) -> Grads | None:
    node: Any = next((grad.grad_fn for grad in grads if grad is not None), None)
    if node is None:
        return None
    x, weight = node._saved_input, node._saved_weight
    if only_cotangent:
        x, weight = x.detach(), weight.detach()
    geometry = tuple(getattr(node, f"_saved_{name}") for name in _GEOMETRY_ATTRIBUTES)
    values = tuple(None if grad is None else grad.detach() for grad in grads)
    function: Any = _ConvolutionGradients
    replaced: Grads = function.apply(node._saved_grad_output, x, weight, geometry, values)
    return replaced


class _ConvolutionGradients(torch.autograd.Function):
    """Attaches a derivative to a convolution's precomputed (input, weight, bias) gradients."""

    @staticmethod
    def forward(
        ctx: Any, cotangent: Tensor, x: Tensor, weight: Tensor, geometry: Any, values: Grads
    ) -> Grads:
        ctx.save_for_backward(cotangent, x, weight)
        ctx.geometry = geometry
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Grads:
        cotangent, x, weight = ctx.saved_tensors
        dx, dweight, dbias = tangents
        cotangent_grad = x_grad = weight_grad = None

        # The convolution is bilinear, so each term is a convolution with one factor swapped.
        if ctx.needs_input_grad[0]:
            for factors in _get_convolution_operands(dx, weight, x, dweight, ctx.geometry):
                term = torch.ops.aten.convolution(*factors, dbias, *ctx.geometry)
                cotangent_grad = term if cotangent_grad is None else cotangent_grad.add_(term)
                dbias = None
            if dbias is not None:
                cotangent_grad = dbias.view(-1, *[1] * (x.ndim - 2)).expand_as(cotangent)

        needs_x_grad = ctx.needs_input_grad[1] and dweight is not None
        needs_weight_grad = ctx.needs_input_grad[2] and dx is not None
        if needs_x_grad or needs_weight_grad:
            x_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
                cotangent,
                dx if needs_weight_grad else x,
                dweight if needs_x_grad else weight,
                None,
                *ctx.geometry,
                [needs_x_grad, needs_weight_grad, False],
            )
        return (
            cotangent_grad,
            x_grad if needs_x_grad else None,
            weight_grad if needs_weight_grad else None,
            None,
            None,
        )


def _get_convolution_operands(
    dx: Tensor | None, weight: Tensor, x: Tensor, dweight: Tensor | None, geometry: Any
) -> list[tuple[Tensor, Tensor]]:
    """Return the operands whose convolutions sum to conv(dx, weight) + conv(x, dweight)."""
    *_, transposed, _, groups = geometry
    if (
        dx is not None
        and dweight is not None
        and groups == 1
        and x.shape[1] <= _MAX_MERGED_CHANNELS
    ):
        return [(torch.cat([dx, x], 1), torch.cat([weight, dweight], 0 if transposed else 1))]
    pairs = (dx, weight), (x, dweight)
    return [
        (inputs, kernel) for inputs, kernel in pairs if inputs is not None and kernel is not None
    ]

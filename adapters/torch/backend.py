"""The `Backend` for PyTorch tensors."""

from typing import Any

import array_api_compat.torch as compat
import torch
from torch import Tensor

from trsolver.backend import Backend


class _Namespace:
    # The core never mixes dtypes, so the cost of type promotion is avoidable.
    matmul = staticmethod(torch.matmul)
    unstack = staticmethod(Tensor.unbind)

    @staticmethod
    def concat(arrays: list[Tensor], /, *, axis: int | None = 0) -> Tensor:
        return compat.concat(arrays, axis=None) if axis is None else torch.cat(arrays, axis)

    @staticmethod
    def vecdot(a: Tensor, b: Tensor, /, *, axis: int = -1) -> Tensor:
        # The compatibility layer's vecdot is 15 times slower than torch.dot on one long vector.
        return torch.dot(a, b) if a.ndim == 1 == b.ndim else compat.vecdot(a, b, axis=axis)

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(compat, name))
        return getattr(compat, name)


class TorchBackend(Backend):
    def __init__(self) -> None:
        super().__init__(_Namespace())

    def synchronize(self, array: Tensor) -> None:
        if array.device.type != "cpu":
            torch.accelerator.synchronize(array.device)

    def to_storage(self, array: Tensor) -> Any:
        return super().to_storage(array.float() if array.dtype == torch.bfloat16 else array)

    def from_host(self, values: Any, like: Tensor) -> Tensor:
        return torch.tensor(values, dtype=like.dtype, device=like.device)

"""Mini-batch steps in JAX: compiled kernels that donate their state."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trsolver.adapters.jax.data import DataTransfer
from trsolver.adapters.jax.parameters import ModelArrays, join_arrays
from trsolver.adapters.shared.engine import Call, Engine
from trsolver.arrays.trees import get_leaves, tree_map
from trsolver.backend import Array
from trsolver.training.data.batches import Batch
from trsolver.training.model.workspace import FunctionalWorkspace, WorkspaceOptions

_take_rows = jax.jit(lambda dataset, index: jax.tree.map(lambda leaf: leaf[index], dataset))


class JaxWorkspace(FunctionalWorkspace):
    """The parameters during mini-batch training, in buffers that the model does not share.

    :param arrays: the engine's parameters and state.
    :param transfer: the engine's transfer of batches.
    """

    def __init__(
        self,
        engine: Engine,
        options: WorkspaceOptions,
        differentiate: Callable[[Call], Any],
        arrays: ModelArrays,
        transfer: DataTransfer,
    ) -> None:
        self._arrays, self._transfer = arrays, transfer
        super().__init__(engine, options, differentiate)

    def _compile_kernel(
        self, kernel: Callable[..., Any], config: Any, layout: Any, is_precise: bool
    ) -> Callable[..., Any]:
        return _get_compiled_kernel(kernel, config, layout, is_precise)

    def fetch_vectors(self, vectors: Sequence[Array]) -> list[list[float]]:
        return super().fetch_vectors(jax.device_get(vectors))

    def join(self, parameters: Sequence[Array]) -> Array:
        return join_arrays(parameters)

    def split(self, x: Array) -> list[Array]:
        return list(self._arrays.split_vector(x))

    def _keeps_data_on_device(self) -> bool:
        return not self._transfer.is_sharded

    def _gather_rows(self, dataset: Batch, index: Any) -> Batch:
        if isinstance(get_leaves(dataset)[0], jax.Array) and isinstance(index, np.ndarray):
            return _take_rows(dataset, index)
        if self._transfer.is_sharded:
            return super()._gather_rows(dataset, index)
        # A compiled function transfers NumPy arguments faster than `device_put` does.
        return tree_map(lambda leaf: self._transfer.convert_dtype(leaf[index]), dataset)


@lru_cache(64)
def _get_compiled_kernel(
    kernel: Callable[..., Any], config: Any, layout: Any, is_precise: bool
) -> Callable[..., Any]:
    def run_kernel(donated: Any, *inputs: Any) -> Any:
        with jax.default_matmul_precision("highest" if is_precise else None):
            return kernel(jnp, config, layout, donated, *inputs)

    return jax.jit(run_kernel, donate_argnums=0, keep_unused=True)

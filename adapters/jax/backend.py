"""The JAX backend, which compiles the core's kernels with `jax.jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trsolver.backend import Array, Backend


class JaxBackend(Backend):
    """The backend of JAX arrays."""

    def __init__(self) -> None:
        super().__init__(jnp)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def synchronize(self, array: Array) -> None:
        array.block_until_ready()

    def from_host(self, values: Any, like: Array) -> Array:
        return jax.device_put(np.asarray(values, dtype=like.dtype))

    def to_storage(self, array: Array) -> Any:
        """A PRNG key becomes a structured array whose field names the key's implementation."""
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            dtype = [(str(jax.random.key_impl(array)), "u4")]
            return np.asarray(jax.random.key_data(array)).view(dtype)
        return np.asarray(array)

    def from_storage(self, values: Any, like: Array) -> Array:
        if field_names := values.dtype.names:
            return jax.random.wrap_key_data(values[field_names[0]], impl=field_names[0])
        return jax.device_put(values)

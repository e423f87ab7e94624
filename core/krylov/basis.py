"""Storage for the basis of a growing Krylov subspace."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trsolver.backend import Array, Backend, Namespace

_BLOCK_SIZE = 8


class Basis:
    """Vectors qᵢ, stacked in blocks of a fixed shape.

    Blocks need few kernel calls, and no recompilation as the number of vectors grows.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._blocks: list[Array] = []
        self._unstacked: list[Array] = []

    def append(self, vector: Array) -> None:
        self._unstacked.append(vector)
        if len(self._unstacked) == _BLOCK_SIZE:
            self._blocks.append(self._backend.run(_stack_vectors, tuple(self._unstacked)))
            self._unstacked = []

    def orthogonalize(self, z: Array, duals: "Basis") -> Array:
        """Return z − Σ (qᵢᵀz) dᵢ.

        :param duals: vectors dⱼ with qᵢᵀdⱼ = δᵢⱼ. An orthonormal basis is its own dual.
        """
        for block, dual in zip(self._blocks, duals._blocks, strict=True):
            z = self._backend.run(_project_out_block, z, block, dual)
        for vector, dual in zip(self._unstacked, duals._unstacked, strict=True):
            z = self._backend.run(_project_out_vector, z, vector, dual)
        return z

    def combine_vectors(self, coefficients: NDArray[np.float64]) -> Array:
        """Return Σ cᵢqᵢ. `coefficients` is padded with zeros to the size of the basis."""
        backend, blocks, unstacked = self._backend, self._blocks, self._unstacked
        stacked_count = _BLOCK_SIZE * len(blocks)
        padded = np.zeros(stacked_count + len(unstacked))
        padded[: len(coefficients)] = coefficients
        total = backend.xp.zeros_like(unstacked[0] if unstacked else blocks[0][0, :])
        for block, row in zip(blocks, padded[:stacked_count].reshape(-1, _BLOCK_SIZE), strict=True):
            total = backend.run(_add_block, total, backend.from_host(row, total), block)
        for vector, coefficient in zip(unstacked, padded[stacked_count:], strict=True):
            total = backend.add_scaled(total, vector, coefficient)
        return total


def _stack_vectors(xp: Namespace, vectors: Sequence[Array]) -> Array:
    return xp.stack(vectors)


def _project_out_block(xp: Namespace, z: Array, block: Array, dual: Array) -> Array:
    return z - xp.matmul(xp.matmul(block, z), dual)


def _project_out_vector(xp: Namespace, z: Array, vector: Array, dual: Array) -> Array:
    return z - xp.vecdot(vector, z) * dual


def _add_block(xp: Namespace, total: Array, coefficients: Array, block: Array) -> Array:
    return total + xp.matmul(coefficients, block)

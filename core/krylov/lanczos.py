"""The Lanczos process with full reorthogonalization (thesis Alg. 10, whose A is B here)."""

import numpy as np
from numpy.typing import NDArray

from trsolver.backend import Array, Backend, Namespace, Operator
from trsolver.errors import require_finite_product
from trsolver.krylov.basis import Basis

_REORTHOGONALIZATION_THRESHOLD = 1e-3  # of β / ‖B‖


class Lanczos:
    """Builds the basis Q and the tridiagonal T = QᵀBQ, with one product per iteration.

    :param product: applies B.
    :param start: a nonzero vector; q₁ is a multiple of M⁻¹·`start`.
    :param precondition: applies M⁻¹. The basis is then orthonormal in M's inner product.
    """

    def __init__(
        self,
        backend: Backend,
        product: Operator,
        start: Array,
        precondition: Operator | None = None,
    ) -> None:
        self._backend, self._product, self._precondition = backend, product, precondition
        self.basis = Basis(backend)
        self._duals = Basis(backend) if precondition else self.basis  # the vectors Mqᵢ
        self.alphas: list[float] = []
        self.betas: list[float] = []
        self.is_exhausted = False  # whether the basis spans an invariant subspace
        self._z = start
        self._y = precondition(start) if precondition else start  # M⁻¹z
        self.start_norm: float = backend.compute_dots((self._z, self._y))[0] ** 0.5
        self._previous_dual = start
        self._matrix_norm_estimate = 0.0

    def run_iteration(self) -> None:
        """Line 9 of the previous iteration, then lines 4 to 8."""
        backend = self._backend
        previous_beta = self.betas[-1] if self.betas else 0.0
        inverse_norm = 1 / (previous_beta or self.start_norm)
        q = dual = backend.combine_vectors((inverse_norm, self._y))
        self.basis.append(q)
        if self._precondition:
            dual = backend.combine_vectors((inverse_norm, self._z))
            self._duals.append(dual)

        self._z, device_alpha = backend.run(
            _apply_recurrence, self._product(q), q, dual, self._previous_dual, previous_beta
        )
        self._previous_dual = dual
        alpha, beta = self._orthogonalize(device_alpha)
        row_norm = abs(alpha) + previous_beta
        self._matrix_norm_estimate = max(self._matrix_norm_estimate, row_norm)
        # Near a breakdown, cancellation leaves z far from orthogonal after one pass.
        if beta < _REORTHOGONALIZATION_THRESHOLD * self._matrix_norm_estimate:
            _, beta = self._orthogonalize(device_alpha)
        self.alphas.append(alpha)
        self.betas.append(beta)

        # At a breakdown z is only rounding error, so z / β would not be a Krylov vector.
        is_breakdown = beta <= 10 * backend.get_epsilon(q) * row_norm
        self.is_exhausted = is_breakdown or len(self.alphas) == q.shape[0]

    def _orthogonalize(self, device_alpha: Array) -> tuple[float, float]:
        """Lines 7 and 8. Return α and β, which are transferred from the device together."""
        backend = self._backend
        self._z = self.basis.orthogonalize(self._z, self._duals)
        self._y = self._precondition(self._z) if self._precondition else self._z
        scalars = backend.run(_stack_scalars, device_alpha, self._z, self._y)
        alpha, beta_squared = backend.to_host(scalars)
        require_finite_product(alpha, beta_squared)
        return alpha, max(beta_squared, 0.0) ** 0.5

    def run(self, iterations: int) -> "Lanczos":
        """Iterate until the basis has `iterations` vectors or `is_exhausted`. Return `self`."""
        while len(self.alphas) < iterations and not self.is_exhausted:
            self.run_iteration()
        return self

    def build_tridiagonal(self) -> NDArray[np.float64]:
        """Line 11: return T."""
        subdiagonal = np.diag(self.betas[:-1], -1)
        return np.asarray(np.diag(self.alphas) + subdiagonal + subdiagonal.T, dtype=np.float64)

    def compute_ritz_pairs(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Line 12: return T's eigenvalues in ascending order, and its eigenvectors as columns.

        `basis.combine_vectors` maps such a column to its Ritz vector.
        """
        values, vectors = np.linalg.eigh(self.build_tridiagonal())
        return np.asarray(values, dtype=np.float64), np.asarray(vectors, dtype=np.float64)


def _apply_recurrence(
    xp: Namespace, z: Array, q: Array, dual: Array, previous_dual: Array, previous_beta: float
) -> tuple[Array, Array]:
    """Lines 5 and 6. The thesis misprints α = qᵀz as zᵀz."""
    alpha = xp.vecdot(q, z)
    return z - alpha * dual - previous_beta * previous_dual, alpha


def _stack_scalars(xp: Namespace, alpha: Array, z: Array, y: Array) -> Array:
    return xp.stack([alpha, xp.vecdot(z, y)])

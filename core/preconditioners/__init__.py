"""Preconditioners: cheap approximations M of the curvature, applied as M⁻¹."""

from typing import Protocol, runtime_checkable

from trsolver.backend import Array, Backend, Operator


@runtime_checkable
class Preconditioner(Protocol):
    """The type of the `preconditioner` setting."""

    def inverse(self, backend: Backend, grad: Array, damping: float) -> Operator:
        """Return the map r ↦ M⁻¹r (thesis Alg. 5, line 9), for a positive definite M.

        :param grad: the gradient at the current point.
        :param damping: the λ that is added to the curvature's diagonal.
        """

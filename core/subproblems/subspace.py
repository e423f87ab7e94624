"""Minimization over the span of the gradient and the Newton step (thesis Alg. 8 and 9)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from trsolver.subproblems.dense import DenseSubproblem
from trsolver.subproblems.quadratic_model import Direction, QuadraticModel, Step


class ProjectedSubproblem:
    """Minimizes `model` exactly over the span of `directions` (Eq. 3.6), with no further product.

    The thesis's P is orthonormalized here, so that the constraint stays a Euclidean ball.
    """

    def __init__(self, model: QuadraticModel, directions: Sequence[Direction]) -> None:
        self._backend = model.backend
        basis = _orthonormalize(model, directions)
        self._vectors = [direction.vector for direction in basis]
        # The lower triangle uses the earlier directions' products, which have less rounding error.
        rows, columns = np.tril_indices(len(basis))
        entries = model.backend.compute_dots(
            *((model.grad, vector) for vector in self._vectors),
            *((basis[i].vector, basis[j].product) for i, j in zip(rows, columns, strict=True)),
        )
        matrix = np.zeros((len(basis), len(basis)))
        matrix[rows, columns] = entries[len(basis) :]
        self._dense = DenseSubproblem(matrix, np.array(entries[: len(basis)]))

    def solve(self, radius: float) -> Step:
        projected = self._dense.solve(radius)  # Alg. 8, line 3
        terms = zip(projected.vector, self._vectors, strict=True)
        return replace(projected, vector=self._backend.combine_vectors(*terms))  # line 4


class Subspace:
    """Alg. 8 for `model`. A direction of negative curvature that terminated CG joins the span."""

    def __init__(self, model: QuadraticModel) -> None:
        self._model = model

    @cached_property
    def _projected(self) -> ProjectedSubproblem:
        model = self._model
        directions = [*model.newton_directions, model.gradient_direction]  # lines 1 and 2
        return ProjectedSubproblem(model, [d for d in directions if d is not None])

    def solve(self, radius: float) -> Step:
        model, step = self._model, self._projected.solve(radius)
        # The Cauchy point can be better through rounding, or if the basis omits a gradient that
        # is almost linearly dependent on the other directions.
        if step.decrease >= model.compute_cauchy_decrease(radius):
            return step
        return model.compute_cauchy_step(radius)


class LowCostSubspace(Subspace):
    """Alg. 9: runs CG only if the Cauchy point is interior and misses the forcing tolerance."""

    def solve(self, radius: float) -> Step:
        if self._model.is_cauchy_step_sufficient(radius):  # lines 1 to 5
            return self._model.compute_cauchy_step(radius)
        return super().solve(radius)  # lines 7 to 9


def _orthonormalize(model: QuadraticModel, directions: Sequence[Direction]) -> list[Direction]:
    """Apply Gram-Schmidt, and omit directions that are numerically linearly dependent."""
    backend = model.backend
    basis: list[Direction] = []
    for direction in directions:
        initial_norm = norm = backend.norm(direction.vector)
        for _ in range(2 if basis else 0):
            previous_norm = norm
            coefficients = backend.compute_dots(*((q.vector, direction.vector) for q in basis))
            projections = ((-c, q) for c, q in zip(coefficients, basis, strict=True))
            direction = model.combine_directions((1, direction), *projections)
            norm = backend.norm(direction.vector)
            if norm > 0.5 * previous_norm:  # otherwise cancellation requires a second pass
                break
        threshold = math.sqrt(backend.get_epsilon(model.grad)) * initial_norm
        if norm > max(threshold, backend.get_smallest_normal(model.grad)):
            basis.append(model.combine_directions((1 / norm, direction)))
    return basis

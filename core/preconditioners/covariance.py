"""Running Kronecker factors of the gradients' covariance, and their exact inverse square roots.

Each factor is measured on gradients that the other has whitened, which makes the pair a
maximum-likelihood fit (KL-Shampoo: Lin et al., 2025). Shapes are as in `stochastic.factors`.
"""

import math
from typing import NamedTuple

from trsolver.backend import Array, Namespace
from trsolver.stochastic.config import StochasticConfig
from trsolver.stochastic.factors import (
    InverseRoots,
    create_identity,
    init_inverse_roots,
    multiply_right,
)
from trsolver.stochastic.groups import Group


class Factors(NamedTuple):
    """One group's factors. Each pair is for the rows and for the columns."""

    covariances: tuple[Array, Array]
    inverse_roots: InverseRoots


def init_factors(xp: Namespace, config: StochasticConfig, group: Group, like: Array) -> Factors:
    left, right = init_inverse_roots(xp, config, group, like)
    return Factors((xp.zeros_like(left), xp.zeros_like(right)), (left, right))


def accumulate_covariances(
    xp: Namespace, factors: Factors, gradient: Array, weight: Array
) -> Factors:
    """Move each covariance by the fraction `weight` to that of `gradient`."""

    def accumulate(covariance: Array, matrices: Array, other_root: Array) -> Array:
        if matrices.shape[1] == 1:
            return covariance
        rows = xp.reshape(multiply_right(xp, matrices, other_root), (*covariance.shape[:3], -1))
        if covariance.shape[-1] == 1:
            outer = xp.linalg.vector_norm(rows, axis=-1, keepdims=True) ** 2
        else:
            outer = rows @ xp.matrix_transpose(rows)
        return covariance + weight * (outer - covariance)

    (left, right), roots = factors
    left = accumulate(left, gradient, roots[1])
    right = accumulate(right, xp.matrix_transpose(gradient), roots[0])
    return Factors((left, right), roots)


def compute_inverse_roots(
    xp: Namespace, config: StochasticConfig, factors: Factors, gradient_count: Array
) -> Factors:
    """Compute (C / mean eigenvalue + damping · I)^-½ for each covariance C.

    :param gradient_count: how many gradients the covariances have seen, as an array of rank 0.
    """
    sides = [covariance.shape[1] * covariance.shape[2] for covariance in factors.covariances]

    def compute(covariance: Array, old_root: Array, side: int, other_side: int) -> Array:
        if side == 1:
            return old_root
        # Each gradient gives `other_side` samples. Too few say nothing of most directions.
        scarcity = covariance.shape[-1] / other_side / gradient_count
        damping = config.damping + xp.clip(scarcity * scarcity, 0.0, 1.0)
        identity, axes = create_identity(xp, covariance), (1, 2, 3)
        mean = xp.mean(covariance * identity, axis=axes, keepdims=True) * covariance.shape[-1]
        matrix = covariance / mean
        # A zero or overflowed covariance gives NaN here, on which eigh would raise.
        matrix = xp.where(xp.abs(matrix) < math.inf, matrix, identity) + damping * identity
        if covariance.shape[-1] == 1:
            return matrix**-0.5
        values, vectors = xp.linalg.eigh(matrix)
        root = (vectors * values[..., None, :] ** -0.5) @ xp.matrix_transpose(vectors)
        # A true root's entries are at most damping^-½. Rounding may have broken the computation.
        is_valid = xp.max(xp.abs(root), axis=(2, 3), keepdims=True) < 2 * damping**-0.5
        return xp.where(is_valid, root, old_root)

    left, right = map(compute, *factors, sides, sides[::-1])
    return factors._replace(inverse_roots=(left, right))

"""Diagonal preconditioners."""

from dataclasses import dataclass

import numpy as np

from trsolver.backend import Array, Backend, DiagonalOperator, Namespace, Operator, multiply
from trsolver.errors import check_number, require_finite_product

_RUIZ_ITERATIONS = 6
_PROBE_COUNT = 3
_MIN_SCALE_RATIO = 100.0
_MAX_SMALL_PROBLEM_SIZE = 100
_LONG_SOLVE_PRODUCTS = 40
_FIRST_INTERVAL, _MAX_INTERVAL, _INTERVAL_GROWTH = 50, 100, 4  # products between rescalings


@dataclass(frozen=True)
class FisherDiagonal:
    """M = (g⊙g + λ)^power (thesis Eq. 3.4), divided by its mean.

    CG's iterates are invariant to the division, which keeps a radius in M's norm comparable between
    points. λ is the damping, or the mean of g⊙g if that is larger.

    :param power: the exponent, α in the thesis, in [0, 1].
    """

    power: float = 0.75

    def __post_init__(self) -> None:
        check_number("power", self.power, "[0, 1]")

    def inverse(self, backend: Backend, grad: Array, damping: float) -> Operator:
        entries = backend.run(_compute_fisher_inverse, grad, float(damping**0.5), float(self.power))
        return DiagonalOperator(backend, entries)


def compute_equilibration(
    backend: Backend, product: Operator, like: Array, rng: np.random.Generator
) -> Array | None:
    """Return the diagonal M⁻¹ = S² that equilibrates B, or None if S is close to uniform.

    This is Ruiz's iteration, with the row norms of S·B·S estimated from random products.
    Each iteration halves the logarithm of the ratio between row norms.

    :param product: applies B.
    :param like: a vector with the shape, dtype and device of the result.
    """
    scale = backend.xp.ones_like(like)
    for _ in range(_RUIZ_ITERATIONS):
        row_norms = backend.xp.zeros_like(like)
        for _ in range(_PROBE_COUNT):
            probe = backend.run(multiply, scale, backend.draw_normal(rng, like))
            row_norms = backend.run(_accumulate_row_norms, row_norms, scale, product(probe))
        scale = backend.run(_update_scale, scale, row_norms, 1 / backend.get_epsilon(like))
    scale_ratio = float(backend.xp.max(scale))
    require_finite_product(scale_ratio)
    # Sampling noise alone gives a larger ratio among more variables, and scaling by it slows CG.
    min_ratio = _MIN_SCALE_RATIO * max(1.0, like.shape[0] / 1000) ** (1 / 3)
    return backend.run(multiply, scale, scale) if scale_ratio > min_ratio else None


def compute_scaled_norm(backend: Backend, x: Array, scaling: Array | None) -> float:
    """Return ‖x / √scaling‖, or ‖x‖ if `scaling` is None."""
    return backend.norm(x if scaling is None else backend.run(_divide_by_sqrt, x, scaling))


def is_rescaling_due(
    variable_count: int, product_count: int, count_at_last_rescaling: int, last_solve_count: int
) -> bool:
    """Whether to recompute the equilibration. All counts but the first are of CG's products.

    Rescalings are spaced geometrically. A large problem also needs a long last solve.
    """
    geometric_count = _INTERVAL_GROWTH * count_at_last_rescaling
    if variable_count <= _MAX_SMALL_PROBLEM_SIZE:
        max_count = count_at_last_rescaling + _MAX_INTERVAL
        return product_count >= min(max(geometric_count, _FIRST_INTERVAL), max_count)
    return last_solve_count >= _LONG_SOLVE_PRODUCTS and product_count >= geometric_count


def _compute_fisher_inverse(xp: Namespace, grad: Array, sqrt_damping: float, power: float) -> Array:
    normalizer = xp.max(xp.abs(grad)) + sqrt_damping
    scaled = grad / normalizer
    squares = scaled * scaled
    # As λ decays, the gradient's near-zero entries would dominate M⁻¹ and stall CG.
    shift = xp.maximum((sqrt_damping / normalizer) ** 2, xp.mean(squares))
    diagonal = xp.exp(power * xp.log(squares + shift))  # faster than a power
    return xp.mean(diagonal) / diagonal


def _divide_by_sqrt(xp: Namespace, x: Array, scaling: Array) -> Array:
    return x / xp.sqrt(scaling)


def _accumulate_row_norms(xp: Namespace, row_norms: Array, scale: Array, product: Array) -> Array:
    return row_norms + xp.abs(scale * product)


def _update_scale(xp: Namespace, scale: Array, row_norms: Array, max_scale: float) -> Array:
    # A zero row gives no information about its variable's scale.
    has_curvature = row_norms != 0
    scale = scale * xp.sqrt(
        xp.where(has_curvature, xp.max(row_norms) / row_norms, xp.ones_like(row_norms))
    )
    scale = scale / xp.min(scale)
    return xp.where(scale > max_scale, max_scale * xp.ones_like(scale), scale)

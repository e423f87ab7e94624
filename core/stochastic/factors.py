"""The preconditioner of a matrix of weights: an inverse root for its rows and one for its columns.

The gradients G of a matrix have about the covariance L ⊗ R, and the preconditioned gradient is
L^-½ G R^-½. The roots are fitted directly, by matrix products alone: each update multiplies them by
a factor that makes the preconditioned gradient whiter, as in PSGD (Li, 2018).

A root is block diagonal, and has the shape [matrix count, block count, block size, block size].
"""

import math

from array_api_compat import device

from trsolver.backend import Array, Namespace
from trsolver.stochastic.config import StochasticConfig
from trsolver.stochastic.groups import Group

type InverseRoots = tuple[Array, Array]  # for the rows and for the columns


def get_block_sizes(config: StochasticConfig, group: Group) -> tuple[int, int]:
    """For the rows and for the columns. A block size of 1 is a diagonal factor."""

    def get_block_size(side: int) -> int:
        if group.is_vector or side > config.max_blocked_side:
            return 1
        return next(n for n in range(min(side, config.max_block_size), 0, -1) if side % n == 0)

    return get_block_size(group.stack_shape[1]), get_block_size(group.stack_shape[2])


def init_inverse_roots(
    xp: Namespace, config: StochasticConfig, group: Group, like: Array
) -> InverseRoots:
    """Identities, with the dtype and device of `like`."""
    count, *sides = group.stack_shape
    left, right = (
        xp.zeros((count, side // size, size, size), dtype=like.dtype, device=device(like))
        for side, size in zip(sides, get_block_sizes(config, group), strict=True)
    )
    return left + create_identity(xp, left), right + create_identity(xp, right)


def precondition(xp: Namespace, roots: InverseRoots, matrices: Array) -> Array:
    """L^-½ M R^-½ for each matrix M of a stack."""
    return multiply_left(xp, roots[0], multiply_right(xp, matrices, roots[1]))


def fit_inverse_roots(
    xp: Namespace,
    config: StochasticConfig,
    group: Group,
    roots: InverseRoots,
    gradient: Array,
    weight: Array,
) -> InverseRoots:
    """Move the roots toward those that whiten `gradient`, by at most the fraction `weight`."""
    epsilon = math.sqrt(xp.finfo(gradient.dtype).smallest_normal)
    output_root, input_root = roots
    if group.is_transposed:  # so that the weights' layout changes no step
        output_root, input_root, gradient = input_root, output_root, xp.matrix_transpose(gradient)
    half = multiply_right(xp, gradient, input_root)
    whitened = multiply_left(xp, output_root, half)
    norm, half_norm, whitened_norm = (
        xp.linalg.vector_norm(matrices, axis=(1, 2), keepdims=True) + epsilon
        for matrices in (gradient, half, whitened)
    )
    square_norm = whitened_norm[..., None] ** 2

    def fit(root: Array, matrices: Array, gain: Array) -> Array:
        side = matrices.shape[1]
        if side == 1:
            return root
        # At a gain of 1 on the gradient, `damping` is relative to the mean eigenvalue.
        root, rows = root / gain[..., None], xp.reshape(matrices, (*root.shape[:3], -1))
        if root.shape[-1] == 1:
            fraction = xp.linalg.vector_norm(rows, axis=-1, keepdims=True) ** 2 / square_norm
            return root / xp.sqrt(1 + weight * (side * fraction + config.damping * root**2 - 1))
        identity = create_identity(xp, root)
        fraction = (rows @ xp.matrix_transpose(rows)) / square_norm
        error = side * fraction + math.sqrt(config.damping) * root - identity
        error_norm = xp.linalg.vector_norm(error, axis=(2, 3), keepdims=True)
        # The norm of `change` is below `max_root_change`, so the root stays positive definite.
        change = error / (4 / weight + error_norm / config.max_root_change)
        # This is (I − change) root (I − change), but the products round only the small terms.
        root = root - change @ root
        return root - root @ change

    output_root = fit(output_root, whitened, whitened_norm / half_norm)
    input_root = fit(input_root, xp.matrix_transpose(whitened), half_norm / norm)
    return (input_root, output_root) if group.is_transposed else (output_root, input_root)


def create_identity(xp: Namespace, blocks: Array) -> Array:
    return xp.eye(blocks.shape[-1], dtype=blocks.dtype, device=device(blocks))


def multiply_left(xp: Namespace, root: Array, matrices: Array) -> Array:
    count, block_count, block_size, _ = root.shape
    if block_size == 1:
        return matrices if block_count == 1 else matrices * xp.reshape(root, (count, -1, 1))
    blocks = xp.reshape(matrices, (count, block_count, block_size, -1))
    return xp.reshape(root @ blocks, matrices.shape)


def multiply_right(xp: Namespace, matrices: Array, root: Array) -> Array:
    count, block_count, block_size, _ = root.shape
    if block_size == 1:
        return matrices if block_count == 1 else matrices * xp.reshape(root, (count, 1, -1))
    if block_count == 1:
        return matrices @ xp.reshape(root, (count, block_size, block_size))
    blocks = xp.reshape(matrices, (count, matrices.shape[1], block_count, block_size))
    product = xp.permute_dims(blocks, (0, 2, 1, 3)) @ root
    return xp.reshape(xp.permute_dims(product, (0, 2, 1, 3)), matrices.shape)

"""Kronecker factors of the gradients' covariance, as a preconditioner for CG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from trsolver.backend import Array, Backend, Namespace, Operator
from trsolver.errors import check_count
from trsolver.preconditioners import covariance
from trsolver.preconditioners.covariance import Factors
from trsolver.problems.trainable import ParameterBlock
from trsolver.stochastic.config import StochasticConfig
from trsolver.stochastic.factors import precondition
from trsolver.stochastic.groups import GroupLayout, gather_groups, group_parameters, scatter_groups
from trsolver.stochastic.primitives import Primitives

# An iteration of CG costs several gradients, so each one is observed, and roots are cheap.
_COVARIANCE_WEIGHT = 0.03
_REFRESH_INTERVAL = 8
_FIRST_REFRESHES = (1, 2, 3, 4, 6, 12)  # the covariances change fastest at first
_MIN_RELATIVE_MEAN_SQUARE = 1e-4  # bounds the weight of a group without a gradient


@dataclass(frozen=True)
class KroneckerState:
    factors: tuple[Factors, ...]  # one for each group
    gradient_count: int = 0


@dataclass(frozen=True)
class Kronecker:
    """M⁻¹G = L^-½ G R^-½ for each matrix of weights, with L and R learned from its gradients.

    :param max_side: a longer side is cut into blocks of at most this size.
    """

    max_side: int = 600

    def __post_init__(self) -> None:
        check_count("max_side", self.max_side)

    def init_state(
        self, backend: Backend, blocks: Sequence[ParameterBlock], like: Array
    ) -> KroneckerState:
        groups = create_layout(blocks, 1).groups
        return KroneckerState(
            tuple(covariance.init_factors(backend.xp, self.config, g, like) for g in groups)
        )

    def update_state(
        self,
        backend: Backend,
        blocks: Sequence[ParameterBlock],
        state: KroneckerState,
        unit_grad: Array,
    ) -> KroneckerState:
        """Learn from `unit_grad`, a gradient that is divided by its norm."""
        count = state.gradient_count + 1
        weight = max(_COVARIANCE_WEIGHT, 1 / count)
        factors = self._run_kernel(
            backend, blocks, _accumulate_covariances, state.factors, unit_grad, weight
        )
        index = state.gradient_count
        if index in _FIRST_REFRESHES or index % _REFRESH_INTERVAL == 0:
            factors = self._run_kernel(
                backend, blocks, _refresh_roots, factors, backend.from_host(count, unit_grad)
            )
        return KroneckerState(factors, count)

    def create_inverse(
        self, backend: Backend, blocks: Sequence[ParameterBlock], state: KroneckerState, grad: Array
    ) -> Operator:
        """M⁻¹. Each group is weighted so that it takes `grad` to entries of one size."""
        weights = self._run_kernel(backend, blocks, _compute_weights, state.factors, grad)
        kernel = _bind_kernel(_apply_inverse, self.config, create_layout(blocks, 1))
        return partial(backend.run, kernel, state.factors, weights)

    @property
    def config(self) -> StochasticConfig:
        return StochasticConfig(max_block_size=self.max_side)

    def _run_kernel(
        self,
        backend: Backend,
        blocks: Sequence[ParameterBlock],
        kernel: Callable[..., Any],
        *arguments: Any,
    ) -> Any:
        return backend.run(_bind_kernel(kernel, self.config, create_layout(blocks, 1)), *arguments)


def create_layout(blocks: Sequence[ParameterBlock], max_group_size: float) -> GroupLayout:
    """Group the blocks of equal shape, up to `max_group_size` entries in a group."""
    axes = [0 if block.output_is_first else -1 for block in blocks]
    return group_parameters([block.shape for block in blocks], axes, max_group_size)


@lru_cache(256)
def _bind_kernel(kernel: Callable[..., Any], config: StochasticConfig, layout: GroupLayout) -> Any:
    """A backend compiles once for each function object."""
    return lambda xp, *arguments: kernel(xp, config, layout, *arguments)


def _pair_with_stacks(
    xp: Namespace, layout: GroupLayout, factors: Sequence[Factors], vector: Array
) -> list[tuple[Factors, Array]]:
    stacks = gather_groups(xp, layout, Primitives(xp).split(vector, layout.shapes))
    return list(zip(factors, stacks, strict=True))


def _accumulate_covariances(
    xp: Namespace, _: Any, layout: GroupLayout, factors: Any, grad: Array, weight: float
) -> tuple[Factors, ...]:
    pairs = _pair_with_stacks(xp, layout, factors, grad)
    return tuple(covariance.accumulate_covariances(xp, *pair, weight) for pair in pairs)


def _refresh_roots(
    xp: Namespace, config: StochasticConfig, _: Any, factors: Any, count: Array
) -> tuple[Factors, ...]:
    return tuple(
        covariance.compute_inverse_roots(xp, config, group_factors, count)
        for group_factors in factors
    )


def _compute_weights(
    xp: Namespace, _: Any, layout: GroupLayout, factors: Any, grad: Array
) -> Array:
    pairs = _pair_with_stacks(xp, layout, factors, grad / xp.max(xp.abs(grad)))
    parts = (precondition(xp, group_factors.inverse_roots, stack) for group_factors, stack in pairs)
    means = xp.stack([xp.sum(part * part) / max(math.prod(part.shape), 1) for part in parts])
    return 1 / xp.sqrt(means / xp.max(means) + _MIN_RELATIVE_MEAN_SQUARE)


def _apply_inverse(
    xp: Namespace, _: Any, layout: GroupLayout, factors: Any, weights: Array, vector: Array
) -> Array:
    pairs = enumerate(_pair_with_stacks(xp, layout, factors, vector))
    stacks = [
        weights[i] * precondition(xp, group_factors.inverse_roots, stack)
        for i, (group_factors, stack) in pairs
    ]
    return Primitives(xp).join(scatter_groups(xp, layout, stacks))

"""Converts the mini-batch state and the Kronecker factors of format versions 1 to 3."""

from dataclasses import replace
from typing import Any

import numpy as np

from trsolver.backend import Array, Backend, to_numpy
from trsolver.minimizer.state import SolverState, TrainingState
from trsolver.minimizer.strategies.named import NamedMethodState
from trsolver.preconditioners.covariance import Factors, compute_inverse_roots, init_factors
from trsolver.preconditioners.kronecker import Kronecker, KroneckerState, create_layout
from trsolver.selection.sampling import BatchSampling, FixedSampling
from trsolver.stochastic.config import StochasticConfig
from trsolver.stochastic.groups import Group, gather_groups
from trsolver.stochastic.primitives import Primitives
from trsolver.stochastic.state import compute_unit_length, init_state


def convert_legacy_state(
    state: SolverState, sampling: FixedSampling, backend: Backend
) -> SolverState:
    """Convert the training state and Kronecker factors that `migrations` has left as dicts."""
    old_steps: Any = state.training
    old_factors: Any = getattr(state.strategy, "kronecker", None)
    if not isinstance(old_factors, dict):
        return state
    assert isinstance(sampling, BatchSampling)
    if old_steps is not None:
        # Such a run returned the running average of its iterates, and its model held that.
        training = _convert_training(old_steps, old_factors, sampling, backend)
        return replace(state, x=old_steps["average"], training=training, strategy=None)
    preconditioner = sampling.method.preconditioner
    kronecker = preconditioner if isinstance(preconditioner, Kronecker) else Kronecker()
    factors = tuple(
        _convert_factors(old_factors, group, kronecker.config, backend, state.x)
        for group in create_layout(sampling.blocks, 1).groups
    )
    return replace(
        state, strategy=NamedMethodState(KroneckerState(factors, old_factors["observations"]))
    )


def _convert_training(
    old: dict[str, Any], old_factors: dict[str, Any], sampling: BatchSampling, backend: Backend
) -> TrainingState:
    """The momentum, the preconditioner, the step's length and the step count keep their meaning."""
    xp, x = backend.xp, old["average"]
    block_size, group_size = sampling.plan_factors()
    config = replace(sampling.config, max_block_size=block_size)
    layout, split = create_layout(sampling.blocks, group_size), Primitives(xp).split
    state = init_state(xp, config, layout, split(x, layout.shapes))

    # The old momentum was a decayed sum of normalized gradients, and the new one is a mean.
    horizon = min(2 + old["steps"] / config.momentum_warmup_steps, 1 / (1 - config.momentum))
    momentum = old["momentum"] * (old["grad_norm"] / horizon)
    momenta = gather_groups(xp, layout, split(momentum, layout.shapes))
    groups = tuple(
        group_state._replace(
            momentum=stack,
            inverse_roots=_convert_factors(old_factors, group, config, backend, x).inverse_roots,
        )
        for group, group_state, stack in zip(layout.groups, state.groups, momenta, strict=True)
    )
    radii = old["radii"]
    length = radii["radius"] * float(np.linalg.norm(radii["scales"] * radii.get("shares", 1.0)))
    radius = length / compute_unit_length(xp, groups)
    state = state._replace(
        step_count=backend.from_host(old["steps"], x),
        mean_gradient_norm=backend.from_host(old["grad_norm"], x),
        radius=state.radius._replace(
            radius=backend.from_host(radius, x), multipliers=xp.ones_like(state.radius.multipliers)
        ),
        groups=groups,
    )
    return TrainingState(block_size, group_size, state, old["steps"])


def _convert_factors(
    old: dict[str, Any], group: Group, config: StochasticConfig, backend: Backend, x: Array
) -> Factors:
    """Each old covariance was one matrix or one diagonal. Its diagonal blocks are kept."""

    def convert_side(axis: int, like: Any) -> Any:
        parts = [to_numpy(old["covariances"][index][axis]) for index in group.indices]
        if group.is_vector:
            parts = [np.concatenate(parts)]
        _, block_count, size, _ = like.shape
        if len(parts[0]) != block_count * size:  # the matrix was reshaped at another axis
            return like
        rows = np.arange(block_count * size).reshape(block_count, size, 1)
        blocks = [
            part[rows, rows.mT] if part.ndim == 2 else part[rows] * np.eye(size) for part in parts
        ]
        return backend.from_host(np.stack(blocks), like)

    empty = init_factors(backend.xp, config, group, x)
    left, right = (convert_side(axis, like) for axis, like in enumerate(empty.covariances))
    count = backend.from_host(old["observations"], left)
    factors = empty._replace(covariances=(left, right))
    return compute_inverse_roots(backend.xp, config, factors, count)

"""Drives the pure update on any array namespace."""

import math

import numpy as np

from trsolver.stochastic.groups import group_parameters
from trsolver.stochastic.schedule import is_root_update_due
from trsolver.stochastic.state import init_state
from trsolver.stochastic.update import compute_update, update_inverse_roots

SHAPES = [(6, 4), (6,), (6, 4), (3, 2, 2, 2), (), (1, 5), (12, 3)]


def create_arrays(shapes, count, seed=0):
    """`count` lists of arrays that share a mean, as a model's gradients do."""
    rng = np.random.default_rng(seed)
    means = [rng.standard_normal(shape) for shape in shapes]
    return [
        [np.asarray(mean + rng.standard_normal(mean.shape)) for mean in means] for _ in range(count)
    ]


def create_layout(shapes, max_group_size=math.inf):
    return group_parameters(shapes, [0] * len(shapes), max_group_size)


def take_step(xp, config, layout, state, gradients, step_index, schedule_scale=1.0):
    if is_root_update_due(config, step_index):
        state = update_inverse_roots(xp, config, layout, state, gradients)
    return compute_update(xp, config, layout, state, gradients, schedule_scale)


def run_steps(xp, config, layout, parameters, gradient_lists, convert=np.asarray):
    """Each step's updates, as one NumPy vector."""
    state, history = init_state(xp, config, layout, [convert(p) for p in parameters]), []
    for index, gradients in enumerate(gradient_lists):
        updates, state = take_step(xp, config, layout, state, list(map(convert, gradients)), index)
        history.append(np.concatenate([np.ravel(np.from_dlpack(u)) for u in updates]))
    return np.array(history)

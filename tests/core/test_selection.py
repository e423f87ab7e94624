"""The phases of `auto`, on a sampler that only describes its data."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from trsolver import FunctionProblem, Kronecker
from trsolver.arrays.numpy_backend import NumpyBackend
from trsolver.minimizer.method import Algorithm
from trsolver.minimizer.monitor import LossHistory
from trsolver.selection import auto
from trsolver.selection import phase as events
from trsolver.selection.batch_growth import BatchGrowth
from trsolver.selection.methods import METHODS
from trsolver.selection.phase import Phase
from trsolver.selection.traits import DataTraits, inspect_problem

STOCHASTIC_PHASE = Phase(is_deterministic=False, is_planned=True)


def create_traits(row_count=5000, size=100, method_name="auto", **settings):
    x0 = np.zeros(size)
    problem = FunctionProblem(np.sum, x0, grad=np.ones_like, hvp=np.add, gnvp=np.add)
    traits = inspect_problem(
        problem,
        x0,
        NumpyBackend(),
        has_data=True,
        method_name=method_name,
        settings=settings,
        memory_limit=None,
    )
    sampler = SimpleNamespace(
        row_count=row_count, max_in_memory_rows=math.inf, terms_per_row=1, is_sum_of_squares=True
    )
    return DataTraits(**vars(traits), sampler=sampler, blocks=(), all_reduce_max=None)


@pytest.mark.parametrize(
    ("is_deterministic", "settings", "algorithm"),
    [
        (True, {}, Algorithm.GAUSS_NEWTON),
        (True, {"max_cg": 5}, Algorithm.NEWTON_KRYLOV),
        (True, {"preconditioner": None}, Algorithm.NAMED),
        (True, {"method_name": "gltr"}, Algorithm.NAMED),
        (False, {}, Algorithm.STOCHASTIC),
        (False, {"preconditioner": Kronecker()}, Algorithm.STOCHASTIC),
        (False, {"max_cg": 5}, Algorithm.NAMED),
    ],
)
def test_noise_and_settings_select_algorithm(is_deterministic, settings, algorithm):
    traits = create_traits(**settings)
    phase = auto.select_next_phase(STOCHASTIC_PHASE, traits, events.NoiseMeasured(is_deterministic))
    assert auto.select_method(phase, traits).algorithm is algorithm


@pytest.mark.parametrize(
    ("arguments", "has_goal", "is_full_batch"),
    [
        ({}, False, True),
        ({"size": 1000}, False, False),
        ({"size": 1000}, True, True),
        ({"row_count": 20_000}, True, False),
        ({"batch_size": 64}, True, False),
    ],
)
def test_cooldown_leads_to_full_batch_on_small_data(arguments, has_goal, is_full_batch):
    event = events.CooldownFinished(has_goal)
    phase = auto.select_next_phase(STOCHASTIC_PHASE, create_traits(**arguments), event)
    assert phase == (replace(STOCHASTIC_PHASE, is_full_batch=True) if is_full_batch else None)


@pytest.mark.parametrize(("loss", "is_full_batch"), [(1e-4, True), (1e-2, False)])
def test_small_relative_loss_leads_to_full_batch(loss, is_full_batch):
    event = events.TrainingProgressed(LossHistory([loss] * 256, first_loss=1.0))
    phase = auto.select_next_phase(STOCHASTIC_PHASE, create_traits(), event)
    assert (phase is not None and phase.is_full_batch) == is_full_batch


def test_growing_batch_ends_on_full_batch():
    phase, traits = (
        replace(STOCHASTIC_PHASE, is_dense=True, growth=BatchGrowth(625)),
        create_traits(),
    )
    sizes = set()
    for _ in range(300):
        sizes.add(phase.growth and phase.growth.size)
        phase = auto.select_next_phase(phase, traits, events.StepFinished(1.0, 0.5)) or phase
    assert (sizes, phase.is_full_batch) == ({625, 1250, 2500, None}, True)


def test_invalid_jacobian_falls_back_to_newton_krylov():
    traits = create_traits()
    phase = auto.select_next_phase(Phase(True, is_dense=True), traits, events.JacobianInvalid())
    assert auto.select_method(phase, traits).algorithm is Algorithm.NEWTON_KRYLOV


@pytest.mark.parametrize("method_name", ["auto", *METHODS])
@pytest.mark.parametrize("settings", [{}, {"preconditioner": None}])
def test_default_radius_rule_matches_selected_method(method_name, settings):
    method = auto.select_method(Phase(True), create_traits(method_name=method_name, **settings))
    assert auto.get_default_radius_rule(method_name, settings) == method.radius_rule

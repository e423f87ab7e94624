"""Searches for a peer's best setting at the full budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from benchmarks.time_to_target.records import RunResult, Setting

WEIGHT_DECAYS = (0.01, 0.1)  # the grid itself has none
MAX_MUON_TRIALS = 9

Trials = dict[Setting, RunResult]
RunTrial = Callable[[Setting], RunResult]


def tune_adamw(
    run_trial: RunTrial,
    grid: Sequence[Setting],
    weight_decays: Sequence[float] = WEIGHT_DECAYS,
    max_grid_trials: float = math.inf,
) -> Trials:
    trials = search_grid(run_trial, grid, max_grid_trials)
    best = find_best(trials)
    for weight_decay in weight_decays:
        setting = replace(best, weight_decay=weight_decay)
        trials[setting] = run_trial(setting)
    return trials


def tune_muon(run_trial: RunTrial, adamw: Setting, max_trials: int = MAX_MUON_TRIALS) -> Trials:
    """Six settings from AdamW's winner, then widening. A costlier step favours larger batches."""
    grid = [
        Setting(learning_rate, factor * adamw.batch_size, adamw.weight_decay)
        for learning_rate in (adamw.learning_rate, shift_learning_rate(adamw.learning_rate, 1))
        for factor in (1, 2, 4)
    ]
    return search_grid(run_trial, grid, max_trials)


def search_grid(run_trial: RunTrial, grid: Sequence[Setting], max_trials: float) -> Trials:
    """Run `grid`, then widen it until every neighbour of the best setting has been run."""
    trials = {setting: run_trial(setting) for setting in grid}
    while len(trials) < max_trials:
        pending = [s for s in list_neighbours(find_best(trials)) if s not in trials]
        if not pending:
            break
        trials[pending[0]] = run_trial(pending[0])
    return trials


def find_best(trials: Trials) -> Setting:
    return min(trials, key=lambda setting: trials[setting].score)


def summarize_trials(trials: Trials) -> dict:
    best = find_best(trials)
    return {
        "setting": asdict(best),
        "step_count": trials[best].step_count,
        "trial_count": len(trials),
    }


def list_neighbours(setting: Setting) -> list[Setting]:
    rates = [shift_learning_rate(setting.learning_rate, offset) for offset in (1, -1)]
    sizes = [2 * setting.batch_size, max(1, setting.batch_size // 2)]
    return [
        *(replace(setting, learning_rate=rate) for rate in rates),
        *(replace(setting, batch_size=size) for size in sizes),
    ]


def shift_learning_rate(learning_rate: float, offset: int) -> float:
    """Move by `offset` terms in the sequence ..., 0.1, 0.3, 1, 3, ..."""
    exponent, is_odd = divmod(round(2 * math.log10(learning_rate)) + offset, 2)
    return float(f"{3 if is_odd else 1}e{exponent}")

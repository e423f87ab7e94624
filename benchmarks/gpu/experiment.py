"""Everything that is measured on one workload, in a process of its own."""

import argparse
import gc
import signal
import traceback
from functools import partial

from benchmarks.gpu import step_times
from benchmarks.gpu.runners import Runner
from benchmarks.gpu.workloads import LARGE_GPT, LARGE_GPT_BATCH_SIZE, SPECS, WorkloadFactory
from benchmarks.time_to_target import tuning
from benchmarks.time_to_target.catalog import WorkloadSpec
from benchmarks.time_to_target.experiment import TUNED_PEERS, TUNING_SEED, Experiment, Summary
from benchmarks.time_to_target.records import JsonStore

SMOKE_SPEC = WorkloadSpec(0.03, (1e-3,), (8,))
WEIGHT_DECAYS = (0.1,)
MAX_ADAMW_GRID_TRIALS = 10
MAX_MUON_TRIALS = 7


class ReducedGridExperiment(Experiment):
    def tune_peer(self, peer: str) -> tuning.Trials:
        run_trial = partial(self.get_peer_result, peer, TUNING_SEED)
        if peer == "muon":
            return tuning.tune_muon(run_trial, self.get_setting("adamw"), MAX_MUON_TRIALS)
        grid = self.spec.build_grid()
        return tuning.tune_adamw(run_trial, grid, WEIGHT_DECAYS, MAX_ADAMW_GRID_TRIALS)


def open_step_store(name: str, options: argparse.Namespace) -> JsonStore:
    return JsonStore(options.out / f"{name}_step_times.json")


def record_step_times(
    factory: WorkloadFactory, batch_size: int, measurements: dict, options: argparse.Namespace
) -> None:
    store = open_step_store(factory.name, options)
    for key, measure in measurements.items():
        try:
            store.get_or_compute(key, partial(measure, factory, batch_size))
        except Exception:
            print(f"{key} failed on {factory.name}:\n{traceback.format_exc()}", flush=True)


def run_workload(name: str, options: argparse.Namespace) -> Summary | None:
    """The solver runs last, so that its failure cannot affect a peer."""
    import torch._dynamo  # torch.optim imports it on first use

    gc.freeze()  # each collection between runs would traverse the imported modules
    signal.alarm(options.timeout)
    factory = WorkloadFactory(name, options.data, torch.device(options.device), options.smoke)
    solver_measurements = {options.label: step_times.measure_solver}
    if name == LARGE_GPT:
        measurements = step_times.PEER_MEASUREMENTS | solver_measurements
        record_step_times(factory, LARGE_GPT_BATCH_SIZE, measurements, options)
        return None
    runner = Runner(factory)
    experiment = ReducedGridExperiment(
        options.device,
        name,
        SMOKE_SPEC if options.smoke else SPECS[name],
        runner.run_peer,
        JsonStore(options.out / f"{name}_runs.json"),
        JsonStore(options.out / "tuned_settings.json"),
        options.seeds,
    )
    batch_size = experiment.get_setting("adamw").batch_size
    record_step_times(factory, batch_size, step_times.PEER_MEASUREMENTS, options)
    summary = experiment.measure_optimizers(TUNED_PEERS, {options.label: runner.run_solver})
    record_step_times(factory, batch_size, solver_measurements, options)
    return summary

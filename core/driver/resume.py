"""Opens a run's checkpoint, and restores the solver from it."""

import os

from trsolver.checkpoint.legacy_state import convert_legacy_state
from trsolver.checkpoint.manager import CheckpointManager, resolve_path
from trsolver.checkpoint.schema import SOLVER_KEYS, restore_component
from trsolver.driver.context import SolverContext


def open_checkpoint(context: SolverContext, path: str | os.PathLike[str]) -> CheckpointManager:
    """Load `path` into `context`, unless it is missing or this solver has written it."""
    minimizer, run_log, path = context.minimizer, context.run_log, resolve_path(path)
    if context.checkpoint and context.checkpoint.path == path:
        # A restarted script is verified in its first call, so that call's fingerprint is kept.
        context.checkpoint.reset_write_timer()
        return context.checkpoint
    context.training.synchronize_state()
    manager = CheckpointManager(
        path, context.traits, context.backend, minimizer.state.x, context.seed
    )
    if path not in run_log.written_paths and (tree := manager.load_state()):
        context.load_changed_data()
        minimizer.clear_cache()
        context.training.release_trainer()
        context.set_holdout(tree["validation"] is not None)
        restore_component(context, tree, SOLVER_KEYS)
        run_log.is_loaded = True
        minimizer.state = convert_legacy_state(minimizer.state, context.sampling, context.backend)
        if context.model:
            context.model.set_parameters(minimizer.state.x)
    manager.initialize_fingerprint()
    run_log.written_paths.add(path)
    context.checkpoint = manager
    return manager

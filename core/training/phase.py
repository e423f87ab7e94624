"""Moves the solver's state into a `Trainer` for the mini-batch phase, and back."""

from collections.abc import Sequence
from dataclasses import replace

from trsolver.backend import Array, Backend
from trsolver.minimizer.state import SolverState
from trsolver.minimizer.trust_region import TrustRegionMinimizer
from trsolver.problems.evaluation_counter import EvaluationCounter
from trsolver.problems.trainable import TrainableProblem
from trsolver.problems.workspace import Workspace
from trsolver.selection.sampling import BatchSampling
from trsolver.training.trainer import PendingStep, Trainer


class TrainingPhase:
    """Between steps, `minimizer.state` holds no weights: a flat copy would cost memory and time."""

    def __init__(
        self,
        model: TrainableProblem | None,
        minimizer: TrustRegionMinimizer,
        backend: Backend,
        counter: EvaluationCounter,
    ) -> None:
        self.minimizer, self.counter = minimizer, counter
        self._model, self.backend = model, backend
        self.trainer: Trainer | None = None
        self._workspace: Workspace | None = None
        self._known_state: SolverState | None = None  # any other state was set from outside
        self._is_synchronized = True

    @property
    def sampling(self) -> BatchSampling:
        assert isinstance(self.minimizer.sampling, BatchSampling)
        return self.minimizer.sampling

    @property
    def pending_steps(self) -> Sequence[PendingStep]:
        return self.trainer.pending if self.trainer else ()

    def acquire_trainer(self, is_static: bool) -> Trainer:
        """Return the trainer for one step. `is_static` means that no callback reads the model."""
        minimizer, state = self.minimizer, self.minimizer.state
        if self.trainer is None or state is not self._known_state:
            assert self._model is not None
            minimizer.clear_cache()
            self.trainer, self._workspace, self._is_synchronized = None, None, True
            workspace = self._model.create_workspace(state.x, is_static)
            self.trainer = Trainer(
                workspace,
                self.sampling,
                self.backend,
                self.counter,
                state.training,
                state.iteration,
            )
            self._workspace = workspace
        if self._is_synchronized:
            empty = self.backend.from_host([], state.x)
            minimizer.state = self._known_state = replace(state, x=empty, loss=None, training=None)
            self._is_synchronized = False
        return self.trainer

    def write_weights(self) -> None:
        """Make the model hold the current weights."""
        if self._workspace and not self._is_synchronized:
            self._workspace.write_to_model()

    def read_weights(self) -> Array:
        """Return the current weights as a flat vector that later steps leave unchanged."""
        if self._workspace and not self._is_synchronized:
            return self._workspace.read_parameters()
        return self.minimizer.state.x

    def restart_from(self, x: Array) -> None:
        """Give the model the weights `x`, and discard the optimizer's state."""
        assert self._model is not None
        self.release_trainer()
        self._model.set_parameters(x)
        self.minimizer.restart_from(x)

    def synchronize_state(self) -> None:
        """Make `minimizer.state` and the model hold the current weights."""
        if self.trainer is None or self._workspace is None or self._is_synchronized:
            return
        self._workspace.write_to_model()
        self.minimizer.state = self._known_state = replace(
            self.minimizer.state,
            x=self._workspace.read_parameters(),
            iteration=self.trainer.iteration,
            training=self.trainer.state,
        )
        self._is_synchronized = True

    def release_trainer(self) -> None:
        """Free its memory. The next trainer reads whatever the user has changed since."""
        self.synchronize_state()
        self.trainer = self._workspace = self._known_state = None

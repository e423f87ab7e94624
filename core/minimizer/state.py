"""The state that one iteration passes to the next."""

from dataclasses import dataclass, replace
from typing import Any, Self

from trsolver.backend import Array, Backend
from trsolver.stochastic.state import StochasticState


class StrategyState:
    """Base class of each step strategy's own state. Subclasses are frozen dataclasses."""

    def reset_for_new_data(self) -> Self:
        """Return the state that remains valid after the problem's data has changed."""
        return self

    def reset_for_new_products(self) -> Self | None:
        """Return the state that remains valid after the curvature products proved wrong."""
        return self


@dataclass(frozen=True)
class TrainingState:
    """The state of mini-batch training.

    The first two fields fix the structure of `optimizer`, on whichever device it resumes.
    """

    max_block_size: int
    max_group_size: int
    optimizer: StochasticState
    step_index: int = 0  # since `optimizer` was initialized
    reference_loss: float | None = None  # steps that end far above it are rejected
    rejection_count: int = 0


@dataclass(frozen=True)
class SolverState:
    """Immutable data. An iteration replaces it atomically, so an interruption loses nothing."""

    x: Array
    iteration: int = 0
    loss: float | None = None  # at x, if it is known and deterministic
    first_loss: float = 0.0
    measured_roundoff: float = 0.0  # of the loss, where it exceeds the a priori bound

    # The state of the rules, which any method may combine.
    radius: float | None = None
    damping: float | None = None
    last_grad_norm: float = 0.0  # this and the next: the forcing term
    last_tolerance: float = 0.0
    warm_start: Array | None = None
    last_move: Array | None = None  # this and the next: momentum
    last_target: Array | None = None

    strategy: StrategyState | None = None
    training: TrainingState | None = None

    @property
    def answer(self) -> Array:
        """The point that a run would return."""
        return self.x

    def copy_mutable_arrays(self, backend: Backend) -> "SolverState":
        """Return a state that later steps leave unchanged. Only mini-batch steps work in place."""
        if self.training is None:
            return self

        def copy_tree(value: Any) -> Any:
            if not isinstance(value, tuple):
                return backend.combine_vectors((1, value))
            items = map(copy_tree, value)
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)

        optimizer = copy_tree(self.training.optimizer)
        return replace(self, training=replace(self.training, optimizer=optimizer))

"""The named methods (thesis Alg. 11 to 13): a Krylov solve with the method's own subproblem."""

from dataclasses import dataclass
from functools import partial

from trsolver.backend import Array, Operator
from trsolver.minimizer.evaluator import Linearization
from trsolver.minimizer.records import replace
from trsolver.minimizer.state import SolverState, StrategyState
from trsolver.minimizer.strategies.base import StepStrategy
from trsolver.minimizer.subproblem_context import SubproblemContext, create_krylov_context
from trsolver.preconditioners.kronecker import Kronecker, KroneckerState
from trsolver.subproblems.quadratic_model import Subproblem


@dataclass(frozen=True)
class NamedMethodState(StrategyState):
    """Exists only under `Kronecker`. Other preconditioners have no state."""

    kronecker: KroneckerState


class NamedMethodStrategy(StepStrategy[NamedMethodState, Subproblem]):
    """Solves `method.subproblem` with `method.preconditioner`."""

    state_type = NamedMethodState

    def prepare_subproblem(
        self, point: Linearization, state: SolverState
    ) -> tuple[SubproblemContext[Subproblem], SolverState]:
        method = self.method
        state = self._initialize_rules(point, self._discard_foreign_state(state))
        if isinstance(method.preconditioner, Kronecker):
            state = self._update_kronecker(method.preconditioner, point, state)
        create_preconditioner = partial(self._create_preconditioner, point, state)
        context = create_krylov_context(
            point, method, state, create_preconditioner, method.subproblem
        )
        return context, state

    def _update_kronecker(
        self, kronecker: Kronecker, point: Linearization, state: SolverState
    ) -> SolverState:
        backend, blocks, own = point.backend, self._sampling.blocks, self._get_own_state(state)
        factors = own.kronecker if own else kronecker.init_state(backend, blocks, point.x)
        unit_grad = backend.combine_vectors((1 / point.grad_norm, point.grad))
        factors = kronecker.update_state(backend, blocks, factors, unit_grad)
        return replace(state, strategy=NamedMethodState(factors))

    def _create_preconditioner(
        self, point: Linearization, state: SolverState, grad: Array
    ) -> Operator | None:
        backend, preconditioner = point.backend, self.method.preconditioner
        if isinstance(preconditioner, Kronecker):
            own = self._get_own_state(state)
            assert own is not None
            return preconditioner.create_inverse(
                backend, self._sampling.blocks, own.kronecker, grad
            )
        if preconditioner is None:
            return None
        return preconditioner.inverse(backend, grad, state.damping or 0.0)

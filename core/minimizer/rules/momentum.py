"""The three momentum schemes of thesis §3.8."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trsolver.backend import Array
from trsolver.errors import check_number, require_finite_product
from trsolver.minimizer.evaluator import Linearization, TrialPoint
from trsolver.subproblems.dense import DenseSubproblem
from trsolver.subproblems.quadratic_model import QuadraticModel, Step


class Momentum:
    """The base scheme, no momentum. A subclass overrides one of the two functions."""

    def adjust_step(
        self, model: QuadraticModel, step: Step, radius: float, last_move: Array
    ) -> Step:
        """Change `step` before the ratio test. `last_move` is the last change of x."""
        return step

    def extrapolate_trial(
        self, point: Linearization, trial: TrialPoint, last_move: Array, last_target: Array
    ) -> TrialPoint:
        """Move beyond an accepted `trial`. `last_target` is the previous one, before momentum."""
        return trial


@dataclass(frozen=True)
class FixedMomentum(Momentum):
    """Adds β times the last move (Eq. 3.8), unless that cancels the step's reduction of the loss.

    :param beta: the coefficient β.
    """

    beta: float = 0.9

    def __post_init__(self) -> None:
        check_number("beta", self.beta, "[0, 1)")

    def extrapolate_trial(
        self, point: Linearization, trial: TrialPoint, last_move: Array, last_target: Array
    ) -> TrialPoint:
        candidate = point.evaluator.evaluate_trial(point, last_move, self.beta, origin=trial.x)
        return candidate if candidate.reduction > point.loss_roundoff else trial


@dataclass(frozen=True)
class AdaptiveMomentum(Momentum):
    """Momentum that is kept only where it reduces the loss further (Eq. 3.9 to 3.12).

    :param beta: an upper bound on the coefficient, which is also at most the norms of the
        gradient and of the step.
    """

    beta: float = 0.9

    def __post_init__(self) -> None:
        check_number("beta", self.beta, "[0, 1)")

    def extrapolate_trial(
        self, point: Linearization, trial: TrialPoint, last_move: Array, last_target: Array
    ) -> TrialPoint:
        backend, evaluator = point.backend, point.evaluator
        end = trial.linearization or evaluator.linearize(trial.x, trial.loss)
        step_norm = backend.norm(backend.add_scaled(trial.x, point.x, -1))
        beta = min(self.beta, end.grad_norm, step_norm)
        direction = backend.add_scaled(trial.x, last_target, -1)
        candidate = evaluator.evaluate_trial(end, direction, beta)
        if candidate.reduction > end.loss_roundoff:
            return candidate
        return replace(trial, linearization=end)


@dataclass(frozen=True)
class SubspaceMomentum(Momentum):
    """Minimizes the model over the plane of the step and the last move, for one more product."""

    def adjust_step(
        self, model: QuadraticModel, step: Step, radius: float, last_move: Array
    ) -> Step:
        backend, p = model.backend, step.vector
        pp, pm, mm = backend.compute_dots((p, p), (p, last_move), (last_move, last_move))
        if pp == 0 or mm - pm * (pm / pp) <= math.sqrt(backend.get_epsilon(p)) * mm:
            return step
        norm = math.sqrt(pp)
        normal = backend.add_scaled(last_move, p, -pm / pp)
        normal = backend.combine_vectors((1 / backend.norm(normal), normal))
        product = model.product(normal)
        slope, coupling, curvature = backend.compute_dots(
            (model.grad, normal), (p, product), (normal, product)
        )
        require_finite_product(coupling, curvature)
        matrix = np.array([[step.curvature / pp, 0.0], [coupling / norm, curvature]])
        subproblem = DenseSubproblem(matrix, np.array([step.slope / norm, slope]))
        # The plane's basis is orthonormal, while `radius` may be in a preconditioner's norm.
        norm_ratio = norm / step.norm
        projected = subproblem.solve(norm_ratio * radius)
        along_step, along_normal = projected.vector
        vector = backend.combine_vectors((along_step / norm, p), (along_normal, normal))
        return replace(projected, vector=vector, norm=projected.norm / norm_ratio)

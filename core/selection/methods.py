"""The table of named methods."""

import math
from dataclasses import replace

from trsolver.krylov.forcing import EisenstatWalker, FixedTolerance
from trsolver.minimizer.method import Method
from trsolver.minimizer.rules.damping import Damping, LevenbergMarquardt
from trsolver.minimizer.rules.line_search import Backtracking
from trsolver.subproblems.dogleg import Dogleg
from trsolver.subproblems.gltr import GLTR
from trsolver.subproblems.steihaug import Steihaug
from trsolver.subproblems.step import NewtonStep
from trsolver.subproblems.subspace import LowCostSubspace, Subspace

_STEIHAUG = Method(
    "steihaug", Steihaug, damping=Damping(), preconditioner=None, warm_start=False, radius=None
)

METHODS = {
    method.name: method
    for method in (
        Method("step", NewtonStep),
        Method("dogleg", Dogleg),
        Method("subspace", Subspace),
        Method("low-cost", LowCostSubspace),
        _STEIHAUG,
        replace(_STEIHAUG, name="gltr", subproblem=GLTR),
        Method(
            "newton-cg",
            NewtonStep,
            curvature="gauss-newton",
            batch_size=None,
            curvature_samples=0.05,
            radius=math.inf,
            damping=LevenbergMarquardt(),
            forcing=FixedTolerance(0.1),
            preconditioner=None,
            max_cg=250,
            warm_start=False,
            line_search=Backtracking(),
        ),
    )
}


def get_named_method(name: str, size: int, is_deterministic: bool) -> Method:
    """Return `METHODS[name]`, with more accurate Krylov solves on a deterministic loss.

    :param size: the number of variables.
    """
    method = METHODS[name]
    if not is_deterministic:
        return method
    if isinstance(method.forcing, EisenstatWalker):
        # A slowly decreasing gradient would loosen the tolerance until CG is steepest descent.
        method = replace(method, forcing=EisenstatWalker(maximum=0.1))
    if method.subproblem in (Steihaug, GLTR):
        method = replace(method, max_cg=min(2 * size + 2, 250), max_stalled_iterations=4)
    return method

"""Minimizes a NumPy function with each method. It needs no framework."""

import numpy as np
from scipy.optimize import rosen, rosen_der, rosen_hess_prod

from trsolver import FunctionProblem, TRSolver

problem = FunctionProblem(rosen, [-1.2, 1.0], grad=rosen_der, hvp=rosen_hess_prod)
for method in ("auto", "step", "dogleg", "subspace", "low-cost", "steihaug", "gltr"):
    result = TRSolver(problem, method).run(gtol=1e-10)
    error = np.abs(result.x - 1).max()
    print(f"{method:9} {result.status.name} in {result.iterations:3} iterations, error {error:.0e}")

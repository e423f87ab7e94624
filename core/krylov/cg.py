"""Preconditioned conjugate gradients for Bx = −g (thesis Alg. 4 and 5).

Line numbers refer to Alg. 5. Its A is B here, its b is −g, and its direction p is d.
As there, r = Bx + g and y = M⁻¹r. Names such as `ry` are inner products: rᵀy.
"""

from trsolver.backend import Array, Backend, DiagonalOperator, Namespace, Operator
from trsolver.errors import require_finite_product


class ConjugateGradient:
    """Runs one iteration at a time, so that a caller can add its own termination tests.

    :param product: applies B.
    :param grad: the vector g.
    :param precondition: applies M⁻¹. Without it, this is Alg. 4.
    :param start: a warm start x₀. It is ignored unless gᵀx₀ + ½x₀ᵀBx₀ < 0, because the solution
        at another point may be an ascent direction.
    :param natural_norm: whether residuals are measured by rᵀM⁻¹r, which is invariant to the
        variables' scaling, instead of by rᵀr.
    """

    def __init__(
        self,
        backend: Backend,
        product: Operator,
        grad: Array,
        precondition: Operator | None = None,
        start: Array | None = None,
        natural_norm: bool = False,
    ) -> None:
        self._backend, self._product = backend, product
        # A diagonal is fused into the kernels. Any other preconditioner is called between them.
        self._diagonal = (
            precondition.entries if isinstance(precondition, DiagonalOperator) else None
        )
        self._precondition = precondition if self._diagonal is None else None
        self._natural_norm = natural_norm
        self.iterations = 0
        self.alpha = self.beta = self.curvature = 0.0  # curvature is dᵀBd
        self.direction_product: Array | None = None  # Bd of the last iteration
        self.met_negative_curvature = False

        self._initialize_iterate(backend.xp.zeros_like(grad), grad)
        self._grad_norm_squared = self.residual_norm_squared
        self.is_warm_started = False
        if start is not None:
            residual = backend.add_scaled(grad, product(start))
            self.is_warm_started = sum(backend.compute_dots((start, grad), (start, residual))) < 0
            if self.is_warm_started:
                self._initialize_iterate(start, residual)

    def _initialize_iterate(self, x: Array, residual: Array) -> None:
        self.x, self.residual = x, residual
        y = self._precondition(residual) if self._precondition else None
        self.direction, self._ry, squared_norms = self._backend.run(
            _compute_initial_direction, residual, y, self._diagonal
        )
        self.residual_norm_squared = self._backend.to_host(squared_norms)[self._natural_norm]

    def has_converged(self, tolerance: float) -> bool:
        """Line 2: whether ‖r‖ ≤ η‖g‖, for η = `tolerance`."""
        return self.residual_norm_squared <= tolerance**2 * self._grad_norm_squared

    def run_iteration(self, direction_product: Array | None = None) -> None:
        """Lines 3 to 12, with one product and one transfer from the device.

        If dᵀBd ≤ 0, it sets `met_negative_curvature` and leaves `x` and `direction` unchanged.

        :param direction_product: Bd, if the caller already has it.
        """
        backend, d = self._backend, self.direction
        bd = self._product(d) if direction_product is None else direction_product
        operands, precondition = (self.x, self.residual, d, bd, self._ry), self._precondition
        if precondition is None:
            x, r, next_d, ry, scalars = backend.run(_run_fused_iteration, *operands, self._diagonal)
        else:
            x, r, curvature, alpha = backend.run(_update_iterate, *operands)
            next_d, ry, scalars = backend.run(
                _update_direction, r, precondition(r), d, self._ry, curvature, alpha
            )
        curvature, alpha, beta, *squared_norms = backend.to_host(scalars)
        require_finite_product(curvature)
        self.iterations += 1
        self.direction_product, self.curvature = bd, curvature
        # Lines 3 to 5. Curvature so small that the step overflows is treated as zero.
        if curvature <= 0 or not alpha + sum(squared_norms) < float("inf"):
            self.met_negative_curvature = True
            return
        self.x, self.residual, self.direction, self._ry = x, r, next_d, ry
        self.alpha, self.beta = alpha, beta
        self.residual_norm_squared = squared_norms[self._natural_norm]

    def is_finished(self, tolerance: float, max_iterations: int) -> bool:
        """Whether CG has met curvature ≤ 0, converged, or run `max_iterations`."""
        return (
            self.met_negative_curvature
            or self.has_converged(tolerance)
            or self.iterations >= max_iterations
        )

    def solve(self, tolerance: float, max_iterations: int) -> None:
        """Iterate until `is_finished`. The solution is then `x`."""
        while not self.is_finished(tolerance, max_iterations):
            self.run_iteration()


def _compute_initial_direction(
    xp: Namespace, r: Array, y: Array | None, diagonal: Array | None
) -> tuple[Array, Array, Array]:
    """Line 1."""
    if y is None:
        y = r if diagonal is None else diagonal * r
    ry = xp.vecdot(r, y)
    return -y, ry, xp.stack([xp.vecdot(r, r), ry])


def _run_fused_iteration(
    xp: Namespace, x: Array, r: Array, d: Array, bd: Array, ry: Array, diagonal: Array | None
) -> tuple[Array, ...]:
    """Lines 6 to 11 as one kernel, for an M⁻¹ that is `diagonal` or the identity."""
    x, r, curvature, alpha = _update_iterate(xp, x, r, d, bd, ry)
    y = r if diagonal is None else diagonal * r
    return x, r, *_update_direction(xp, r, y, d, ry, curvature, alpha)


def _update_iterate(
    xp: Namespace, x: Array, r: Array, d: Array, bd: Array, ry: Array
) -> tuple[Array, ...]:
    """Lines 6 to 8. If dᵀBd ≤ 0, α is set to 1 and the caller discards the result."""
    curvature = xp.vecdot(d, bd)
    alpha = ry / xp.where(curvature > 0, curvature, ry)
    return x + alpha * d, r + alpha * bd, curvature, alpha


def _update_direction(
    xp: Namespace, r: Array, y: Array, d: Array, previous_ry: Array, curvature: Array, alpha: Array
) -> tuple[Array, Array, Array]:
    """Lines 10 and 11. It also stacks the iteration's scalars, for one transfer to the host."""
    ry = xp.vecdot(r, y)
    beta = ry / previous_ry
    return beta * d - y, ry, xp.stack([curvature, alpha, beta, xp.vecdot(r, r), ry])

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

from tests.core.reference_problems import (
    compute_model_decrease,
    create_quadratic,
    generate_quadratics,
)
from trsolver import EisenstatWalker, FisherDiagonal
from trsolver.krylov.cg import ConjugateGradient
from trsolver.krylov.lanczos import Lanczos


@pytest.mark.parametrize("preconditioned", [False, True])
@given(case=generate_quadratics(["definite", "identity"]))
def test_cg_solves_definite_systems(arrays, case, preconditioned):
    matrix, grad = case
    inverse = arrays.create_operator(np.diag(1 / np.diag(matrix))) if preconditioned else None
    cg = ConjugateGradient(
        arrays.backend, arrays.create_operator(matrix), arrays.from_numpy(grad), inverse
    )
    cg.solve(10 * arrays.eps, 100)
    assert_allclose(arrays.to_numpy(cg.x), -np.linalg.solve(matrix, grad), atol=300 * arrays.eps)


@given(case=generate_quadratics())
def test_cg_descends_and_stops_at_nonpositive_curvature(arrays, case):
    matrix, grad = case
    cg = ConjugateGradient(arrays.backend, arrays.create_operator(matrix), arrays.from_numpy(grad))
    previous_decrease = 0.0
    while not cg.is_finished(1e-3, len(grad) // 2):
        cg.run_iteration()
        x = arrays.to_numpy(cg.x)
        slack = 300 * arrays.eps * (1 + x @ x)
        assert compute_model_decrease(matrix, grad, x) >= previous_decrease - slack
        assert_allclose(arrays.to_numpy(cg.residual), matrix @ x + grad, atol=slack)
        previous_decrease = compute_model_decrease(matrix, grad, x)
    if cg.met_negative_curvature:
        d = arrays.to_numpy(cg.direction)
        assert d @ matrix @ d <= 300 * arrays.eps * d @ d


@pytest.mark.parametrize("curvature", [0.0, -1.0])
def test_cg_does_not_move_along_zero_or_negative_curvature(arrays, curvature):
    cg = ConjugateGradient(
        arrays.backend, arrays.create_operator([[curvature]]), arrays.from_numpy([1.0])
    )
    cg.solve(0.1, 10)
    assert cg.met_negative_curvature
    assert arrays.to_numpy(cg.x) == 0
    assert arrays.to_numpy(cg.direction) == -1


def test_cg_with_exact_preconditioner_needs_one_iteration(arrays):
    matrix, grad = create_quadratic("definite", 8, 0)
    inverse = arrays.create_operator(np.linalg.inv(matrix))
    cg = ConjugateGradient(
        arrays.backend, arrays.create_operator(matrix), arrays.from_numpy(grad), inverse
    )
    cg.solve(1e-4, 10)
    assert cg.iterations == 1


def test_cg_uses_warm_start_only_if_it_decreases_model(arrays):
    matrix, grad = create_quadratic("definite", 8, 0)
    solution = -np.linalg.solve(matrix, grad)
    from_solution, from_ascent_point = (
        ConjugateGradient(
            arrays.backend,
            arrays.create_operator(matrix),
            arrays.from_numpy(grad),
            start=arrays.from_numpy(start),
        )
        for start in (solution, -solution)
    )
    assert from_solution.has_converged(1e-4)
    assert not arrays.to_numpy(from_ascent_point.x).any()


@given(case=generate_quadratics())
def test_lanczos_projects_onto_an_orthonormal_basis(arrays, case):
    matrix, start = case
    lanczos = Lanczos(arrays.backend, arrays.create_operator(matrix), arrays.from_numpy(start)).run(
        50
    )
    size = len(lanczos.alphas)
    assert size <= len(start)
    basis = np.array([arrays.to_numpy(lanczos.basis.combine_vectors(row)) for row in np.eye(size)])
    tolerance = 2000 * arrays.eps
    assert_allclose(basis @ basis.T, np.eye(size), atol=tolerance)
    assert_allclose(basis @ matrix @ basis.T, lanczos.build_tridiagonal(), atol=tolerance)
    distances = np.abs(lanczos.compute_ritz_pairs()[0][:, None] - np.linalg.eigvalsh(matrix))
    assert distances.min(axis=1).max() < tolerance


def test_lanczos_stops_at_breakdown(arrays):
    product = arrays.create_operator(np.diag([1.0, 1, 1, 5, 5, 5]))
    lanczos = Lanczos(arrays.backend, product, arrays.from_numpy(np.ones(6))).run(6)
    assert_allclose(lanczos.compute_ritz_pairs()[0], [1, 5], rtol=10 * arrays.eps)


def test_eisenstat_walker_follows_equation_3_2():
    rule, golden_ratio = EisenstatWalker(), (1 + 5**0.5) / 2
    assert rule.tolerance(3.0, 0.0, 0.0) == 0.1
    assert rule.tolerance(1.0, 10.0, 0.9) == pytest.approx(0.1**golden_ratio)
    assert rule.tolerance(1e300, 1e-300, 0.1) == 0.9
    safeguarded = EisenstatWalker(safeguard=True)
    assert safeguarded.tolerance(1.0, 10.0, 0.9) == pytest.approx(0.9**golden_ratio)
    assert safeguarded.tolerance(1.0, 10.0, 0.2) == pytest.approx(0.1**golden_ratio)


def test_fisher_diagonal_is_proportional_to_equation_3_4(arrays):
    grad = np.array([0.5, -0.1, 0.0, 0.2])
    inverse = FisherDiagonal().inverse(arrays.backend, arrays.from_numpy(grad), 0.1)
    ratio = arrays.to_numpy(inverse(arrays.from_numpy((grad**2 + 0.1) ** 0.75)))
    assert_allclose(ratio, ratio[0], rtol=20 * arrays.eps)

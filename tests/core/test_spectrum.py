import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse.linalg import eigsh

from tests.core.reference_problems import ROSENBROCK, create_numpy_problem, create_quadratic
from trsolver import Spectrum

MATRIX, _ = create_quadratic("indefinite", 80, 0)
EIGENVALUES = np.linalg.eigvalsh(MATRIX)


@pytest.fixture
def spectrum(arrays):
    case = lambda x: x @ MATRIX @ x / 2, np.ones(80), lambda x: MATRIX @ x, lambda x, v: MATRIX @ v
    return Spectrum(arrays.problem(*case))


def test_extreme_eigenvalues_are_within_error_bounds(spectrum):
    for estimate, value in zip(spectrum.extremes(), EIGENVALUES[[0, -1]], strict=True):
        assert estimate.value == pytest.approx(value, abs=estimate.error + 1e-5)
        assert estimate.error < 1e-3


def test_trace_matches_eigenvalue_sum(spectrum):
    assert spectrum.trace(80) == pytest.approx((EIGENVALUES.sum(), 0), rel=1e-5)
    estimate = spectrum.trace(60)
    assert abs(estimate.value - EIGENVALUES.sum()) < 3 * estimate.error < 0.25 * EIGENVALUES.sum()


def test_density_matches_spectral_moments(spectrum):
    density = spectrum.density(30, 20)
    assert density.weights[density.nodes < 0].sum() == pytest.approx(
        np.mean(EIGENVALUES < 0), abs=0.04
    )
    assert density.weights @ density.nodes**2 == pytest.approx(np.mean(EIGENVALUES**2), rel=0.06)
    grid = np.linspace(-15, 15, 2000)
    assert np.trapezoid(density.smoothed(grid), grid) == pytest.approx(1, abs=1e-5)


def test_linear_operator_works_with_eigsh(spectrum):
    largest = eigsh(spectrum.linear_operator(), k=3, which="LA", v0=np.ones(80))[0]
    assert_allclose(largest, EIGENVALUES[-3:], rtol=1e-4)


def test_spectrum_uses_given_point():
    spectrum = Spectrum(create_numpy_problem(ROSENBROCK), [1, 1])
    assert_allclose(spectrum.linear_operator() @ np.eye(2), [[802, -400], [-400, 200]])
    with pytest.raises(ValueError, match="shape"):
        Spectrum(create_numpy_problem(ROSENBROCK), np.ones(3))

"""Data and assertions that the framework-specific tests share."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import entropy

from trsolver import TRSolver

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=12)
IMAGES = RNG.normal(size=(12, 8, 8, 2))
TOKENS = RNG.integers(7, size=(12, 5))
FEATURES = RNG.normal(size=(12, 4))
DROPOUT_MAX_FRACTION = 0.3  # dropout on a narrow layer leaves an irreducible loss


def assert_products_match_differences(problem):
    """Compare the gradient and the Hessian product with central differences, in float64."""
    x = np.asarray(problem.x0)
    x = x + 0.05 * np.random.default_rng(0).normal(size=len(x))
    u, v = (problem.backend.draw_normal(np.random.default_rng(s), problem.x0) for s in (1, 2))
    point, step = problem.linearize(x), 1e-7 * np.asarray(v)
    slope = (problem.loss(x + step) - problem.loss(x - step)) / 2e-7
    assert_allclose(np.asarray(point.grad) @ np.asarray(v), slope, rtol=1e-5)
    difference = np.asarray(problem.grad(x + step) - problem.grad(x - step)) / 2e-7
    assert np.abs(difference).max() > 1e-3
    assert_allclose(np.asarray(point.hvp(v)), difference, atol=1e-6 * np.abs(difference).max())
    if problem.has_gauss_newton:
        gu, gv = np.asarray(point.gnvp(u)), np.asarray(point.gnvp(v))
        assert_allclose(gu @ np.asarray(v), gv @ np.asarray(u), rtol=1e-8)
        assert gv @ np.asarray(v) > 0


def compute_label_entropy(labels):
    """Return the cross-entropy of the best constant predictor of `labels`."""
    return entropy(np.unique(labels, return_counts=True)[1])


def compute_mean_loss(problem):
    """Return the loss on all of the data, averaged over dropout masks."""
    sampler = problem.create_sampler(np.random.default_rng(0), None)
    return np.mean([sampler.draw_sample(None, None, 1.0).loss(problem.x0) for _ in range(20)])


def assert_trains(problem, constant_loss=None, max_fraction=0.1, max_iter=300):
    """Train, and require a loss below `max_fraction` of that of the best constant predictor.

    The run stops at a fifth of that bound, which leaves a margin for dropout noise. Only
    stochastic steps use much of `max_iter`.

    :param constant_loss: that predictor's loss. The default is its cross-entropy on `LABELS`.
    """
    if constant_loss is None:
        constant_loss = compute_label_entropy(LABELS)
    max_loss = max_fraction * constant_loss
    initial_loss = problem.loss(problem.x0)
    assert initial_loss > max_loss
    TRSolver(problem).run(max_iter=max_iter, target_loss=max_loss / 5)
    assert compute_mean_loss(problem) < min(max_loss, 0.8 * initial_loss)

"""Fits two overlapping peaks on a decaying background. It needs no framework."""

import matplotlib.pyplot as plt
import numpy as np

from trsolver import FunctionProblem, TRSolver


def evaluate_spectrum(b, x):
    peaks = (
        height * np.exp(-(((x - center) / width) ** 2)) for height, center, width in (b[2:5], b[5:])
    )
    return b[0] * np.exp(-b[1] * x) + sum(peaks)


x = np.linspace(0, 250, 300)
true_parameters = [100, 0.01, 90, 110, 20, 70, 150, 18]
initial_guess = [50, 0.02, 50, 90, 30, 50, 170, 30]
observed = evaluate_spectrum(true_parameters, x) + np.random.default_rng(0).normal(0, 2.5, x.shape)

result = TRSolver(
    FunctionProblem(x0=initial_guess, residuals=lambda b: evaluate_spectrum(b, x) - observed)
).run()
print(result)
print(f"largest relative error {np.abs(np.abs(result.x) / true_parameters - 1).max():.2e}")

plt.plot(x, observed, ".", color="0.6", label="measured")
plt.plot(x, evaluate_spectrum(initial_guess, x), "--", label="initial guess")
plt.plot(x, evaluate_spectrum(result.x, x), label="fit")
plt.legend()
plt.savefig("curve_fit.png")

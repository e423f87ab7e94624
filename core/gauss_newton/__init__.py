"""The Levenberg-Marquardt trust-region step for a sum of squared residuals."""

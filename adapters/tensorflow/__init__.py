"""The TensorFlow adapter."""

from trsolver.adapters.tensorflow.problem import TFProblem

__all__ = ["TFProblem"]

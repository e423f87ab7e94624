"""The optional interface of a model that predicts targets from inputs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from trsolver.problems.trainable import ParameterBlock, TrainableProblem


class FitStatistics(NamedTuple):
    """The current weights' fit to a sample of the training data, in evaluation mode."""

    loss: float  # without weight decay
    constant_loss: float  # of the best constant output that was tried
    input_scales: tuple[float, float] | None  # of the smallest and the largest float column
    target_scale: float | None  # of real-valued targets
    uses_smallest_input: bool  # whether the column of the smallest scale affects the outputs


@runtime_checkable
class SupervisedProblem(Protocol):
    validation_resolution: float  # validation losses below this count as equal

    def measure_fit(self) -> FitStatistics | None:
        """Return None if the loss is not a function of one output array and the targets."""

    def split_holdout(self) -> TrainableProblem | None:
        """Return a problem on the same model that validates on a part of the training rows.

        Return None unless the model can memorize its data, and nothing else limits overfitting.
        """


def is_multilayer(blocks: Sequence[ParameterBlock]) -> bool:
    """False for a generalized linear model, and for a formula with scalar or vector parameters."""
    return sum(len(block.shape) > 1 for block in blocks) > 1

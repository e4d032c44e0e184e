"""What prediction asks of each way to draw a model's outputs."""

from abc import ABC, abstractmethod

from bayesfly.common.inputs import Inputs, TaskKey
from bayesfly.likelihoods.outputs import DeferredOutputs, Outputs

_VALUES_AT_ONCE = 2**20


class Route(ABC):
    """Draws outputs for clean rows. All rows meet the same draws, which the seed fixes.

    Attributes:
        width: The most numbers that one draw of one row holds at a time.
    """

    width: int

    @abstractmethod
    def sample(
        self, x: Inputs, samples: int, seed: int, task: TaskKey
    ) -> Outputs | DeferredOutputs:
        """It changes nothing: not the model, its modes or torch's random state."""

    def rows_at_once(self, samples: int) -> int:
        return min(max(_VALUES_AT_ONCE // (samples * self.width), 16), 1024)

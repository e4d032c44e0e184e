"""What the learner asks of an engine."""

from abc import ABC, abstractmethod

import numpy as np

from bayesfly.common.inputs import Inputs
from bayesfly.inference.engines.binding import Binding
from bayesfly.likelihoods.prediction import Outputs

Task = int | str | None


class Engine(ABC):
    """Runs blocks of clean steps on one binding, with noise keyed on (seed, step)."""

    name: str

    def __init__(self, binding: Binding, samples: int, seed: int) -> None:
        self.binding = binding
        self.samples = samples if binding.rule.bayesian else 1
        self.seed = seed

    @staticmethod
    def obstacle(binding: Binding) -> str | None:
        """Why this engine cannot run the model, or None if it can."""
        return None

    @abstractmethod
    def run(
        self, x: Inputs, y: np.ndarray, batch: int, task: Task, probs: np.ndarray | None = None
    ) -> np.ndarray:
        """Learn from consecutive batches of ``batch`` rows, advancing the model's clock.

        Returns the summed loss and the number of hits of each step's prediction, (steps, 2). If a
        step overflows, it changes nothing, and only the steps before it are returned. An engine
        that learns by gradients also writes each row's predicted probabilities to ``probs``.
        """

    def prepare(self, batch: int) -> None:  # noqa: B027
        """Do what is slow and changes nothing, such as compiling, while Ctrl-C still works."""

    def prepare_outputs(self, x: Inputs) -> None:  # noqa: B027
        """Called before a step whose `outputs` are wanted, for engines that learn without them."""

    @abstractmethod
    def outputs(self) -> Outputs:
        """The latest step's outputs from before it learned."""

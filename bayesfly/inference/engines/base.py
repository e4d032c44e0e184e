"""What the learner asks of an engine."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from bayesfly.common.batch import Categories
from bayesfly.common.inputs import Inputs, TaskKey
from bayesfly.inference.engines.binding import Binding
from bayesfly.likelihoods.outputs import Outputs


class Block(NamedTuple):
    """Clean rows, to be learned in consecutive steps of ``batch``.

    Attributes:
        x: The model's inputs, or its front's features.
        weights: How many times each row counts, for a head that learns in closed form.
        probs: Receives each row's predicted probabilities, from an engine that takes gradients.
        keep_outputs: Whether `Engine.outputs` will be asked for.
        categories: A table's, for a head that reads them beside the code.
        together: Whether the labels of all rows came at once.
        repeated: Whether the model has learned these rows before, so that they tell nothing of its
            errors.
        errors: In the place of ``probs``, receives `Likelihood._standard_errors`.
    """

    x: Inputs
    y: np.ndarray
    batch: int
    task: TaskKey = None
    weights: np.ndarray | None = None
    probs: np.ndarray | None = None
    keep_outputs: bool = False
    categories: Categories | None = None
    together: bool = False
    repeated: bool = False
    errors: np.ndarray | None = None


class Engine(ABC):
    """Runs blocks of clean steps on one binding, with noise keyed on (seed, step)."""

    name: str

    def __init__(self, binding: Binding, samples: int, seed: int) -> None:
        self.binding = binding
        self.samples = samples if binding.rule.bayesian else 1
        self.seed = seed

    @staticmethod
    def why_unsupported(binding: Binding) -> str | None:
        """Why this engine cannot run the model, or None if it can."""
        return None

    @abstractmethod
    def run(self, block: Block) -> np.ndarray:
        """Learn from the block, advancing the model's clock.

        Returns the summed loss and the number of hits of each step's prediction, (steps, 2). If a
        step overflows, it changes nothing, and only the steps before it are returned.
        """

    def is_ready(self, block: Block) -> bool:
        """Whether `prepare` has nothing to do."""
        return True

    def prepare(self, block: Block) -> None:  # noqa: B027
        """Do what is slow and changes nothing, such as compiling, while Ctrl-C still works."""

    @abstractmethod
    def outputs(self) -> Outputs:
        """The latest step's outputs from before it learned."""

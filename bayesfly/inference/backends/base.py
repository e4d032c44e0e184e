"""What the learner and prediction ask of a backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesfly.common.batch import Batch
from bayesfly.inference.backends.binding import Binding
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.likelihoods.outputs import DeferredOutputs, Outputs


@dataclass(slots=True)
class Steps:
    """The steps that a backend is to take on a batch, and the place for what comes of them.

    All results are of the predictions made before each step.

    Attributes:
        size: The rows of each step.
        scores: Receives each step's summed loss, and its hits or NaN, (steps, 2).
        probs: May receive each row's class probabilities, (rows, classes). It starts as NaN.
        errors: In regression, may receive each row's errors in deviations instead.
        intervals: In a table's regression, may receive means and 90% intervals, (rows, 3, outputs).
        together: Whether the labels of all rows came at once, after all had been predicted.
        keep_outputs: Whether ``outputs`` is wanted.
        done: The backend sets it to the number of steps that it has taken, even if it raises.
        outputs: Receives those of the last step.
    """

    size: int
    scores: np.ndarray
    probs: np.ndarray | None = None
    errors: np.ndarray | None = None
    intervals: np.ndarray | None = None
    together: bool = False
    keep_outputs: bool = False
    done: int = 0
    outputs: Outputs | None = None


@dataclass(eq=False)
class Backend(ABC):
    """Does the arithmetic on clean rows. It checks no input, and keeps no books.

    An instance learns for one `Binding`, and is dropped with it when the model changes. Noise is a
    function of ``binding.seed`` and of the step's number, counted from ``model.training.steps``.

    Attributes:
        name: What ``engine=`` and `FitResult.engine` call it.
    """

    binding: Binding
    name: ClassVar[str]

    @staticmethod
    @abstractmethod
    def why_unsupported(model: PreparedModel, binding: Binding | None) -> str | None:
        """Why it cannot learn under this binding, or predict if that is None. None if it can."""

    def suits(self, size: int) -> bool:
        """Whether to take it by default for steps of so many rows, and not a later backend."""
        return True

    @abstractmethod
    def learn(self, batch: Batch, steps: Steps) -> None:
        """Take the steps in order. One that would overflow changes nothing, and ends the call."""

    def learn_one(self, batch: Batch, steps: Steps) -> None:
        """`learn` for a single row, with the same result, if there is a quicker way to it."""
        self.learn(batch, steps)

    @staticmethod
    @abstractmethod
    def predict(
        model: PreparedModel, batch: Batch, samples: int, seed: int
    ) -> Outputs | DeferredOutputs:
        """Outputs under draws that all rows share. It changes nothing, nor torch's random state."""

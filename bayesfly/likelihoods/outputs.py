"""What a model puts out, before a likelihood has read it as a prediction."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From an interval's level to its half-width, in predictive standard deviations.
IntervalScale = Callable[[float], float]
# From probabilities (n, classes) to corrected ones, which keep each row's most probable class.
Calibration = Callable[[np.ndarray], np.ndarray]


class Belief(NamedTuple):
    """A head's posterior over each row's outputs, as independent Gaussians.

    Attributes:
        mean: The logits, or in regression the targets, (n, outputs).
        deviation: Their standard deviations, (n, outputs) or (n, 1).
        novelty: The head's own score for unfamiliar rows, (n,), if it has one.
        probs: The class probabilities, if the head knows them better than draws would.
        noise: In regression, the noise variance of each row, if the head estimates it.
        interval_scale: In regression, a function from an interval's level to its half-width in
            standard deviations, in place of the normal distribution's.
    """

    mean: np.ndarray
    deviation: np.ndarray
    novelty: np.ndarray | None = None
    probs: np.ndarray | None = None
    noise: np.ndarray | None = None
    interval_scale: IntervalScale | None = None


class DeferredBelief(NamedTuple):
    """Functions that work out each row's most probable class, and the rest, if they are wanted.

    They give the belief of this moment, whenever and from whichever thread they are called.
    """

    labels: Callable[[], np.ndarray]
    resolve: Callable[[], Belief]


class Outputs(NamedTuple):
    """A model's outputs under draws from its posterior.

    Attributes:
        draws: (samples, rows, ...).
        stochastic: False if the model has no posterior, so that all draws are the same.
        belief: What the draws were taken from, if that is known in closed form.
        calibration: The head's correction of the draws' mean probabilities.
        last_layers_axis: If the draws have further axes, the one that the last layer writes: 1 or
            -1, counted from the rows, or None if that is not clear.
    """

    draws: np.ndarray
    stochastic: bool = True
    belief: Belief | None = None
    calibration: Calibration | None = None
    last_layers_axis: int | None = None

    @property
    def novelty(self) -> np.ndarray | None:
        return None if self.belief is None else self.belief.novelty

    @property
    def interval_scale(self) -> IntervalScale | None:
        return None if self.belief is None else self.belief.interval_scale


class DeferredOutputs(NamedTuple):
    """The outputs that follow from a `DeferredBelief`."""

    labels: Callable[[], np.ndarray]
    resolve: Callable[[], Outputs]


def resolved(found: Belief | DeferredBelief) -> Belief:
    return found.resolve() if isinstance(found, DeferredBelief) else found

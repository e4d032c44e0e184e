"""A regression's targets on the way to the model, and its answers on the way back."""

from typing import Self

import numpy as np

from bayesfly.common.state import State
from bayesfly.kernels.tables import outliers

_FEWEST = 32  # targets, among which one can be called a stray


class TargetScale:
    """The model learns (y - centre) / spread. Each attribute has an entry for each output.

    Attributes:
        constant: Whether all targets have equalled the centre, so that any spread would do.
        floor: 0 while no target has been negative, and minus infinity afterwards.
        largest: The distances from the centre by which `strays` are told.
    """

    def __init__(self, outputs: int) -> None:
        self.centre, self.spread = np.zeros(outputs), np.ones(outputs)
        self.constant, self.floor = np.zeros(outputs, bool), np.zeros(outputs)
        self.largest = np.zeros((outputs, outliers.KEPT))

    def note_signs(self, y: np.ndarray) -> None:
        self.floor[(y < 0).any(axis=0)] = -np.inf

    def fit(self, y: np.ndarray) -> np.ndarray:
        """Take the scale from these targets. Returns which rows are not strays, in hindsight."""
        self.centre, self.largest = np.median(y, axis=0), np.zeros_like(self.largest)
        distances, kept = np.abs(y - self.centre), np.ones(len(y), bool)
        outliers.find(self.largest, distances, 0, np.zeros(len(y), bool))
        if len(y) >= _FEWEST:
            fence = outliers.MARGIN * np.sort(distances, axis=0)[-1 - outliers.KEPT]
            kept = ((distances <= fence) | ((fence == 0) & (len(y) < outliers.ENOUGH))).all(axis=1)
        if not kept.any():
            kept = ~kept
        unit = distances[kept].max(axis=0)
        self.constant = unit == 0
        spread = unit * np.sqrt(np.mean((distances[kept] / np.where(unit, unit, 1)) ** 2, axis=0))
        self.spread = np.where(self.constant, np.where(self.centre, abs(self.centre), 1), spread)
        return kept

    def observe(self, y: np.ndarray, seen: int) -> np.ndarray:
        """Returns which of these rows, that follow ``seen`` others, are not strays."""
        distances, found = np.abs(y - self.centre), np.zeros(len(y), bool)
        outliers.find(self.largest, distances, seen, found)
        found[: max(_FEWEST - seen, 0)] = False
        for output in np.flatnonzero(self.constant & distances[~found].any(axis=0)):
            column = distances[~found, output]
            self.spread[output], self.constant[output] = column[np.argmax(column > 0)], False
        return ~found

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return (y - self.centre) / self.spread

    def restored(self, answers: np.ndarray) -> np.ndarray:
        """In the targets' own units, (..., outputs)."""
        return np.maximum(self.centre + self.spread * answers, self.floor)

    def state_dict(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state_dict(cls, state: State, outputs: int) -> Self:
        new = cls(outputs)
        for name, array in vars(new).items():
            array[:] = state[name]
        return new

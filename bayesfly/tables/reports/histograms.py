"""How each column's values are spread, lately and before. Counts alone are kept, never values."""

from typing import Self

import numpy as np

from bayesfly.common.batch import Categories
from bayesfly.common.state import State

BINS = np.linspace(-6, 6, 49)  # their centres, in standardised units
RECENT, EARLIER, AMOUNTS = range(3)
_STEP = BINS[1] - BINS[0]
_HANDED_DOWN, _KEPT = 0.5, 0.975  # at each `age`: of the recent counts, and of the earlier ones


class Histograms:
    """Of standardised numbers, and of the units of categories.

    Attributes:
        rows: (2,), the RECENT and the EARLIER rows, which the counts are out of.
        numbers: (2, inputs, bins).
        units: (3, units): how often each was present, and the sum of its AMOUNTS in all rows.
        slots: (units,): the slot in which each stands, or -1 for a flag or a word.
    """

    def __init__(self) -> None:
        self.rows, self.numbers = np.zeros(2), np.zeros((2, 0, len(BINS)))
        self.units, self.slots = np.zeros((3, 0)), np.zeros(0, np.int64)

    def count(self, x: np.ndarray, categories: Categories) -> None:
        (units, amounts, columns), inputs = categories, x.shape[1]
        self.make_room(inputs, int(units.max(initial=0)) + 1)
        bins = np.rint((x.clip(BINS[0], BINS[-1]) - BINS[0]) / _STEP).astype(int)
        counts = np.bincount(
            (bins + len(BINS) * np.arange(inputs)).ravel(), None, inputs * len(BINS)
        )
        self.rows[RECENT] += len(x)
        self.numbers[RECENT, :inputs] += counts.reshape(inputs, -1)
        if units.size:
            self.units[RECENT] += np.bincount(units[amounts != 0], None, len(self.slots))
            self.units[AMOUNTS] += np.bincount(units.ravel(), amounts.ravel(), len(self.slots))
            self.slots[units[:, :columns]] = np.arange(columns)

    def make_room(self, inputs: int, units: int) -> None:
        """An input has been 0 in all rows before it was added."""
        if (more := inputs - self.numbers.shape[1]) > 0:
            self.numbers = np.pad(self.numbers, ((0, 0), (0, more), (0, 0)))
            self.numbers[:, -more:, len(BINS) // 2] = self.rows[:, None]
        if (more := units - len(self.slots)) > 0:
            self.units = np.pad(self.units, ((0, 0), (0, more)))
            self.slots = np.pad(self.slots, (0, more), constant_values=-1)

    def age(self) -> None:
        counted = self.units[RECENT] + self.units[EARLIER]
        for counts in (self.rows, self.numbers, self.units):
            counts[EARLIER] = _KEPT * counts[EARLIER] + _HANDED_DOWN * counts[RECENT]
            counts[RECENT] *= 1 - _HANDED_DOWN
        self.units[AMOUNTS] *= (self.units[RECENT] + self.units[EARLIER]) / (counted + 1e-300)
        for counts in (self.numbers, self.units):  # which would else become subnormal, and slow
            counts[np.abs(counts) < 1e-30] = 0

    def state_dict(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        new = cls()
        new.make_room(state["numbers"].shape[1], len(state["slots"]))
        for name, array in vars(new).items():
            array[:] = state[name]
        return new

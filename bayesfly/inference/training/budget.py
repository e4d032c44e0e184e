"""Choose, as the rows pass, the few whose labels are worth having."""

import copy
import math
import random
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bayesfly.common import checks
from bayesfly.common.state import State

_RECENT_LABELS = 10  # a row is compared with as many rows as bring this many labels
_MOST_RECENT_ROWS = 2000
_SLACK = 4  # labels by which the spending may run ahead of the budget
_AT_RANDOM = 0.1  # of the labels, since a model that is sure can still be wrong after a drift


@dataclass
class Budget:
    """Asks for the labels of the rows whose value is among the highest of late.

    ::

        credit = share * seen - asked
        wanted = the fraction of recent rows with more value < share * exp(credit / slack)

    The credit holds the rate at ``share`` however the values drift, and nothing is asked below
    ``-slack``. Ties, and a tenth of the choices, go by chance keyed on (seed, row).
    """

    share: float
    seen: int = 0
    asked: int = 0
    recent: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if checks.positive("budget", self.share) > 1:
            raise ValueError(f"budget is a share of the labels, up to 1: got {self.share}")
        self.recent = np.array(self.recent, dtype=np.float64)

    def choose(self, values: np.ndarray, seed: int) -> np.ndarray:
        """Which of the next rows to ask about. A higher value is more worth a label."""
        return np.array([self._wants(value, seed) for value in values.tolist()], dtype=bool)

    def copy(self) -> Self:
        return copy.copy(self)  # `recent` is replaced, and never written to

    def state_dict(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        return cls(**state)

    def _wants(self, value: float, seed: int) -> bool:
        chance = random.Random(seed << 64 | self.seen).random
        credit = self.share * self.seen - self.asked
        rate = self.share * math.exp(min(credit / _SLACK, 50)) if credit > -_SLACK else 0
        ahead, level = np.count_nonzero(self.recent > value), np.count_nonzero(self.recent == value)
        rank = (ahead + chance() * (level + 1)) / (len(self.recent) + 1)
        wanted = rank < rate * (1 - _AT_RANDOM) or chance() < rate * _AT_RANDOM or self.share == 1
        kept = min(round(_RECENT_LABELS / self.share), _MOST_RECENT_ROWS)
        self.recent = np.append(self.recent[1 - kept :], value)
        self.seen, self.asked = self.seen + 1, self.asked + int(wanted)
        return bool(wanted)

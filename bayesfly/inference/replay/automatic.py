"""What a learner rehearses when neither a rule nor a replay is named."""

import numpy as np

from bayesfly.common.batch import Inputs, are_class_labels
from bayesfly.inference.replay.base import Learned
from bayesfly.inference.replay.gaussian import GaussianReplay
from bayesfly.kernels.ood.layout import LIFETIME

_MOST_NUMBERS, _LEAST_RANK = 2**24, 4  # wide rows of many classes get a lower rank, or no replay


class AutomaticReplay(GaussianReplay):
    """Gaussian replay that rests while every class keeps appearing, and refuses no stream.

    Where absent classes tend to come back soon, it rehearses one row for each real one: more would
    slow the model down in following the stream. What the model learned elsewhere is kept as classes
    of its own, before the stream's, which are therefore absent once the stream goes on.
    """

    name = "auto"
    _period = 32
    _least_share = 1 / 16

    def _accepts(self, x: Inputs, y: np.ndarray, classes: int) -> bool:
        if not isinstance(x, np.ndarray) or x.dtype.kind != "f" or not are_class_labels(y):
            return False
        if self.memory and tuple(self.memory["shape"]) != x.shape[1:]:
            if x.ndim > 2:  # images of many sizes
                return False
            self.memory = {}  # the model has gained inputs
        if not self.memory:
            rank = min(self.rank, _MOST_NUMBERS // max(classes * x[0].size, 1) - 1)
            if rank < _LEAST_RANK or not x[0].size:
                return False
            self.rank = rank
        return True

    @property
    def _resting(self) -> bool:
        return not self.memory or not self.memory["verdict"][0]

    @property
    def _rehearsed(self) -> int:
        from bayesfly.kernels import absence

        return 1 if not self._resting and self.memory["verdict"] == absence.RECURRING else self.rows

    def _steps_alike(self, y: np.ndarray, batch: int, window: float) -> int:
        y = y + self._past
        return self._tally(self._table(y), y, self.seen, batch, window)[0]

    def remember(self, learned: Learned) -> None:
        self._remember(learned._replace(y=learned.y + self._past), self._past)

    def _remember_past(self, learned: Learned, classes: int) -> None:
        past = self._past or classes
        if learned.y.max() < past:  # else the model has grown since
            self._remember(learned._replace(batch=len(learned.y)), past)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        x, y = super().draw(count, rng)
        return x, np.where(y < self._past, y, y - self._past)

    @property
    def _past(self) -> int:
        return int(self.memory["past"][0]) if self.memory else 0

    def _remember(self, learned: Learned, past: int) -> None:
        table, y = self._table(learned.y), learned.y
        verdict = self._tally(table, y, learned.before, learned.batch, learned.window)[1]
        super().remember(learned)
        self.memory |= {"classes": table, "verdict": np.array([verdict]), "past": np.array([past])}

    def _table(self, y: np.ndarray) -> np.ndarray:
        """A copy of the classes' tallies, with room for these labels."""
        from bayesfly.kernels import absence

        old = self.memory.get("classes", np.zeros((0, absence.FIELDS)))
        table = np.zeros((max(len(old), int(y.max()) + 1), absence.FIELDS))
        table[: len(old)] = old
        return table

    def _tally(
        self, table: np.ndarray, y: np.ndarray, seen: int, batch: int, window: float
    ) -> tuple[int, int]:
        from bayesfly.kernels import absence

        age, verdict = LIFETIME * window, 0 if self._resting else int(self.memory["verdict"][0])
        return absence.tally(table, y, seen, batch, self._period, age, verdict)

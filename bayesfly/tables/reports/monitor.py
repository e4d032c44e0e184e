"""Keep count of how an estimator fares on rows before it learns them, window by window."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from bayesfly.common.batch import Batch, Categories
from bayesfly.common.state import State, prefixed, section
from bayesfly.models.training_state import TrainingState
from bayesfly.ood.detector import InputSketch
from bayesfly.ood.scoring import Scorer
from bayesfly.tables.columns.layout import padded
from bayesfly.tables.reports.histograms import Histograms

WINDOW = 250  # rows
LEVEL, THRESHOLD = 0.9, 0.95  # of the sets and intervals, and of `ood_score`
LOSS, COVERED, JUDGED, FLAGGED, SCORED = range(5)  # the sums of a window
_MOST_WINDOWS = 400
_MOST_SCORED = 128  # rows of one batch
_SCORED_EVERY = 11  # single rows, of which one is scored
_ENTRIES = 5  # of a waiting row
_MOST_WAITING, _MOST_UNRANKED = 1000, 4000  # rows
_LEAST_PROBABILITY = 1e-6


class Monitor:
    """For each batch, call `measure` before it is learned, then any `judge`, and last `count`.

    Attributes:
        rows: That have been counted.
        windows: By their numbers, the sums of the latest.
    """

    def __init__(self) -> None:
        self.rows, self.histograms = 0, Histograms()
        self.windows: dict[int, np.ndarray] = {}
        self.training = TrainingState()  # the model's
        self._waiting: list[Any] = []  # single rows, one after another
        self._before: InputSketch | None = None
        self._regression, self._room = False, 0
        self._sketch: InputSketch | None = None  # that the following were measured against
        self._measured: list[tuple[np.ndarray, ...]] = []  # rows' numbers, measures and novelty

    def measure(self, x: np.ndarray, is_novel: np.ndarray) -> None:
        """``is_novel`` marks the rows that are flagged for a category, whatever their numbers."""
        self._measure(self.training.sketch, sample(len(x), _MOST_SCORED), x, is_novel)

    def judge(
        self, chosen: np.ndarray, y: np.ndarray, answers: np.ndarray, sets: Any = None
    ) -> None:
        """Take what was said of the ``chosen`` rows of the batch, whose targets are ``y``.

        Args:
            answers: Probabilities (rows, classes); or means, and the lower and upper ends of
                intervals, (rows, 3, outputs).
            sets: For classes, if they are not the sketch's.
        """
        if y.ndim > 1:
            mean, low, high = answers.swapaxes(0, 1)
            losses, covered = np.abs(y - mean).mean(1), ((low <= y) & (y <= high)).mean(1)
        else:
            if sets is None:
                sets = Scorer(self.training.sketch, None, 0).sets({"probs": answers}, LEVEL)
            given = np.arange(len(y)), y
            losses, covered = -np.log(answers[given].clip(_LEAST_PROBABILITY)), sets[given]
        self._add(self.rows + chosen, LOSS, losses, covered)

    def count(self, batch: Batch) -> None:
        for part in _windows(self.rows, len(batch.x)):
            assert batch.categories is not None
            self.histograms.count(batch.x[part], batch.categories.rows(part))
            self.rows += part.stop - part.start
            if not self.rows % WINDOW:
                self.histograms.age()

    def count_one(self, batch: Batch, y: float, answer: np.ndarray | None, is_novel: bool) -> None:
        """All three for a single row, just learned. Those that wait share their shapes.

        Their flags come from the sketch as it was before the first of them.
        """
        waiting = self._waiting
        if not waiting:
            self._room = _ENTRIES * min(16 + self.rows // 4, _MOST_WAITING)  # a young sketch moves
            self._regression, self._before = batch.y.ndim > 1, copy.deepcopy(self.training.sketch)
        said = b"" if answer is None else answer.tobytes()
        waiting += batch.x.tobytes(), batch.categories, y, said, is_novel
        if len(waiting) >= self._room:
            self.catch_up()

    def catch_up(self) -> None:
        """Take in the single rows that wait."""
        if not (rows := len(self._waiting) // _ENTRIES):
            return
        numbers, categories, y, said, is_novel = (
            self._waiting[i::_ENTRIES] for i in range(_ENTRIES)
        )
        x = np.frombuffer(bytearray().join(numbers), np.float32).reshape(rows, -1)
        before, self._before, self._waiting = self._before, None, []
        if len(chosen := np.arange(-self.rows % _SCORED_EVERY, rows, _SCORED_EVERY)):
            self._measure(before, chosen, x, np.array(is_novel))
        chosen, answers = np.flatnonzero(list(map(len, said))), b"".join(said)
        if answers and self._regression:
            self.judge(chosen, np.array(y)[chosen, None], np.frombuffer(answers).reshape(-1, 3, 1))
        elif answers:
            probs = np.frombuffer(answers, np.float32).reshape(len(chosen), -1)
            self.judge(chosen, np.array(y)[chosen], probs)
        self.count(Batch(x, categories=_stacked(categories)))

    def settle(self) -> None:
        """Bring the sums up to date."""
        self.catch_up()
        self._rank()

    def _measure(
        self, sketch: InputSketch | None, chosen: np.ndarray, x: np.ndarray, is_novel: np.ndarray
    ) -> None:
        live, measured = self.training.sketch, self._measured
        since = measured[0][0][0] if measured else self.rows
        if live is not self._sketch or self.rows > since + min(WINDOW + since // 2, _MOST_UNRANKED):
            self._rank()
        if sketch is not None and live is not None and sketch.width == live.width == x.shape[1]:
            self._sketch = live
            self._measured.append((self.rows + chosen, sketch.measure(x[chosen]), is_novel[chosen]))

    def _rank(self) -> None:
        """Sorting the sketch's own measures is slow, so it waits for many rows."""
        if self._sketch is not None and self._measured:
            rows, measures, is_novel = map(np.concatenate, zip(*self._measured, strict=True))
            scores = self._sketch.ranks().score(measures, None, False)
            self._add(rows, FLAGGED, (scores > THRESHOLD) | is_novel)
        self._sketch, self._measured = None, []

    def _add(self, rows: np.ndarray, first: int, *figures: np.ndarray) -> None:
        """To the sums from ``first`` on, of which the one after them counts the rows."""
        terms = np.column_stack([*figures, np.ones(len(rows))])
        numbers = rows // WINDOW
        for window in dict.fromkeys(numbers.tolist()):
            sums = self.windows.setdefault(window, np.zeros(SCORED + 1))
            sums[first : first + terms.shape[1]] += terms[numbers == window].sum(axis=0)
        for window in sorted(self.windows)[:-_MOST_WINDOWS]:
            del self.windows[window]

    def state_dict(self) -> State:
        self.settle()
        windows = np.array([[n, *sums] for n, sums in self.windows.items()]).reshape(-1, SCORED + 2)
        counts = prefixed("counted_", self.histograms.state_dict())
        return counts | {"rows": np.array([self.rows]), "windows": windows}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        new = cls()
        new.histograms = Histograms.from_state_dict(section("counted_", state))
        windows = np.array(state["windows"]).reshape(-1, SCORED + 2)
        new.rows, new.windows = int(state["rows"][0]), {int(row[0]): row[1:] for row in windows}
        return new

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return vars(self)


def sample(rows: int, most: int) -> np.ndarray:
    """The positions of some rows, evenly spread."""
    return np.linspace(0, rows - 1, min(rows, most)).round().astype(int)


def _windows(first: int, rows: int) -> Iterator[slice]:
    cuts = sorted({0, *range(-first % WINDOW, rows, WINDOW), rows})
    return itertools.starmap(slice, itertools.pairwise(cuts))


def _stacked(rows: list[Categories]) -> Categories:
    if rows[0] is rows[-1] and len(set(map(id, rows))) == 1:  # as in a table of numbers alone
        return rows[0].rows(np.zeros(len(rows), int))
    units, amounts, columns = zip(*rows, strict=True)
    if len({row.size for row in units}) > 1:
        return Categories(padded(units, 0), padded(amounts, 0), columns[0])
    shape = len(rows), units[0].size
    joined = (
        np.frombuffer(b"".join(map(np.ndarray.tobytes, a)), a[0].dtype) for a in (units, amounts)
    )
    return Categories(next(joined).reshape(shape), next(joined).reshape(shape), columns[0])

"""Keep count of how an estimator fares on rows before it learns them, window by window."""

import itertools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from bayesfly.common.batch import Batch, Categories
from bayesfly.common.state import State, prefixed, section
from bayesfly.ood.detector import InputSketch, OODDetector
from bayesfly.ood.scoring import Scorer
from bayesfly.tables.columns.layout import padded
from bayesfly.tables.reports.histograms import Histograms

WINDOW = 250  # rows
LEVEL, THRESHOLD = 0.9, 0.95  # of the sets and intervals, and of `ood_score`
LOSS, COVERED, JUDGED, FLAGGED, SCORED = range(5)  # the sums of a window
_MOST_WINDOWS = 400
_MOST_SCORED = 128  # rows of one batch
_EVERY = 11  # single rows, of which one is scored
_MOST_WAITING, _MOST_UNRANKED = 500, 4000  # rows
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
        self.detector = OODDetector()  # the model's
        self._waiting: list[tuple[bytes, Any, float, bytes]] = []  # single rows
        self._regression = False
        self._sketch: InputSketch | None = None  # that the following were measured against
        self._measured: list[tuple[Any, np.ndarray]] = []  # rows' numbers, and their measures
        self._has_new: list[Any] = []

    def measure(self, x: np.ndarray, is_novel: np.ndarray) -> None:
        """``is_novel`` marks the rows that are flagged for a category, whatever their numbers."""
        chosen = sample(len(x), _MOST_SCORED)
        self._measure(self.rows + chosen, x[chosen], is_novel[chosen])

    def measure_one(self, x: np.ndarray, is_novel: bool) -> None:
        if not (row := self.rows + len(self._waiting)) % _EVERY:
            self._measure([row], x, [is_novel])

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
                sets = Scorer(self.detector.sketch, None, 0).sets({"probs": answers}, LEVEL)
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

    def count_one(self, batch: Batch, y: float, answer: np.ndarray | None) -> None:
        """`judge` and `count` for a single row. Those that wait must share their shapes."""
        said = b"" if answer is None else answer.tobytes()
        self._waiting.append((batch.x.tobytes(), batch.categories, y, said))
        self._regression = batch.y.ndim > 1
        if len(self._waiting) >= _MOST_WAITING:
            self.catch_up()

    def catch_up(self) -> None:
        """Take in the single rows that wait."""
        if not (rows := len(self._waiting)):
            return
        (x, categories, y, said), self._waiting = zip(*self._waiting, strict=True), []
        if said[0] and self._regression:
            answers = np.frombuffer(b"".join(said)).reshape(rows, 3, 1)
            self.judge(np.arange(rows), np.array(y)[:, None], answers)
        elif said[0]:
            probs = np.frombuffer(b"".join(said), np.float32).reshape(rows, -1)
            self.judge(np.arange(rows), np.array(y), probs)
        units, amounts, columns = zip(*categories, strict=True)
        joined = Categories(_stacked(units), _stacked(amounts), columns[0])
        self.count(
            Batch(np.frombuffer(b"".join(x), np.float32).reshape(rows, -1), None, None, joined)
        )

    def settle(self) -> None:
        """Bring the sums up to date."""
        self.catch_up()
        self._rank()

    def _measure(self, rows: Any, x: np.ndarray, is_novel: Any) -> None:
        sketch, measured = self.detector.sketch, self._measured
        if sketch is not self._sketch or (
            measured and rows[0] > measured[0][0][0] + _MOST_UNRANKED
        ):
            self._rank()
        if sketch is not None and sketch.width == x.shape[1]:
            self._sketch = sketch
            self._measured.append((rows, sketch.measure(x)))
            self._has_new.append(is_novel)

    def _rank(self) -> None:
        """Sorting the sketch's own measures is slow, so it waits for many rows."""
        if self._sketch is not None and self._measured:
            rows, measures = map(np.concatenate, zip(*self._measured, strict=True))
            scores = self._sketch.ranks().score(measures, None, False)
            self._add(rows, FLAGGED, (scores > THRESHOLD) | np.concatenate(self._has_new))
        self._sketch, self._measured, self._has_new = None, [], []

    def _add(self, rows: np.ndarray, first: int, *figures: np.ndarray) -> None:
        """To the sums from ``first`` on, of which the one after them counts the rows."""
        terms = np.column_stack([*figures, np.ones(len(rows))])
        for window in np.unique(rows // WINDOW).tolist():
            sums = self.windows.setdefault(window, np.zeros(SCORED + 1))
            sums[first : first + terms.shape[1]] += terms[rows // WINDOW == window].sum(axis=0)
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


def _stacked(rows: tuple[Any, ...]) -> np.ndarray:
    if len(set(map(np.size, rows))) > 1:
        return padded(rows, 0)
    return np.frombuffer(b"".join(rows), rows[0].dtype).reshape(len(rows), rows[0].size)

"""A live stream's single rows, which are learned at once and booked as one block.

The scales, the replay and the OOD detector end up the same however their rows are cut, and a block
costs them little more than one row does. So they can wait until somebody asks for them.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesfly.common.batch import Batch
from bayesfly.inference.backends.base import Steps
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.ood.detector import Source
from bayesfly.ood.scoring import StepScorer

MOST_ROWS, MOST_BYTES = 1024, 2**19


class Backlog:
    """Rows of one form. It holds their bytes, since a live source may fill its buffers again.

    Args:
        first: The first of them, not yet learned.
        steps: For one row. It serves them all.
        room: The rows after which something is due, such as a check of the scale.
        book: Takes a block of learned rows, and what was predicted for them.
        books_at_once: Whether to call it for each row, so that only the detector waits.
    """

    def __init__(
        self,
        model: PreparedModel,
        first: Batch,
        steps: Steps,
        room: int,
        source: Source,
        book: Callable[[Batch, np.ndarray | None], None],
        books_at_once: bool,
    ) -> None:
        self.steps, self.room, self._source, self._book = steps, room, source, book
        self._detector, self._lock = model.training.detector, model.training.lock
        self._books_at_once, self._first, self._form = books_at_once, first, _form(first)
        self._transform = model.input_transform()
        self._by_row = steps.errors if steps.probs is None else steps.probs
        self._forms = [
            (a.dtype, a.shape[1:]) for a in (first.x, first.y, self._by_row) if a is not None
        ]
        # A list for each array: a tuple for each row would keep the garbage collector busy.
        self._x: list[bytes] = []
        self._y: list[bytes] = []
        self._answers: list[bytes] = []
        self._scorers: dict[int, weakref.ref[StepScorer]] = {}  # by row
        self._fed = 0  # rows that the detector has had

    def takes(self, batch: Batch) -> bool:
        """A table's encoder hands over the same batch again and again, with new values."""
        return self.room > 0 and (batch is self._first or _form(batch) == self._form)

    def add(self, batch: Batch, scorer: StepScorer | None) -> None:
        """Take a row that has just been learned, with the scorer of any prediction for it."""
        if scorer is not None:
            self._scorers[len(self._x)] = weakref.ref(scorer)
            scorer.catch_up = self.feed_detector
        self._x.append(batch.x.tobytes())
        self._y.append(batch.y.tobytes())
        if self._by_row is not None:
            self._answers.append(self._by_row.tobytes())
        self.room -= 1
        if self._books_at_once:
            self._book(batch, self.steps.probs)

    def feed_detector(self) -> None:
        """Each scorer that is still wanted reads the sketch just before its own row joins it."""
        with self._lock:
            if (first := self._fed) == len(self._x):
                return
            (x, y, probs, errors), scorers = self._arrays(first), self._scorers
            x, self._scorers, self._fed = self._transform(x), {}, len(self._x)
            wanted = {row - first: found for row, weak in scorers.items() if (found := weak())}
            starts = sorted({0, *wanted})
            for start, stop in zip(starts, [*starts[1:], len(x)], strict=True):
                if start in wanted:
                    wanted[start].read(
                        self._detector.sketch, self._source.gain, x[start : start + 1]
                    )
                rest = (None if part is None else part[start:] for part in (probs, errors))
                self._detector.learn(self._source, x[start:stop], y[start:], *rest)

    def close(self) -> None:
        self.feed_detector()
        if self._x and not self._books_at_once:
            x, y, probs, _ = self._arrays(0)
            self._book(Batch(x, y), probs)
        self._x, self._y, self._answers, self._fed, self.room = [], [], [], 0, 0

    def _arrays(self, first: int) -> list[Any]:
        """The inputs, targets, probabilities and errors from that row on."""
        rows, lists = len(self._x) - first, (self._x, self._y, self._answers)
        x, y, *by_row = (
            np.frombuffer(bytearray().join(parts[first:]), dtype).reshape(rows, *shape)
            for parts, (dtype, shape) in zip(lists, self._forms, strict=False)
        )
        kept = by_row[0] if by_row else None
        return [x, y, None, kept] if self.steps.probs is None else [x, y, kept, None]


def _form(batch: Batch) -> tuple[object, ...]:
    x, y, _, categories, task, _ = batch
    return x.shape, x.dtype, y.shape, y.dtype, task, categories is None

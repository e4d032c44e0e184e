"""Hold a live stream's rows back, so that a sketch can take many of them in one call."""

import itertools
import weakref
from typing import Any, NamedTuple, Protocol

import numpy as np

from bayesfly.ood.sketch import InputSketch

_MOST_WAITING = 64


class Lesson(NamedTuple):
    """The arguments of `InputSketch.learn`, and whether the rows are a network's features."""

    x: np.ndarray
    labels: np.ndarray | None
    classes: int
    window: float
    probs: np.ndarray | None
    gain: np.ndarray | None
    of_features: bool
    targets: np.ndarray | None = None
    errors: np.ndarray | None = None


class Visitor(Protocol):
    def visit(self, sketch: InputSketch | None) -> None: ...


class SketchQueue:
    """No reader can tell that rows have waited, since a sketch is the same however they are cut."""

    def __init__(self) -> None:
        self._sketch: InputSketch | None = None
        self._waiting: list[Lesson] = []
        self._visitors: list[tuple[int, weakref.ref[Visitor]]] = []

    def current(self) -> InputSketch | None:
        """The sketch, after all that has been waiting."""
        waiting, visitors, done = self._waiting, self._visitors, 0
        self._waiting, self._visitors = [], []
        for place, reference in visitors:
            if (visitor := reference()) is not None:
                self._learn(waiting[done:place])
                visitor.visit(self._sketch)
                done = place
        self._learn(waiting[done:])
        return self._sketch

    def replace(self, sketch: InputSketch | None) -> None:
        self.current()
        self._sketch = sketch

    def add(self, lesson: Lesson) -> None:
        """Its arrays have to stay as they are until `current`, which a block gets at once."""
        self._waiting.append(lesson)
        if len(lesson.x) > 1 or len(self._waiting) == _MOST_WAITING:
            self.current()

    def show(self, visitor: Visitor) -> None:
        """Show it the sketch as of this moment, unless it is dropped before that is worked out."""
        self._visitors.append((len(self._waiting), weakref.ref(visitor)))
        if len(self._visitors) > _MOST_WAITING:
            self.current()

    def _learn(self, lessons: list[Lesson]) -> None:
        for _, alike in itertools.groupby(lessons, _form):
            first, *others = alike
            columns = zip(*map(_arrays, [first, *others]), strict=True)
            x, labels, probs, *real = (
                np.concatenate(parts) if others and parts[0] is not None else parts[0]
                for parts in columns
            )
            kind = x.shape[1], labels is not None, first.of_features
            if self._sketch is None or self._sketch.kind != kind:  # other rows start a new one
                self._sketch = InputSketch(*kind)
            self._sketch.learn(x, labels, first.classes, first.window, probs, first.gain, *real)

    def __getstate__(self) -> dict[str, Any]:
        self.current()
        return vars(self)


def _arrays(lesson: Lesson) -> tuple[Any, ...]:
    return lesson.x, lesson.labels, lesson.probs, lesson.targets, lesson.errors


def _form(lesson: Lesson) -> tuple[object, ...]:
    x, labels, classes, window, probs, gain, of_features, targets, errors = lesson
    given = labels is None, probs is None, targets is None or targets.shape[1], errors is None
    return x.shape[1], given, classes, window, id(gain), of_features

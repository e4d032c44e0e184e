"""What a model's sketch gets to see of one block."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from bayesfly.common.inputs import Shape
from bayesfly.inference.engines.base import Block
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.prepared.familiarity import StepScorer
from bayesfly.inference.prepared.trunk import extra_pass
from bayesfly.inference.replay.base import are_class_labels


class Glimpse:
    """All of its inputs, or its first step's features from before the weights changed."""

    def __init__(self, binding: Binding, block: Block) -> None:
        self._binding, self._block = binding, block
        reader, batch = binding.prepared.reader, block.batch
        self._of_features = reader.needs_features(block.x)
        period = reader.period(batch) if self._of_features else 1
        self._window = binding.rule.window * batch / period
        self._due = binding.record.steps % period == 0
        self._rows: np.ndarray | None = None
        if not self._of_features:
            self._rows = reader.rows(block.x, block.task)

    def looking(self) -> AbstractContextManager[None]:
        """To stand around the engine's call, with which the features share any frozen layers."""
        wanted = self._of_features and (self._due or self._block.keep_outputs)
        return extra_pass(self._read_features) if wanted else nullcontext()

    def _read_features(self) -> None:
        block = self._block
        self._rows = self._binding.prepared.reader.rows(block.x[: block.batch], block.task)

    def scorer(self) -> StepScorer:
        """For the prediction that a single step returns. Take it before `remember`."""
        rows = None if self._rows is None else self._rows.copy()  # a live source may fill it again
        return StepScorer(self._binding.record, self._binding.prepared.reader.gain, rows)

    def remember(self, learned: int, outputs: Shape) -> None:
        """Hand the sketch those of the block's first ``learned`` rows that it is to see."""
        rows, y, probs = self._rows, self._block.y, self._block.probs
        if rows is None or not self._due or not rows.shape[1]:
            return
        if learned < len(y) or len(rows) < len(y):
            count = min(learned, len(rows))
            rows, y, probs = rows[:count], y[:count], None if probs is None else probs[:count]
        labels, classes = (y, outputs[0]) if are_class_labels(y) else (None, 1)
        if labels is None and probs is not None:  # soft labels
            labels, classes = y.argmax(1), outputs[0]
        if probs is not None and math.isnan(probs[0, 0]):
            probs = None
        gain = self._binding.prepared.reader.gain
        record = self._binding.record
        record.remember(rows, labels, classes, self._window, probs, gain, self._of_features)

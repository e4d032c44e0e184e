"""What a model's sketch gets to see of one block."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from bayesfly.common.inputs import Shape
from bayesfly.inference.engines.base import Block
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.prepared.familiarity import StepScorer
from bayesfly.inference.prepared.model import PreparedModel
from bayesfly.inference.prepared.trunk import extra_pass
from bayesfly.inference.replay.base import are_class_labels
from bayesfly.ood.detector import Lesson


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
        """Hand the sketch those of the block's first ``learned`` rows that it is to see.

        Of rows that come again it wants only the features, which move as the model learns.
        """
        rows, block = self._rows, self._block
        if rows is not None and self._due and (self._of_features or not block.repeated):
            block = block._replace(probs=None) if block.repeated else block
            remember(self._binding.prepared, rows[:learned], block, outputs, self._window)


def remember(
    prepared: PreparedModel, rows: np.ndarray | None, block: Block, outputs: Shape, window: float
) -> None:
    """Feed the model's sketch what its reader has made of the block's first rows."""
    if rows is None or not rows.shape[1]:
        return
    y, probs = block.y[: len(rows)], None if block.probs is None else block.probs[: len(rows)]
    labels, classes, targets = None, 1, None
    if are_class_labels(y) or probs is not None:
        labels, classes = y if y.ndim == 1 else y.argmax(1), outputs[0]
    elif y.dtype.kind == "f":  # a target at each pixel or token counts by the row's mean
        targets = y.reshape(len(y), -1)
        targets = targets.mean(1, keepdims=True) if len(outputs) > 1 else targets
    if probs is not None and math.isnan(probs[0, 0]):
        probs = None
    errors = None if block.errors is None or math.isnan(block.errors[0, 0]) else block.errors
    lesson = Lesson(
        rows,
        labels,
        classes,
        window,
        probs,
        prepared.reader.gain,
        prepared.reader.needs_features(block.x),
    )
    prepared.record.teach(
        lesson._replace(targets=targets, errors=None if errors is None else errors[: len(rows)])
    )

"""A short way for the commonest live step: one clean row and its class number, on fused kernels.

Such a step takes less time than the general path spends on finding out what it was given. The
result is the same, and whatever is not plainly of this kind takes the general path.
"""

from functools import partial
from typing import Any, cast

import numpy as np

from bayesfly.common.inputs import LARGEST_VALUE
from bayesfly.inference.engines.base import Block
from bayesfly.inference.engines.choice import Engines
from bayesfly.inference.engines.fused.engine import FusedEngine
from bayesfly.inference.prepared.familiarity import StepScorer
from bayesfly.inference.training.state import LearnerState
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.likelihoods.prediction import DeferredPrediction, Prediction
from bayesfly.models.stack import Stack
from bayesfly.ood.detector import Lesson

_WIDEST = 4096  # beyond it the step itself is what counts
_WHOLE_NUMBERS = (int, np.integer)


class Lane:
    """Opened by a step of this kind on the general path, and valid as long as its engines."""

    engine_name = FusedEngine.name

    def __init__(self, engines: Engines, state: LearnerState, first: Block) -> None:
        self.engines, self._state = engines, state
        self._binding = binding = engines.binding
        self._workspace = cast(FusedEngine, engines.for_batch(1)).workspace(first)
        self._features, self._classes = binding.prepared.structure.widths or (0, 0)
        self._window, self._reader = state.rule.window, binding.prepared.reader
        self._coder, self._head = binding.prepared.coder, binding.prepared.structure.head
        self._scaler, self._stack = binding.prepared.scaler, cast(Stack, binding.stack)
        self.scores = np.empty((1, 2))  # the latest step's loss and hit

    @staticmethod
    def suits(engines: Engines, state: LearnerState, block: Block) -> bool:
        structure = engines.binding.prepared.structure
        replay = None if state.rehearsal is None else state.rehearsal.replay
        at_rest = replay is None or (replay._period > 1 and replay._resting and bool(replay.memory))
        plain = not structure.has_front and at_rest and block.probs is not None
        if not plain or block.y.shape != (1,) or block.y.dtype.kind != "i":
            return False
        narrow = structure.widths is not None and structure.widths[0] <= _WIDEST
        return narrow and isinstance(engines.for_batch(1), FusedEngine)

    def learn(self, x: Any, y: Any) -> bool:
        """Whether the sample was learned. If not, it needs a closer look."""
        row = self._accept(x, y)
        return row is not None and self._learn(row, y)

    def step(self, x: Any, y: Any) -> Prediction | None:
        """As `Trainer.step`, or None if the sample was not learned."""
        if (row := self._accept(x, y)) is None:
            return None
        state, head = self._state, self._head
        scorer = StepScorer(self._binding.record, self._reader.gain, self._reader.rows(row, None))
        calibration = None if head is None else head.calibration()
        if not self._learn(row, y):
            return None
        draws = self._workspace.outputs()
        scorer.outputs = Outputs(draws, stochastic=state.rule.bayesian, calibration=calibration)
        return DeferredPrediction(
            partial(state.likelihood._summarise, scorer.outputs), None, scorer
        )

    def _accept(self, x: Any, y: Any) -> np.ndarray | None:
        """The input as a new float32 row, if the sample is plainly clean."""
        if (rehearsal := self._state.rehearsal) is not None and not rehearsal.replay._resting:
            return None
        if self._scaler.checks_next_input:
            return None
        if type(x) is not np.ndarray or x.size != self._features or x.dtype.char not in "fd":
            return None
        if not isinstance(y, _WHOLE_NUMBERS) or not 0 <= int(y) < self._classes:
            return None
        row = x.reshape(1, -1)
        return row.astype(np.float32) if float(np.vdot(row, row)) <= LARGEST_VALUE**2 else None

    def _learn(self, row: np.ndarray, label: int) -> bool:
        state, record = self._state, self._binding.record
        y, probs = np.array((label,), np.int64), np.empty((1, self._classes), np.float32)
        cells, values = (
            (None, self._stack.scaled(row)) if self._coder is None else self._coder.sparse(row)
        )
        self._binding.mark_sampling()
        if not self._workspace.step(values, cells, y, self.scores, probs):
            return False
        record.steps += 1
        record.likelihood = state.likelihood
        state.task_samples[""] += 1
        if self._head is not None and self._head._observes:
            self._head.observe(probs, y)
        if state.rehearsal is not None:
            state.rehearsal.note(row, y, self._window)
        self._scaler.observe_one(row, y)
        row, gain = cast(np.ndarray, self._reader.rows(row, None)), self._reader.gain
        record.sketch_queue.add(Lesson(row, y, self._classes, self._window, probs, gain, False))
        return True

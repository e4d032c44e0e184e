"""A short way for the commonest live step: one clean row and its class number, into linear layers.

Such a step takes less time than the general path spends on finding out what it was given. The
result is the same, and whatever is not plainly of this kind takes the general path.
"""

from typing import Any

import numpy as np

from bayesfly.common.inputs import LARGEST_VALUE
from bayesfly.inference.engines.base import Block
from bayesfly.inference.engines.choice import Engines
from bayesfly.inference.training.state import LearnerState
from bayesfly.models.sketch.queue import Lesson

_WIDEST = 4096  # beyond it the step itself is what counts
_WHOLE_NUMBERS = (int, np.integer)


class Lane:
    """Opened by a step of this kind on the general path, and valid as long as its engines."""

    def __init__(self, engines: Engines, state: LearnerState) -> None:
        self.engines, self.engine, self._state = engines, engines.for_batch(1), state
        self._binding = binding = engines.binding
        self._features, self._classes = binding.prepared.structure.widths or (0, 0)
        self._labels, self._probs_shape = np.arange(self._classes)[:, None], (1, self._classes)
        self._window = state.rule.window

    @staticmethod
    def suits(engines: Engines, state: LearnerState, block: Block) -> bool:
        structure = engines.binding.prepared.structure
        plain = structure.expansion is None and state.rehearsal is None
        if not plain or block.y.shape != (1,) or block.y.dtype.kind != "i":
            return False
        narrow = structure.widths is not None and structure.widths[0] <= _WIDEST
        return narrow and engines.for_batch(1).name == "fused"

    def accept(self, x: Any, y: Any) -> Block | None:
        """The sample as a block with arrays of its own, or None if it needs a closer look."""
        if type(x) is not np.ndarray or x.size != self._features or x.dtype.char not in "fd":
            return None
        if not isinstance(y, _WHOLE_NUMBERS) or not 0 <= (label := int(y)) < self._classes:
            return None
        flat = x.ravel()
        if not float(np.vdot(flat, flat)) <= LARGEST_VALUE**2:
            return None
        probs = np.empty(self._probs_shape, np.float32)
        return Block(flat.astype(np.float32)[None], self._labels[label], 1, None, None, probs)

    def learn(self, block: Block) -> np.ndarray:
        """As `Trainer.learn`."""
        binding, state = self._binding, self._state
        binding.mark_sampling()
        self.engine.prepare(block)  # other batch sizes may have taken its workspace's place
        scores = self.engine.run(block)
        if len(scores):
            binding.record.likelihood = state.likelihood
            state.task_samples[""] += 1
            lesson = Lesson(block.x, block.y, self._classes, self._window, block.probs, None, False)  # type: ignore[arg-type]
            binding.record.sketch_queue.add(lesson)
        return scores

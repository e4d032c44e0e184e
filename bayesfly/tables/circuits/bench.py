"""The arrays for one row under the adaptive head, laid out once so that a step allocates none."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from bayesfly.common import records
from bayesfly.inference.prepared.codes import Coder
from bayesfly.models.fly import FlyModel
from bayesfly.models.heads.adaptive import storage
from bayesfly.models.heads.adaptive.head import AdaptiveHead
from bayesfly.models.heads.adaptive.job import Job
from bayesfly.models.heads.adaptive.state import MEAN
from bayesfly.tables.circuits import encoding, scale

_LARGEST_MATRIX = 200_000  # synapses, zeros included, up to which the dense encoder is faster


class Bench:
    """It lasts until the model grows. A row that is predicted, then learned, is read only once.

    Args:
        model: With the adaptive head.
        scales: Of the numbers.
        regression: Whether the targets are numbers.
        weigh: Turns a row's weight into the one that the head is given.
        learned: Is told each learned row's inputs, its target, and the answer from before.

    Attributes:
        numbers: The present row's, (1, numbers).
        keys: Its keys, and ``cells`` their cells.
    """

    def __init__(
        self,
        model: FlyModel,
        scales: np.ndarray,
        regression: bool,
        weigh: Callable[[float], float],
        learned: Callable[[bytes, float, list[float]], None],
    ) -> None:
        head = self._head = cast(AdaptiveHead, model.head)
        self._scales, self._learned, self._run = scales, learned, head.kernel()
        self._weigh = weigh
        (self.state, held), sizes = head.arrays(), head.sizes
        slots, targets = head.groups + sizes.inputs, head.out_features if regression else 1
        self.row = storage.blank_rows(1, sizes.inputs, sizes.active_cells, slots, targets)
        self.numbers = np.zeros((1, len(scales)))
        self.keys: list[int] = []
        self.cells: list[int] = []
        self._job = Job(sizes, self.state, held, self.row, sizes.outputs)
        # Python reads and writes single numbers fastest through memory views.
        self._means: Any = self._job.answers[0, MEAN].data
        self._targets: Any = self.row.targets[0].data
        self._alarm = records.as_numbers(self.state.alarm)[0].data
        narrow = sizes.inputs * sizes.kenyon_cells <= _LARGEST_MATRIX
        self._matrix = encoding.matrix_of(model.expansion) if narrow else None
        self._coder = Coder(model.expansion)
        self._outputs_read = 0  # for the present row, so 0 if it has not been read

    def place(self, keys: list[int], cells: list[int]) -> None:
        self.cells = [-1]  # which no row has, in case Ctrl-C falls before the end
        empty = [0] * (self.row.categories.shape[1] - len(keys))
        self.row.categories[0] = cells + empty
        self.row.amounts[0] = [key != 0 for key in keys + empty]
        self._outputs_read, self.keys, self.cells = 0, keys, cells

    def encode(self, inputs: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
        if self._matrix is None:
            cells[:], values[:] = self._coder.sparse(inputs)
        else:
            encoding.encode(inputs, self._matrix, self._head.in_features, cells, values)

    def answer(self, learning: bool = False) -> list[float]:
        """The probabilities, or the predicted targets."""
        row, outputs = self.row, self._head.out_features
        read, self._outputs_read = self._outputs_read, 0  # until it is done: Ctrl-C may fall
        changed = scale.standardise(self._scales, self.numbers, learning, False, row.inputs)
        again = not changed and outputs == read
        if not again:
            self.encode(row.inputs, row.cells, row.values)
        self._run(self._job.parcel, outputs, learning, again)
        self._outputs_read = outputs
        return self._means[:outputs].tolist()

    def learn(self, y: float, weight: float) -> tuple[list[float], bool]:
        """Learn a class number or a single target.

        Returns the answer from before, and whether the drift alarm sounded.
        """
        self._targets[0], self._targets[1] = self._weigh(weight), y
        alarms = self._alarm[-1]
        answer = self.answer(True)
        self._learned(self.row.inputs.tobytes(), y, answer)
        return answer, self._alarm[-1] > alarms

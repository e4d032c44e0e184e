"""One dict under the adaptive head, in arrays that are laid out once so that a step allocates none.

It calls the kernels that a `Batch` reaches through the `Learner`, and gives the same result. A
learner's checks would cost several times as much as the step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from bayesfly.inference.engines.base import Block
from bayesfly.inference.prepared.codes import Coder
from bayesfly.inference.prepared.model import prepare
from bayesfly.inference.training import glimpse
from bayesfly.kernels import records
from bayesfly.kernels.adaptive import storage
from bayesfly.kernels.adaptive.arguments import Job
from bayesfly.kernels.adaptive.state import LEARN, MEAN, PREDICT
from bayesfly.kernels.compiler import jit
from bayesfly.kernels.expansion import dense_code
from bayesfly.kernels.tables import scale
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.heads.adaptive import AdaptiveHead
from bayesfly.models.training_state import training_state
from bayesfly.tables.columns.single_row import SingleRowReader
from bayesfly.tables.pipeline import Pipeline

_LARGEST_MATRIX = 200_000  # synapses, zeros included, up to which the dense encoder is faster
_BACKLOG = 128  # rows, which the sketch of the inputs takes together


class OneRow:
    """It lasts until the model or the columns grow. A row is read once to predict and to learn."""

    def __init__(self, pipeline: Pipeline) -> None:
        model, encoder = pipeline.model, pipeline.encoder
        head = self._head = cast(AdaptiveHead, model.head)
        self._pipeline, self._scales = pipeline, encoder.scales
        self._layout, self._reader = encoder.columns.layout, SingleRowReader(encoder.columns.layout)
        (self._state, held), sizes = head.arrays(), head.sizes
        slots = self._layout.slots + self._layout.numbers
        targets = head.out_features if pipeline.config.regression else 1
        self._row = storage.blank_rows(1, sizes.inputs, sizes.active_cells, slots, targets)
        self._keys: list[int] | None = []
        self._units: list[int] = []
        self._job = Job(sizes, self._state, held, self._row, sizes.outputs)
        # Python reads and writes single numbers fastest through memory views.
        self._means: Any = self._job.answers[0, MEAN].data
        self._targets: Any = self._row.targets[0].data
        self._alarm = records.as_numbers(self._state.alarm)[0].data
        narrow = sizes.inputs * sizes.kenyon_cells <= _LARGEST_MATRIX
        self._encode = self._encoder(model.expansion, narrow)
        scaling = self._scales, self._reader.numbers, True, True, self._row.inputs
        self._standardise = jit.specialised(scale.standardise, *scaling)
        self._run = jit.specialised(head.kernel(), self._job.parcel, 1, LEARN, True)
        self._outcome = scale.UNCHANGED
        self._outputs_read = 0  # for the present row, so 0 if it has not been read
        self._backlog: list[tuple[bytes, float, list[float]]] = []  # rows, targets and answers

    def _encoder(self, expansion: FlyExpansion, narrow: bool) -> Callable[[], None]:
        """A function that writes the code of the row's inputs."""
        row, cells, coder = self._row, expansion.kenyon_cells, Coder(expansion)
        if narrow:
            parts = expansion.indices, expansion.strengths, expansion.offsets
            wiring = [
                np.array(d) if p is None else p.numpy()
                for p, d in zip(parts, (0, 1, 0), strict=True)
            ]
            arguments = (
                row.inputs,
                dense_code.matrix_of(expansion.in_features, *wiring),
                cells,
                row.cells,
                row.values,
            )
            return partial(jit.specialised(dense_code.encode, *arguments), *arguments)

        def encode() -> None:
            row.cells[:], row.values[:] = coder.sparse(row.inputs)

        return encode

    def is_current(self) -> bool:
        encoder = self._pipeline.encoder
        same_columns = encoder.columns.layout is self._layout and encoder.scales is self._scales
        return same_columns and self._head.arrays()[0] is self._state

    def read(self, x: Any, learning: bool) -> bool:
        """Lay the dict out. Returns False if it is faulty, or would make anything grow."""
        if not self._reader.read(x, learning):
            return False
        keys = units = self._reader.keys
        if keys:
            vocabulary, sizes = self._pipeline.encoder.vocabulary, self._head.sizes
            if learning and (
                vocabulary.room_with(keys) > sizes.categories
                or (sizes.delay and len(keys) > sizes.slots)
            ):
                return False
            units = vocabulary.listed(keys, learning)
        if units != self._units or keys != self._keys:
            self._keys = None  # which no row has, in case Ctrl-C falls before the end
            empty = [0] * (self._row.categories.shape[1] - len(keys))
            self._row.categories[0] = units + empty
            self._row.amounts[0] = [key != 0 for key in keys + empty]
            self._outputs_read, self._units, self._keys = 0, units, keys
        return True

    def answer(self, learning: bool = False) -> list[float]:
        """The probabilities, or the predicted targets."""
        row, outputs = self._row, self._head.out_features
        read, self._outputs_read = self._outputs_read, 0  # until it is done: Ctrl-C may fall
        numbers = self._reader.numbers
        outcome = self._standardise(self._scales, numbers, learning, True, row.inputs)[1]
        again = outcome == scale.UNCHANGED and outputs == read
        if not again:
            self._encode()
        self._run(self._job.parcel, outputs, LEARN if learning else PREDICT, again)
        self._outputs_read, self._outcome = outputs, outcome
        return self._means[:outputs].tolist()

    def learn(self, y: float, weight: float) -> tuple[list[float], bool]:
        """Learn a class number or a single target.

        Returns the answer from before, and whether the drift alarm sounded.
        """
        pipeline, alarms = self._pipeline, self._alarm[-1]
        pipeline.total_weight += weight
        seen = pipeline.encoder.rows = pipeline.encoder.rows + 1
        self._targets[0], self._targets[1] = weight * seen / pipeline.total_weight, y
        if y < 0:
            pipeline.encoder.targets.floor[0] = -np.inf
        answer = self.answer(True)
        self._backlog.append((self._row.inputs.tobytes(), y, answer))
        if len(self._backlog) == _BACKLOG or self._outcome == scale.WANTS_MORE:
            self.catch_up()
        if self._outcome == scale.WANTS_MORE:
            pipeline.add_inputs()
        return answer, self._alarm[-1] > alarms

    def catch_up(self) -> None:
        """Do the bookkeeping that has been put off, before the learner is used."""
        if not self._backlog:
            return
        (rows, y, answers), self._backlog = zip(*self._backlog, strict=True), []
        inputs = np.frombuffer(bytearray().join(rows), np.float32).reshape(len(y), -1)
        model, window = self._pipeline.model, self._pipeline.learner.rule.window
        training_state(model).steps += len(y)
        if self._pipeline.config.regression:
            block = Block(inputs, np.array(y)[:, None], 1)
        else:
            block = Block(inputs, np.array(y), 1, probs=np.array(answers, np.float32))
        glimpse.remember(prepare(model), inputs, block, (len(answers[0]),), window)

"""Lay out a stack of linear layers for the training loop at one batch size, and run it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesfly.common import threads
from bayesfly.kernels.compiler import jit
from bayesfly.kernels.compiler.simd import LANES
from bayesfly.kernels.memory import aligned_zeros, padded
from bayesfly.kernels.network import (
    RuleForm,
    by_cell,
    dense,
    layout,
    losses,
    steps,
    updates,
    worker_pool,
)
from bayesfly.kernels.network.layout import Field, Plan
from bayesfly.kernels.network.sparse import Narrowing

_NO_PROBS = np.zeros((0, 0), np.float32)
# A layer's step costs about a microsecond for this many weights, and again for each 4 input rows.
_WEIGHTS_A_MICROSECOND = 2500
_LEAST_PIECE_MICROSECONDS = 20  # less than this does not repay handing it to another thread


class LayerArrays(NamedTuple):
    """A layer's own memory, which is trained in place.

    Attributes:
        tensors: For the weight and any bias, the rule's slots, and then under a Bayesian rule the
            prior's mean and deviation.
    """

    relu: bool
    tensors: list[list[np.ndarray]]


class Workspace:
    """The table and the buffers of one stack.

    Args:
        active: The cells that fire for a row, or 0 if the input is dense.
        loss: The name of the likelihood's kernel.
        state: The likelihood's own estimates.
        period: The steps between two applications of forgetting, or 0.
    """

    def __init__(
        self,
        layers: list[LayerArrays],
        active: int,
        form: RuleForm,
        loss: str,
        state: np.ndarray,
        batch: int,
        samples: int,
        seed: int,
        period: int,
    ) -> None:
        self._layers, self._batch, self._samples = layers, batch, samples
        self._shapes = [layer.tensors[0][0].shape for layer in layers]  # outputs, then inputs
        self._bayesian, self._slots, self._coded = form.rule.bayesian, len(form.slots), active > 0
        self._buffers: dict[int, np.ndarray] = {}
        self._wide_microseconds = 0.0  # what the layers that threads may share cost a step
        rule, coded, k = form.rule, self._coded, active
        self._options = np.array([*form.numbers.values(), 0.0])

        width, self._out_features = self._shapes[0][1], self._shapes[-1][0]
        # Narrowing multiplies batch rows by batch x k columns, and scattering sweeps the width.
        narrow = coded and rule.skips_zero_gradient and batch * batch * k <= 4 * width
        scatter = coded and batch > 1 and not narrow
        columns = padded(min(width, batch * k) if narrow else width)
        # The second row is where the next sample waits at batch 1.
        table = self._table(1 if scatter else max(batch, 2), columns)
        last = table[-2]
        outputs = self._buffers[last[Field.OUT]].reshape(batch, samples, -1)
        self._outputs = outputs[..., : self._out_features].swapaxes(0, 1)
        score = np.zeros(2 + max(len(state), 1 + self._out_features))

        tasks = {
            Plan.PROJECT: dense.projection(rule.bayesian),
            Plan.UPDATE: updates.task_for(form, updates.update),
            Plan.LOSS: losses.compiled(loss),
        }
        if len(layers) > 1:
            tasks[Plan.PROPAGATE] = dense.propagation(rule.bayesian)
        if batch == 1 and not narrow:
            tasks[Plan.UPDATE_AND_PROJECT] = updates.task_for(form, updates.update_and_project)
        if period:
            tasks[Plan.FORGET] = updates.task_for(form, updates.forget)
        settings = {
            Plan.BATCH: batch,
            Plan.SAMPLES: samples,
            Plan.SEED: seed,
            Plan.DEPTH: len(layers),
            Plan.DRAWS: self._draws(),
            Plan.PERIOD: period,
            Plan.OPTIONS: self._options.ctypes.data,
            Plan.TOTAL: self._zeros(padded(self._out_features)),
            Plan.SCORE: score.ctypes.data,
        } | {entry: task.address for entry, task in tasks.items()}
        plan = np.array([settings.get(entry, 0) for entry in Plan], np.int64)
        narrowing = self._narrow(table[0], k, columns) if narrow else None
        single = self._scatter(table[0]) if scatter else None
        self._memory = steps.Memory(plan, table, score, float(rule.noise_scale), narrowing, single)

        # Taking no step compiles the loop.
        cells, y = np.zeros((0, 0), np.int32) if coded else None, np.zeros(0)
        self._no_step = _arguments(state, 0, _NO_PROBS, cells, y, np.zeros((0, 2)), None)
        steps.run(self._memory, worker_pool.ALONE, *self._no_step)
        if self._wide_microseconds:
            worker_pool.prepare()

    def run(self, *given: Any) -> int:
        """Take one step for each row of the scores, and return how many succeeded.

        The arguments are those of `steps.run` from ``state`` on, with the targets as they are.
        """
        arguments = _arguments(*given)
        narrowing, whole = self._memory.narrowing, self._memory.table[-1]
        x, count = arguments[2], len(arguments[5])

        def main(control: np.ndarray) -> int:
            return int(steps.run(self._memory, control, *arguments))

        if narrowing is not None and count > 1 and by_cell.repays(whole, narrowing, x.size):
            with by_cell.transposed(whole, narrowing, self._layers[0].tensors[0][: self._slots]):
                return self._on_threads(main, count)
        return self._on_threads(main, count)

    def step(self, *given: Any) -> int:
        """`run` for one row. Nothing checks that the arrays are contiguous, 2-D and typed."""
        if self._wide_microseconds:
            return self.run(*given)
        return int(self._loop(self._memory, worker_pool.ALONE, *_arguments(*given)))

    @cached_property
    def _loop(self) -> Callable[..., float]:
        return jit.specialised(steps.run, self._memory, worker_pool.ALONE, *self._no_step)

    def _on_threads(self, main: Callable[[np.ndarray], int], count: int) -> int:
        size = int(self._wide_microseconds / _LEAST_PIECE_MICROSECONDS)
        size = size and min(size, threads.threads_for(count * self._wide_microseconds))
        return worker_pool.run(main, size) if size > 1 else main(worker_pool.ALONE)

    def outputs(self) -> np.ndarray:
        """The latest step's outputs, (samples, batch, out_features)."""
        return self._outputs.copy()

    def _draws(self, layers: int | None = None) -> int:
        """How many random numbers a step takes in its first ``layers``, by default in all."""
        widths = [padded(n_out) for n_out, _ in self._shapes[:layers]]
        return self._batch * self._samples * sum(widths)

    def _table(self, *input_shape: int) -> np.ndarray:
        """A row a layer, with new buffers, and then a copy of the first row."""
        batch, samples = self._batch, self._samples
        table = np.zeros((len(self._layers) + 1, Field.SIZE), np.int64)
        noise = self._zeros(self._draws() + 2 * LANES)
        x, x2 = self._zeros(*input_shape), self._zeros(*input_shape)
        for index, (layer, row) in enumerate(zip(self._layers, table, strict=False)):
            n_out, n_in = self._shapes[index]
            rows = batch * samples if index else batch
            row[[Field.N_IN, Field.N_OUT, Field.ROWS]] = n_in, n_out, rows
            row[Field.COPIES] = 1 if index else samples
            row[[Field.RELU, Field.GAUSSIAN]] = layer.relu, self._bayesian
            row[[Field.X, Field.X2]] = x, x2
            for field in (Field.OUT, Field.OUT2, Field.DELTA):
                row[field] = self._zeros(batch * samples, padded(n_out))
            for field in (Field.MEAN, Field.VARIANCE, Field.A, Field.B):
                row[field] = self._zeros(rows, padded(n_out))
            row[Field.UNITS] = self._zeros(2 * n_out)
            row[Field.NOISE] = noise + 4 * self._draws(index)
            for field, arrays in zip((Field.WEIGHT, Field.BIAS), layer.tensors, strict=False):
                _point(row[field:], arrays, self._slots)
            microseconds = n_in * n_out * (1 + rows / 4) / _WEIGHTS_A_MICROSECOND
            if microseconds >= 2 * _LEAST_PIECE_MICROSECONDS and (index or not self._coded):
                row[Field.WIDE] = True
                self._wide_microseconds += microseconds
            x, x2 = row[Field.OUT], row[Field.OUT2]
        table[-1] = table[0]
        return table

    def _narrow(self, first: np.ndarray, k: int, columns: int) -> Narrowing:
        """Give the first layer weights of its own, into which the active columns are copied."""
        slots, units = self._slots, first[Field.N_OUT]
        first[Field.WEIGHT + layout.MU_PRIOR_VARIES] = False
        for slot in range(slots):
            first[Field.WEIGHT + slot] = self._zeros(units, columns)
        active, places = np.zeros((2, first[Field.N_IN]), np.int32)
        positions = np.zeros(self._batch * k, np.int32)
        strides = np.array([first[Field.N_IN], 1], np.int64)
        return Narrowing(slots, strides, active, places, positions, np.zeros(units, np.int64))

    def _scatter(self, first: np.ndarray) -> np.ndarray:
        """A layer of one unit, with A = B = 1, that takes the weights' update over."""
        single, ones = first.copy(), self._zeros(LANES)
        self._buffers[ones][0] = 1
        single[[Field.N_OUT, Field.ROWS, Field.BIAS]] = 1, 1, 0
        single[[Field.A, Field.B]] = ones
        first[Field.N_IN] = 0  # which leaves the ordinary update only the bias
        return single

    def _zeros(self, *shape: int) -> int:
        """The address of a new float32 buffer."""
        buffer = aligned_zeros(*shape)
        self._buffers[buffer.ctypes.data] = buffer
        return buffer.ctypes.data


def _arguments(
    state: np.ndarray,
    clock: int,
    x: np.ndarray,
    cells: np.ndarray | None,
    y: np.ndarray,
    scores: np.ndarray,
    probs: np.ndarray | None,
) -> tuple[Any, ...]:
    targets = np.ndarray((len(y), y.nbytes // (len(y) or 1)), np.uint8, y)
    return state, clock, x, cells, targets, scores, _NO_PROBS if probs is None else probs


def _point(entries: np.ndarray, arrays: list[np.ndarray], slots: int) -> None:
    entries[:slots] = [array.ctypes.data for array in arrays[:slots]]
    if prior := arrays[slots:]:
        entries[[layout.MU_PRIOR, layout.SIGMA_PRIOR]] = [array.ctypes.data for array in prior]
        entries[layout.MU_PRIOR_VARIES] = prior[0].ndim > 0

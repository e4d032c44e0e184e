"""Lay out a stack for the kernels at one batch size, and run them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesfly.common import threads
from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.weights import Weights
from bayesfly.kernels.compiler import jit
from bayesfly.kernels.compiler.simd import LANES
from bayesfly.kernels.compiler.tracing import aligned_zeros
from bayesfly.kernels.network import (
    by_cell,
    dense,
    layout,
    losses,
    slot_names,
    steps,
    updates,
    worker_pool,
)
from bayesfly.kernels.network.layout import Field, Plan, padded
from bayesfly.kernels.network.sparse import Narrowing
from bayesfly.models.stack import Stack

_NO_PROBS = np.zeros((0, 0), np.float32)
# A layer's step costs about a microsecond for this many weights, and again for each 4 input rows.
_WEIGHTS_A_MICROSECOND = 2500
_LEAST_PIECE_MICROSECONDS = 20  # less than this does not repay handing it to another thread


class Workspace:
    """The table and buffers of one stack. Its addresses are valid as long as the binding."""

    def __init__(
        self, binding: Binding, stack: Stack, batch: int, loss: str, samples: int, seed: int
    ) -> None:
        self._binding, self._stack, self._batch, self._samples = binding, stack, batch, samples
        self._buffers: dict[int, np.ndarray] = {}
        self._wide_microseconds = 0.0  # what the layers that threads may share cost a step
        rule, coded = binding.rule, stack.expansion is not None
        self._options = np.array([*updates.options_of(rule).values(), 0.0])

        k = stack.expansion.active_cells if stack.expansion else 0
        width = stack.layers[0].module.in_features
        # Narrowing multiplies batch rows by batch x k columns, and scattering sweeps the width.
        narrow = coded and rule.skips_zero_gradient and batch * batch * k <= 4 * width
        scatter = coded and batch > 1 and not narrow
        columns = padded(min(width, batch * k) if narrow else width)
        # The second row is where the next sample waits at batch 1.
        table = self._table(1 if scatter else max(batch, 2), columns)
        last = table[-2]
        self._outputs = self._buffers[last[Field.OUT]].reshape(batch, samples, -1)
        score = np.zeros(2 + max(len(binding.likelihood.state), 1 + stack.out_features))

        jobs = {
            Plan.PROJECT: dense.projection(rule.bayesian),
            Plan.UPDATE: updates.job_for(rule, updates.update),
            Plan.LOSS: losses.compiled(loss),
        }
        if len(stack.layers) > 1:
            jobs[Plan.PROPAGATE] = dense.propagation(rule.bayesian)
        if batch == 1 and not narrow:
            jobs[Plan.UPDATE_AND_PROJECT] = updates.job_for(rule, updates.update_and_project)
        if binding.period:
            jobs[Plan.FORGET] = updates.job_for(rule, updates.forget)
        settings = {
            Plan.BATCH: batch,
            Plan.SAMPLES: samples,
            Plan.SEED: seed,
            Plan.DEPTH: len(stack.layers),
            Plan.DRAWS: self._draws(),
            Plan.PERIOD: binding.period,
            Plan.OPTIONS: self._options.ctypes.data,
            Plan.TOTAL: self._zeros(padded(stack.out_features)),
            Plan.SCORE: score.ctypes.data,
        } | {entry: job.address for entry, job in jobs.items()}
        plan = np.array([settings.get(entry, 0) for entry in Plan], np.int64)
        narrowing = self._narrow(table[0], k, columns) if narrow else None
        single = self._scatter(table[0]) if scatter else None
        self._memory = steps.Memory(plan, table, score, float(rule.noise_scale), narrowing, single)

        no_cells = np.zeros((0, 0), np.int32) if coded else None
        block = self._block(_NO_PROBS, no_cells, _NO_PROBS, np.zeros((0, 2)), None)
        self._loop = jit.specialised(steps.run, self._memory, worker_pool.ALONE, *block)
        if self._wide_microseconds:
            worker_pool.prepare()

    def run(
        self,
        x: np.ndarray,
        cells: np.ndarray | None,
        y: np.ndarray,
        scores: np.ndarray,
        probs: np.ndarray | None,
    ) -> int:
        """Take one step for each row of ``scores``, and return how many succeeded."""
        block = self._block(x, cells, y, scores, probs)
        if len(scores) == 1 and not self._wide_microseconds:
            return int(steps.run(self._memory, worker_pool.ALONE, *block))

        def lead(board: np.ndarray) -> int:
            return int(steps.run(self._memory, board, *block))

        narrowing, whole = self._memory.narrowing, self._memory.table[-1]
        if narrowing is not None and by_cell.repays(whole, narrowing, x.size):
            weights = self._binding.weights_of(self._stack.layers[0].weights[0])
            slots = [tensor.detach().numpy() for tensor in weights.slots.values()]
            with by_cell.transposed(whole, narrowing, slots):
                return self._on_threads(lead, len(scores))
        return self._on_threads(lead, len(scores))

    def step(self, *arrays: Any) -> bool:
        """`run` for one live step. Nothing checks that the arrays are contiguous, 2-D and typed."""
        if self._wide_microseconds:
            return bool(self.run(*arrays))
        return bool(self._loop(self._memory, worker_pool.ALONE, *self._block(*arrays)))

    def _block(
        self,
        x: np.ndarray,
        cells: np.ndarray | None,
        y: np.ndarray,
        scores: np.ndarray,
        probs: np.ndarray | None,
    ) -> tuple[Any, ...]:
        """The arguments of `steps.run` from ``state`` on."""
        targets = y.view(np.uint8).reshape(len(y), y.nbytes // max(len(y), 1))
        state, clock = self._binding.likelihood.state, self._binding.record.steps
        return state, clock, x, cells, targets, scores, _NO_PROBS if probs is None else probs

    def _on_threads(self, lead: Callable[[np.ndarray], int], count: int) -> int:
        size = threads.threads_for(count * self._wide_microseconds)
        size = min(size, int(self._wide_microseconds / _LEAST_PIECE_MICROSECONDS))
        return worker_pool.run(lead, size) if size > 1 else lead(worker_pool.ALONE)

    def outputs(self) -> np.ndarray:
        """The latest step's outputs, (samples, batch, out_features)."""
        return self._outputs[..., : self._stack.out_features].swapaxes(0, 1).copy()

    def _draws(self, layers: int | None = None) -> int:
        """How many random numbers a step takes in its first ``layers``, by default in all."""
        widths = [padded(layer.module.out_features) for layer in self._stack.layers[:layers]]
        return self._batch * self._samples * sum(widths)

    def _table(self, *input_shape: int) -> np.ndarray:
        """A row a layer, with new buffers, and then a copy of the first row."""
        stack, batch, samples = self._stack, self._batch, self._samples
        table = np.zeros((len(stack.layers) + 1, Field.SIZE), np.int64)
        noise = self._zeros(self._draws() + 2 * LANES)
        x, x2 = self._zeros(*input_shape), self._zeros(*input_shape)
        for index, (layer, row) in enumerate(zip(stack.layers, table, strict=False)):
            n_in, n_out = layer.module.in_features, layer.module.out_features
            rows = batch * samples if index else batch
            row[[Field.N_IN, Field.N_OUT, Field.ROWS]] = n_in, n_out, rows
            row[Field.COPIES] = 1 if index else samples
            row[[Field.RELU, Field.GAUSSIAN]] = layer.relu, self._binding.rule.bayesian
            row[[Field.X, Field.X2]] = x, x2
            for field in (Field.OUT, Field.OUT2, Field.DELTA):
                row[field] = self._zeros(batch * samples, padded(n_out))
            for field in (Field.MEAN, Field.VARIANCE, Field.A, Field.B):
                row[field] = self._zeros(rows, padded(n_out))
            row[Field.UNITS] = self._zeros(2 * n_out)
            row[Field.NOISE] = noise + 4 * self._draws(index)
            for field, weight in zip((Field.WEIGHT, Field.BIAS), layer.weights, strict=False):
                _point(row[field:], self._binding.weights_of(weight))
            microseconds = n_in * n_out * (1 + rows / 4) / _WEIGHTS_A_MICROSECOND
            if microseconds >= 2 * _LEAST_PIECE_MICROSECONDS and (index or not stack.expansion):
                row[Field.WIDE] = True
                self._wide_microseconds += microseconds
            x, x2 = row[Field.OUT], row[Field.OUT2]
        table[-1] = table[0]
        return table

    def _narrow(self, first: np.ndarray, k: int, columns: int) -> Narrowing:
        """Give the first layer weights of its own, into which the active columns are copied."""
        slots, units = len(slot_names(self._binding.rule)), first[Field.N_OUT]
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
        buffer = aligned_zeros(math.prod(shape))
        self._buffers[buffer.ctypes.data] = buffer
        return buffer.ctypes.data


def _point(entries: np.ndarray, weights: Weights) -> None:
    entries[: len(weights.slots)] = [tensor.data_ptr() for tensor in weights.slots.values()]
    if weights.prior:
        mu_prior = weights.prior["mu_prior"]
        entries[layout.SIGMA_PRIOR] = weights.prior["sigma_prior"].data_ptr()
        entries[layout.MU_PRIOR] = mu_prior.data_ptr()
        entries[layout.MU_PRIOR_VARIES] = mu_prior.ndim > 0

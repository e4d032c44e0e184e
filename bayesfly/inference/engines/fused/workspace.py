"""Lay out a stack for the kernels at one batch size, and run them."""

import math

import numpy as np

from bayesfly.inference.engines.binding import Binding
from bayesfly.inference.engines.fused import layout, losses, steps, updates
from bayesfly.inference.engines.fused.layout import Field, Plan, padded
from bayesfly.inference.engines.fused.simd import LANES
from bayesfly.inference.engines.weights import Weights
from bayesfly.inference.rules.base import slot_names
from bayesfly.models.stack import Stack

_CACHE_LINE = 64
_NO_PROBS = np.zeros((0, 0), np.float32)


class Workspace:
    """The table and buffers of one stack. Its addresses are valid as long as the binding."""

    def __init__(
        self, binding: Binding, stack: Stack, batch: int, loss: str, samples: int, seed: int
    ) -> None:
        rule, expansion = binding.rule, stack.expansion
        self._kernels = updates.kernels_for(rule)
        self._options = np.array([*updates.options_of(rule).values(), 0.0])
        self._record, self._likelihood = binding.record, binding.likelihood
        self._buffers: dict[int, np.ndarray] = {}

        k = expansion.active_cells if expansion else 0
        width = stack.layers[0].module.in_features
        # Narrowing multiplies batch rows by batch x k columns, and scattering sweeps the width.
        narrow = (
            expansion is not None and rule.skips_zero_gradient and batch * batch * k <= 4 * width
        )
        scatter = expansion is not None and batch > 1 and not narrow
        self._places = np.zeros((2, width if narrow else 0), np.int32)
        self._columns = np.zeros((batch, k), np.int32)
        self._score = np.zeros(2 + max(len(binding.likelihood.state), 1 + stack.out_features))
        self._table = table = np.zeros((len(stack.layers) + 1, Field.SIZE), np.int64)

        widths = [padded(layer.module.out_features) for layer in stack.layers]
        draws = batch * samples * sum(widths)
        noise = self._zeros(draws + 2 * LANES)
        # The second row is where the next sample waits at batch 1.
        held = (1 if scatter else max(batch, 2), padded(min(width, batch * k) if narrow else width))
        inputs = self._zeros(*held), self._zeros(*held)
        for index, layer in enumerate(stack.layers):
            row, rows = table[index], batch * samples if index else batch
            row[: Field.X] = (
                *(layer.module.in_features, layer.module.out_features),
                *(rows, 1 if index else samples, layer.relu, rule.bayesian),
            )
            outputs = tuple(self._zeros(batch * samples, widths[index]) for _ in range(3))
            small = tuple(self._zeros(rows, widths[index]) for _ in range(4))
            fields = (Field.X, Field.X2, Field.OUT, Field.OUT2, Field.DELTA)
            fields += (Field.MEAN, Field.VARIANCE, Field.A, Field.B)  # type: ignore[assignment]
            row[list(fields)] = (*inputs, *outputs, *small)
            row[Field.UNITS] = self._zeros(2 * widths[index])
            row[Field.NOISE] = noise + 4 * batch * samples * sum(widths[:index])
            for field, weight in zip((Field.WEIGHT, Field.BIAS), layer.weights, strict=False):
                self._point(row[field:], binding.weights_of(weight))
            inputs = outputs[0], outputs[1]
        last = self._buffers[inputs[0]]
        self._outputs = last.reshape(batch, samples, -1)[..., : stack.out_features]

        table[-1] = table[0]
        slots = len(slot_names(rule)) if narrow else 0
        table[0, Field.WEIGHT + layout.MU_PRIOR_VARIES] *= not narrow
        for slot in range(slots):
            table[0, Field.WEIGHT + slot] = self._zeros(widths[0], held[1])
        self._single = table[0].copy() if scatter else np.zeros(0, np.int64)
        if scatter:
            ones = self._zeros(LANES)
            self._buffers[ones][0] = 1
            self._single[[Field.N_OUT, Field.ROWS, Field.BIAS]] = 1, 1, 0
            self._single[[Field.A, Field.B]] = ones
            table[0, Field.N_IN] = 0  # which leaves the ordinary update only the bias

        self._plan = plan = np.zeros(len(Plan), np.int64)
        plan[: Plan.OPTIONS] = batch, samples, seed, draws, binding.period, slots
        plan[Plan.OPTIONS] = self._options.ctypes.data
        plan[Plan.UPDATE : Plan.TOTAL] = [
            f.address for f in (*self._kernels, losses.compiled(loss))
        ]
        plan[Plan.TOTAL], plan[Plan.SCORE] = self._zeros(widths[-1]), self._score.ctypes.data

    def run(
        self,
        x: np.ndarray,
        cells: np.ndarray,
        y: np.ndarray,
        scores: np.ndarray,
        probs: np.ndarray | None,
    ) -> int:
        """Take one step for each row of ``scores``, and return how many succeeded."""
        targets = y.view(np.uint8).reshape(len(y), y.nbytes // max(len(y), 1))
        memory = self._plan, self._table, self._single, self._score, self._places, self._columns
        state, results = self._likelihood.state, (scores, _NO_PROBS if probs is None else probs)
        return steps.run(*memory, state, self._record.steps, x, cells, targets, *results)

    def outputs(self) -> np.ndarray:
        """The latest step's outputs, (samples, batch, out_features)."""
        return self._outputs.swapaxes(0, 1).copy()

    def _zeros(self, *shape: int) -> int:
        """The address of a new buffer that starts on a cache line."""
        size = math.prod(shape)
        raw = np.zeros(size + _CACHE_LINE // 4, np.float32)
        address = raw.ctypes.data
        skipped = -address % _CACHE_LINE
        self._buffers[address + skipped] = raw[skipped // 4 :][:size]
        return address + skipped

    def _point(self, entries: np.ndarray, weights: Weights) -> None:
        entries[: len(weights.slots)] = [tensor.data_ptr() for tensor in weights.slots.values()]
        if weights.prior:
            mu_prior = weights.prior["mu_prior"]
            entries[layout.SIGMA_PRIOR] = weights.prior["sigma_prior"].data_ptr()
            entries[layout.MU_PRIOR] = mu_prior.data_ptr()
            entries[layout.MU_PRIOR_VARIES] = mu_prior.ndim > 0

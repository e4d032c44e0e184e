"""The training loop: whole steps, one after another, without returning to Python.

It is compiled once for each way in which input reaches the first layer. Whatever depends on the
rule, the likelihood or the kind of layer is a C function that it calls by address.
"""

from typing import Any, NamedTuple

import numpy as np

from bayesfly.kernels.compiler import native
from bayesfly.kernels.compiler.simd import F32, I64, Emitter, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.network import dense, maths, sparse, worker_pool
from bayesfly.kernels.network.layout import Field, Layer, Plan
from bayesfly.kernels.network.sparse import Codes, Narrowing


class Memory(NamedTuple):
    """What lasts from block to block.

    Attributes:
        plan: The settings, indexed by `Plan`.
        table: A row a layer, then a row for the first layer at its full width.
        score: Where the loss leaves its results, as `losses` describes.
        noise_scale: Multiplies the standard normal draws.
        narrowing: The working memory of narrowing, if the codes are narrowed.
        single: The layer through which the codes are scattered, if they are.
    """

    plan: np.ndarray
    table: np.ndarray
    score: np.ndarray
    noise_scale: float
    narrowing: Narrowing | None
    single: np.ndarray | None


class _Steps:
    """Emits the parts of a step. The rows of the step begin at ``start``."""

    def __init__(
        self, code: Emitter, memory: Any, control: Array, x: Array, cells: Array | None
    ) -> None:
        self.code, self.memory, self.control = code, memory, control
        self.x, self.cells, self.width = x, cells, x.shape[1]
        self.plan = plan = memory.plan
        self.batch, self.depth = plan[Plan.BATCH], plan[Plan.DEPTH]
        # At batch 1 the first layer's update also projects the next row.
        self.pipelined = plan[Plan.UPDATE_AND_PROJECT] != 0

    def address(self, index: Value | int) -> Value:
        return (self.memory.table + index * Field.SIZE).address

    def layer(self, index: Value | int) -> Layer:
        return Layer(self.code, self.address(index))

    def codes(self, start: Value, rows: Value) -> Codes:
        assert self.cells is not None
        return Codes(self.cells + start * self.width, self.x + start * self.width, rows, self.width)

    def on_units(self, task: Plan, index: Value | int, argument: Value | int) -> None:
        """Run one of the plan's tasks on all units of a layer."""
        layer = self.layer(index)
        call = self.plan[task], self.address(index), self.plan[Plan.OPTIONS], argument
        worker_pool.divide(self.code, self.control, layer.wide, layer.n_out, *call)

    def load(self, at: int, start: Value, rows: Value) -> None:
        """Put input rows into the first layer, from its row ``at`` on."""
        if self.cells is not None:
            sparse.spread_rows(self.code, self.layer(0), at, self.codes(start, rows))
            return
        for row in self.code.range(0, rows):
            dense.load_row(self.code, self.layer(0), at + row, self.x + (start + row) * self.width)

    def forward(self, start: Value, step: Value, projected: Value) -> Value:
        """Draw every layer's outputs. Returns a sum that is finite if they are."""
        code, memory, plan = self.code, self.memory, self.plan
        if memory.narrowing is not None:
            codes = self.codes(start, self.batch)
            sparse.narrow(code, self.layer(self.depth), self.address(0), codes, memory.narrowing)
        elif memory.single is not None:
            sparse.project_codes(code, self.layer(self.depth), self.codes(start, self.batch))
        else:
            self.load(0, start, self.batch)
        first = self.layer(0)
        with code.when(first.gaussian):
            maths.fill_normal(code, first.noise(0), plan[Plan.DRAWS], plan[Plan.SEED], step)
        check = code.number()
        for index in code.range(0, self.depth):
            with code.when((index > 0) if memory.single is not None else (index > 0) | ~projected):
                self.on_units(Plan.PROJECT, index, 0)
            check.value += dense.activate(code, self.layer(index), memory.noise_scale.to(F32))
        return check.value

    def backward(self) -> Value:
        """Fill every layer's A and B. Returns a sum that is finite if they are."""
        code = self.code
        check = code.number()
        for behind in code.range(0, self.depth):
            index = self.depth - 1 - behind
            layer = self.layer(index)
            check.value += dense.gather_gradient(code, layer, self.batch)
            with code.when(index > 0):
                call = self.plan[Plan.PROPAGATE], self.address(index), self.address(index - 1), 0
                worker_pool.divide(code, self.control, layer.wide, layer.rows, *call)
        return check.value

    def update(self, start: Value, is_last: Value) -> None:
        """Apply the rule to every layer."""
        code, memory, plan = self.code, self.memory, self.plan
        if memory.narrowing is not None:
            busy = sparse.list_busy_units(code, self.layer(0), memory.narrowing)
        for index in code.range(self.pipelined.select(1, 0), self.depth):
            self.on_units(Plan.UPDATE, index, self.batch)
        if memory.narrowing is not None:
            sparse.widen(code, self.layer(self.depth), self.layer(0), memory.narrowing, busy)
        elif memory.single is not None:
            whole, codes = self.layer(self.depth), self.codes(start, self.batch)
            task = plan[Plan.UPDATE], plan[Plan.OPTIONS]
            sparse.update_units(code, whole, memory.single, codes, *task)
        else:
            with code.when(self.pipelined):
                self.load(1, start + 1, is_last.select(0, 1))
                self.on_units(Plan.UPDATE_AND_PROJECT, 0, is_last.select(0, 1))

    def forget(self, steps: Value) -> Value:
        """Apply forgetting if it is due after this many steps, and return whether it was."""
        period = self.plan[Plan.PERIOD]
        due = (period > 0) & (steps % period.max(1) == 0)
        with self.code.when(due):
            for index in self.code.range(1, self.depth + 1):
                self.on_units(Plan.FORGET, index, period)
        return due


@traced
def run(
    code: Emitter,
    memory: Any,
    control: Array,
    state: Array,
    clock: Value,
    x: Array,
    cells: Array | None,
    targets: Array,
    scores: Array,
    probs: Array,
) -> Value:
    """Take ``len(scores)`` steps, or stop before one that overflows. Returns how many were taken.

    Args:
        memory: The layers and the settings, a `Memory`.
        control: Where tasks are posted for the `worker_pool`.
        state: The likelihood's own estimates.
        clock: The number of the first step.
        x: Input rows, or the activities of their codes.
        cells: The codes' cells, or None for dense input.
        targets: The bytes of each row's target, which only the loss reads.
        scores: Receives each step's summed loss and number of hits.
        probs: Receives each row's predicted probabilities, unless it has no columns.
    """
    state_size, count = state.shape[0], scores.shape[0]
    target_bytes, classes = targets.shape[1], probs.shape[1]
    steps, score = _Steps(code, memory, control, x, cells), memory.score
    flushing = native.set_flushing(code, code.constant(1, I64))
    done, end = code.number(0, I64), code.variable(count)
    projected = code.variable(count < 0)  # false, until a step has projected the next one's row
    for _ in code.while_(lambda: done.value < end.value):
        start = done.value * steps.batch
        check = steps.forward(start, clock + done.value, projected.value)
        for i in code.range(0, state_size):
            score[2 + i] = state[i]
        wanted = (targets + start * target_bytes).address
        kept = (classes > 0).select((probs + start * classes).address, 0)
        last = steps.address(steps.depth - 1)
        loss = memory.plan[Plan.LOSS]
        native.call_address(code, loss, last, memory.plan.address, wanted, kept, 0)
        finite = abs(check + steps.backward() + score[0]) < float("inf")
        end.value = finite.select(count, 0)
        with code.when(finite):
            steps.update(start, is_last=done.value + 1 == count)
            for i in code.range(0, state_size):
                state[i] = score[2 + i]
            scores[2 * done.value], scores[2 * done.value + 1] = score[0], score[1]
            done.value += 1
            projected.value = steps.pipelined & ~steps.forget(clock + done.value)
    native.set_flushing(code, flushing)
    return done.value

"""The training loop: whole steps, one after another, without returning to Python."""

import math

import numpy as np

from bayesfly.common.jit import kernel
from bayesfly.inference.engines.fused import dense, sparse
from bayesfly.inference.engines.fused.layout import Field, Plan
from bayesfly.inference.engines.fused.native import call, flush_denormals


@kernel
def run(
    plan: np.ndarray,
    table: np.ndarray,
    single: np.ndarray,
    score: np.ndarray,
    places: np.ndarray,
    columns: np.ndarray,
    state: np.ndarray,
    clock: int,
    x: np.ndarray,
    cells: np.ndarray,
    targets: np.ndarray,
    scores: np.ndarray,
    probs: np.ndarray,
) -> int:
    """Take ``len(scores)`` steps, or stop before one that overflows. Returns how many were taken.

    Args:
        plan: The settings, indexed by `Plan`.
        table: A row a layer, then a row for the first layer at its full width.
        single: The layer through which codes are scattered, or empty if they are not.
        score: Where the loss leaves its results, as `losses` describes.
        places: Working memory for sparse input, (2, cells).
        columns: Working memory for sparse input, (batch, k).
        state: The likelihood's own estimates.
        clock: The number of the first step.
        x: Input rows, or the activities of their codes.
        cells: The codes' cells, or no columns at all for dense input.
        targets: The bytes of each row's target, which only the loss reads.
        scores: Receives each step's summed loss and number of hits.
        probs: Receives each row's predicted probabilities, unless it is empty.
    """
    batch, options = plan[Plan.BATCH], plan[Plan.OPTIONS]
    depth, slots, period = len(table) - 1, plan[Plan.NARROW_SLOTS], plan[Plan.PERIOD]
    first, whole, active = table[0], table[depth], places[1]
    base, size = np.int64(table.ctypes.data), table.strides[0]
    pipelined = batch == 1 and slots == 0
    units = np.arange(first[Field.N_OUT] if slots else 0)
    busy = np.empty_like(units)
    flushing = flush_denormals(1)
    projected, done = False, 0

    while done < len(scores):
        start, stop = done * batch, (done + 1) * batch
        if slots:
            first[Field.N_IN] = sparse.list_cells(cells[start:stop], places[0], active, columns)
            sparse.copy_columns(whole, first, units, active, slots, False)
            sparse.spread_rows(first, 0, x[start:stop], columns)
        elif len(single):
            sparse.project_codes(whole, x[start:stop], cells[start:stop])
            projected = True
        else:
            _load(first, 0, x, cells, start, stop)
        if first[Field.GAUSSIAN]:
            dense.draw_noise(first[Field.NOISE], plan[Plan.DRAWS], plan[Plan.SEED], clock + done)

        check = 0.0
        for layer in range(depth):
            if layer or not projected:
                dense.project(base + layer * size)
            check += dense.activate(base + layer * size)
        for i in range(len(state)):
            score[2 + i] = state[i]
        wanted = np.int64(targets.ctypes.data) + start * targets.strides[0]
        kept = np.int64(probs.ctypes.data) + start * probs.strides[0] if len(probs) else 0
        call(plan[Plan.LOSS], base + (depth - 1) * size, np.int64(plan.ctypes.data), wanted, kept)
        for layer in range(depth - 1, -1, -1):
            check += dense.gather_gradient(base + layer * size, batch)
            if layer:
                dense.propagate(base + layer * size, base + (layer - 1) * size)
        if not math.isfinite(check + score[0]):
            break

        listed = sparse.list_busy_units(first, busy) if slots else 0
        for layer in range(pipelined, depth):
            call(plan[Plan.UPDATE], base + layer * size, options, batch)
        if pipelined:
            if stop < len(x):
                _load(first, 1, x, cells, stop, stop + 1)
            call(plan[Plan.UPDATE_AND_PROJECT], base, options, batch)
        if slots:
            sparse.copy_columns(whole, first, busy[:listed], active, slots, True)
        elif len(single):
            sparse.update_units(plan, whole, single, x[start:stop], cells[start:stop])
        for i in range(len(state)):
            state[i] = score[2 + i]
        scores[done, 0], scores[done, 1] = score[0], score[1]
        projected = pipelined
        done += 1

        if period and (clock + done) % period == 0:
            for layer in range(1, depth + 1):
                call(plan[Plan.FORGET], base + layer * size, options, period)
            projected = False

    flush_denormals(flushing)
    return done


@kernel
def _load(
    layer: np.ndarray, at: int, x: np.ndarray, cells: np.ndarray, start: int, stop: int
) -> None:
    if cells.shape[1]:
        sparse.spread_rows(layer, at, x[start:stop], cells[start:stop])
    else:
        for row in range(start, stop):
            dense.load_row(layer.ctypes.data, at + row - start, x.ctypes.data + row * x.strides[0])

"""The code of a narrow row, from a dense matrix. It is `FlyExpansion`'s, bit for bit."""

import math

import numpy as np

from bayesfly.kernels.compiler.simd import F32, I32, I64, WIDE, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.expansion import winners
from bayesfly.kernels.memory import aligned_zeros

_VECTORS = 4  # of cells that are summed at once
_WORKING_ROWS = 3
_SPARSE = 16  # cells for each winner, from which on a shortlist pays


def matrix_of(
    inputs: int, indices: np.ndarray, strengths: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Each input's strengths onto all cells, then the offsets, and then rows to work in."""
    cells, tile = len(indices), _VECTORS * WIDE
    matrix = aligned_zeros(inputs + 1 + _WORKING_ROWS, -(-(cells + WIDE) // tile) * tile)
    np.add.at(matrix, (indices, np.arange(cells)[:, None]), strengths)
    matrix[inputs, :cells] = offsets
    return matrix


def _shortlist(code: Emitter, sums: Pointer, count: Value, k: Value, listed: Pointer) -> Value:
    """List the cells that may win, and move their sums to the front. Returns their number.

    With the cells in at least k groups, no winner lies below the least of the groups' maxima.
    """
    found, parts = code.variable(count), (k + WIDE - 1) // WIDE
    length = count // (parts * WIDE) * WIDE
    is_sparse = (count >= _SPARSE * k) & (length > 0)
    with code.when(~is_sparse):
        for start in code.range(0, count, WIDE):
            listed[Span(start, None, WIDE)] = code.iota(WIDE) + start
    with code.when(is_sparse):
        least = code.variable(code.zeros(F32, WIDE) + math.inf)
        for part in code.range(0, parts):
            largest = code.variable(sums[Span(part * length, None, WIDE)])
            for start in code.range(part * length, (part + 1) * length, WIDE):
                largest.value = largest.value.max(sums[Span(start, None, WIDE)])
            least.value = least.value.min(largest.value)
        floor, found.value = least.value.reduce(Value.min), code.constant(0, I64)
        for start in code.range(0, count, WIDE):
            may_win = ~(sums[Span(start, None, WIDE)] < floor) & (code.iota(WIDE) < count - start)
            for lane in code.set_bits(may_win.lane_bits()):
                listed[found.value], sums[found.value] = start + lane, sums[start + lane]
                found.value += 1
    return found.value


@traced
def encode(
    code: Emitter, inputs: Array, matrix: Array, count: Value, cells: Array, values: Array
) -> None:
    """Write each row's winners among the ``count`` cells of the matrix."""
    (rows, width), stride, k = inputs.shape, matrix.shape[1], cells.shape[1]
    offsets, sums, *integers = (matrix + (width + i) * stride for i in range(1 + _WORKING_ROWS))
    keys, listed = (code.pointer(row.address, I32) for row in integers)
    yes = code.constant(1, I64)
    for row in code.range(0, rows):
        x, activities = inputs + row * width, values + row * k
        for start in code.range(0, count, _VECTORS * WIDE):
            spans = [Span(start + vector * WIDE, None, WIDE) for vector in range(_VECTORS)]
            totals = [code.variable(code.zeros(F32, WIDE)) for _ in spans]
            for i in code.range(0, width):
                for total, span in zip(totals, spans, strict=True):
                    total.value += x[i] * (matrix + i * stride)[span]
            for total, span in zip(totals, spans, strict=True):
                sums[span] = total.value + offsets[span]
        candidates = _shortlist(code, sums, count, k, listed)
        winners.keep_largest(code, listed, sums, candidates, k, keys, cells + row * k, activities)
        winners.finish(code, activities, k, subtract_kth=yes, unit=yes)

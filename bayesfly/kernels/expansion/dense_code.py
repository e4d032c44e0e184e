"""The code of a narrow row, from a dense matrix. It is `FlyExpansion`'s, bit for bit."""

import numpy as np

from bayesfly.kernels.compiler.simd import F32, I32, I64, WIDE, Emitter, Span, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.expansion import winners
from bayesfly.kernels.memory import aligned_zeros

_VECTORS = 4  # of cells that are summed at once
_WORKING_ROWS = 3


def matrix_of(
    inputs: int, indices: np.ndarray, strengths: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Each input's strengths onto all cells, then the offsets, and then rows to work in."""
    cells, tile = len(indices), _VECTORS * WIDE
    matrix = aligned_zeros(inputs + 1 + _WORKING_ROWS, -(-(cells + WIDE) // tile) * tile)
    np.add.at(matrix, (indices, np.arange(cells)[:, None]), strengths)
    matrix[inputs, :cells] = offsets
    matrix[-1].view(np.int32)[:] = np.arange(matrix.shape[1])  # every cell is a candidate
    return matrix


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
        winners.keep_largest(code, listed, sums, count, k, keys, cells + row * k, activities)
        winners.finish(code, activities, k, subtract_kth=yes, unit=yes)

"""The one dense product behind the full head's solver, in float32 or float64.

Each entry receives its terms in order, so results depend on neither the tiles nor the threads.
"""

import numpy as np

from bayesfly.common.threads import share
from bayesfly.kernels.compiler.jit import entry
from bayesfly.kernels.compiler.simd import F32, I64, WIDE, Emitter, Span, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.memory import aligned_zeros

ROWS, _VECTORS = WIDE // 2, 3  # a tile, which takes three quarters of the registers
_CACHED_BYTES = 2**19  # of the right factor, which stay in the second-level cache
_STRIPE = 96  # rows, by which threads share the work
_PRODUCTS_A_MICROSECOND = 40_000


def panels(columns: int, depth: int, dtype: type = np.float64) -> np.ndarray:
    """Room for a right factor (depth, columns), cut into panels as wide as a tile."""
    width = _VECTORS * WIDE * 4 // np.dtype(dtype).itemsize
    return aligned_zeros(-(-columns // width), depth, width, dtype=dtype)


def transposed(matrix: np.ndarray) -> np.ndarray:
    """The transpose, as `panels`."""
    packed = panels(len(matrix), matrix.shape[1], matrix.dtype.type)
    _fill(packed, np.ascontiguousarray(matrix))
    return packed


@entry
def _fill(packed: np.ndarray, matrix: np.ndarray) -> None:
    for column in range(len(matrix)):
        panel, place = divmod(column, packed.shape[2])
        for term in range(matrix.shape[1]):
            packed[panel, term, place] = matrix[column, term]


@entry
def fill_row(packed: np.ndarray, term: int, row: np.ndarray) -> None:
    for panel in range(len(packed)):
        part = row[panel * packed.shape[2] :]
        for place in range(min(packed.shape[2], len(part))):
            packed[panel, term, place] = part[place]


def subtract_product(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, corner: int = 0, lower: bool = False
) -> None:
    """``out[corner:, corner:] -= left @ right``, for contiguous arrays and a right factor's panels.

    With ``lower``, entries above the diagonal may be left out.
    """
    stripes = -(-len(left) // _STRIPE)
    microseconds = _STRIPE * right.size / _PRODUCTS_A_MICROSECOND / (1 + lower)

    def work(part: slice) -> None:
        ends = part.start, part.stop
        if lower:  # so that equal parts have equal areas
            ends = round((ends[0] * stripes) ** 0.5), round((ends[1] * stripes) ** 0.5)
        _subtract(out, left, right, corner, lower, ends[0] * _STRIPE, ends[1] * _STRIPE)

    share(work, stripes, microseconds)


@traced
def _subtract(
    code: Emitter,
    out: Array,
    left: Array,
    right: Array,
    corner: Value,
    lower: Value,
    first: Value,
    stop: Value,
) -> None:
    single = out.element == F32
    lanes = WIDE if single else WIDE // 2
    width, stride, depth = _VECTORS * lanes, out.shape[1], left.shape[1]
    cached = (code.constant(_CACHED_BYTES // (width * (4 if single else 8)), I64) // depth).max(1)
    for block in code.range(0, (right.shape[0] + cached - 1) // cached):
        for rows in code.tiles(first, stop.min(left.shape[0]), ROWS):
            wanted = (lower != 0).select(rows[-1] // width + 1, right.shape[0])
            for panel in code.range(block * cached, wanted.min((block + 1) * cached)):
                starts = [corner + panel * width + vector * lanes for vector in range(_VECTORS)]
                spans = [Span(at, code.iota(lanes) < stride - at, lanes) for at in starts]
                lines = [out + (corner + row) * stride for row in rows]
                totals = [
                    [code.variable(code.zeros(out.element, lanes)) for _ in spans] for _ in rows
                ]
                for line in lines:
                    for start in starts:
                        (line + start + width).prefetch()
                for term in code.range(0, depth):
                    own = right + (panel * depth + term) * width
                    vectors = [own[Span(vector * lanes, None, lanes)] for vector in range(_VECTORS)]
                    for row, sums in zip(rows, totals, strict=True):
                        factor = left[row * depth + term]
                        for total, vector in zip(sums, vectors, strict=True):
                            total.value = vector.fma(factor, total.value)
                for line, sums in zip(lines, totals, strict=True):
                    for span, total in zip(spans, sums, strict=True):
                        line[span] -= total.value

"""Small float32 products, for the Kalman filters and the network.

A matrix is its first element and the ``stride`` of its rows, whose lengths are multiples of 16.
"""

from collections.abc import Iterator

import numpy as np

from bayesfly.kernels.compiler.jit import subroutine
from bayesfly.kernels.compiler.simd import F32, I64, WIDE, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, inner

_RETURN = 2.0**-20
_ZERO, _TINY = np.float32(0), np.float32(1e-12)


def _tiles(code: Emitter, size: Value) -> Iterator[list[Span]]:
    """Loop over a row of whole vectors, by as many as stay in registers."""
    for tile in code.tiles(0, size // WIDE, 64 // WIDE):
        yield [Span(vector * WIDE, None, WIDE) for vector in tile]


@inner
def dot(code: Emitter, left: Array, right: Pointer) -> Value:
    total = code.variable()
    for span in code.spans(left.shape[0]):
        total.add_product(left[span], right[span])
    return total.value.reduce()


@inner
def add_multiple(code: Emitter, total: Array, factor: Value, vector: Pointer) -> None:
    for span in code.spans(total.shape[0], WIDE):
        total[span] = vector[span].fma(factor, total[span])


@inner
def combine(
    code: Emitter, matrix: Pointer, stride: Value, factors: Array, listed: Pointer, out: Array
) -> None:
    """out = factors @ matrix. Many factors may be 0, so the others are listed without a branch."""
    count = code.number(0, I64)
    for i in code.range(0, factors.shape[0]):
        listed[count.value] = i
        count.value += (factors[i] != 0).select(1, 0)
    for spans in _tiles(code, out.shape[0]):
        totals = [code.variable(code.zeros(F32, WIDE)) for _ in spans]
        for place in code.range(0, count.value):
            i = listed[place].to(I64)
            row, factor = matrix + i * stride, factors[i]
            for total, span in zip(totals, spans, strict=True):
                total.value = row[span].fma(factor, total.value)
        for total, span in zip(totals, spans, strict=True):
            out[span] = total.value


@inner
def times(code: Emitter, factors: Array, matrix: Pointer, out: Array) -> None:
    """`combine` for an even number of dense factors. Two sums spare each addition its wait."""
    for spans in _tiles(code, out.shape[0]):
        pairs = [[code.variable(code.zeros(F32, WIDE)) for _ in range(2)] for _ in spans]
        for i in code.range(0, factors.shape[0], 2):
            for pair, span in zip(pairs, spans, strict=True):
                for j, total in enumerate(pair):
                    row = matrix + (i + j) * out.shape[0]
                    total.value = row[span].fma(factors[i + j], total.value)
        for (even, odd), span in zip(pairs, spans, strict=True):
            out[span] = even.value + odd.value


@inner
def add_outer(
    code: Emitter, matrix: Pointer, stride: Value, left: Array, right: Array, by: Value, keep: Value
) -> None:
    """matrix = (matrix + by left right^T) keep. With ``by`` = -1 it keeps a symmetry exactly."""
    for spans in _tiles(code, right.shape[0]):
        parts = [right[span] * by for span in spans]
        for i in code.range(0, left.shape[0]):
            row, factor = matrix + i * stride, left[i]
            for vector, span in zip(parts, spans, strict=True):
                row[span] = vector.fma(factor, row[span]) * keep


@subroutine
def shrink(covariance: np.ndarray, first: int, gain: np.ndarray, root: float, drift: float) -> None:
    """C -= k k^T for k = root gain, and C_ii += drift (1 - C_ii), in the corner from ``first`` on.

    C is a share of its prior, and then moves a millionth of the way back to it. That adds more to
    its least eigenvalue than rounding can have taken, so it stays positive definite under any rows.
    """
    for i in range(len(gain)):
        scaled = gain[i] * np.float32(root)
        gain[i] = scaled if abs(scaled) > _TINY else _ZERO
    add_outer(covariance[first, first:], covariance.shape[1], gain, gain, -1.0, 1 - _RETURN)
    for i in range(first, first + len(gain)):
        covariance[i, i] += _RETURN + drift * max(1 - covariance[i, i], 0.0)

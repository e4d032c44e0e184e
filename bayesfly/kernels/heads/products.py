"""Products of codes with the full head's solution. Importing this module loads numba."""

import numpy as np

from bayesfly.common.threads import share
from bayesfly.kernels.compiler.jit import kernel
from bayesfly.kernels.compiler.simd import F64, I64, Emitter, Pointer, Value
from bayesfly.kernels.compiler.tracing import Array, inner, traced
from bayesfly.kernels.heads.sums import by_cell

_STRIP = 64  # columns of a matrix that stay in cache while many codes pass


def times_matrix(cells: np.ndarray, values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Codes times a matrix (cells, columns)."""
    out = np.zeros((len(cells), matrix.shape[1]))
    cells, values, matrix = map(np.ascontiguousarray, (cells, values, matrix))
    strip = matrix.shape[1] if len(cells) * cells.shape[1] < 2 * len(matrix) else _STRIP
    share(
        lambda rows: _times_matrix(cells[rows], values[rows], matrix, strip, out[rows]),
        len(cells),
        cells.shape[1] * matrix.shape[1] / 3000,
    )
    return out


def quadratic_forms(matrix: np.ndarray, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """z^T M z for each code z, from the lower triangle of a symmetric M."""

    def work(rows: slice) -> np.ndarray:
        starts, places = by_cell(cells[rows], len(matrix))
        return _quadratic_forms(matrix, cells[rows], values[rows], starts, places)

    return np.concatenate(share(work, len(cells), cells.shape[1] ** 2 / 2000))


@kernel
def _times_matrix(
    cells: np.ndarray, values: np.ndarray, matrix: np.ndarray, strip: int, out: np.ndarray
) -> None:
    for left in range(0, matrix.shape[1], strip):
        for sample in range(len(cells)):
            total = out[sample, left : left + strip]
            _add_rows(total, matrix[0, left:], matrix.shape[1], cells[sample], values[sample])


@inner
def _add_rows(
    code: Emitter, total: Array, matrix: Pointer, stride: Value, cells: Array, values: Pointer
) -> None:
    """Several rows at once, so that their reads from memory overlap."""
    for terms in code.tiles(0, cells.shape[0], 8):
        rows = [(matrix + cells[i].to(I64) * stride, values[i].to(F64)) for i in terms]
        for span in code.spans(total.shape[0]):
            found = total[span]
            for row, value in rows:
                found = row[span].fma(value, found)
            total[span] = found


@kernel
def absorb(
    gain: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    target: np.ndarray,
    weight: float,
    mean: np.ndarray,
    sums: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Sherman and Morrison's step, given a code's ``gain``, the covariance times it.

    Returns the vector whose outer product the covariance loses, and that product's trace.
    """
    variance, error = 1 / weight, target.copy()
    for i, cell in enumerate(cells):
        variance += gain[cell] * values[i]
        for column in range(len(target)):
            error[column] -= values[i] * mean[cell, column]
            sums[cell, column] += values[i] * (weight * target[column])
    term, trace, factor = np.empty(len(gain)), 0.0, variance**-0.5
    for cell in range(len(gain)):
        term[cell] = gain[cell] * factor
        trace += term[cell] ** 2
        for column in range(len(target)):
            mean[cell, column] += term[cell] * factor * error[column]
    return term, trace


@kernel
def _quadratic_forms(
    matrix: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
) -> np.ndarray:
    out = np.zeros(len(cells))
    for cell in range(len(matrix)):
        row = matrix[cell]
        for place in places[starts[cell] : starts[cell + 1]]:
            sample, position = divmod(place, cells.shape[1])
            others, activities = cells[sample], values[sample]
            even, odd = 0.0, row[cell] * activities[position] / 2
            for i in range(0, position - 1, 2):  # two sums, so that neither waits for the other
                even += row[np.uint32(others[i])] * activities[i]
                odd += row[np.uint32(others[i + 1])] * activities[i + 1]
            if position % 2:
                even += row[others[position - 1]] * activities[position - 1]
            out[sample] += 2 * activities[position] * (even + odd)
    return out


@kernel
def unpack(gram: np.ndarray, penalty: float, scale: float, matrix: np.ndarray) -> None:
    for cell in range(len(matrix)):
        row, packed = matrix[cell], gram[cell * (cell + 1) // 2 :]
        for other in range(cell):
            row[other] = scale * packed[other]
        row[cell] = scale * (packed[cell] + penalty)


@traced
def times_packed(code: Emitter, gram: Pointer, rows: Array, out: Pointer) -> None:
    """Add each of the rows times a symmetric matrix, whose lower triangle is packed, to ``out``."""
    count, cells = rows.shape
    for cell in code.range(0, cells):
        packed = gram + cell * (cell + 1) // 2
        for some in code.tiles(0, count, 4):
            parts = [(rows + i * cells, out + i * cells) for i in some]
            totals = [code.variable(code.zeros(F64)) for _ in some]
            factors = [row[cell] for row, _ in parts]
            for span in code.spans(cell):
                entries = packed[span]
                for (row, own), total, factor in zip(parts, totals, factors, strict=True):
                    total.add_product(entries, row[span])
                    own[span] = entries.fma(factor, own[span])
            for (_, own), total, factor in zip(parts, totals, factors, strict=True):
                own[cell] += total.value.reduce() + packed[cell] * factor


@kernel
def mirror_negated(matrix: np.ndarray) -> None:
    """Negate the lower triangle, and copy it onto the upper one, in blocks that fit the cache."""
    for start in range(0, len(matrix), 32):
        for other in range(min(start + 32, len(matrix))):
            for cell in range(max(start, other), min(start + 32, len(matrix))):
                matrix[other, cell] = matrix[cell, other] = -matrix[cell, other]


@kernel
def class_scales(totals: np.ndarray, weight: float, balanced: bool) -> np.ndarray:
    """Factors from stored sums to counts. Under ``balanced`` they even out the classes."""
    scales = np.full(len(totals), 1 / weight)
    seen = np.count_nonzero(totals)
    if balanced and seen:
        typical = totals.sum() / seen
        for label in range(len(totals)):
            scales[label] *= typical / max(totals[label], min(weight, typical))
    return scales

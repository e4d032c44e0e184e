"""Products of codes with the full head's solution. Importing this module loads numba."""

import numpy as np

from bayesfly.common.threads import share
from bayesfly.kernels.compiler.jit import kernel
from bayesfly.kernels.heads.sums import by_cell

_STRIP = 64  # columns of a matrix that stay in cache while many codes pass


def times_matrix(cells: np.ndarray, values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Codes times a matrix (cells, columns)."""
    out = np.zeros((len(cells), matrix.shape[1]))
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
            for i in range(cells.shape[1]):
                row, value = matrix[cells[sample, i], left:], values[sample, i]
                for column in range(len(total)):
                    total[column] += value * row[column]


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
def mirror(matrix: np.ndarray) -> None:
    """Copy the lower triangle onto the upper one, in blocks that fit the cache."""
    for start in range(0, len(matrix), 32):
        for other in range(len(matrix)):
            for cell in range(max(start, other + 1), min(start + 32, len(matrix))):
                matrix[other, cell] = matrix[cell, other]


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

"""The code of a narrow row, in two microseconds. It is `FlyExpansion`'s, bit for bit."""

import math

import numpy as np

from bayesfly.common.lean import entry, part
from bayesfly.models.expansion import FlyExpansion


def matrix_of(expansion: FlyExpansion) -> np.ndarray:
    """Each input's strengths onto all cells, then the offsets, and then a row to work in."""
    inputs, cells = expansion.in_features, expansion.kenyon_cells
    matrix = np.zeros((inputs + 2, cells), np.float32)
    strengths = 1 if expansion.strengths is None else expansion.strengths.numpy()
    np.add.at(matrix, (expansion.indices.numpy(), np.arange(cells)[:, None]), strengths)
    matrix[inputs] = 0 if expansion.offsets is None else expansion.offsets.numpy()
    return matrix


@part
def _count_above(sums: np.ndarray, floor: np.float32) -> int:
    count = np.int32(0)
    for i in range(len(sums)):
        count = np.int32(count + np.int32(sums[i] > floor))
    return int(count)


@part
def _select(sums: np.ndarray, bound: float, cells: np.ndarray, values: np.ndarray) -> None:
    """Find the largest sums by bisection. Ties go to the lower cell."""
    k, low, high = len(cells), np.float32(-bound), np.float32(bound)
    floor, above = np.float32(0), _count_above(sums, np.float32(0))
    while above != k:
        low, high = (floor, high) if above > k else (low, floor)
        floor = np.float32(0.5) * (low + high)
        if not low < floor < high:  # the last winner ties with a loser, at `high`
            floor = high
            break
        above = _count_above(sums, floor)
    ties, taken = k - _count_above(sums, floor), 0
    for cell in range(len(sums)):
        if sums[cell] >= floor and (ties > 0 or sums[cell] > floor):
            ties -= sums[cell] == floor
            cells[taken], values[taken] = cell, sums[cell]
            taken += 1


@part
def _encode(x: np.ndarray, matrix: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
    sums, bound = matrix[-1], 8.0
    for cell in range(len(sums)):
        sums[cell] = 0
    for i in range(len(x) + 1):
        factor, strengths = x[i] if i < len(x) else np.float32(1), matrix[i]
        for cell in range(len(sums)):
            sums[cell] += factor * strengths[cell]
    while _count_above(sums, np.float32(bound)) or _count_above(sums, np.float32(-bound)) < len(
        cells
    ):
        bound *= 4
    _select(sums, bound, cells, values)
    least, squares = values[0], 0.0
    for i in range(len(values)):
        least = values[i] if values[i] < least else least
    for i in range(len(values)):
        values[i] -= least
        squares += np.float64(values[i]) ** 2
    length = np.float32(math.sqrt(squares) if squares > 0 else 1.0)
    for i in range(len(values)):
        values[i] /= length


@entry
def encode(inputs: np.ndarray, matrix: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(inputs)):
        _encode(inputs[row], matrix, cells[row], values[row])

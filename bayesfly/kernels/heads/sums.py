"""Add codes z to the sums of the conjugate heads: z y^T, and for the full head z z^T.

The latter is a lower triangle that is packed by rows. Each entry receives its terms one at a time,
in the stream's order and with the same rounding, by either of two methods. So the sums do not
depend on the size of a block or on the number of threads.

Scattering visits only the pairs of active cells, one at a time. Panels multiply each active cell
with a dense strip of the code, zeros included, on whole vectors. That is several times faster for
dense codes, but sweeps the whole triangle, which only a block of many rows repays.
"""

from typing import NamedTuple

import numpy as np

from bayesfly.common.threads import LEAST_SHARED_MICROSECONDS, share
from bayesfly.kernels.compiler.jit import kernel
from bayesfly.kernels.compiler.simd import F64, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import inner
from bayesfly.kernels.memory import aligned_zeros

_LINE = 8  # float64 numbers in a cache line, and in the widest vector
_PANEL = 48  # columns, which leave spare registers under AVX2, AVX-512 and NEON alike
_CHUNK = 96  # samples whose strips fit the first-level cache
_TILE = 256  # rows of the triangle that are worked on together
_PIECE = 16 * _CHUNK  # samples whose strips fit the second-level cache
# Rough microseconds for a scattered term, for a term of a panel, and to sweep one entry.
_SCATTERED, _PANELLED, _SWEPT = 1.6e-3, 1e-4, 2e-3


class _Lists(NamedTuple):
    """For each chunk of samples and each cell, the samples that fire it, in the stream's order."""

    starts: np.ndarray  # (chunks, cells + 2): where each cell's list begins in the two below
    offsets: np.ndarray  # where the sample's strip lies among its chunk's
    factors: np.ndarray  # the cell's activity


@kernel
def add_to_classes(
    sums: np.ndarray,
    totals: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> None:
    for sample in range(len(y)):
        totals[y[sample]] += weights[sample]
        for i in range(cells.shape[1]):
            sums[cells[sample, i], y[sample]] += weights[sample] * values[sample, i]


@kernel
def add_to_targets(
    sums: np.ndarray, cells: np.ndarray, values: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> None:
    """Add each weighted z y^T, in the stream's order."""
    for sample in range(len(y)):
        for i in range(cells.shape[1]):
            row, factor = sums[cells[sample, i]], weights[sample] * values[sample, i]
            for column in range(y.shape[1]):
                row[column] += factor * y[sample, column]


def add_outer_products(
    gram: np.ndarray, width: int, cells: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> None:
    """``gram[i, j] += z[i] * (weight * z[j])`` for each code z, and all j <= i."""
    pieces = -(-len(cells) // _PIECE)
    for piece in range(pieces):
        rows = slice(piece * len(cells) // pieces, (piece + 1) * len(cells) // pieces)
        samples, active = cells[rows].shape
        scattered = samples * active**2 / 2 * _SCATTERED
        panelled = width / 2 * (samples * active * _PANELLED + width * _SWEPT)
        method = by_scattering if scattered < panelled else by_panels
        method(gram, width, cells[rows], values[rows], weights[rows], min(scattered, panelled))


def by_scattering(
    gram: np.ndarray,
    width: int,
    cells: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    microseconds: float,
) -> None:
    starts, places = by_cell(cells, width)
    if microseconds < LEAST_SHARED_MICROSECONDS:
        _scatter(gram, 0, width, starts, places, cells, values, weights)
        return

    def work(part: slice) -> None:
        for first, last in _folded(part, width):
            _scatter(gram, first, last, starts, places, cells, values, weights)

    half = (width + 1) // 2
    share(work, half, microseconds / half)


def by_panels(
    gram: np.ndarray,
    width: int,
    cells: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    microseconds: float,
) -> None:
    chunks, panels = -(-len(cells) // _CHUNK), -(-width // _PANEL)
    starts = np.zeros((chunks, width + 2), np.int32)
    lists = _Lists(starts, np.empty(cells.size, np.int16), np.empty(cells.size, np.float32))

    def sort(part: slice) -> None:
        _sort_chunks(part.start, part.stop, cells, values, lists)

    def work(part: slice) -> None:
        strips = aligned_zeros(chunks * _CHUNK * _PANEL, dtype=np.float64)
        tile = aligned_zeros(_TILE * _PANEL, dtype=np.float64)
        for first, last in _folded(part, panels):
            for left in range(first * _PANEL, last * _PANEL, _PANEL):
                strips.fill(0)
                _fill_strips(strips, left, min(left + _PANEL, width), lists, weights)
                _add_panel(gram, width, left, strips, tile, lists)

    half = (panels + 1) // 2
    share(sort, chunks, _CHUNK * cells.shape[1] / 100)
    share(work, half, microseconds / half)


def _folded(part: slice, count: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A range in the first half, and its mirror image. Equal ranges then cover equal areas."""
    return (part.start, part.stop), (max(count - part.stop, part.stop), count - part.start)


@kernel
def by_cell(cells: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, where it stands in the flattened codes, in rising order."""
    flat, starts = cells.ravel(), np.zeros(width + 2, np.int64)
    for cell in flat:
        starts[cell + 2] += 1
    for cell in range(width + 1):
        starts[cell + 1] += starts[cell]
    places = np.empty(len(flat), np.int32)
    for place, cell in enumerate(flat):
        places[starts[cell + 1]] = place
        starts[cell + 1] += 1
    return starts, places


@kernel
def _scatter(
    gram: np.ndarray,
    first: int,
    last: int,
    starts: np.ndarray,
    places: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
) -> None:
    """One row of the triangle at a time, which then stays in cache."""
    for cell in range(first, last):
        row = np.uint64(cell * (cell + 1) // 2)
        for at in range(starts[cell], starts[cell + 1]):
            sample, position = divmod(places[at], cells.shape[1])
            others, activities, weight = cells[sample], values[sample], weights[sample]
            factor = activities[position]
            for i in range(position + 1):
                entry = row + np.uint32(others[i])
                gram[entry] = _multiply_add(factor, weight * activities[i], gram[entry])


@kernel
def _sort_chunks(
    first: int, last: int, cells: np.ndarray, values: np.ndarray, lists: _Lists
) -> None:
    starts, offsets, factors = lists
    active = cells.shape[1]
    for chunk in range(first, last):
        begin, end, ends = chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(cells)), starts[chunk]
        ends[0] = begin * active
        for sample in range(begin, end):
            for i in range(active):
                ends[cells[sample, i] + 2] += 1
        for cell in range(1, len(ends)):
            ends[cell] += ends[cell - 1]
        for sample in range(begin, end):
            for i in range(active):
                at = ends[cells[sample, i] + 1]
                offsets[at], factors[at] = (sample - begin) * _PANEL, values[sample, i]
                ends[cells[sample, i] + 1] = at + 1


@kernel
def _fill_strips(
    strips: np.ndarray, left: int, right: int, lists: _Lists, weights: np.ndarray
) -> None:
    """Write each weighted code's cells from ``left`` to ``right`` among its strip's zeros."""
    starts, offsets, factors = lists
    for chunk in range(len(starts)):
        for cell in range(left, right):
            for term in range(starts[chunk, cell], starts[chunk, cell + 1]):
                at = chunk * _CHUNK * _PANEL + offsets[term]
                strips[at + cell - left] = weights[at // _PANEL] * factors[term]


@kernel
def _add_panel(
    gram: np.ndarray, width: int, left: int, strips: np.ndarray, tile: np.ndarray, lists: _Lists
) -> None:
    """The columns from ``left`` on, a tile at a time. The last chunks fetch the next tile."""
    starts, offsets, factors = lists
    for top in range(left, width, _TILE):
        rows = min(_TILE, width - top)
        _copy_tile(gram, tile, left, top, rows, False)
        for chunk in range(len(starts)):
            own, ends = strips[chunk * _CHUNK * _PANEL :], starts[chunk, top:]
            column = (len(starts) - 1 - chunk) * _LINE
            for row in range(rows):
                if column <= _PANEL:
                    ahead = top + _TILE + row
                    _prefetch(gram, ahead * (ahead + 1) // 2 + left + column)
                _add_strips(tile, row * _PANEL, own, offsets, factors, ends[row], ends[row + 1])
        _copy_tile(gram, tile, left, top, rows, True)


@kernel
def _copy_tile(
    gram: np.ndarray, tile: np.ndarray, left: int, top: int, rows: int, back: bool
) -> None:
    for row in range(rows):
        cell = top + row
        packed, dense = np.uint64(cell * (cell + 1) // 2 + left), np.uint64(row * _PANEL)
        columns = np.uint64(min(_PANEL, cell + 1 - left))
        if back:
            for column in range(columns):
                gram[packed + column] = tile[dense + column]
        else:
            for column in range(columns):
                tile[dense + column] = gram[packed + column]


@inner
def _add_strips(
    code: Emitter,
    tile: Pointer,
    at: Value,
    strips: Pointer,
    offsets: Pointer,
    factors: Pointer,
    start: Value,
    stop: Value,
) -> None:
    """Add multiples of the listed strips to one row of the tile, which stays in registers."""
    row, spans = tile + at, [Span(column, lanes=_LINE) for column in range(0, _PANEL, _LINE)]
    totals = [code.variable(row[span]) for span in spans]
    (offsets + start + 256).prefetch()
    (factors + start + 256).prefetch()
    for term in code.range(start, stop):
        strip, factor = strips + offsets[term], factors[term].to(F64).splat(_LINE)
        for total, span in zip(totals, spans, strict=True):
            total.value = factor.fma(strip[span], total.value)
    for total, span in zip(totals, spans, strict=True):
        row[span] = total.value


@inner
def _multiply_add(code: Emitter, a: Value, b: Value, c: Value) -> Value:
    """Rounded exactly as in `_add_strips`."""
    return a.to(F64).fma(b, c)


@inner
def _prefetch(code: Emitter, array: Pointer, index: Value) -> None:
    (array + index).prefetch()

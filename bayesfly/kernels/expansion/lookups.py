"""Rough activations of a single row, with a lane a cell, on CPUs that have AVX2 or AVX-512.

Gathering inputs from memory takes a cycle a synapse or more. But one instruction looks up 32
numbers in a small table that lies in registers. So the row is cut into overlapping windows, with a
table for each, and a tile of 32 cells moves along the row. Each lookup takes the table of the
lowest input that any of them still lacks. A cell whose next input lies in that window reads it, and
the others read zero.
"""

from typing import Any, NamedTuple

import numpy as np

from bayesfly.kernels.compiler.simd import I16, I32, I64, Emitter, Pointer, Span, Value
from bayesfly.kernels.expansion.lookup_tables import AVAILABLE, TABLES, TILE
from bayesfly.kernels.memory import aligned_zeros

_MOST_ENTRIES = 5  # for each synapse. Thinner wiring reads mostly zeros, and plain sums are faster


class Lookups(NamedTuple):
    """The wiring, as lookups that come in pairs.

    Attributes:
        entries: For each pair, the byte that each cell reads in each of the two lookups.
        tables_read: (pairs, 2): the table of each lookup.
        starts: Each tile's first pair, and then the number of pairs.
        offsets: The cells' offsets, padded to whole tiles.
    """

    entries: np.ndarray
    tables_read: np.ndarray
    starts: np.ndarray
    offsets: np.ndarray


def arrange(
    indices: np.ndarray, negated: np.ndarray, offsets: np.ndarray, width: int
) -> Lookups | None:
    """The lookups for wiring of strength +1 or -1, or None if they would not pay on this CPU."""
    cells, degree = indices.shape
    most = _MOST_ENTRIES * degree
    if not AVAILABLE or width > min(most * TABLES.window, TABLES.spacing * 2**16):
        return None
    # A synapse is twice its input, plus 1 if it is negated. Each cell's list ends beyond any table.
    tiles, end = -(-cells // TILE), 2 * (width + 2 * TILE)
    synapses = np.full((tiles * TILE, degree + 1), end, np.int32)
    synapses[:cells, :degree] = np.sort(indices.astype(np.int32) * 2 + negated, axis=1)
    pending = np.arange(0, synapses.size, degree + 1).reshape(tiles, TILE)

    entries: list[np.ndarray] = []
    tables: list[np.ndarray] = []
    needed = np.zeros(tiles, np.int64)
    while True:
        waiting = synapses.take(pending)
        lowest = waiting.min(axis=1)
        if lowest.min() == end and len(tables) % 2 == 0:
            break
        if len(tables) > most:
            return None
        needed += lowest < end
        table = np.minimum(lowest >> 1, width - 1) // TABLES.spacing
        place = (waiting >> 1) - TABLES.spacing * table[:, None]
        pending += place < TABLES.window
        entries.append(TABLES.entries(place, waiting & 1).astype(np.uint8))
        tables.append(table.astype(np.uint16))

    pairs = (needed + 1) // 2
    kept = np.arange(len(tables) // 2) < pairs[:, None]
    by_pair = np.reshape(entries, (-1, 2, tiles, TILE)).transpose(2, 0, 1, 3)[kept]
    aligned = aligned_zeros(by_pair.size, dtype=np.uint8)
    aligned[:] = TABLES.interleave(by_pair).ravel()
    return Lookups(
        aligned.view(np.int16),
        np.reshape(tables, (-1, 2, tiles)).transpose(2, 0, 1)[kept].ravel(),
        np.append(0, pairs.cumsum()),
        np.pad(offsets, (0, -cells % TILE)),
    )


def project(
    code: Emitter, lookups: Any, cells: Value, tables: Pointer, scale: Value, out: Pointer
) -> None:
    """Write the rough activations of all cells. The lanes past the last get the least value."""
    for tile in code.range(0, (cells + TILE - 1) // TILE):
        span = Span(tile * TILE, None, TILE)
        total = code.variable((lookups.offsets[span] * scale).to(I32).to(I16))
        for pair in code.range(lookups.starts[tile], lookups.starts[tile + 1]):
            (lookups.entries + (pair + 32) * TILE).prefetch()
            numbers = (lookups.tables_read + 2 * pair).unsigned(2)
            total.value += TABLES.read(code, lookups.entries + pair * TILE, numbers, tables)
        out[span] = total.value
    out[Span(cells, None, TILE)] = -(2**15)


def shortlist(
    code: Emitter,
    activations: Pointer,
    cells: Value,
    k: Value,
    groups: Value,
    peaks: Pointer,
    margin: Value,
    listed: Pointer,
) -> Value:
    """List the cells that may win, and return their number.

    They lie within ``margin`` of the k-th largest of the maxima of at least so many ``groups``.
    """

    def from_on(numbers: Pointer, floor: Value, start: Value) -> Value:
        return (numbers[Span(start, None, TILE)] >= floor).lane_bits()

    tiles = (cells + TILE - 1) // TILE
    size = (tiles // ((groups + TILE - 1) // TILE)).max(1)
    for group in code.range(0, tiles // size):
        peak = code.variable(code.zeros(I16, TILE) - 2**15)
        for tile in code.range(group * size, (group + 1) * size):
            peak.value = peak.value.max(activations[Span(tile * TILE, None, TILE)])
        peaks[Span(group * TILE, None, TILE)] = peak.value

    floor = code.number(-(2**15), I64)
    for bit in code.range(0, 14):
        trial = floor.value + (code.constant(2**15, I64) >> bit)
        reached = code.number(0, I64)
        for start in code.range(0, tiles // size * TILE, TILE):
            reached.value += from_on(peaks, trial, start).call("ctpop")
        floor.value = (reached.value >= k).select(trial, floor.value)

    cut, count = (floor.value - margin).max(1 - 2**15), code.number(0, I64)
    for start in code.range(0, cells, TILE):
        for lane in code.set_bits(from_on(activations, cut, start)):
            listed[count.value] = start + lane
            count.value += 1
    return count.value

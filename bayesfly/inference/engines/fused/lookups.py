"""Rough activations of a single row, with a lane a cell, on CPUs that have AVX-512.

Gathering inputs from memory takes a cycle a synapse or more. But one instruction looks up 32
numbers in a table of 64 that lies in registers. So the row is cut into overlapping windows of 31
inputs, and a table holds one window, its negative and zero. A tile of 32 cells moves along the row.
Each lookup takes the table of the lowest input that any of them still lacks. A cell whose next
input lies in that window reads it, and the others read the zero.
"""

from typing import Any, NamedTuple

import numpy as np

from bayesfly.common.jit import cpu_features
from bayesfly.common.simd import I16, I32, I64, Emitter, Pointer, Span, Value
from bayesfly.common.tracing import aligned_zeros

TILE = 32  # cells at once
WINDOW = TILE - 1  # inputs in a table. The entry after them is zero, and their negatives follow
SPACING = 8  # inputs from the start of one table to that of the next
_MOST_ENTRIES = 5  # for each synapse. Thinner wiring reads mostly zeros, and plain sums are faster


class Lookups(NamedTuple):
    """The wiring, as lookups that come in pairs.

    Attributes:
        entries: (pairs, TILE, 2) bytes: the entry that each cell reads, in each lookup of the pair.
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
    if "avx512bw" not in cpu_features() or width > min(most * WINDOW, SPACING * 2**16):
        return None
    # A synapse is twice its input, plus 1 if it is negated. Each cell's list ends beyond any table.
    tiles, end = -(-cells // TILE), 2 * (width + TILE)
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
        table = np.minimum(lowest >> 1, width - 1) // SPACING
        entry = (waiting >> 1) - SPACING * table[:, None]
        served = entry < WINDOW
        pending += served
        entries.append(np.where(served, entry + TILE * (waiting & 1), WINDOW).astype(np.uint8))
        tables.append(table.astype(np.uint16))

    pairs = (needed + 1) // 2
    kept = np.arange(len(tables) // 2) < pairs[:, None]
    by_pair = np.reshape(entries, (-1, 2, tiles, TILE)).transpose(2, 0, 3, 1)[kept]
    aligned = aligned_zeros(by_pair.size, np.uint8)
    aligned[:] = by_pair.ravel()
    return Lookups(
        aligned.view(np.int16),
        np.reshape(tables, (-1, 2, tiles)).transpose(2, 0, 1)[kept].ravel(),
        np.append(0, pairs.cumsum()),
        np.pad(offsets, (0, -cells % TILE)),
    )


def table_size(width: int) -> int:
    return -(-width // SPACING) * 2 * TILE


def fill_tables(code: Emitter, row: Pointer, width: Value, tables: Pointer) -> None:
    """Make the tables from a rounded row, which may be read `TILE` entries past its end."""
    for start in code.range(0, width, SPACING):
        window = (code.iota(TILE) < WINDOW).select(row[Span(start, None, TILE)], 0)
        table = tables + start * (2 * TILE // SPACING)
        table[Span(0, None, TILE)], table[Span(TILE, None, TILE)] = window, -window


def project(
    code: Emitter, lookups: Any, cells: Value, tables: Pointer, scale: Value, out: Pointer
) -> None:
    """Write the rough activations of all cells. The lanes past the last get the least value."""
    whole = Span(0, None, TILE)
    for tile in code.range(0, (cells + TILE - 1) // TILE):
        span = Span(tile * TILE, None, TILE)
        total = code.variable((lookups.offsets[span] * scale).to(I32).to(I16))
        for pair in code.range(lookups.starts[tile], lookups.starts[tile + 1]):
            (lookups.entries + (pair + 32) * TILE).prefetch()
            both = (lookups.entries + pair * TILE)[whole]
            numbers = (lookups.tables_read + 2 * pair).unsigned(2)
            for entries, number in zip((both, both >> 8), numbers, strict=True):
                table = tables + number * (2 * TILE)
                low, high = table[whole].ir, (table + TILE)[whole].ir
                name = "llvm.x86.avx512.vpermi2var.hi.512"  # it reads the lowest six bits
                total.value += code.call(name, low.type, low, entries.ir, high)
        out[span] = total.value
    out[Span(cells, None, TILE)] = -(2**15)


def shortlist(
    code: Emitter, activations: Pointer, cells: Value, k: Value, margin: Value, listed: Pointer
) -> Value:
    """List the cells within ``margin`` of the k-th activation, and return their number."""

    def from_on(floor: Value, start: Value) -> Value:
        return (activations[Span(start, None, TILE)] >= floor).lane_bits()

    floor = code.variable(code.constant(-(2**15), I64))
    for bit in code.range(0, 14):
        trial = floor.value + (code.constant(2**15, I64) >> bit)
        reached = code.variable(code.constant(0, I64))
        for start in code.range(0, cells, TILE):
            reached.value += from_on(trial, start).call("ctpop")
        floor.value = (reached.value >= k).select(trial, floor.value)

    cut, count = (floor.value - margin).max(1 - 2**15), code.variable(code.constant(0, I64))
    for start in code.range(0, cells, TILE):
        for lane in code.set_bits(from_on(cut, start)):
            listed[count.value] = start + lane
            count.value += 1
    return count.value

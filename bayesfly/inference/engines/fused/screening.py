"""Find the fly's winning cells exactly, at the cost of 16-bit arithmetic.

Sixteen samples are rounded to int16 and projected at once, a lane each, from a table small enough
for the first-level cache. The rounding error has a known bound, so every true winner lies within
a fixed margin of the k-th rough activation. Only those few cells are then summed in float32, in the
same order as `FlyExpansion` does it.
"""

import numpy as np

from bayesfly.common.jit import kernel
from bayesfly.inference.engines.fused.simd import (
    F32,
    I16,
    I32,
    I64,
    Emitter,
    Pointer,
    Span,
    Value,
    inner,
)

BLOCK = 16  # samples at once
TILE = 4  # cells at once
STRIDE = 4  # a synapse is stored as its input times this, so that x86 can scale it in the load
_ROW = Span(0, None, BLOCK)


@inner
def _project(
    code: Emitter,
    table: Pointer,
    stream: Pointer,
    factors: Pointer,
    tiles: Pointer,
    count: Value,
    offsets: Pointer,
    scales: Pointer,
    flags: Value,
    rough: Pointer,
) -> None:
    """Rough activations (cells, 16). A tile's row is its cells, then its + and - term counts."""
    at, scale = code.variable(code.constant(0, I64)), scales[_ROW]
    for tile in code.range(0, count):
        row = tiles + tile * (TILE + 2)
        cells = [row[i].to(I64) for i in range(TILE)]
        sums = [code.variable(code.zeros(I16, BLOCK)) for _ in cells]
        with code.when((flags & 1) != 0):
            for cell, total in zip(cells, sums, strict=True):
                total.value = (scale * offsets[cell]).to(I32).to(I16)
        middle = at.value + row[TILE].to(I64) * TILE
        end = middle + row[TILE + 1].to(I64) * TILE

        def term(synapse: Value) -> Value:
            return (table + stream[synapse].to(I64) * (BLOCK // STRIDE))[_ROW]

        with code.when((flags & 2) != 0):
            for first in code.range(at.value, end, TILE):
                for i, total in enumerate(sums):
                    factor = factors[first + i].splat(BLOCK).to(I32)
                    total.value += (term(first + i).to(I32) * factor >> 16).to(I16)
        with code.when((flags & 2) == 0):
            for first in code.range(at.value, middle, TILE):
                for i, total in enumerate(sums):
                    total.value += term(first + i)
            for first in code.range(middle, end, TILE):
                for i, total in enumerate(sums):
                    total.value -= term(first + i)
        at.value = end
        for cell, total in zip(cells, sums, strict=True):
            (rough + cell * BLOCK)[_ROW] = total.value


@inner
def _shortlist(
    code: Emitter,
    rough: Pointer,
    cells: Value,
    k: Value,
    margin: Value,
    used: Value,
    peaks: Pointer,
    marks: Pointer,
) -> Value:
    """List in ``marks`` each cell that may win, with a bit for each sample. Returns their number.

    The k-th largest of the maxima of about 6k groups is just below the k-th activation, and cheap.
    """
    size = (cells // (6 * k)).max(1)
    groups = cells // size
    for group in code.range(0, groups):
        peak = code.variable(code.zeros(I16, BLOCK) - 2**15)
        for cell in code.range(group * size, (group + 1) * size):
            peak.value = peak.value.max((rough + cell * BLOCK)[_ROW])
        (peaks + group * BLOCK)[_ROW] = peak.value

    floor = code.variable(code.zeros(I32, BLOCK) - 2**15)
    for bit in code.range(0, 16):
        trial = floor.value + (code.constant(2**15, I64) >> bit)
        above = code.variable(code.zeros(I32, BLOCK))
        for start in code.range(0, groups, 2**14):  # so that 16-bit counters cannot overflow
            part = code.variable(code.zeros(I16, BLOCK))
            for group in code.range(start, (start + 2**14).min(groups)):
                part.value -= ((peaks + group * BLOCK)[_ROW] >= trial.to(I16)).to(I16)
            above.value += part.value.to(I32)
        floor.value = (above.value >= k).select(trial, floor.value)

    cut = (floor.value - margin).max(-(2**15)).to(I16)
    count, real = code.variable(code.constant(0, I64)), (code.constant(1, I64) << used) - 1
    for cell in code.range(0, cells):
        bits = ((rough + cell * BLOCK)[_ROW] >= cut).lane_bits() & real
        marks[count.value] = cell << BLOCK | bits
        count.value += (bits != 0).select(1, 0)
    return count.value


@inner
def _exact(
    code: Emitter,
    x: Pointer,
    indices: Pointer,
    strengths: Pointer,
    degree: Value,
    offsets: Pointer,
    cells: Pointer,
    count: Value,
    sums: Pointer,
) -> None:
    for tile in code.tiles(count, 6):
        chosen = [cells[position].to(I64) for position in tile]
        totals = [code.variable(code.constant(0, F32)) for _ in tile]
        for j in code.range(0, degree):
            for cell, total in zip(chosen, totals, strict=True):
                synapse = cell * degree + j
                total.value += x[indices[synapse]] * strengths[synapse].to(F32)
        for position, cell, total in zip(tile, chosen, totals, strict=True):
            sums[position] = total.value + offsets[cell]


@inner
def _lowest_bit(code: Emitter, bits: Value) -> Value:
    return ((bits & -bits) - 1).call("ctpop")


@kernel
def _select(
    candidates: np.ndarray, sums: np.ndarray, keys: np.ndarray, cells: np.ndarray, out: np.ndarray
) -> None:
    """Keep the ``len(cells)`` largest sums, in their order. Ties go to the earlier one."""
    k, count, bits = len(cells), len(candidates), sums.view(np.int32)
    for i in range(count):  # integers that are ordered like the floats
        keys[i] = bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)
    floor, ties = -(2**31), k
    for bit in range(31, -1, -1):
        trial, above = np.int32(floor + (1 << bit)), np.int32(0)
        for i in range(count):
            above = np.int32(above + (keys[i] >= trial))
        floor = int(trial) if above >= k else floor
        if above == k:
            break
    for i in range(count):
        ties -= keys[i] > floor
    taken = 0
    for i in range(count):
        if taken < k:
            tie = (keys[i] == floor) & (ties > 0)
            cells[taken], out[taken] = candidates[i], sums[i]
            taken += (keys[i] > floor) | tie
            ties -= tie


@kernel
def _finish(values: np.ndarray, subtract_kth: bool, unit_length: bool) -> None:
    least, squares = values[0], 0.0
    for value in values:
        least = min(least, value)
    for i in range(len(values)):
        values[i] -= least if subtract_kth else np.float32(0)
        squares += np.float64(values[i]) ** 2
    if unit_length and squares > 0:
        length = np.float32(np.sqrt(squares))
        for i in range(len(values)):
            values[i] /= length


@kernel
def encode(
    x: np.ndarray,
    centre: np.ndarray,
    gain: np.ndarray,
    wiring: tuple[np.ndarray, ...],
    bounds: tuple[float, ...],
    options: tuple[bool, ...],
    cells: np.ndarray,
    values: np.ndarray,
) -> None:
    """Write the codes of ``x`` to ``cells`` and ``values``. `Encoder` prepares the rest."""
    indices, strengths, offsets, stream, factors, tiles = wiring
    room, reach, largest_offset, table_gain, margin = bounds
    subtract_kth, unit_length = options
    (total, degree), width, k = indices.shape, x.shape[1], cells.shape[1]
    flags = (largest_offset > 0) + 2 * (len(factors) > 0)
    rows, scales = np.empty((BLOCK, width), np.float32), np.zeros(BLOCK, np.float32)
    table = np.zeros((width + 1, BLOCK), np.int16)  # the last row is for synapses that pad a tile
    rough, peaks = (
        np.empty((total, BLOCK), np.int16),
        np.empty((min(total, 12 * k), BLOCK), np.int16),
    )
    marks, candidates = np.empty(total + 1, np.int64), np.empty((BLOCK, total), np.int32)
    sums, keys = np.empty(total, np.float32), np.empty(total, np.int32)
    counts = np.zeros(BLOCK, np.int64)

    for start in range(0, len(x), BLOCK):
        used = min(BLOCK, len(x) - start)
        for lane in range(used):
            row, source, largest = rows[lane], x[start + lane], 0
            for i in range(width):
                row[i] = (source[i] - centre[i]) * gain[i]
            for magnitude in row.view(np.int32):
                largest = max(largest, magnitude & 0x7FFFFFFF)
            extent = reach * np.int32(largest).view(np.float32) + largest_offset
            scales[lane] = room / extent if 1e-30 < extent < 1e38 else 0
            scale = np.float32(scales[lane] * table_gain)
            for i in range(width):
                table[i, lane] = np.int16(np.rint(row[i] * scale))
        _project(table, stream, factors, tiles, len(tiles), offsets, scales, flags, rough)
        marked = int(_shortlist(rough, total, k, int(margin), used, peaks, marks))
        counts[:] = 0
        for mark in marks[:marked]:
            bits = mark & (2**BLOCK - 1)
            while bits:
                lane = int(_lowest_bit(bits))
                candidates[lane, counts[lane]] = mark >> BLOCK
                counts[lane] += 1
                bits &= bits - 1
        for lane in range(used):
            listed = candidates[lane, : counts[lane]]
            _exact(rows[lane], indices, strengths, degree, offsets, listed, len(listed), sums)
            _select(listed, sums, keys, cells[start + lane], values[start + lane])
            _finish(values[start + lane], subtract_kth, unit_length)

"""Find the fly's winning cells exactly, at the cost of 16-bit arithmetic.

A block of rows is rounded to int16 and projected at once, a lane each, from a table of about the
size of the first-level cache. The rounding error has a known bound, so every true winner lies
within a fixed margin of the k-th rough activation. Only those few cells are then summed in float32.
A row that comes alone would fill one lane, so it goes through `lookups`, or else has all its cells
summed in float32.
"""

from collections.abc import Iterator
from typing import Any

from bayesfly.kernels.compiler.simd import F32, I16, I32, I64, WIDE, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.expansion import lookups, winners
from bayesfly.kernels.expansion.lookup_tables import TABLES

BLOCK = 2 * WIDE  # rows at once
TILE = 4  # cells at once
STRIDE = BLOCK // 4  # a synapse is stored as its input times this, which x86 scales in the load
GROUPS = 6  # of cells for each winner, whose maxima place the threshold
_ROW = Span(0, None, BLOCK)


def _standardise(code: Emitter, wiring: Any, x: Pointer, inputs: Pointer) -> None:
    """Write the centred and scaled row, then its negative."""
    for span in code.spans(wiring.width):
        row = (x[span] - wiring.centre[span]) * wiring.gain[span]
        inputs[span], (inputs + wiring.width)[span] = row, -row


def _rounded(
    code: Emitter, wiring: Any, rough: Any, memory: Any, lane: Value, most: int = 2**15 - 1
) -> Iterator[tuple[Value, Value]]:
    """Choose the scale of the row in ``memory.inputs``, and loop over its rounded inputs.

    None exceeds ``most``. A row that no scale fits becomes zeros. All its cells then tie,
    and are summed exactly.
    """
    largest = code.variable(code.zeros(I32))
    for span in code.spans(wiring.width):  # as integers, among which NaN is largest
        largest.value = largest.value.max(abs(memory.inputs[span]).bits(I32))
    peak = largest.value.reduce(Value.max).bits(F32)
    extent = (rough.room / most * peak).max(rough.reach * peak + rough.largest_offset)
    fits = (extent > 1e-30) & (extent < 1e38)
    memory.scales[lane] = fits.select(rough.room / extent, 0)
    scale = (memory.scales[lane] * rough.table_gain).to(F32)
    for i in code.range(0, wiring.width):
        yield i, fits.select(memory.inputs[i] * scale, 0).call("rint").to(I32)


def _project(code: Emitter, wiring: Any, rough: Any, memory: Any) -> None:
    """Rough activations (cells, BLOCK). A tile's row is its cells, then its + and - term counts."""

    def terms(first: Value) -> list[Value]:
        (rough.stream + first + 512).prefetch()
        sources = (rough.stream + first).unsigned(TILE)
        return [(memory.table + source * (BLOCK // STRIDE))[_ROW] for source in sources]

    at, scale = code.number(0, I64), memory.scales[_ROW]
    for tile in code.range(0, (wiring.cells + TILE - 1) // TILE):
        row = rough.tiles + tile * (TILE + 2)
        cells = [row[i].to(I64) for i in range(TILE)]
        sums = [code.variable(code.zeros(I16, BLOCK)) for _ in cells]
        for cell in cells:
            (memory.activations + cell * BLOCK).prefetch()
        with code.when(rough.largest_offset > 0):
            for cell, total in zip(cells, sums, strict=True):
                total.value = (scale * wiring.offsets[cell]).to(I32).to(I16)
        middle = at.value + row[TILE].to(I64) * TILE
        end = middle + row[TILE + 1].to(I64) * TILE
        if rough.factors is None:
            for first in code.range(at.value, middle, TILE):
                for total, term in zip(sums, terms(first), strict=True):
                    total.value += term
            for first in code.range(middle, end, TILE):
                for total, term in zip(sums, terms(first), strict=True):
                    total.value -= term
        else:
            for first in code.range(at.value, end, TILE):
                for i, (total, term) in enumerate(zip(sums, terms(first), strict=True)):
                    factor = rough.factors[first + i].splat(BLOCK).to(I32)
                    total.value += (term.to(I32) * factor >> 16).to(I16)
        at.value = end
        for cell, total in zip(cells, sums, strict=True):
            (memory.activations + cell * BLOCK)[_ROW] = total.value


def _threshold(code: Emitter, wiring: Any, memory: Any) -> Value:
    """The k-th largest of the maxima of about 6k groups: just below the k-th activation."""
    size = (wiring.cells // (GROUPS * wiring.k)).max(1)
    groups = wiring.cells // size
    for group in code.range(0, groups):
        peak = code.variable(code.zeros(I16, BLOCK) - 2**15)
        for cell in code.range(group * size, (group + 1) * size):
            peak.value = peak.value.max((memory.activations + cell * BLOCK)[_ROW])
        (memory.peaks + group * BLOCK)[_ROW] = peak.value

    floor = code.variable(code.zeros(I32, BLOCK) - 2**15)
    for bit in code.range(0, 14):  # the last two bits would move it by far less than the margin
        trial = floor.value + (code.constant(2**15, I64) >> bit)
        above = code.variable(code.zeros(I32, BLOCK))
        for start in code.range(0, groups, 2**14):  # so that 16-bit counters cannot overflow
            part = code.variable(code.zeros(I16, BLOCK))
            for group in code.range(start, (start + 2**14).min(groups)):
                part.value -= ((memory.peaks + group * BLOCK)[_ROW] >= trial.to(I16)).to(I16)
            above.value += part.value.to(I32)
        floor.value = (above.value >= wiring.k).select(trial, floor.value)
    return floor.value


def _shortlist(code: Emitter, wiring: Any, rough: Any, memory: Any, used: Value) -> None:
    """List for each lane the cells that may win."""
    cut = (_threshold(code, wiring, memory) - rough.margin).max(-(2**15)).to(I16)
    marked, real = code.number(0, I64), (code.constant(1, I64) << used) - 1
    for cell in code.range(0, wiring.cells):  # first without a branch, since most cells lose
        lanes = ((memory.activations + cell * BLOCK)[_ROW] >= cut).lane_bits() & real
        memory.marks[marked.value] = cell << BLOCK | lanes
        marked.value += (lanes != 0).select(1, 0)
    memory.counts[_ROW] = 0
    for position in code.range(0, marked.value):
        mark = memory.marks[position]
        for lane in code.set_bits(mark & (2**BLOCK - 1)):
            count = memory.counts[lane]
            memory.candidates[lane * memory.list_length + count] = mark >> BLOCK
            memory.counts[lane] = count + 1


def _shortlist_alone(
    code: Emitter, wiring: Any, rough: Any, memory: Any, lane: Value, listed: Pointer
) -> Value:
    """List the cells that may win for the row in ``memory.inputs``, and return their number."""
    if rough.lookups is None:
        for at in code.range(0, wiring.cells, WIDE):
            listed[Span(at, None, WIDE)] = code.iota(WIDE) + at
        return wiring.cells
    for i, rounded in _rounded(code, wiring, rough, memory, lane, TABLES.largest):
        memory.rounded[i] = rounded
    TABLES.fill(code, memory.rounded, wiring.width, memory.lookup_tables)
    activations, scale = memory.activations, memory.scales[lane]
    lookups.project(code, rough.lookups, wiring.cells, memory.lookup_tables, scale, activations)
    wanted = wiring.cells, wiring.k, 2 * GROUPS * wiring.k
    return lookups.shortlist(code, activations, *wanted, memory.peaks, rough.margin, listed)


@traced
def encode(
    code: Emitter,
    wiring: Any,
    rough: Any,
    memory: Any,
    x: Array,
    subtract_kth: Value,
    unit_length: Value,
    cells: Pointer,
    values: Pointer,
) -> None:
    """Write the codes of ``x`` to ``cells`` and ``values``. `wiring` prepares the rest."""
    rows, width, k = x.shape[0], wiring.width, wiring.k
    for start in code.range(0, rows, BLOCK):
        used = (rows - start).min(BLOCK)
        singly = 1 if rough.lookups is None else 4  # so few rows are faster one by one
        with code.when(used > singly):
            for lane in code.range(0, used):
                _standardise(code, wiring, x + (start + lane) * width, memory.inputs)
                for i, rounded in _rounded(code, wiring, rough, memory, lane):
                    memory.table[i * BLOCK + lane] = rounded
            _project(code, wiring, rough, memory)
            _shortlist(code, wiring, rough, memory, used)
        for lane in code.range(0, used):
            row, listed = start + lane, memory.candidates + lane * memory.list_length
            _standardise(code, wiring, x + row * width, memory.inputs)
            with code.when(used <= singly):
                memory.counts[lane] = _shortlist_alone(code, wiring, rough, memory, lane, listed)
            count, activities = memory.counts[lane].to(I64), values + row * k
            winners.sum_cells(code, wiring, memory.inputs, listed, count, memory.sums)
            winners.keep_largest(
                code, listed, memory.sums, count, k, memory.keys, cells + row * k, activities
            )
            winners.finish(code, activities, k, subtract_kth, unit_length)

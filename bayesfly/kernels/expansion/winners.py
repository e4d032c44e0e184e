"""Sum candidate cells exactly, in `FlyExpansion`'s order, and keep the largest."""

from typing import Any

from bayesfly.kernels.compiler.simd import F32, F64, I32, I64, WIDE, Emitter, Pointer, Span, Value

WORD = 4  # synapses that are read at once
_CHAINS = 8  # cells at once: each sum waits for its previous term, so several keep the adders busy
_AHEAD = 2 * _CHAINS  # candidates between a prefetch and its use
SPARE = _AHEAD + _CHAINS + WIDE  # entries past the end of a list that may be touched
_LOWEST = -(2**31)


def sum_cells(
    code: Emitter, wiring: Any, inputs: Pointer, listed: Pointer, count: Value, sums: Pointer
) -> None:
    """Write the activations of the ``listed`` cells. ``inputs`` is the row, its negative and 0."""
    degree = wiring.padded_degree
    for start in code.range(0, count, _CHAINS):
        cells = [listed[(start + i).min(count - 1)].to(I64) for i in range(_CHAINS)]
        for i in range(_CHAINS):
            coming = listed[(start + _AHEAD + i).min(count - 1)].to(I64) * degree
            for synapse in (coming, coming + degree - 1):
                (wiring.synapses + synapse).prefetch()
        totals = [code.number(0, F32) for _ in cells]
        for j in code.range(0, degree, WORD):
            for cell, total in zip(cells, totals, strict=True):
                first = cell * degree + j
                for i, source in enumerate((wiring.synapses + first).unsigned(WORD)):
                    term = inputs[source]
                    if wiring.strengths is not None:
                        term = term * wiring.strengths[first + i]
                    total.value += term
        for i, (cell, total) in enumerate(zip(cells, totals, strict=True)):
            sums[start + i] = total.value + wiring.offsets[cell]


def keep_largest(
    code: Emitter,
    listed: Pointer,
    sums: Pointer,
    count: Value,
    k: Value,
    keys: Pointer,
    cells: Pointer,
    values: Pointer,
) -> None:
    """Write the ``k`` largest sums and their cells, in their order. Ties go to the earlier one."""

    def spans() -> Any:
        return (Span(start, None, WIDE) for start in code.range(0, count, WIDE))

    def count_from(floor: Value) -> Value:
        reached = code.variable(code.zeros(I32, WIDE))
        for span in spans():
            reached.value -= (keys[span] >= floor).to(I32)
        return reached.value.reduce().to(I64)

    for span in spans():  # integers that are ordered like the floats
        bits = sums[span].bits(I32)
        keys[span] = (bits < 0).select(bits ^ (2**31 - 1), bits).max(_LOWEST + 1)
    keys[Span(count, None, WIDE)] = _LOWEST

    # Bisect for the k-th key. The keys from ``floor`` on number ``enough``, which is at least k,
    # and ``surely`` of them lie above the range that is still open.
    floor, enough = code.number(_LOWEST, I64), code.variable(count + 1)
    surely = code.number(0, I64)
    for bit in code.range(0, 32):
        with code.when(enough.value != k):
            trial = floor.value + (code.constant(2**31, I64) >> bit)
            reached = count_from(trial)
            floor.value = (reached >= k).select(trial, floor.value)
            enough.value = (reached >= k).select(reached, enough.value)
            surely.value = (reached >= k).select(surely.value, reached)

    ties, taken = code.variable(k - surely.value), code.number(0, I64)
    for span in spans():
        for lane in code.set_bits((keys[span] >= floor.value).lane_bits()):
            at = span.start + lane
            tie = (keys[at] == floor.value).select(1, 0)
            with code.when(ties.value >= tie):
                cells[taken.value], values[taken.value] = listed[at], sums[at]
                taken.value += 1
                ties.value -= tie


def finish(code: Emitter, values: Pointer, k: Value, subtract_kth: Value, unit: Value) -> None:
    """Subtract the least activity, and scale the code to length 1, where the options say so."""
    least = code.variable(values[0].splat())
    for span in code.spans(k):
        least.value = least.value.min(span.keep(values[span], float("inf")))
    shift = (subtract_kth != 0).select(least.value.reduce(Value.min), 0)
    squares = code.variable(code.zeros(F64))
    for span in code.spans(k):
        squares.value += span.keep(values[span] - shift, 0).to(F64) ** 2
    length = squares.value.reduce().sqrt()
    divisor = ((unit != 0) & (length > 0)).select(length, 1).to(F32)
    for span in code.spans(k):
        values[span] = (values[span] - shift) / divisor

"""The prediction kernel: draw the outputs of a stack of Gaussian layers, all draws at once.

Activations lie in panels, (units, COLUMNS). In the first layer a column is an input row, and after
it a pair of a row and a draw. Weights are read where they lie, one at a time for a whole panel.
Each column is summed by itself and in order, so a row's result depends neither on the rows beside
it, nor on the number of threads, nor on the width of the CPU's vectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bayesfly.common import threads
from bayesfly.common.numerics import VARIANCE_FLOOR
from bayesfly.kernels.compiler import native
from bayesfly.kernels.compiler.simd import F32, I64, WIDE, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.memory import aligned_zeros

COLUMNS = 2 * WIDE
UNITS = 10 if WIDE == 16 else 5  # at once: each takes two of the 32 or 16 vector registers

_WEIGHTS_A_MICROSECOND = 30_000  # for one column of a panel
_SPARSE_WEIGHTS_A_MICROSECOND = 400


class Memory(NamedTuple):
    """One thread's panels. A spread is a variance at first, and then a deviation.

    ``squares`` holds the weights' variances for the units at hand.
    """

    squares: np.ndarray
    hidden: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    row_mean: np.ndarray
    row_spread: np.ndarray


class Entry(NamedTuple):
    """A layer's row of the table: its sizes, and the addresses of its tensors (0 for no bias).

    Attributes:
        noise: (n_out, samples + COLUMNS). A unit's draws repeat, so that a panel can start at any.
    """

    n_in: Any
    n_out: Any
    relu: Any
    noise: Any
    mu: Any
    sigma: Any
    bias_mu: Any = 0
    bias_sigma: Any = 0


def _entry(table: Pointer, layer: Value | int) -> Entry:
    size = len(Entry._fields)
    return Entry(*(table[layer * size + field] for field in range(size)))


def _halves(unit: Value) -> list[Span]:
    """The two vectors of one unit in a panel."""
    return [Span(unit * COLUMNS + start, None, WIDE) for start in (0, WIDE)]


def _moments(code: Emitter, layer: Entry, x: Pointer, memory: Any) -> None:
    """Each unit's mean and variance without the bias: mu x and sigma^2 x^2, summed over inputs."""
    mu, sigma = code.pointer(layer.mu), code.pointer(layer.sigma)
    for first in code.range(0, layer.n_out, UNITS):
        units = [(first + u).min(layer.n_out - 1) for u in range(UNITS)]  # the last may repeat
        for u in code.range(0, UNITS):
            sigmas = sigma + (first + u).min(layer.n_out - 1) * layer.n_in
            for span in code.spans(layer.n_in, WIDE):
                (memory.squares + u * layer.n_in)[span] = sigmas[span] ** 2
        means = [mu + unit * layer.n_in for unit in units]
        variances = [memory.squares + u * layer.n_in for u in range(UNITS)]
        for weights, power, out in ((means, 1, memory.mean), (variances, 2, memory.spread)):
            sums = [[code.variable(code.zeros(F32, WIDE)) for _ in range(2)] for _ in units]
            for i in code.range(0, layer.n_in):
                inputs = [x[half] ** power for half in _halves(i)]
                for row, totals in zip(weights, sums, strict=True):
                    weight = row[i].splat(WIDE)
                    for total, values in zip(totals, inputs, strict=True):
                        total.add_product(weight, values)
            for unit, totals in zip(units, sums, strict=True):
                for span, total in zip(_halves(unit), totals, strict=True):
                    out[span] = total.value


def _moments_of_codes(
    code: Emitter, layer: Entry, cells: Pointer, values: Pointer, rows: Value, k: Value, memory: Any
) -> None:
    """The same from sparse rows. Two units' weights stay in the cache while the rows pass."""
    mu, sigma = code.pointer(layer.mu), code.pointer(layer.sigma)
    for first in code.range(0, layer.n_out, 2):
        units = [first, (first + 1).min(layer.n_out - 1)]
        for row in code.range(0, rows):
            sums = [[code.number(0, F32) for _ in range(2)] for _ in units]
            for i in code.range(row * k, (row + 1) * k):
                for unit, (mean, variance) in zip(units, sums, strict=True):
                    at = unit * layer.n_in + cells[i]
                    spread = sigma[at] * values[i]
                    mean.add_product(mu[at], values[i])
                    variance.add_product(spread, spread)
            for unit, (mean, variance) in zip(units, sums, strict=True):
                at = unit * COLUMNS + row
                memory.mean[at], memory.spread[at] = mean.value, variance.value


def _add_bias(code: Emitter, layer: Entry, memory: Any, mean: Pointer, deviation: Pointer) -> None:
    """Turn the sums in ``memory`` into each unit's mean and deviation."""
    for unit in code.range(0, layer.n_out):
        shift, widening = (code.number(0, F32) for _ in range(2))
        with code.when(layer.bias_mu != 0):
            shift.value = code.pointer(layer.bias_mu)[unit]
            widening.value = code.pointer(layer.bias_sigma)[unit] ** 2
        for half in _halves(unit):
            mean[half] = memory.mean[half] + shift.value
            deviation[half] = (memory.spread[half] + widening.value + VARIANCE_FLOOR).sqrt()


def _draw_units(
    code: Emitter,
    layer: Entry,
    moments: Callable[[Value], list[tuple[Value, Value]]],
    samples: Value,
    column: Value,
    out: Pointer,
) -> None:
    """Write mean + deviation x noise, through any ReLU, for the panel that starts at ``column``."""
    noise = code.pointer(layer.noise) + column % samples
    for unit in code.range(0, layer.n_out):
        draws = noise + unit * (samples + COLUMNS)
        for half, (mean, deviation) in enumerate(moments(unit)):
            z = deviation.fma(draws[Span(half * WIDE, None, WIDE)], mean)
            rectified = (z < 0).select(0, z)  # NaN passes, to be reported
            out[_halves(unit)[half]] = (layer.relu != 0).select(rectified, z)


def _draw_panel(
    code: Emitter, table: Pointer, depth: Value, memory: Any, samples: Value, column: Value
) -> None:
    """Fill ``memory.hidden`` with the last layer's outputs, given the first layer's moments."""
    rows = column // samples, ((column + COLUMNS - 1) // samples + 1).min(COLUMNS)

    def of_rows(unit: Value) -> list[tuple[Value, Value]]:
        found = [[code.variable(code.zeros(F32, WIDE)) for _ in range(2)] for _ in range(2)]
        for row in code.range(*rows):  # each row takes over from its first column on
            for half, pair in enumerate(found):
                reached = code.iota(WIDE) >= row * samples - column - half * WIDE
                for held, source in zip(pair, (memory.row_mean, memory.row_spread), strict=True):
                    held.value = reached.select(source[unit * COLUMNS + row], held.value)
        return [(mean.value, deviation.value) for mean, deviation in found]

    def of_columns(unit: Value) -> list[tuple[Value, Value]]:
        return [(memory.mean[half], memory.spread[half]) for half in _halves(unit)]

    _draw_units(code, _entry(table, 0), of_rows, samples, column, memory.hidden)
    for index in code.range(1, depth):
        layer = _entry(table, index)
        _moments(code, layer, memory.hidden, memory)
        _add_bias(code, layer, memory, memory.mean, memory.spread)
        _draw_units(code, layer, of_columns, samples, column, memory.hidden)


@traced
def draw(
    code: Emitter,
    table: Array,
    memory: Any,
    x: Array,
    cells: Array | None,
    start: Value,
    stop: Value,
    out: Array,
) -> None:
    """Write ``out`` (outputs, rows, samples) for the rows from ``start`` to ``stop``.

    ``x`` holds dense rows if ``cells`` is None, and else the activities of those cells.
    """
    depth, width, (_, all_rows, samples) = table.shape[0], x.shape[1], out.shape
    first, last = _entry(table, 0), _entry(table, depth - 1)
    flushing = native.set_flushing(code, code.constant(1, I64))
    for origin in code.range(start, stop, COLUMNS):
        rows, source = (stop - origin).min(COLUMNS), x + origin * width
        if cells is None:
            for i in code.range(0, width):
                for row in code.range(0, rows):
                    memory.hidden[i * COLUMNS + row] = source[row * width + i]
            _moments(code, first, memory.hidden, memory)
        else:
            _moments_of_codes(code, first, cells + origin * width, source, rows, width, memory)
        _add_bias(code, first, memory, memory.row_mean, memory.row_spread)
        for column in code.range(0, rows * samples, COLUMNS):
            _draw_panel(code, table, depth, memory, samples, column)
            for unit in code.range(0, last.n_out):
                target = out + (unit * all_rows + origin) * samples
                for half, span in enumerate(_halves(unit)):
                    at = column + half * WIDE
                    real = code.iota(WIDE) < rows * samples - at
                    target[Span(at, real, WIDE)] = memory.hidden[span]
    native.set_flushing(code, flushing)


def predict(
    layers: list[Entry], x: np.ndarray, cells: np.ndarray | None, samples: int
) -> np.ndarray:
    """Outputs (samples, rows, out_features), on torch's threads.

    ``x`` holds clean rows if ``cells`` is None, and else the activities of those cells.
    """
    table, x = np.array(layers, np.int64), np.ascontiguousarray(x, np.float32)
    out = np.empty((layers[-1].n_out, len(x), samples), np.float32)
    moments = COLUMNS * max(layer.n_out for layer in layers)
    hidden = max(moments, COLUMNS * x.shape[1] if cells is None else 0)

    def run(rows: slice) -> None:
        panels = aligned_zeros(hidden + 4 * moments)
        squares = np.empty(hidden // COLUMNS * UNITS, np.float32)
        memory = Memory(squares, panels[:hidden], *panels[hidden:].reshape(4, -1))
        draw(table, memory, x, cells, rows.start, rows.stop, out)

    pace = _WEIGHTS_A_MICROSECOND if cells is None else _SPARSE_WEIGHTS_A_MICROSECOND
    first = x.shape[1] * layers[0].n_out / pace
    later = sum(layer.n_in * layer.n_out for layer in layers[1:])
    threads.share(run, len(x), first + samples * later / _WEIGHTS_A_MICROSECOND)
    return out.T

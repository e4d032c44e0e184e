"""Feed sparse codes to the first layer, in one of two ways.

Narrowing suits a rule that rests at zero gradient, on small batches. The active columns are copied
into a small dense layer, trained by the ordinary kernels and copied back.

Scattering suits other batches. One unit at a time, the gradient is added up in a dense row, and the
rule sweeps that unit's weights. A single sample needs neither, as its code is such a row already.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bayesfly.kernels.compiler.native import call_address
from bayesfly.kernels.compiler.simd import F32, I64, LANES, Emitter, Pointer, Span, Value
from bayesfly.kernels.network import MAX_SLOTS
from bayesfly.kernels.network.layout import MU_PRIOR, MU_PRIOR_VARIES, Field, Layer

_NEGLIGIBLE = 1e-12  # as a gradient, it moves a mean by a billionth of sigma at most
_AHEAD = 24  # cells between a prefetch and its use


class Narrowing(NamedTuple):
    """The working memory of narrowing.

    Attributes:
        slots: How many of the rule's tensors to copy.
        strides: From one unit to the next, and from one cell to the next, in the whole layer.
        active: The batch's distinct cells.
        places: Each cell's position in ``active``, if it is there.
        columns: (batch, k): those positions, for the cells of the batch.
        units: The units whose columns are to be copied.
    """

    slots: int
    strides: np.ndarray
    active: np.ndarray
    places: np.ndarray
    columns: np.ndarray
    units: np.ndarray


class Codes(NamedTuple):
    """Some rows of k cells and their activities, as seen from inside a kernel."""

    cells: Pointer
    values: Pointer
    rows: Value
    k: Value

    def entries(self, row: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over one row's cells and activities."""
        for at in self.k.code.range(row * self.k, (row + 1) * self.k):
            yield self.cells[at].to(I64), self.values[at]


def spread_rows(code: Emitter, layer: Layer, first: int, codes: Codes) -> None:
    """Write codes into X and X2 from row ``first`` on, with zeros in the other columns."""
    for row in code.range(0, codes.rows):
        x, x2 = layer.x(first + row), layer.x2(first + row)
        for span in map(Span, code.range(0, layer.n_in, LANES)):
            x[span] = x2[span] = 0
        for column, value in codes.entries(row):
            x[column], x2[column] = value, value * value


def narrow(code: Emitter, whole: Layer, address: Value, codes: Codes, memory: Any) -> None:
    """Make the layer at ``address`` the columns of ``whole`` that these codes read."""
    count = code.number(0, I64)
    for at in code.range(0, codes.rows * codes.k):
        cell = codes.cells[at]
        # A stale entry of ``places`` fails this test, so it never needs clearing.
        place = memory.places[cell]
        with code.when((place >= count.value) | (memory.active[place] != cell)):
            memory.places[cell], memory.active[count.value] = count.value, cell
            count.value += 1
        memory.columns[at] = memory.places[cell]
    code.pointer(address, I64)[Field.N_IN] = count.value

    layer = Layer(code, address)
    for unit in code.range(0, layer.n_out):
        memory.units[unit] = unit
    for wide, small in _weights(code, whole, layer, memory, layer.n_out):
        small[0] = wide[0]
    spread_rows(code, layer, 0, codes._replace(cells=memory.columns))


def list_busy_units(code: Emitter, layer: Layer, memory: Any) -> Value:
    """List the units that have a gradient to speak of, and set that of the others to zero.

    Those others are the classes that a confident head rules out. They need no update and no copy.
    """
    count = code.number(0, I64)
    for unit in code.range(0, layer.n_out):
        size = code.number()
        for row in code.range(0, layer.rows):
            size.value += abs(layer.a(row)[unit])
        busy = size.value > _NEGLIGIBLE
        memory.units[count.value] = unit
        count.value += busy.select(1, 0)
        for row in code.range(0, busy.select(0, layer.rows)):
            layer.a(row)[unit] = 0
    return count.value


def widen(code: Emitter, whole: Layer, layer: Layer, memory: Any, busy: Value) -> None:
    """Copy the listed units' columns back out of the narrow layer."""
    for wide, small in _weights(code, whole, layer, memory, busy):
        wide[0] = small[0]


def _weights(
    code: Emitter, whole: Layer, layer: Layer, memory: Any, listed: Value
) -> Iterator[tuple[Pointer, Pointer]]:
    """Loop over the listed units' active weights in each slot: where they lie in both layers."""
    unit_stride, cell_stride = memory.strides[0], memory.strides[1]
    for slot in code.range(Field.WEIGHT, Field.WEIGHT + memory.slots):
        wide, small = code.pointer(whole.row[slot]), code.pointer(layer.row[slot])
        for at in code.range(0, listed, 2):  # two units share each look-up of a cell
            units = memory.units[at], memory.units[(at + 1).min(listed - 1)]
            for column in code.range(0, layer.n_in):
                cell = memory.active[column] * cell_stride
                coming = memory.active[(column + _AHEAD).min(layer.n_in - 1)] * cell_stride
                for unit in units:
                    (wide + unit * unit_stride + coming).prefetch()
                    yield wide + unit * unit_stride + cell, small + unit * layer.n_in + column


def project_codes(code: Emitter, whole: Layer, codes: Codes) -> None:
    """Fill MEAN and VARIANCE from a batch of codes."""
    mu, sigma = whole.slots(Field.WEIGHT, 2)
    for unit in code.range(0, whole.n_out):
        for row in code.range(0, codes.rows):
            mean, variance = (code.number(0, F32) for _ in range(2))
            for cell, value in codes.entries(row):
                mean.value += mu[unit * whole.n_in + cell] * value
                with code.when(whole.gaussian):
                    variance.value += (sigma[unit * whole.n_in + cell] * value) ** 2
            whole.mean(row)[unit], whole.variance(row)[unit] = mean.value, variance.value


def update_units(
    code: Emitter, whole: Layer, single: Pointer, codes: Codes, update: Value, options: Value
) -> None:
    """Apply the rule to the weights, through ``single``: a layer of one unit with A = B = 1."""
    first, second = code.pointer(single[Field.X]), code.pointer(single[Field.X2])
    for unit in code.range(0, whole.n_out):
        for row in code.range(0, codes.rows):
            a, b = whole.a(row)[unit], whole.b(row)[unit]
            for cell, value in codes.entries(row):
                first[cell] += a * value
                second[cell] += b * value * value
        offset = 4 * unit * whole.n_in
        for slot in range(Field.WEIGHT, Field.WEIGHT + MAX_SLOTS):
            single[slot] = whole.row[slot] + offset
        with code.when(whole.row[Field.WEIGHT + MU_PRIOR_VARIES] != 0):
            single[Field.WEIGHT + MU_PRIOR] = whole.row[Field.WEIGHT + MU_PRIOR] + offset
        call_address(code, update, single.address, options, codes.rows, 0, 1)
        for at in code.range(0, codes.rows * codes.k):
            first[codes.cells[at]] = second[codes.cells[at]] = 0

"""Feed sparse codes to the first layer, in one of two ways.

Narrowing suits a rule that skips zero gradients, on small batches. The active columns are copied
into a small dense layer, trained by the ordinary kernels and copied back.

Scattering suits other batches. One unit at a time, the gradient is added up in a dense row, and the
rule sweeps that unit's weights. A single sample needs neither, as its code is such a row already.
"""

import numpy as np

from bayesfly.common.jit import kernel
from bayesfly.inference.engines.fused import MAX_SLOTS
from bayesfly.inference.engines.fused.layout import MU_PRIOR, MU_PRIOR_VARIES, Field, Plan
from bayesfly.inference.engines.fused.native import call
from bayesfly.inference.engines.fused.simd import LANES, floats

_NEGLIGIBLE = 1e-12  # as a gradient, it moves a mean by a billionth of sigma at most


@kernel
def spread_rows(layer: np.ndarray, first: int, values: np.ndarray, columns: np.ndarray) -> None:
    """Write codes into X and X2 from row ``first`` on, with zeros in the other columns."""
    stride = (layer[Field.N_IN] + LANES - 1) // LANES * LANES
    for row in range(len(values)):
        start = 4 * stride * (first + row)
        x, x2 = floats(layer[Field.X] + start), floats(layer[Field.X2] + start)
        for i in range(stride):
            x[i] = 0
        for i in range(stride):
            x2[i] = 0
        for i in range(values.shape[1]):
            x[columns[row, i]] = values[row, i]
            x2[columns[row, i]] = values[row, i] * values[row, i]


@kernel
def list_cells(cells: np.ndarray, places: np.ndarray, active: np.ndarray, out: np.ndarray) -> int:
    """List a batch's distinct cells in ``active``, and their positions there in ``out``."""
    count = 0
    for row in range(cells.shape[0]):
        for i in range(cells.shape[1]):
            cell = cells[row, i]
            # A stale entry of ``places`` fails this test, so it never needs clearing.
            if places[cell] >= count or active[places[cell]] != cell:
                places[cell], active[count] = count, cell
                count += 1
            out[row, i] = places[cell]
    return count


@kernel
def list_busy_units(narrow: np.ndarray, busy: np.ndarray) -> int:
    """List the units that have a gradient to speak of, and set that of the others to zero.

    Those others are the classes that a confident head rules out. They need no update and no copy.
    """
    gradient, count = floats(narrow[Field.A]), 0
    stride = (len(busy) + LANES - 1) // LANES * LANES
    for unit in range(len(busy)):
        size = 0.0
        for row in range(narrow[Field.ROWS]):
            size += abs(gradient[row * stride + unit])
        if size > _NEGLIGIBLE:
            busy[count] = unit
            count += 1
        else:
            for row in range(narrow[Field.ROWS]):
                gradient[row * stride + unit] = 0
    return count


@kernel
def copy_columns(
    whole: np.ndarray,
    narrow: np.ndarray,
    units: np.ndarray,
    active: np.ndarray,
    slots: int,
    back: bool,
) -> None:
    """Copy these units' active columns, in each slot, into the narrow layer or back out of it."""
    count, width = narrow[Field.N_IN], whole[Field.N_IN]
    for slot in range(Field.WEIGHT.value, Field.WEIGHT.value + slots):
        for at in range(0, len(units), 2):  # two rows share each look-up of a cell
            unit, other = units[at], units[min(at + 1, len(units) - 1)]
            wide = floats(whole[slot] + 4 * unit * width), floats(whole[slot] + 4 * other * width)
            small = (
                floats(narrow[slot] + 4 * unit * count),
                floats(narrow[slot] + 4 * other * count),
            )
            if back:
                for i in range(count):
                    cell = active[i]
                    wide[0][cell], wide[1][cell] = small[0][i], small[1][i]
            else:
                for i in range(count):
                    cell = active[i]
                    small[0][i], small[1][i] = wide[0][cell], wide[1][cell]


@kernel
def project_codes(whole: np.ndarray, values: np.ndarray, cells: np.ndarray) -> None:
    """Fill MEAN and VARIANCE from a batch of codes."""
    width, units = whole[Field.N_IN], whole[Field.N_OUT]
    stride = (units + LANES - 1) // LANES * LANES
    for unit in range(units):
        mu = floats(whole[Field.WEIGHT] + 4 * unit * width)
        sigma = floats(whole[Field.WEIGHT + 1] + 4 * unit * width)
        for row in range(len(values)):
            mean = variance = np.float32(0)
            for i in range(values.shape[1]):
                mean += mu[cells[row, i]] * values[row, i]
            if whole[Field.GAUSSIAN]:
                for i in range(values.shape[1]):
                    spread = sigma[cells[row, i]] * values[row, i]
                    variance += spread * spread
            floats(whole[Field.MEAN])[row * stride + unit] = mean
            floats(whole[Field.VARIANCE])[row * stride + unit] = variance


@kernel
def update_units(
    plan: np.ndarray, whole: np.ndarray, single: np.ndarray, values: np.ndarray, cells: np.ndarray
) -> None:
    """Apply the rule to the weights, through ``single``: a layer of one unit with A = B = 1."""
    width, units = whole[Field.N_IN], whole[Field.N_OUT]
    stride = (units + LANES - 1) // LANES * LANES
    first, second = floats(single[Field.X]), floats(single[Field.X2])
    for unit in range(units):
        for row in range(len(values)):
            a, b = (
                floats(whole[Field.A])[row * stride + unit],
                floats(whole[Field.B])[row * stride + unit],
            )
            for i in range(values.shape[1]):
                value = values[row, i]
                first[cells[row, i]] += a * value
                second[cells[row, i]] += b * value * value
        for slot in range(Field.WEIGHT.value, Field.WEIGHT.value + MAX_SLOTS):
            single[slot] = whole[slot] + 4 * unit * width
        if whole[Field.WEIGHT + MU_PRIOR_VARIES]:
            single[Field.WEIGHT + MU_PRIOR] = whole[Field.WEIGHT + MU_PRIOR] + 4 * unit * width
        call(plan[Plan.UPDATE], np.int64(single.ctypes.data), plan[Plan.OPTIONS], len(values))
        for cell in cells.flat:
            first[cell], second[cell] = 0, 0

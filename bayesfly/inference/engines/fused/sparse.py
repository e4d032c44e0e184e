"""Feed sparse codes to the first layer, and narrow that layer to the cells that fire.

Under a rule that rests at zero gradient, the active columns are copied into a small dense layer,
trained by the ordinary kernels and copied back. Other rules move every weight at every step.
"""

import numpy as np

from bayesfly._jit import kernel
from bayesfly.inference.engines.fused.layout import Field
from bayesfly.inference.engines.fused.simd import LANES, floats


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
def copy_columns(
    whole: np.ndarray, narrow: np.ndarray, active: np.ndarray, slots: int, back: bool
) -> None:
    """Copy the active columns of each slot into the narrow layer, or back out of it."""
    count, width, units = narrow[Field.N_IN], whole[Field.N_IN], whole[Field.N_OUT]
    for slot in range(Field.WEIGHT.value, Field.WEIGHT.value + slots):
        for unit in range(0, units, 2):  # two rows share each look-up of a cell
            other = min(unit + 1, units - 1)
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

"""For a long block of codes, keep the first layer's weights cell by cell.

A tensor holds them unit by unit, so each weight of an active cell lies in a cache line of its own.
In the transposed copy a cell's weights lie together, and a step reads up to 16 times less memory.
The arithmetic is the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bayesfly.kernels.network.layout import MU_PRIOR_VARIES, Field
from bayesfly.kernels.network.sparse import Narrowing

_CACHED_BYTES = 2**20  # a layer no larger than this is read quickly in any order
_LEAST_VISITS = 0.5  # to each cell in a block, on average, which repay the two transpositions
_WEIGHTS_AT_ONCE = 2**15


def repays(whole: np.ndarray, narrowing: Narrowing, active_cells: int) -> bool:
    """Whether to transpose this layer for a block in which so many cells fire in all."""
    cells, units = whole[Field.N_IN], whole[Field.N_OUT]
    return bool(
        active_cells >= _LEAST_VISITS * cells
        and 4 * cells * units * narrowing.slots > _CACHED_BYTES
        and not whole[Field.WEIGHT + MU_PRIOR_VARIES]  # forgetting would read it in the old order
    )


@contextmanager
def transposed(
    whole: np.ndarray, narrowing: Narrowing, originals: list[np.ndarray]
) -> Iterator[None]:
    """Point the layer's row at transposed copies of its slots, and write those back at the end."""
    units, cells = originals[0].shape
    copies = np.empty((len(originals), cells, units), np.float32)
    size = max(_WEIGHTS_AT_ONCE // units, 16)
    parts = [
        (original[:, start : start + size], copy[start : start + size].T)
        for original, copy in zip(originals, copies, strict=True)
        for start in range(0, cells, size)
    ]
    for original, copy in parts:
        copy[...] = original
    addresses = whole[Field.WEIGHT :][: len(originals)]
    addresses[:], narrowing.strides[:] = [copy.ctypes.data for copy in copies], (1, units)
    try:
        yield
    finally:
        for original, copy in parts:
            original[...] = copy
        addresses[:] = [original.ctypes.data for original in originals]
        narrowing.strides[:] = cells, 1

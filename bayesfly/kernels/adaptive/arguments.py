"""All the arrays of a call to the adaptive head's kernels, handed over once."""

import numpy as np

from bayesfly.kernels.adaptive import storage
from bayesfly.kernels.adaptive.state import ANSWERS, Network, NetworkWork, Rows, State, Work
from bayesfly.kernels.compiler import jit, packing

# What is stored, the rows to answer or learn, two kinds of scratch, and the answers.
Arrays = tuple[State, Network, Rows, Rows, Work, NetworkWork, np.ndarray]


def _arrays(sizes: storage.Sizes, stored: storage.Stored, rows: Rows, outputs: int) -> Arrays:
    slots = max(rows.categories.shape[1], sizes.slots)
    work = storage.work_for(sizes, slots), storage.network_work_for(stored[1], slots)
    return *stored, rows, *work, np.zeros((len(rows.inputs), ANSWERS, outputs))


def _example() -> Arrays:
    sizes = storage.Sizes(1, 1, 1, 1, 0, 1, 0)
    stored = storage.fresh(sizes)
    return _arrays(sizes, stored, stored[-1], 1)


_store, fetch = packing.accessors(_example())


@jit.entry
def _pack(arrays: Arrays, packed: np.ndarray) -> None:
    _store(arrays, packed)


class KernelArguments:
    """``packed`` stands for the arrays in a kernel's call, which fills ``answers``."""

    def __init__(
        self, sizes: storage.Sizes, stored: storage.Stored, rows: Rows, outputs: int
    ) -> None:
        self._arrays = _arrays(sizes, stored, rows, outputs)
        self.answers, self.packed = self._arrays[-1], np.zeros(packing.WORDS, np.int64)
        _pack(self._arrays, self.packed)

"""All the arrays of a call to the adaptive head's kernels, handed over once."""

import numpy as np

from bayesfly.kernels.adaptive import storage
from bayesfly.kernels.adaptive.state import ANSWERS, Rows, State, Work
from bayesfly.kernels.compiler import jit, packing

Arrays = tuple[State, Rows, Rows, Work, np.ndarray]  # with the held rows second, the answers last


def _arrays(sizes: storage.Sizes, state: State, held: Rows, rows: Rows, outputs: int) -> Arrays:
    work = storage.work_for(sizes, rows.categories.shape[1])
    return state, held, rows, work, np.zeros((len(rows.inputs), ANSWERS, outputs))


def _example() -> Arrays:
    sizes = storage.Sizes(1, 1, 1, 1, 0, 1, 0)
    state, held = storage.fresh(sizes)
    return _arrays(sizes, state, held, held, 1)


_store, fetch = packing.accessors(_example())


@jit.entry
def _pack(arrays: Arrays, packed: np.ndarray) -> None:
    _store(arrays, packed)


class KernelArguments:
    """``packed`` stands for the arrays in a kernel's call, which fills ``answers``."""

    def __init__(
        self, sizes: storage.Sizes, state: State, held: Rows, rows: Rows, outputs: int
    ) -> None:
        self._arrays = _arrays(sizes, state, held, rows, outputs)
        self.answers, self.packed = self._arrays[-1], np.zeros(packing.WORDS, np.int64)
        _pack(self._arrays, self.packed)

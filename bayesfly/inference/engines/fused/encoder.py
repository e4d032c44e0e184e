"""The fused form of a fly expansion: its arranged wiring, and the kernel on torch's threads."""

import operator
import weakref
import zlib
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from bayesfly.common import threads
from bayesfly.kernels.compiler import jit
from bayesfly.kernels.expansion import screening, wiring
from bayesfly.models.expansion import FlyExpansion

_SYNAPSES_A_MICROSECOND = 40_000
_version = operator.attrgetter("_version")


class Encoder:
    """The fused form of one `FlyExpansion`. It gives the same cells as the layer itself.

    Any number of threads may encode at once.

    Attributes:
        microseconds: The rough cost of one row in a block.
    """

    def __init__(self, expansion: FlyExpansion) -> None:
        self.fingerprint = _fingerprint(expansion)
        self._held = list(expansion.buffers())  # so that no other tensor takes their place
        self._options = bool(expansion.subtract_kth), bool(expansion.unit_length)
        indices, width = expansion.indices.numpy(), expansion.in_features
        cells, k = len(indices), expansion.active_cells
        if not 0 <= indices.min() <= indices.max() < width:
            raise ValueError(f"the expansion's wiring points outside its {width} inputs")
        if not 1 <= k <= cells:
            raise ValueError(f"the expansion cannot have {k} active cells among {cells}")
        strengths = (
            np.ones_like(indices, np.int8)
            if expansion.strengths is None
            else expansion.strengths.numpy()
        )
        offsets = (
            np.zeros(cells, np.float32) if expansion.offsets is None else expansion.offsets.numpy()
        )
        synapses, factors = wiring.exact_synapses(indices, strengths, width)
        centre, gain = (_vector(t.numpy(), width) for t in (expansion.centre, expansion.gain))
        offsets, degree = _vector(offsets, cells), synapses.shape[1]
        self._wiring = wiring.Wiring(
            width, cells, k, degree, centre, gain, synapses, factors, offsets
        )
        self._rough = wiring.rough_wiring(indices, strengths, offsets, width)
        self._idle_memory: list[wiring.Memory] = []
        self.microseconds = (indices.size + 1000 * k) / _SYNAPSES_A_MICROSECOND

    def encode(self, x: np.ndarray, raw: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Active cells (n, k) in rising order and their activities, from clean float32 rows.

        ``raw`` activities are neither shifted nor scaled.
        """
        width, k = self._wiring.width, self._wiring.k
        if x.shape[1:] != (width,):
            raise ValueError(f"expected {width} features, got shape {x.shape}")
        x = np.ascontiguousarray(x, np.float32)
        options = (False, False) if raw else self._options
        cells, values = np.empty((len(x), k), np.int32), np.empty((len(x), k), np.float32)

        if len(x) == 1:
            self._run(x, options, cells, values)
            return cells, values

        def run(rows: slice) -> None:
            self._run(x[rows], options, cells[rows], values[rows])

        threads.share(run, len(x), self.microseconds, screening.BLOCK)
        return cells, values

    def _run(
        self, x: np.ndarray, options: tuple[bool, bool], cells: np.ndarray, values: np.ndarray
    ) -> None:
        try:
            memory = self._idle_memory.pop()
        except IndexError:
            memory = wiring.memory_for(self._wiring)
        self._kernel(self._wiring, self._rough, memory, x, *options, cells, values)
        self._idle_memory.append(memory)

    @cached_property
    def _kernel(self) -> Any:
        arranged = self._wiring, self._rough, wiring.memory_for(self._wiring)
        rows, cells = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int32)
        return jit.specialised(screening.encode, *arranged, rows, True, True, cells, rows)


_encoders: weakref.WeakKeyDictionary[FlyExpansion, Encoder] = weakref.WeakKeyDictionary()


def encoder_for(expansion: FlyExpansion) -> Encoder:
    """The expansion's encoder, arranged anew if its wiring has been replaced or loaded over."""
    encoder = _encoders.get(expansion)
    if encoder is None or encoder.fingerprint != _fingerprint(expansion):
        encoder = _encoders[expansion] = Encoder(expansion)
    return encoder


def _fingerprint(expansion: FlyExpansion) -> list[object]:
    tensors = [tensor for tensor in expansion._buffers.values() if tensor is not None]
    settings = expansion.active_cells, expansion.subtract_kth, expansion.unit_length
    try:
        writes = list(map(_version, tensors))
    except RuntimeError:  # a tensor made in inference mode does not count its writes
        writes = [zlib.crc32(t.numpy().data) if t.is_inference() else t._version for t in tensors]
    return [settings, writes, *map(Tensor.data_ptr, tensors)]


def _vector(values: np.ndarray, length: int) -> np.ndarray:
    """The kernel checks neither lengths nor strides."""
    if values.shape != (length,):
        values = np.broadcast_to(values, length)
    return np.require(values, np.float32, ["C", "W"])

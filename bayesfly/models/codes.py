"""The fly codes of clean rows: from the kernels where they can run, and else from torch."""

import operator
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesfly.common import threads
from bayesfly.common.batch import LARGEST_VALUE
from bayesfly.models.expansion import Code, FlyExpansion, search

Codes = tuple[
    np.ndarray, np.ndarray
]  # each row's active cells in rising order, and their activities

_SYNAPSES_A_MICROSECOND = 40_000
_LARGEST_MATRIX = (
    200_000  # synapses, zeros included, up to which one row is faster on a dense matrix
)
_version = operator.attrgetter("_version")


def encode(expansion: FlyExpansion, x: np.ndarray, compiled: bool = True) -> Codes:
    """By torch alone unless ``compiled``. The arrays must not be written to."""
    if compiled and (encoder := encoder_for(expansion)) is not None:
        return encoder.encode_one(x) if len(x) == 1 else encoder.encode(x)
    return Code(*expansion.encode(torch.tensor(x).to(expansion.gain))).on_host()


def standardised(expansion: FlyExpansion, x: np.ndarray) -> np.ndarray:
    """The rows after the expansion's centre and gain."""
    return (x - expansion.centre.numpy(force=True)) * expansion.gain.numpy(force=True)


class Encoder:
    """The compiled form of one `FlyExpansion`. It gives the same cells as the layer itself.

    Any number of threads may encode at once.

    Attributes:
        microseconds: The rough cost of one row in a block.
        is_neutral: Whether the expansion's centre is 0 and its gain 1.
    """

    def __init__(self, expansion: FlyExpansion) -> None:
        from bayesfly.kernels.expansion import wiring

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
        self._idle_memory: list[Any] = []
        self._idle_matrices: list[np.ndarray] = []
        self._latest: tuple[bytes, Codes] | None = None
        self.is_neutral = not centre.any() and bool((gain == 1).all())
        # The dense matrix sums a cell's synapses in the order of their inputs.
        used = np.where(strengths != 0, indices, -1)
        rising = (used[:, 1:] > np.maximum.accumulate(used, 1)[:, :-1]) | (used[:, 1:] < 0)
        narrow = width * cells <= _LARGEST_MATRIX and all(self._options) and bool(rising.all())
        narrow = narrow and self.is_neutral
        self._dense = (width, indices.copy(), strengths.copy(), offsets) if narrow else None
        self.microseconds = (indices.size + 1000 * k) / _SYNAPSES_A_MICROSECOND

    def encode(self, x: np.ndarray, raw: bool = False) -> Codes:
        """From clean float32 rows. ``raw`` activities are neither shifted nor scaled."""
        width, k = self._wiring.width, self._wiring.k
        if x.shape[1:] != (width,):
            raise ValueError(f"expected {width} features, got shape {x.shape}")
        x = np.ascontiguousarray(x, np.float32)
        options = (False, False) if raw else self._options
        cells, values = np.empty((len(x), k), np.int32), np.empty((len(x), k), np.float32)

        if len(x) == 1:
            self._run(x, options, cells, values)
            return cells, values

        from bayesfly.kernels.expansion import screening

        def run(rows: slice) -> None:
            self._run(x[rows], options, cells[rows], values[rows])

        threads.share(run, len(x), self.microseconds, screening.BLOCK)
        return cells, values

    def encode_one(self, x: np.ndarray) -> Codes:
        """A row that is predicted, and then learned, is encoded once."""
        row, latest = x.tobytes(), self._latest
        if latest is None or latest[0] != row:
            latest = self._latest = row, self.encode(x)
        return latest[1]

    def bound_to(self, x: np.ndarray, cells: np.ndarray, values: np.ndarray) -> Callable[[], None]:
        """A function for one thread that writes the code of whatever row ``x`` holds by then."""
        if x.shape[1] != self._wiring.width or cells.shape[1] != self._wiring.k:
            raise ValueError("the head does not have the sizes of its expansion")
        if self._dense is None:
            return partial(self._run, x, self._options, cells, values)
        return partial(self._dense_kernel, x, self._matrix(), self._wiring.cells, cells, values)

    def _matrix(self) -> np.ndarray:
        from bayesfly.kernels.expansion import dense_code

        assert self._dense is not None
        return dense_code.matrix_of(*self._dense)

    @cached_property
    def _dense_kernel(self) -> Any:
        from bayesfly.kernels.compiler import jit
        from bayesfly.kernels.expansion import dense_code

        rows, cells = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int32)
        return jit.specialised(dense_code.encode, rows, rows, 1, cells, rows)

    def _run(
        self, x: np.ndarray, options: tuple[bool, bool], cells: np.ndarray, values: np.ndarray
    ) -> None:
        if len(x) == 1 and self._dense is not None and options[0]:
            try:
                matrix = self._idle_matrices.pop()
            except IndexError:
                matrix = self._matrix()
            self._dense_kernel(x, matrix, self._wiring.cells, cells, values)
            self._idle_matrices.append(matrix)
            return
        try:
            memory = self._idle_memory.pop()
        except IndexError:
            from bayesfly.kernels.expansion import wiring

            memory = wiring.memory_for(self._wiring)
        self._kernel(self._wiring, self._rough, memory, x, *options, cells, values)
        self._idle_memory.append(memory)

    @cached_property
    def _kernel(self) -> Any:
        from bayesfly.kernels.compiler import jit
        from bayesfly.kernels.expansion import screening, wiring

        arranged = self._wiring, self._rough, wiring.memory_for(self._wiring)
        rows, cells = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int32)
        return jit.specialised(screening.encode, *arranged, rows, True, True, cells, rows)


_encoders: weakref.WeakKeyDictionary[FlyExpansion, Encoder] = weakref.WeakKeyDictionary()


def is_compilable(expansion: FlyExpansion) -> bool:
    return expansion.gain.is_cpu and expansion.gain.dtype is torch.float32


def encoder_for(expansion: FlyExpansion) -> Encoder | None:
    """The expansion's encoder, if it can have one. It is arranged anew after any change."""
    encoder = _encoders.get(expansion)
    if encoder is None or encoder.fingerprint != _fingerprint(expansion):
        if not is_compilable(expansion):
            return None
        encoder = _encoders[expansion] = Encoder(expansion)
    return encoder


@contextmanager
def compiled_search() -> Iterator[None]:
    """Let every expansion that is called, however deep in a model, use its encoder."""
    token = search.set(_search)
    try:
        yield
    finally:
        search.reset(token)


def _search(expansion: FlyExpansion, rows: Tensor) -> Code | None:
    if rows.dtype != torch.float32 or (encoder := encoder_for(expansion)) is None:
        return None
    if not (rows.abs() <= LARGEST_VALUE).all():  # earlier layers may have diverged
        return None
    cells, values = encoder.encode(rows.detach().contiguous().numpy(), raw=True)
    return Code(torch.from_numpy(cells).long(), torch.from_numpy(values))


def _fingerprint(expansion: FlyExpansion) -> list[object]:
    tensors = [tensor for tensor in expansion._buffers.values() if tensor is not None]
    settings = expansion.active_cells, expansion.subtract_kth, expansion.unit_length
    try:
        writes = list(map(_version, tensors))
    except RuntimeError:  # a tensor made in inference mode does not count its writes
        writes = [zlib.crc32(t.numpy().data) if t.is_inference() else t._version for t in tensors]
    return [settings, writes, *map(Tensor.data_ptr, tensors)]


def _vector(values: np.ndarray, length: int) -> np.ndarray:
    """A copy, since torch may move a tensor's memory. The kernel does not check lengths."""
    if values.shape != (length,):
        values = np.broadcast_to(values, length)
    return np.array(values, np.float32)

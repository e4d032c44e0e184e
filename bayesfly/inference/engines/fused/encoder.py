"""Arrange an expansion's wiring for the screening kernel, and run that kernel on threads."""

import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from bayesfly.inference.engines.fused import screening
from bayesfly.inference.engines.fused.screening import BLOCK, STRIDE, TILE
from bayesfly.models.expansion import FlyExpansion

_INT16_MAX = 2**15 - 1
_SYNAPSES_A_THREAD = 2 * 10**7  # less work than this does not repay starting one


class Encoder:
    """The fused form of one `FlyExpansion`. It gives the same cells as the layer itself."""

    def __init__(self, expansion: FlyExpansion) -> None:
        self.fingerprint = _fingerprint(expansion)
        self._held = list(expansion.buffers())  # so that no other tensor takes their place
        self._k = expansion.active_cells
        self._options = expansion.subtract_kth, expansion.unit_length
        self._centre, self._gain = expansion.centre.numpy(), expansion.gain.numpy()
        indices, width = expansion.indices.numpy(), expansion.in_features
        if not 0 <= indices.min() <= indices.max() < width:
            raise ValueError(f"the expansion's wiring points outside its {width} inputs")
        indices = indices.astype(np.int16 if width <= 2**15 else np.int32)
        cells, degree = indices.shape
        strengths = (
            np.ones_like(indices, np.int8)
            if expansion.strengths is None
            else expansion.strengths.numpy()
        )
        offsets = (
            np.zeros(cells, np.float32) if expansion.offsets is None else expansion.offsets.numpy()
        )
        weighted = bool((np.abs(strengths) != 1).any())
        tiles, stream, order = _tiled(indices, (strengths > 0) | weighted, width)

        largest = float(np.abs(strengths).max())
        reach = max(float(np.abs(strengths).sum(axis=1).max()), 2 * largest)
        factors, table_gain, error = np.zeros(0, np.int16), 1.0, 0.5
        if weighted:  # a term is the high half of a product: two roundings and a truncation
            scaled = np.rint(strengths[order] * (_INT16_MAX / largest)).astype(np.int16)
            factors = scaled.reshape(-1, TILE, degree).swapaxes(1, 2).ravel()
            table_gain, error = largest * 2**16 / _INT16_MAX, 1.5
        slack = (error + 0.01) * degree + 2  # with float32's own rounding, and the offset's
        room = max(_INT16_MAX - 8 - slack, 0)
        self._wiring = indices, strengths, offsets, stream, factors, tiles
        self._bounds = float(room), reach, float(np.abs(offsets).max()), table_gain, 2 * slack + 1

    def encode(self, x: np.ndarray, raw: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Active cells (n, k) in rising order and their activities, from clean float32 rows.

        ``raw`` activities are neither shifted nor scaled.
        """
        options = (False, False) if raw else self._options
        cells, values = np.empty((len(x), self._k), np.int32), np.empty((len(x), self._k), "f4")

        def run(rows: slice) -> None:
            settings = self._centre, self._gain, self._wiring, self._bounds, options
            screening.encode(x[rows], *settings, cells[rows], values[rows])

        work = len(x) * self._wiring[0].size // _SYNAPSES_A_THREAD
        threads = min(torch.get_num_threads(), len(x) // BLOCK, work)
        if threads <= 1:
            run(slice(None))
        else:
            share = -(-len(x) // (threads * BLOCK)) * BLOCK
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run, [slice(at, at + share) for at in range(0, len(x), share)]))
        return cells, values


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
    return [settings, *((tensor.data_ptr(), _version(tensor)) for tensor in tensors)]


def _version(tensor: torch.Tensor) -> int:
    """What changes with each write. A tensor made in inference mode has no counter for that."""
    return zlib.crc32(tensor.numpy().data) if tensor.is_inference() else tensor._version


def _tiled(
    indices: np.ndarray, added: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group cells in tiles with equally many added terms, so that signs cost nothing in the loop.

    Returns the tiles' rows, the synapses in the order in which they are read, and the cells' order.
    """
    cells, degree = indices.shape
    plus = added.sum(axis=1)
    order = np.pad(np.argsort(plus, kind="stable"), (0, -cells % TILE), mode="edge")
    plus = plus[order].reshape(-1, TILE)
    most_plus, most_minus = plus.max(axis=1), degree - plus.min(axis=1)
    lengths = (most_plus + most_minus) * TILE
    kind = np.int16 if width * STRIDE <= _INT16_MAX else np.int32
    stream = np.full(lengths.sum(), width * STRIDE, kind)

    added = added[order].reshape(-1, TILE, degree)
    rank = np.where(added, added.cumsum(2), most_plus[:, None, None] + (~added).cumsum(2)) - 1
    places = (lengths.cumsum() - lengths)[:, None, None] + rank * TILE + np.arange(TILE)[:, None]
    stream[places.ravel()] = indices[order].ravel().astype(kind) * STRIDE
    tiles = np.column_stack([order.reshape(-1, TILE), most_plus, most_minus]).astype(np.int32)
    return tiles, stream, order

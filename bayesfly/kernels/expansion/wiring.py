"""An expansion's wiring and working memory, arranged as the screening kernel reads them."""

from typing import NamedTuple

import numpy as np

from bayesfly.kernels.expansion import lookups
from bayesfly.kernels.expansion.lookup_tables import TABLES
from bayesfly.kernels.expansion.lookups import Lookups
from bayesfly.kernels.expansion.screening import BLOCK, GROUPS, STRIDE, TILE
from bayesfly.kernels.expansion.winners import SPARE, WORD
from bayesfly.kernels.memory import aligned_zeros

_INT16_MAX = 2**15 - 1


class Wiring(NamedTuple):
    """The wiring of the exact sums.

    Attributes:
        synapses: (cells, padded_degree). Where all strengths are +1 or -1, the inputs from
            ``width`` on stand for the negated ones. The input ``2 * width`` is zero, and pads.
        strengths: Shaped like ``synapses``, or None if those hold the signs.
    """

    width: int
    cells: int
    k: int
    padded_degree: int
    centre: np.ndarray
    gain: np.ndarray
    synapses: np.ndarray
    strengths: np.ndarray | None
    offsets: np.ndarray


class RoughWiring(NamedTuple):
    """The wiring of the 16-bit sums, and the bounds on their size and error.

    Attributes:
        tiles: For each tile its cells, then how many terms each adds and subtracts.
        stream: The synapses, in the order in which they are read.
        factors: Their strengths as fractions of 2^15, or None if all are +1 or -1.
        room: The largest sum that cannot overflow, whatever its rounding errors.
        reach: The largest sum of inputs of magnitude 1.
        table_gain: What the inputs are multiplied by to make up for the factors' scale.
        margin: Twice the largest error of a sum.
        lookups: The same wiring for single rows, if that pays.
    """

    tiles: np.ndarray
    stream: np.ndarray
    factors: np.ndarray | None
    room: float
    reach: float
    largest_offset: float
    table_gain: float
    margin: int
    lookups: Lookups | None


class Memory(NamedTuple):
    """One thread's working memory. Its pages take up room only once they are used."""

    inputs: np.ndarray
    scales: np.ndarray
    table: np.ndarray
    rounded: np.ndarray
    lookup_tables: np.ndarray
    activations: np.ndarray
    peaks: np.ndarray
    marks: np.ndarray
    list_length: int
    candidates: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    keys: np.ndarray


def memory_for(wiring: Wiring) -> Memory:
    width, cells = wiring.width, wiring.cells
    length = cells + SPARE
    return Memory(
        inputs=aligned_zeros(2 * width + 1),
        scales=aligned_zeros(BLOCK),
        table=aligned_zeros(
            (width + 1) * BLOCK, dtype=np.int16
        ),  # the last row pads a tile's terms
        rounded=aligned_zeros(width + 2 * lookups.TILE, dtype=np.int16),
        lookup_tables=aligned_zeros(TABLES.size(width), dtype=np.int16),
        activations=aligned_zeros((cells + 1) * BLOCK, dtype=np.int16),
        peaks=aligned_zeros(
            min(cells, 2 * GROUPS * wiring.k) * BLOCK + 2 * lookups.TILE, dtype=np.int16
        ),
        marks=aligned_zeros(cells + 1, dtype=np.int64),
        list_length=length,
        candidates=aligned_zeros(length * BLOCK, dtype=np.int32),
        counts=aligned_zeros(BLOCK, dtype=np.int32),
        sums=aligned_zeros(length),
        keys=aligned_zeros(length, dtype=np.int32),
    )


def exact_synapses(
    indices: np.ndarray, strengths: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The ``synapses`` and ``strengths`` of a `Wiring`."""
    padding = (0, 0), (0, -indices.shape[1] % WORD)
    sources: np.ndarray = indices.astype(_index_type(2 * width))
    if _weighted(strengths):
        factors = np.pad(strengths.astype(np.float32), padding)
        return np.pad(sources, padding, constant_values=2 * width), factors
    sources += (strengths < 0) * sources.dtype.type(width)
    return np.pad(sources, padding, constant_values=2 * width), None


def rough_wiring(
    indices: np.ndarray, strengths: np.ndarray, offsets: np.ndarray, width: int
) -> RoughWiring:
    degree, weighted = indices.shape[1], _weighted(strengths)
    tiles, stream, order = _tiled(indices, (strengths > 0) | weighted, width)
    largest = float(np.abs(strengths).max())
    reach = max(float(np.abs(strengths).sum(axis=1).max()), 2 * largest)
    factors, table_gain, error = None, 1.0, 0.5
    if weighted:  # a term is the high half of a product: two roundings and a truncation
        scaled = np.rint(strengths[order] * (_INT16_MAX / largest)).astype(np.int16)
        factors = scaled.reshape(-1, TILE, degree).swapaxes(1, 2).ravel()
        table_gain, error = largest * 2**16 / _INT16_MAX, 1.5
    slack = (error + 0.01) * degree + 2  # with float32's own rounding, and the offset's
    room = float(max(_INT16_MAX - 8 - slack, 0))
    largest_offset = float(np.abs(offsets).max())
    margin = int(2 * slack + 1)
    bounds = room, reach, largest_offset, table_gain, margin
    alone = None if weighted else lookups.arrange(indices, strengths < 0, offsets, width)
    return RoughWiring(tiles, stream, factors, *bounds, alone)


def _weighted(strengths: np.ndarray) -> bool:
    return bool((np.abs(strengths) != 1).any())


def _index_type(largest: int) -> type:
    return np.uint16 if largest < 2**16 else np.uint32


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
    stream = np.full(lengths.sum(), width * STRIDE, _index_type(width * STRIDE))

    added = added[order].reshape(-1, TILE, degree)
    rank = np.where(added, added.cumsum(2), most_plus[:, None, None] + (~added).cumsum(2)) - 1
    places = (lengths.cumsum() - lengths)[:, None, None] + rank * TILE + np.arange(TILE)[:, None]
    stream[places.ravel()] = indices[order].ravel().astype(stream.dtype) * STRIDE
    tiles = np.column_stack([order.reshape(-1, TILE), most_plus, most_minus]).astype(np.int32)
    return tiles, stream, order

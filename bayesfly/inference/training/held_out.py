"""Keep a few rows from a model, to judge its uncertainty on rows that it has not learned."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from bayesfly.common.inputs import BadRowError, Bundle
from bayesfly.inference.prepared.intake import Rows
from bayesfly.inference.training.streams import Chunk
from bayesfly.likelihoods.base import Likelihood

_GOLDEN = 0.6180339887498949  # its multiples fall evenly on any periodic stream
_LEAST_STREAM, _MOST_ROWS, _MOST_VALUES = 20, 2000, 2**24
_VALUES_AT_ONCE = 2**22


class HeldOut:
    """Of n rows it holds ``share`` n, or the root of 64 n if that is less, evenly spread.

    Args:
        total: The rows of the stream, if that is known.
        in_order: Whether every pass brings them in the same order. If not, a held row is known
            again by its checksum.

    Attributes:
        parts: The held rows, clean.
    """

    def __init__(self, share: float, total: int | None, in_order: bool = True) -> None:
        self._share, self._total, self._in_order = share, total, in_order
        self.parts: list[Rows] = []
        self._keys: Counter[int] = Counter()
        self._due: Counter[int] = Counter()  # those that this pass has yet to bring
        self._epoch = self._position = self._values = 0
        self._spare: Rows | None = None

    def take(self, rows: Rows, likelihood: Likelihood) -> np.ndarray:
        """In the first pass: hold some of the stream's next rows, and say which."""
        places = self._position + 1 + np.arange(len(rows.y))
        self._position += len(rows.y)
        seen, size = self._total or places, _size(rows)
        rate = np.minimum(self._share, np.sqrt((64 if self._total else 16) / seen))
        most = min(_MOST_ROWS, _MOST_VALUES // size)
        rate = np.minimum(rate, most / (self._total or 1))
        held = (places * _GOLDEN % 1 < rate) & (seen >= _LEAST_STREAM)
        held &= held.cumsum() <= min(
            most - self._keys.total(), (_MOST_VALUES - self._values) / size
        )
        if (chosen := np.flatnonzero(held)).size:
            part = rows._replace(x=rows.x[chosen], y=rows.y[chosen])
            try:
                self.parts.append(rows.intake.clean(part, likelihood) if rows.intake else part)
            except BadRowError:  # left in the stream, which will report it
                return np.zeros_like(held)
            self._keys.update(places[held].tolist() if self._in_order else _checksums(part))
            self._values += size * len(chosen)
        return held

    def next_pass(self) -> bool:
        """Begin one. Says whether the held rows are still unlearned: augmented ones slip by."""
        intact = 2 * self._due.total() < self._keys.total()
        self._epoch, self._position, self._due = self._epoch + 1, 0, self._keys.copy()
        return intact

    def withheld(self, chunk: Chunk, likelihood: Likelihood) -> Iterator[Rows]:
        """The chunk with a neighbour in each held row's place, so that all counts stay the same."""
        steps = max(1, _VALUES_AT_ONCE // (_size(chunk.rows) * chunk.batch))
        for start in range(0, len(chunk.rows.y), steps * chunk.batch):
            rows = chunk.rows.part(start, start + steps * chunk.batch)
            held = self._recognise(rows) if self._epoch else self.take(rows, likelihood)
            if len(held) == 1:
                if not held[0]:
                    self._spare = rows._replace(x=rows.x[np.zeros(1, int)], y=rows.y.copy())
                rows = self._spare or rows
            elif held.any() and (kept := np.flatnonzero(~held)).size:
                source = np.arange(len(held))
                before = np.searchsorted(kept, source[held]) - 1 - (self._epoch + 3) % 4
                source[held] = kept[before.clip(0)]
                rows = rows._replace(x=rows.x[source], y=rows.y[source])
            yield rows

    def _recognise(self, rows: Rows) -> np.ndarray:
        first, held = self._position + 1, np.zeros(len(rows.y), bool)
        self._position += len(held)
        keys = range(first, first + len(held)) if self._in_order else _checksums(rows)
        for index, key in enumerate(keys):
            if self._due.get(key):
                self._due[key] -= 1
                held[index] = True
        return held


def _arrays(rows: Rows) -> list[np.ndarray]:
    return [*(rows.x.arrays if isinstance(rows.x, Bundle) else [rows.x]), rows.y]


def _size(rows: Rows) -> int:
    return sum(math.prod(array.shape[1:]) for array in _arrays(rows))


def _checksums(rows: Rows) -> list[int]:
    arrays = _arrays(rows)
    return [
        zlib.crc32(b"".join(a[i : i + 1].tobytes() for a in arrays)) for i in range(len(rows.y))
    ]

"""Keep a few rows from a model, and set its noise, temperature, sets and OOD ranks by them."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bayesfly.common.batch import BadRowError, Batch, Bundle, are_class_labels
from bayesfly.inference.prediction import Predictor
from bayesfly.inference.prepared.model import PreparedModel, rows_in_one_pass
from bayesfly.likelihoods.base import Likelihood
from bayesfly.ood.detector import ConformalScores

_DRAWS = 16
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
        self.parts: list[Batch] = []
        self._keys: Counter[int] = Counter()
        self._due: Counter[int] = Counter()  # those that this pass has yet to bring
        self._epoch = self._position = self._values = 0
        self._spare: Batch | None = None

    def take(self, rows: Batch, clean: Callable[[Batch], Batch]) -> np.ndarray:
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
            part = rows.rows(chosen)
            try:
                self.parts.append(clean(part))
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

    def withheld(self, batch: Batch, size: int, clean: Callable[[Batch], Batch]) -> Iterator[Batch]:
        """The batch with a neighbour in each held row's place, so that all counts stay the same."""
        steps = max(1, _VALUES_AT_ONCE // (_size(batch) * size))
        for start in range(0, len(batch.y), steps * size):
            rows = batch.rows(slice(start, start + steps * size))
            held = self._recognise(rows) if self._epoch else self.take(rows, clean)
            if len(held) == 1:
                if not held[0]:
                    self._spare = rows.rows(np.zeros(1, int))  # a copy
                rows = self._spare or rows
            elif held.any() and (kept := np.flatnonzero(~held)).size:
                source = np.arange(len(held))
                before = np.searchsorted(kept, source[held]) - 1 - (self._epoch + 3) % 4
                source[held] = kept[before.clip(0)]
                rows = rows.rows(source)
            yield rows

    def _recognise(self, rows: Batch) -> np.ndarray:
        first, held = self._position + 1, np.zeros(len(rows.y), bool)
        self._position += len(held)
        keys = range(first, first + len(held)) if self._in_order else _checksums(rows)
        for index, key in enumerate(keys):
            if self._due.get(key):
                self._due[key] -= 1
                held[index] = True
        return held


def calibrate(
    model: PreparedModel, likelihood: Likelihood, held: Sequence[Batch], seed: int
) -> None:
    """Judge the model on rows that it has not learned. The caller holds its lock."""
    parts = _joined(held)
    predictor = Predictor(model, likelihood, _DRAWS, seed, raw=True)
    found = [predictor.predict(rows) for rows in parts]
    tested = [(one, rows.y) for one, rows in zip(found, parts, strict=True)]
    sketch, head = model.training.sketch, model.structure.head
    if likelihood._estimates_errors and not model.structure.closed_form:
        errors = likelihood._refit(tested)
        if sketch is not None:
            sketch.conformal = ConformalScores.of_held_out_errors(errors)
    one_width = len({model.validator.outputs(rows) for rows in parts}) == 1
    if sketch is None or not one_width or not all(are_class_labels(rows.y) for rows in parts):
        return
    y = np.concatenate([rows.y for rows in parts])
    probs = np.concatenate([one.probs for one in found], dtype=np.float32)
    if head is not None:
        head._observe(probs, y)
    sketch.conformal = ConformalScores.of_held_out(probs, y)
    measures = []
    for rows in parts:
        for start in range(0, len(rows.y), size := rows_in_one_pass(rows.x)):
            read = model.sketched(model.features(rows.rows(slice(start, start + size))))
            if read is None or read.shape[1] != sketch.width:
                return
            measures.append(sketch.measure(read, model.gain))
    sketch.rank_against(np.concatenate(measures), y, probs)


def _joined(parts: Sequence[Batch]) -> Sequence[Batch]:
    """As one, unless their shapes differ."""
    arrays = [rows.x for rows in parts if not isinstance(rows.x, Bundle)]
    kinds = {(x.shape[1:], r.y.shape[1:], r.task) for x, r in zip(arrays, parts, strict=False)}
    if len(arrays) < len(parts) or len(kinds) > 1:
        return parts
    return [parts[0]._replace(x=np.concatenate(arrays), y=np.concatenate([r.y for r in parts]))]


def _arrays(rows: Batch) -> list[np.ndarray]:
    return [*(rows.x.arrays if isinstance(rows.x, Bundle) else [rows.x]), rows.y]


def _size(rows: Batch) -> int:
    return sum(math.prod(array.shape[1:]) for array in _arrays(rows))


def _checksums(rows: Batch) -> list[int]:
    arrays = _arrays(rows)
    return [
        zlib.crc32(b"".join(a[i : i + 1].tobytes() for a in arrays)) for i in range(len(rows.y))
    ]

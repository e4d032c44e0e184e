"""The first rows of a stream, held until the scales are fixed.

Each time their number doubles they set the scales anew, and a fresh model relearns them.
"""

from typing import NamedTuple

import numpy as np

from bayesfly.common.batch import Batch
from bayesfly.tables.columns.layout import padded


class Held(NamedTuple):
    """Rows with their numbers and targets as they came, and units for their categories."""

    x: np.ndarray
    cells: np.ndarray
    amounts: np.ndarray
    y: np.ndarray
    weights: np.ndarray


class WarmUp:
    def __init__(self, *parts: Held) -> None:
        self._parts = list(parts)

    @staticmethod
    def rows_to_rescale(seen: int, length: int) -> int:
        return max(min(1 << seen.bit_length(), length) - seen, 1)

    def hold(self, numbers: np.ndarray, batch: Batch) -> None:
        assert batch.categories is not None
        parts = numbers, batch.categories.units, batch.categories.amounts, batch.y, batch.weight
        self._parts.append(Held(*map(np.array, parts)))

    def rows(self, numbers: int) -> Held:
        """All of them, with as many numbers as a row has by now."""
        x, cells, amounts, y, weights = zip(*self._parts, strict=True)
        whole = padded([*x, np.zeros((0, numbers))], np.nan)
        return Held(whole, padded(cells, 0), padded(amounts, 0), *map(np.concatenate, (y, weights)))

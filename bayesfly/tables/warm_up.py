"""The first rows of a stream, held until the scales are fixed.

Each time their number doubles they set the scales anew, and a fresh model relearns them.
"""

from collections import defaultdict
from typing import Any, Self

import numpy as np

from bayesfly.common.batch import BadInputError, Batch, Categories
from bayesfly.common.state import State
from bayesfly.tables.columns.layout import Layout, padded


class WarmUp:
    """Its batches have the numbers and targets as they came, and units for the categories."""

    def __init__(self, *parts: Batch) -> None:
        self._parts: list[Any] = list(parts)

    @staticmethod
    def rows_to_rescale(seen: int, length: int) -> int:
        return max(min(1 << seen.bit_length(), length) - seen, 1)

    def hold(self, batch: Batch) -> None:
        x, y, weight, categories, *_ = batch
        assert categories is not None and weight is not None
        own = Categories(categories.units.copy(), categories.amounts.copy(), categories.columns)
        self._parts.append(Batch(x.copy(), y.copy(), weight.copy(), own))

    def rows(self, layout: Layout) -> Batch:
        """All of them, with as many numbers as a row has by now."""
        x, y, weights, categories, *_ = zip(*self._parts, strict=True)
        units, amounts, _ = zip(*categories, strict=True)
        numbers = padded([*x, np.zeros((0, layout.numbers))], np.nan)
        joined = Categories(padded(units, 0), padded(amounts, 0), layout.slots)
        return Batch(numbers, np.concatenate(y), np.concatenate(weights), joined)

    def drop(self, batch: Batch, layout: Layout) -> None:
        """Let go of one held row for each of these. If any is not held, all stay."""
        held, places = self.rows(layout), defaultdict(list)
        for place, row in enumerate(_as_bytes(held)):
            places[row].append(place)
        kept = np.ones(len(held.y), bool)
        for at, row in enumerate(_as_bytes(batch)):
            if not places[row]:
                raise BadInputError(
                    f"sample {at + 1} (index {at}) was not learned with this target and weight, or "
                    "has been forgotten already. Nothing has changed"
                )
            kept[places[row].pop()] = False
        self._parts = [held.rows(kept)]

    def state_dict(self, layout: Layout) -> State:
        held: Any = self.rows(layout)
        cells, amounts, _ = held.categories
        return {
            "x": held.x,
            "y": held.y,
            "weights": held.weight,
            "cells": cells,
            "amounts": amounts,
        }

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        categories = Categories(state["cells"], state["amounts"], 0)
        return cls(Batch(state["x"], state["y"], state["weights"], categories))


def _as_bytes(batch: Batch) -> list[bytes]:
    """Flags are left out, since they follow from the numbers."""
    assert batch.categories is not None
    units = batch.categories.units[:, : batch.categories.columns]
    parts: list[Any] = [np.nan_to_num(batch.x, nan=np.inf), batch.y, batch.weight, units]
    return [row.tobytes() for row in np.column_stack(parts) + 0.0]

"""Read one dict in microseconds, if it is sound and brings no new column."""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesfly.tables.columns import dicts, text, values
from bayesfly.tables.columns.layout import Layout


class QuickReader:
    """Reads into the same arrays each time. Whatever it declines, `dicts.read` takes or refuses.

    Attributes:
        numbers: The latest row's, (1, numbers).
        keys: The latest row's.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.numbers, slots = layout.blank(1)
        self.keys: list[int] = []
        self._row, self._slots, self._memory = self.numbers[0], slots[0], self.numbers.data
        self._width, self._pack = layout.numbers, struct.Struct(f"{layout.numbers}d").pack_into
        late = any(column.late for column in layout.columns)
        self._plain = layout.only_numbers and layout.numbers > 1 and not late
        self._get: Callable[[Any], tuple[Any, ...]] | None = None

    def read(self, x: Any, learning: bool) -> bool:
        """Returns False if it declines."""
        if type(x) is not dict:
            return False
        if self._get is not None and len(x) == self._width:  # a number for each column, most likely
            try:
                found = self._get(x)
                self._pack(self._memory, 0, *found)
                if math.hypot(*found) <= text.LARGEST:
                    self.keys = []
                    return True
            except (KeyError, struct.error, OverflowError):
                pass
        return self._read_each(x, learning)

    def _read_each(self, x: dict[Any, Any], learning: bool) -> bool:
        layout, row, slots = self._layout, self._row, self._slots
        row.fill(np.nan)
        slots.fill(0)
        if len(set(map(str, x))) < len(x):
            return False
        try:
            for key, value in x.items():
                place = layout.places[str(key)]
                if learning and place.field.after(value, True, False) is not place.field:
                    return False
                dicts.write(place, value, row, slots)
        except (KeyError, values.BadValueError):
            return False
        self.keys = layout.keys_of_one(row.tolist(), slots.tolist())
        if self._plain and self._get is None:
            given = {str(key): key for key in x}
            if len(given) == self._width:
                self._get = operator.itemgetter(*(given[name] for name in layout.names))
        return True

"""Read one dict in microseconds, if it is sound and brings no new column."""

import datetime
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesfly.tables.columns import text, values
from bayesfly.tables.columns.fields import Field
from bayesfly.tables.columns.layout import Layout, Place

_MOST_WORDS, _LONGEST_WORD = 2**12, 100
_IMMUTABLE = (str, int, float, type(None), datetime.date, datetime.timedelta, np.number)


class SingleRowReader:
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
        self._missing_keys = layout.missing_keys.tolist()
        flags = zip(range(layout.numbers), layout.late.tolist(), layout.flags.tolist(), strict=True)
        self._flags = [(at, late, flag) for at, late, flag in flags if flag]
        self._plain = layout.only_numbers and layout.numbers > 1 and not layout.late.any()
        self._get: Callable[[Any], tuple[Any, ...]] | None = None
        self._numeric = {
            name: at
            for name, (field, at, _, _) in layout.places.items()
            if field.quantity and field.quantity.kind == text.NUMBER and not field.category
        }
        self._words: dict[tuple[str, str], tuple[int, int]] = {}  # their slots and keys
        self._written: list[Any] = []  # the names and values that the arrays hold
        self._unusual: list[tuple[Field, Any]] = []  # those among them that may need a new column

    def read(self, x: Any, learning: bool) -> bool:
        """Returns False if it declines."""
        if type(x) is not dict or self._layout.texts:
            return False
        if self._get is not None and len(x) == self._width:  # a number for each column, most likely
            try:
                found, self._written = self._get(x), []
                self._pack(self._memory, 0, *found)
                if math.hypot(*found) <= text.LARGEST:
                    self.keys = []
                    return True
            except (KeyError, struct.error, OverflowError):
                pass
        return self._read_each(x, learning)

    def _read_each(self, x: dict[Any, Any], learning: bool) -> bool:
        """A row mostly comes twice, to be predicted and then to be learned, and is written once."""
        entries, written = [*x, *x.values()], self._written
        try:
            if not 0 < len(entries) == len(written) or not all(map(operator.is_, entries, written)):
                self._written = []
                if len(set(map(str, x))) < len(x):
                    return False
                self._write(x)
                if all(isinstance(value, _IMMUTABLE) for _, value in self._unusual):
                    self._written = entries
            return not learning or all(f.after(v, True, False) is f for f, v in self._unusual)
        except (KeyError, values.BadValueError):
            return False

    def _write(self, x: dict[Any, Any]) -> None:
        row, slots = self._row, self._slots
        numbers, keys, numeric, words = row.data, slots.data, self._numeric, self._words
        row.fill(np.nan)
        slots.fill(0)
        self._unusual = []
        for name, value in zip(map(str, x), x.values(), strict=True):
            kind = type(value)
            if (kind is float or kind is int) and name in numeric and abs(value) <= text.LARGEST:
                numbers[numeric[name]] = value
            elif kind is str and (known := words.get((name, value))):
                keys[known[0]] = known[1]
            else:
                place = self._layout.places[name]
                place.write(value, row, slots)
                self._unusual.append((place.field, value))
                if kind is str:
                    self._cache_word(place, value)
        # The keys of `Layout.with_flags`, without NumPy's cost for each call.
        filled = [key or missing for key, missing in zip(keys, self._missing_keys, strict=True)]
        self.keys = filled + [
            flag for at, late, flag in self._flags if math.isnan(numbers[at]) != late
        ]
        if self._plain and self._get is None and len(x) == self._width:
            given = {str(key): key for key in x}
            self._get = operator.itemgetter(*(given[name] for name in self._layout.names))

    def _cache_word(self, place: Place, value: str) -> None:
        field = place.field
        if field.category and len(self._words) < _MOST_WORDS and len(value) <= _LONGEST_WORD:
            quantity, key = field.read(value)
            if key and math.isnan(quantity) and field.after(value, True, False) is field:
                self._words[field.name, value] = place.slot, key

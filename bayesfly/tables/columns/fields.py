"""How the values under one name are read, and how that follows the evidence.

A name has up to three columns: one of quantities (numbers, durations or times), one of categories,
and one of words. Each begins with the first value that needs it, so no value decides for others.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from bayesfly.tables.columns import text, values, words
from bayesfly.tables.columns.text import CLOCK, CODE, DATE, DURATION, MISSING, NUMBER, TIME
from bayesfly.tables.columns.values import BadValueError

CATEGORY, TEXT = "category", "text"
# Which values a column of categories takes: words alone; the same, after a word that looked like a
# number or a date; whole numbers as well; every value; every value as checkpoint format 2 read it.
WORDS, AMBIGUOUS, CODES, ALL, VERBATIM = "", "ambiguous", "codes", "all", "verbatim"
ORDERS = DAY_FIRST, MONTH_FIRST = "day first", "month first"


class Column(NamedTuple):
    name: str
    kind: str
    late: bool  # whether the stream's first row lacked it
    reading: str = ""  # which values a category takes, or the order of a time's day and month


class Field(NamedTuple):
    """The columns of one name.

    Its methods take the `date_order` of all values of the call, for a date that does not show it.
    """

    name: str
    quantity: Column | None = None
    category: Column | None = None
    text: Column | None = None

    def read(self, value: Any, order: str = "") -> tuple[float, int]:
        """The quantity or NaN, and the category's key or 0. The key of a sentence is negative."""
        reading = self.category.reading if self.category else None
        if reading == VERBATIM:
            return math.nan, values.verbatim_category(self.name, value)
        kind, found = values.interpret(value)
        if kind == MISSING:
            return math.nan, 0
        quantity = math.nan if reading == ALL else self._quantity(value, kind, found, order)
        if reading is None or (quantity == quantity and (reading != CODES or quantity % 1)):
            return quantity, 0
        key = values.category(self.name, value, found)
        return quantity, -key if self.text and words.length(value) == words.SENTENCE else key

    def after(self, value: Any, late: bool, declared: bool, order: str = "") -> "Field":
        """With the columns that this value calls for. ``declared`` makes a new field categories."""
        name, quantity, category, free_text = self
        if category is not None and category.reading in _TAKE_ALL:
            return self
        kind, found = values.interpret(value)
        if kind == MISSING or (quantity is not None and kind == quantity.kind == NUMBER):
            return self
        if declared and quantity is None and category is None:
            return Field(name, None, Column(name, CATEGORY, late, ALL))
        order = (_only_order(found) or order) if kind == DATE else ""
        if quantity is None and found is not None and (kind != DATE or order):
            quantity = Column(name, _KINDS.get(kind, kind), late)
        if order and quantity is not None and quantity.kind == TIME and not quantity.reading:
            quantity = quantity._replace(reading=order)
        is_word = math.isnan(Field(name, quantity)._quantity(value, kind, found, order))
        if is_word or kind == CODE:
            category = category or Column(name, CATEGORY, late)
            if kind == CODE or (kind in (DATE, text.AMBIGUOUS) and category.reading == WORDS):
                category = category._replace(reading=CODES if kind == CODE else AMBIGUOUS)
            if not free_text and words.length(value) >= words.PHRASE:
                free_text = Column(name, TEXT, late)
        grown = Field(name, quantity, category, free_text)
        return self if grown == self else grown

    def _quantity(self, value: Any, kind: str, found: Any, order: str) -> float:
        column = self.quantity
        if column is None or found is None:
            return math.nan
        if column.kind != _KINDS.get(kind, kind) and (kind, column.kind) != (CLOCK, DURATION):
            if isinstance(value, str):
                return math.nan
            raise BadValueError.of(value, f"which is not a {column.kind}, as earlier ones were")
        if kind != DATE:
            return float(found)
        order = DAY_FIRST if found[0] == found[1] else _only_order(found) or column.reading or order
        if order:
            return float(found[ORDERS.index(order)])
        raise BadValueError.of(
            value, "whose day and month could stand in either order (parse the dates first)"
        )


def date_order(column: Iterable[Any]) -> str:
    """Whether the day or the month comes first, by the first text that can be read only one way.

    The search ends at the first text that is not a date.
    """
    for value in column:
        kind, found = text.interpret(value) if type(value) is str else (MISSING, None)
        if kind == DATE and (order := _only_order(found)):
            return order
        if kind not in (DATE, MISSING):
            break
    return ""


def _only_order(readings: Any) -> str:
    """The only order in which a `DATE` can be read, or "" if it can in both."""
    return MONTH_FIRST if math.isnan(readings[0]) else DAY_FIRST * math.isnan(readings[1])


_KINDS = {CODE: NUMBER, CLOCK: TIME, DATE: TIME}  # of the column that such a value goes to
_TAKE_ALL = (ALL, VERBATIM)

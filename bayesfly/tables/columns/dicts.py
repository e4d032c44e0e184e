"""Read rows that come as dicts, whose keys may come and go."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bayesfly.tables.columns import calendar, values
from bayesfly.tables.columns.fields import Field
from bayesfly.tables.columns.layout import Layout, ParsedRows, Place, located, natural_order, stack
from bayesfly.tables.columns.tables import BLOCK, Blocks, order_of_dates
from bayesfly.tables.columns.text import MISSING, NUMBER, TIME

MOST_LATE = 128  # columns that dicts may add after the first row. Further keys are loose entries.


def grown(
    x: Mapping[Any, Any], layout: Layout, coded: Collection[str], late: bool, row: int
) -> Layout:
    """The layout with the columns that this row's values call for."""
    changed: list[Field] = []
    new: list[Field] = []
    for name, value in zip(map(str, x), x.values(), strict=True):
        field = layout.field(name)
        try:
            if (after := field.after(value, late, name in coded)) is not field:
                (changed if name in layout.places else new).append(after)
        except values.BadValueError as error:
            raise located(error, row, name, None) from None
    if late and new:
        room = MOST_LATE - sum(column.late for column in layout.columns)
        new = sorted(new, key=natural_order)[: max(room, 0)]
    return layout.grown(changed + new)


def write(place: Place, value: Any, numbers: np.ndarray, keys: np.ndarray) -> None:
    """Put one value into a row that was blank."""
    field, at, time_slot, slot = place
    quantity, key = field.read(value)
    if key:
        keys[slot] = key
    if field.quantity is None or math.isnan(quantity):
        return
    if field.quantity.kind == TIME:
        calendar.write(field.name, int(quantity), numbers[at:], keys[time_slot:])
    else:
        numbers[at] = quantity


def read_one(
    x: Mapping[Any, Any], layout: Layout, coded: Collection[str], row: int = 0
) -> ParsedRows:
    """One row. A key that has no column is a loose entry."""
    numbers, keys = layout.blank(1)
    loose: list[tuple[int, float]] = []
    for name, value in zip(map(str, x), x.values(), strict=True):
        try:
            if name not in layout.places:
                loose += _loose_entry(name, value, name in coded)
            else:
                write(layout.places[name], value, numbers[0], keys[0])
        except values.BadValueError as error:
            raise located(error, row, name, None) from None
    if not loose or sum(column.late for column in layout.columns) < MOST_LATE:
        return layout.with_flags(numbers, keys)  # with room left, such a key was never learned from
    loose_keys, amounts = zip(*sorted(loose), strict=True)
    return layout.with_flags(numbers, keys, (np.array([loose_keys]), np.array([amounts])))


def read(
    rows: Sequence[Mapping[Any, Any]],
    layout: Layout,
    coded: Collection[str],
    first: bool,
    grow: bool,
) -> Blocks:
    """Check all rows, and give them out in blocks, each under the layout that it has grown."""
    found, orders = [], _orders(rows, coded) if len(rows) > 1 else {}
    for row, x in enumerate(rows):
        late = row > 0 or not first
        for name in [key for key in orders if not values.is_missing(x.get(key))]:
            if grow or layout.field(str(name)).quantity:
                layout = layout.grown([layout.field(str(name)).with_order(orders[name], late)])
            del orders[name]
        if grow:
            layout = grown(x, layout, coded, late, row)
        found.append((layout, row // BLOCK, read_one(x, layout, coded, row)))
    runs = itertools.groupby(found, key=lambda item: item[:2])
    return ((key[0], stack([item[2] for item in run])) for key, run in runs)


def _orders(rows: Sequence[Mapping[Any, Any]], coded: Collection[str]) -> dict[Any, str]:
    """For the keys that hold dates in text, whether the day or the month comes first."""
    texts: dict[Any, list[str]] = {}
    for x in rows:
        for key, value in x.items():
            if type(value) is str and str(key) not in coded:
                texts.setdefault(key, []).append(value)
    return {key: order for key, column in texts.items() if (order := order_of_dates(column))}


def _loose_entry(name: str, value: Any, coded: bool) -> list[tuple[int, float]]:
    kind, found = values.interpret(value)
    if kind == NUMBER and not coded:
        return [(values.key(name), float(found))] if found else []
    return [] if kind == MISSING else [(values.category(name, value, found), 1.0)]

"""Read rows that come as dicts, whose keys may come and go."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bayesfly.tables.columns import calendar, values
from bayesfly.tables.columns.layout import Column, Events, Layout, located, natural_order, stack
from bayesfly.tables.columns.tables import BLOCK, Blocks
from bayesfly.tables.columns.values import CATEGORY, NUMBER, TIME

MOST_LATE = 128  # columns that dicts may add after the first row. Further keys are loose entries.


def grown(x: Mapping[Any, Any], layout: Layout, coded: Collection[str], first: bool) -> Layout:
    """The layout with the columns whose first value this row holds."""
    new = {
        name: Column(name, CATEGORY if name in coded else values.kind_of(value), late=not first)
        for name, value in zip(map(str, x), x.values(), strict=True)
        if name not in layout.places and not values.is_missing(value)
    }
    if first or not new:
        return layout.grown(list(new.values()))
    room = MOST_LATE - sum(column.late for column in layout.columns)
    return layout.grown(sorted(new.values(), key=natural_order)[: max(room, 0)])


def write(
    place: tuple[Column, int, int], value: Any, numbers: np.ndarray, keys: np.ndarray
) -> None:
    """Put one value into a row that was blank."""
    (name, kind, _), at, slot = place
    if kind == CATEGORY:
        keys[slot] = values.category(name, value)
    elif kind != TIME:
        numbers[at] = values.READERS[kind](value)
    elif not math.isnan(seconds := values.instant(value)):
        calendar.write(name, int(seconds), numbers[at:], keys[slot:])


def read_one(x: Mapping[Any, Any], layout: Layout, coded: Collection[str], row: int = 0) -> Events:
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
        return layout.events(numbers, keys)  # with room left, such a key was never learned from
    loose_keys, amounts = zip(*sorted(loose), strict=True)
    return layout.events(numbers, keys, (np.array([loose_keys]), np.array([amounts])))


def read(
    rows: Sequence[Mapping[Any, Any]],
    layout: Layout,
    coded: Collection[str],
    first: bool,
    grow: bool,
) -> Blocks:
    """Check all rows, and give them out in blocks, each under the layout that it has grown."""
    found = []
    for row, x in enumerate(rows):
        if grow:
            layout = grown(x, layout, coded, first and not row)
        found.append((layout, row // BLOCK, read_one(x, layout, coded, row)))
    runs = itertools.groupby(found, key=lambda item: item[:2])
    return ((key[0], stack([item[2] for item in run])) for key, run in runs)


def _loose_entry(name: str, value: Any, coded: bool) -> list[tuple[int, float]]:
    if values.is_missing(value):
        return []
    if not coded and values.kind_of(value) == NUMBER:
        amount = values.number(value)
        return [(values.key(name), amount)] if amount else []
    return [(values.category(name, value), 1.0)]

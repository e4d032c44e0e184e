"""Read rows that come as dicts, whose keys may come and go."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bayesfly.tables.columns import values
from bayesfly.tables.columns.fields import Field, date_order
from bayesfly.tables.columns.layout import Layout, ParsedRows, natural_order, stack
from bayesfly.tables.columns.tables import BLOCK, Blocks
from bayesfly.tables.columns.text import MISSING, NUMBER

MOST_LATE = 128  # columns that dicts may add after the first row. Further keys are sparse features.

Row = Mapping[Any, Any]


def read(
    rows: Sequence[Row], layout: Layout, categorical: Collection[str], first: bool, grow: bool
) -> Blocks:
    """Check all rows, and give them out in blocks, each under the layout that it has grown."""
    found, orders = [], _date_orders(rows, categorical) if len(rows) > 1 else {}
    for row, x in enumerate(rows):
        if grow:
            layout = _grown(x, row, layout, categorical, orders, late=row > 0 or not first)
        found.append((layout, row // BLOCK, _parsed(x, row, layout, categorical, orders)))
    runs = itertools.groupby(found, key=lambda item: item[:2])
    return ((key[0], stack([item[2] for item in run])) for key, run in runs)


def _date_orders(rows: Sequence[Row], categorical: Collection[str]) -> dict[str, str]:
    """For the names that hold dates in text, whether the day or the month comes first."""
    texts: dict[str, list[str]] = {}
    for x in rows:
        for key, value in x.items():
            if type(value) is str and str(key) not in categorical:
                texts.setdefault(str(key), []).append(value)
    return {name: date_order(column) for name, column in texts.items()}


def _grown(
    x: Row, row: int, layout: Layout, categorical: Collection[str], orders: Row, late: bool
) -> Layout:
    """The layout with the columns that this row's values call for."""
    changed: list[Field] = []
    new: list[Field] = []
    for name, value in zip(map(str, x), x.values(), strict=True):
        field = layout.field(name)
        try:
            after = field.after(value, late, name in categorical, orders.get(name, ""))
        except values.BadValueError as error:
            raise error.located(row, name) from None
        if after is not field:
            (changed if name in layout.places else new).append(after)
    if late and new:
        new = sorted(new, key=natural_order)[: room(layout)]
    return layout.grown(changed + new)


def _parsed(
    x: Row, row: int, layout: Layout, categorical: Collection[str], orders: Row
) -> ParsedRows:
    """One row. A key that has no column is a sparse feature."""
    numbers, keys = layout.blank(1)
    features: list[tuple[int, float]] = []
    for name, value in zip(map(str, x), x.values(), strict=True):
        try:
            if name in layout.places:
                layout.places[name].write(value, numbers[0], keys[0], orders.get(name, ""))
            else:
                features += _sparse_feature(name, value, name in categorical)
        except values.BadValueError as error:
            raise error.located(row, name) from None
    named = {str(key): value for key, value in x.items()} if layout.texts else {}
    parsed = layout.with_words(layout.with_flags(numbers, keys), lambda name: [named.get(name)])
    if not features or room(layout):  # with room left, such a key was never learned from
        return parsed
    return parsed.with_sparse(*(np.array([part]) for part in zip(*sorted(features), strict=True)))


def room(layout: Layout) -> int:
    """For further columns."""
    return max(MOST_LATE - sum(column.late for column in layout.columns), 0)


def _sparse_feature(name: str, value: Any, categorical: bool) -> list[tuple[int, float]]:
    kind, found = values.interpret(value)
    if kind == NUMBER and not categorical:
        return [(values.key(name), float(found))] if found else []
    return [] if kind == MISSING else [(values.category(name, value, found), 1.0)]

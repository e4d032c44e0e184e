"""Read a whole table: check all of it first, and then give it out in blocks."""

import itertools
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from bayesfly.common.inputs import BadInputError
from bayesfly.tables.columns import calendar, values
from bayesfly.tables.columns.containers import Table
from bayesfly.tables.columns.layout import Column, Events, Layout, located
from bayesfly.tables.columns.values import CATEGORY, DURATION, NUMBER, TIME

WIDEST_SPARSE = 2048  # columns. A wider sparse matrix has only loose entries.
BLOCK = 512  # rows

Blocks = Iterator[tuple[Layout, Events]]


def read(
    table: Table, names: list[str], layout: Layout, coded: Collection[str], first: bool, grow: bool
) -> Blocks:
    """The table's rows, each block under the layout that has grown up to it.

    Args:
        table: The table.
        names: Its columns' names.
        layout: The columns seen before.
        coded: The names of the columns that hold categories, whatever their type.
        first: Whether the table's first row is the stream's.
        grow: Whether new columns are added. Otherwise they are passed over.
    """
    if table.matrix is not None:
        _check_matrix(table, names)
    if table.matrix is not None and layout.only_numbers and names == layout.names:
        starts = range(0, table.rows, BLOCK)
        blocks = (_dense(table.matrix[start : start + BLOCK]) for start in starts)
        return ((layout, layout.events(b, np.zeros((len(b), 0), np.int64))) for b in blocks)

    births: dict[int, list[Column]] = {}
    columns: dict[str, np.ndarray] = {}  # as numbers, seconds or keys
    in_matrix: dict[str, int] = {}
    complete = table.matrix is not None and not np.isnan(_dense(table.matrix[:1])).any()
    for position, name in enumerate(names):
        if name in layout.places:
            kind = layout.places[name][0].kind
        elif not grow:
            continue
        else:
            row, value = (0, 0.0) if complete else _first_value(table.column(position))
            if row == table.rows:
                continue
            kind = CATEGORY if name in coded or position in table.coded else values.kind_of(value)
            births.setdefault(row, []).append(Column(name, kind, late=row > 0 or not first))
        if kind == NUMBER and table.matrix is not None:
            in_matrix[name] = position
        else:
            columns[name] = _converted(table.column(position), kind, name, position)
    layouts = {0: layout}
    for row in sorted(births):
        layouts[row] = layout = layout.grown(births[row])
    return _blocks(table, layouts, columns, in_matrix)


def read_loose(table: Table, layout: Layout) -> Blocks:
    """The same for a matrix whose entries are all loose."""
    if table.matrix is None:
        raise BadInputError("this estimator has learned from a wide sparse matrix: pass it one")
    _check_matrix(table, [])
    return _loose_blocks(sparse.csr_array(table.matrix), layout)


def _blocks(
    table: Table,
    layouts: dict[int, Layout],
    columns: dict[str, np.ndarray],
    in_matrix: dict[str, int],
) -> Blocks:
    layout = layouts[0]
    cuts = sorted({*layouts, *range(0, table.rows, BLOCK), table.rows})
    for start, stop in itertools.pairwise(cuts):
        layout = layouts.get(start, layout)
        numbers, keys = layout.blank(stop - start)
        if born := [name for name in in_matrix if name in layout.places]:
            block = _dense(table.matrix[start:stop])
            numbers[:, [layout.places[n][1] for n in born]] = block[:, [in_matrix[n] for n in born]]
        for name in columns.keys() & layout.places.keys():
            (column, at, slot), part = layout.places[name], columns[name][start:stop]
            if column.kind == CATEGORY:
                keys[:, slot] = part
            elif column.kind == TIME:
                own_numbers = numbers[:, at : at + calendar.NUMBERS]
                own_keys, missing = keys[:, slot : slot + calendar.CATEGORIES], np.isnan(part)
                calendar.write(name, np.nan_to_num(part).astype(np.int64), own_numbers, own_keys)
                own_numbers[missing], own_keys[missing] = np.nan, 0
            else:
                numbers[:, at] = part
        yield layout, layout.events(numbers, keys)


def _loose_blocks(matrix: Any, layout: Layout) -> Blocks:
    for start in range(0, matrix.shape[0], BLOCK):
        block = matrix[start : start + BLOCK]
        lengths = np.diff(block.indptr)
        filled = np.arange(lengths.max()) < lengths[:, None]
        keys, amounts = np.zeros(filled.shape, np.int64), np.zeros(filled.shape)
        keys[filled], amounts[filled] = block.indices, np.nan_to_num(block.data)
        yield layout, layout.events(*layout.blank(len(lengths)), (keys + 1, amounts))


def _dense(block: Any) -> np.ndarray:
    return np.array(block.toarray() if sparse.issparse(block) else block, np.float64, order="C")


def _check_matrix(table: Table, names: list[str]) -> None:
    matrix = table.matrix
    entries = matrix.data if sparse.issparse(matrix) else matrix
    if not entries.size or entries.dtype.kind != "f":
        return
    lowest, highest = np.fmin.reduce(entries, None), np.fmax.reduce(entries, None)
    if max(-float(lowest), float(highest)) > values.LARGEST:
        rows, positions = (abs(matrix.astype(np.float64)) > values.LARGEST).nonzero()
        row, position = int(rows[0]), int(positions[0])
        name = names[position] if names else str(position)
        try:
            values.number(float(matrix[row, position]))
        except values.BadValueError as error:
            raise located(error, row, name, position) from None


def _first_value(column: np.ndarray) -> tuple[int, Any]:
    """The first value that is not missing, and its row; else the number of rows."""
    present = (row for row, value in enumerate(column) if not values.is_missing(value))
    row = next(present, len(column))
    return row, column[row] if row < len(column) else None


def _converted(column: np.ndarray, kind: str, name: str, position: int) -> np.ndarray:
    """Keys for categories, and otherwise floats, with NaN where a value is missing."""
    code = column.dtype.kind
    if kind == NUMBER and code in "fiub":
        numbers = column.astype(np.float64)
        if not (np.abs(numbers) > values.LARGEST).any():
            return numbers
    if (kind, code) == (TIME, "M"):
        return np.where(np.isnat(column), np.nan, column.astype("M8[s]").astype(np.int64))
    if (kind, code) == (DURATION, "m"):
        return np.where(np.isnat(column), np.nan, column.astype("m8[us]").astype(np.int64) / 1e6)
    reader: Any = partial(values.category, name) if kind == CATEGORY else values.READERS[kind]
    found: list[Any] = []
    try:
        for value in column if code in "Mm" else column.tolist():
            found.append(reader(value))
    except values.BadValueError as error:
        raise located(error, len(found), name, position) from None
    return np.array(found, np.int64 if kind == CATEGORY else np.float64)

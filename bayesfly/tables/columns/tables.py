"""Read a whole table: check all of it first, and then give it out in blocks."""

import itertools
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from bayesfly.tables.columns import calendar
from bayesfly.tables.columns.containers import Table
from bayesfly.tables.columns.fields import Column, Field, date_order
from bayesfly.tables.columns.layout import Layout, ParsedRows
from bayesfly.tables.columns.text import DURATION, LARGEST, NUMBER, TIME
from bayesfly.tables.columns.values import BadValueError

WIDEST_SPARSE = 2048  # columns. A wider sparse matrix has only sparse features.
BLOCK = 512  # rows

Blocks = Iterator[tuple[Layout, ParsedRows]]


def read(
    table: Table,
    names: list[str],
    layout: Layout,
    categorical: Collection[str],
    first: bool,
    grow: bool,
) -> Blocks:
    """The table's rows, each block under the layout that has grown up to it.

    Args:
        table: The table.
        names: Its columns' names.
        layout: The columns seen before.
        categorical: The names of the columns that hold categories, whatever their type.
        first: Whether the table's first row is the stream's.
        grow: Whether new columns are added. Otherwise they are passed over.
    """
    if table.matrix is not None:
        _check_matrix(table, names)
    if table.matrix is not None and layout.only_numbers and names == layout.names:
        starts = range(0, table.rows, BLOCK)
        blocks = (_dense(table.matrix[start : start + BLOCK]) for start in starts)
        return ((layout, layout.with_flags(b, np.zeros((len(b), 0), np.int64))) for b in blocks)

    growth: dict[int, list[Field]] = {}  # the fields that each row has changed
    columns: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # quantities, and keys
    in_matrix: dict[str, int] = {}
    complete = table.matrix is not None and not np.isnan(_dense(table.matrix[:1])).any()
    for position, name in enumerate(names):
        if not grow and name not in layout.places:
            continue
        field, declared = layout.field(name), name in categorical or position in table.categorical
        if table.matrix is not None and _holds_only(field, NUMBER, declared):
            in_matrix[name] = position
            changes = {}
            if field.quantity is None:
                present = [True] if complete else ~np.isnan(table.column(position))
                changes = _first_quantity(name, NUMBER, present, first)
        else:
            column = table.column(position)
            quantities, keys, changes = _read_column(column, field, position, declared, first, grow)
            columns[name] = quantities, keys
        for row, changed in changes.items() if grow else ():
            growth.setdefault(row, []).append(changed)
    layouts = {0: layout}
    for row in sorted(growth):
        layouts[row] = layout = layout.grown(growth[row])
    return _blocks(table, names, layouts, columns, in_matrix)


def read_sparse(table: Table, layout: Layout) -> Blocks:
    """The same for a wide matrix, whose entries are all sparse features."""
    _check_matrix(table, [])
    return _sparse_blocks(sparse.csr_array(table.matrix), layout)


def _blocks(
    table: Table,
    names: list[str],
    layouts: dict[int, Layout],
    columns: dict[str, tuple[np.ndarray, np.ndarray]],
    in_matrix: dict[str, int],
) -> Blocks:
    layout = layouts[0]
    cuts = sorted({*layouts, *range(0, table.rows, BLOCK), table.rows})
    for start, stop in itertools.pairwise(cuts):
        layout = layouts.get(start, layout)
        numbers, keys = layout.blank(stop - start)
        if seen := [name for name in in_matrix if name in layout.places]:
            block = _dense(table.matrix[start:stop])
            numbers[:, [layout.places[n].at for n in seen]] = block[:, [in_matrix[n] for n in seen]]
        for name in columns.keys() & layout.places.keys():
            field, at, time_slot, slot = layout.places[name]
            part = columns[name][0][start:stop]
            if field.category:
                keys[:, slot] = columns[name][1][start:stop]
            if field.quantity and field.quantity.kind == TIME:
                own_numbers, missing = numbers[:, at : at + calendar.NUMBERS], np.isnan(part)
                own_keys = keys[:, time_slot : time_slot + calendar.CATEGORIES]
                calendar.write(name, np.nan_to_num(part).astype(np.int64), own_numbers, own_keys)
                own_numbers[missing], own_keys[missing] = np.nan, 0
            elif field.quantity:
                numbers[:, at] = part
        listed = partial(_listed, table, names, slice(start, stop))
        yield layout, layout.with_words(layout.with_flags(numbers, keys), listed)


def _listed(table: Table, names: list[str], rows: slice, name: str) -> list[Any]:
    if name not in names:
        return [None] * (rows.stop - rows.start)
    return table.column(names.index(name))[rows].tolist()


def _sparse_blocks(matrix: Any, layout: Layout) -> Blocks:
    for start in range(0, matrix.shape[0], BLOCK):
        block = matrix[start : start + BLOCK]
        lengths = np.diff(block.indptr)
        filled = np.arange(lengths.max()) < lengths[:, None]
        keys, amounts = np.zeros(filled.shape, np.int64), np.zeros(filled.shape)
        keys[filled], amounts[filled] = block.indices, np.nan_to_num(block.data)
        yield layout, layout.missing_rows(len(lengths)).with_sparse(keys + 1, amounts)


def _dense(block: Any) -> np.ndarray:
    return np.array(block.toarray() if sparse.issparse(block) else block, np.float64, order="C")


def _check_matrix(table: Table, names: list[str]) -> None:
    matrix = table.matrix
    entries = matrix.data if sparse.issparse(matrix) else matrix
    if not entries.size or entries.dtype.kind != "f":
        return
    lowest, highest = np.fmin.reduce(entries, None), np.fmax.reduce(entries, None)
    if max(-float(lowest), float(highest)) > LARGEST:
        rows, positions = (abs(matrix.astype(np.float64)) > LARGEST).nonzero()
        row, position = int(rows[0]), int(positions[0])
        name = names[position] if names else str(position)
        raise BadValueError.of(float(matrix[row, position])).located(row, name, position)


def _holds_only(field: Field, kind: str, declared: bool) -> bool:
    """Whether values of this kind would all be read as quantities."""
    if field.quantity is None:
        return field.category is None and not declared
    return field.category is None and field.quantity.kind == kind


def _first_quantity(name: str, kind: str, present: Any, first: bool) -> dict[int, Field]:
    """The field that the first value begins, under that value's row."""
    rows = np.flatnonzero(present)[:1].tolist()
    return {row: Field(name, Column(name, kind, row > 0 or not first)) for row in rows}


def _quantities(column: np.ndarray) -> tuple[str, np.ndarray] | None:
    """The kind and the floats of a column whose type says what it holds."""
    code = column.dtype.kind
    if code in "fiub" and not (np.abs(numbers := column.astype(np.float64)) > LARGEST).any():
        return NUMBER, numbers
    if code == "M":
        return TIME, np.where(np.isnat(column), np.nan, column.astype("M8[s]").astype(np.int64))
    if code == "m":
        microseconds = column.astype("m8[us]").astype(np.int64)
        return DURATION, np.where(np.isnat(column), np.nan, microseconds / 1e6)
    return None


def _read_column(
    column: np.ndarray, field: Field, position: int, declared: bool, first: bool, grow: bool
) -> tuple[np.ndarray, np.ndarray, dict[int, Field]]:
    """Its quantities and keys, and what the field has become at each row that changed it."""
    quantities, keys = np.full(len(column), np.nan), np.zeros(len(column), np.int64)
    typed = _quantities(column)
    if typed is not None and _holds_only(field, typed[0], declared):
        changes = (
            {}
            if field.quantity
            else _first_quantity(field.name, typed[0], ~np.isnan(typed[1]), first)
        )
        return typed[1], keys, changes
    listed = list(column) if column.dtype.kind in "Mm" else column.tolist()
    order, changes = "" if declared else date_order(listed), {}
    known: dict[str, tuple[float, int]] = {}  # texts, as the present field reads them
    for row, value in enumerate(listed):
        if type(value) is str and value in known:
            quantities[row], keys[row] = known[value]
            continue
        try:
            after = field.after(value, row > 0 or not first, declared, order) if grow else field
            if after is not field:
                field = changes[row] = after
                known.clear()
            quantities[row], keys[row] = found = field.read(value, order)
        except BadValueError as error:
            raise error.located(row, field.name, position) from None
        if type(value) is str and len(known) < 2**16:
            known[value] = found
    return quantities, keys, changes

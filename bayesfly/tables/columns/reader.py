"""Match whatever holds the rows against the columns that an estimator knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError
from bayesfly.common.state import State
from bayesfly.tables.columns import containers, dicts, tables
from bayesfly.tables.columns.containers import Table
from bayesfly.tables.columns.fields import Column
from bayesfly.tables.columns.layout import Layout
from bayesfly.tables.columns.tables import Blocks

# How the first rows came: by name in a table or a dict, or by position, dense or wide and sparse.
NAMED, DICTS, POSITIONS, SPARSE = "table", "dicts", "array", "sparse"
_SETTLED = 10  # rows that show whether dicts keep their keys


@dataclass(frozen=True)
class Columns:
    """What is known of an estimator's input.

    Attributes:
        source: How the first rows came.
        first_names: Their columns' names, in their order. Positions are named "0", "1" and so on.
        width: Their number of columns.
        coded: The names of the columns that hold categories, whatever their type.
        named_by_text: Whether scikit-learn would call the names feature names.
        layout: The columns that have had a value.
    """

    source: str
    first_names: list[str]
    width: int
    coded: frozenset[str]
    named_by_text: bool
    layout: Layout

    @property
    def names(self) -> list[str]:
        """Those of the first rows, and then those that later rows have added."""
        return list(dict.fromkeys(self.first_names + self.layout.names))

    def state_dict(self) -> State:
        return vars(self) | {"coded": sorted(self.coded), "layout": self.layout.columns}

    @classmethod
    def from_state_dict(cls, stored: State) -> "Columns":
        layout = Layout(Column(*column) for column in stored["layout"])
        fields: State = stored | {"coded": frozenset(stored["coded"]), "layout": layout}
        return cls(**fields)

    def under(self, layout: Layout) -> "Columns":
        return self if layout is self.layout else replace(self, layout=layout)


class Input:
    """Rows in any container that the estimators take."""

    def __init__(self, x: Any, owner: str) -> None:
        self._owner = owner
        self._rows: Table | Sequence[Mapping[Any, Any]]
        if isinstance(x, Mapping) and not sparse.issparse(x):
            raise BadInputError(
                "X is one dict: pass it to learn_one or predict_one, or pass a list of dicts"
            )
        if isinstance(x, list | tuple) and x and all(isinstance(row, Mapping) for row in x):
            self._rows, self.length = x, len(x)
        else:
            self._rows = containers.as_table(x)
            self.length = self._rows.rows

    def first_columns(self, categorical: Any) -> Columns:
        """What these rows, as the first of a stream, say of its columns."""
        rows = self._rows
        if not isinstance(rows, Table):
            names = [str(name) for name in rows[0]]
            by_text = all(isinstance(name, str) for name in rows[0])
            coded = _categorical_names(categorical, names, complete=False)
            return Columns(DICTS, names, len(names), coded, by_text, Layout())
        if not rows.width:
            raise BadInputError(
                f"X has 0 feature(s) (shape=({rows.rows}, 0)) while a minimum of 1 is required."
            )
        if sparse.issparse(rows.matrix) and rows.width > tables.WIDEST_SPARSE:
            if categorical is not None:
                raise ValueError("categorical= cannot name the columns of a wide sparse matrix")
            return Columns(SPARSE, [], rows.width, frozenset(), False, Layout())
        names = rows.names or [str(position) for position in range(rows.width)]
        source, coded = NAMED if rows.names else POSITIONS, _categorical_names(categorical, names)
        return Columns(source, names, rows.width, coded, rows.named_by_text, Layout())

    def blocks(self, columns: Columns, seen: int, learning: bool) -> Blocks:
        """Check all rows, and give them out. Only learning adds columns to the layout.

        ``seen`` is the number of rows that have been learned before.
        """
        rows, first = self._rows, not seen
        if columns.source == SPARSE and self.length and getattr(rows, "matrix", None) is None:
            raise BadInputError("this estimator has learned from a wide sparse matrix: pass it one")
        if not isinstance(rows, Table):
            _check_keys(rows, columns, seen)
            return dicts.read(rows, columns.layout, columns.coded, first, learning)
        if not rows.rows:
            return iter(())
        _check_distinct(rows.names or [])
        names = self._names(rows, columns)
        if columns.source == SPARSE:
            return tables.read_sparse(rows, columns.layout)
        return tables.read(rows, names, columns.layout, columns.coded, first, learning)

    def _names(self, table: Table, columns: Columns) -> list[str]:
        known = columns.names
        if table.names is not None and columns.source in (NAMED, DICTS):
            _check_names(table.names, known, open_ended=False)
            return table.names
        if table.width not in (columns.width, len(known)) or not table.width:
            raise BadInputError(
                f"X has {table.width} features, but {self._owner} is expecting "
                f"{len(known) or columns.width} features as input"
            )
        if columns.named_by_text:
            checks.warn(
                f"X does not have valid feature names, but {self._owner} was fitted with "
                "feature names"
            )
        elif table.named_by_text:
            checks.warn(f"X has feature names, but {self._owner} was fitted without feature names")
        return known[: table.width]


def _check_keys(rows: Sequence[Mapping[Any, Any]], columns: Columns, seen: int) -> None:
    if columns.source == POSITIONS:
        for name in (str(key) for row in rows for key in row):
            if not name.isdecimal():
                raise BadInputError(
                    f"the key {name!r} names no column: this estimator has learned from arrays, "
                    f"so its keys are 0 to {columns.width - 1}"
                )
    known = columns.names
    open_ended = seen < _SETTLED or len(known) >= 2 * columns.width
    for keys in dict.fromkeys(map(tuple, rows)):
        names = [str(key) for key in keys]
        _check_distinct(names)
        if seen and columns.source != POSITIONS:
            _check_names(names, known, open_ended)


def _check_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise BadInputError(f"two columns have the name {twice!r} as text: rename one")


def _check_names(names: list[str], known: list[str], open_ended: bool) -> None:
    """Columns may come and go, but these were more likely meant to be the known ones.

    Keys that are ``open_ended``, as a bag of words' are, may all be new.
    """
    new = set(names).difference(known)
    if not new or not known:
        return
    absent = {name.strip().casefold() for name in set(known).difference(names)}
    respelled = {name for name in new if name.strip().casefold() in absent}
    all_new = len(new) == len(names)
    if (
        (respelled or all_new)
        if not open_ended
        else (all_new and respelled == new and len(new) > 1)
    ):
        raise BadInputError(
            f"the columns {_shown(names)} do not match those that were learned, {_shown(known)}"
        )


def _shown(names: list[str]) -> str:
    return repr(names) if len(names) <= 20 else f"{names[:20]} and {len(names) - 20:,} more"


def _categorical_names(categorical: Any, names: list[str], complete: bool = True) -> frozenset[str]:
    """``categorical=`` as names. It may hold names, positions, or a flag for each column."""
    if categorical is None:
        return frozenset()
    given = np.atleast_1d(
        np.array(list(categorical) if type(categorical) is set else categorical, object)
    )
    if len(given) == len(names) and all(isinstance(item, bool | np.bool_) for item in given):
        return frozenset(name for name, flag in zip(names, given, strict=True) if flag)
    found = set()
    for item in given:
        by_position = isinstance(item, int | np.integer) and str(item) not in names and complete
        if by_position and -len(names) <= item < len(names):
            item = names[item]
        if complete and str(item) not in names:
            raise ValueError(f"categorical= names {item!r}, which is not a column of X")
        found.add(str(item))
    return frozenset(found)

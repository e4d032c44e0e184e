"""The order in which `fit` learns a whole table.

Rows in time order are learned as they stand. But a table may have been sorted, or have had rows
copied, and a learner of streams would take either for news about the world.
"""

import numpy as np

from bayesfly.tables.columns import calendar
from bayesfly.tables.columns.fields import Field
from bayesfly.tables.columns.layout import Layout, ParsedRows
from bayesfly.tables.columns.text import TIME

_FEWEST = 100  # distinct rows, below which equal ones are taken for equal events
_CHANCE = 1e-3  # rows expected to equal a row by chance, below which equal ones are copies


def without_copies(parsed: ParsedRows, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep, and for each row the one that stands for it.

    A row is a copy of an earlier, equal one if their values are too rare to have met by chance.
    """
    rows = np.arange(len(y))
    codes = [
        np.unique(column, return_inverse=True)[1] for column in (*parsed.numbers.T, *parsed.keys.T)
    ]
    whole = np.column_stack([*codes, parsed.amounts, y.reshape(len(y), -1)])
    _, firsts, groups = np.unique(whole, axis=0, return_index=True, return_inverse=True)
    if not _FEWEST <= len(firsts) < len(y):
        return rows, rows
    log_expected = np.full(len(firsts), np.log(len(firsts)))
    for code in codes:
        log_expected += np.log(np.bincount(code[firsts])[code[firsts]] / len(firsts))
    groups = groups.ravel()
    stands_for = np.where(log_expected[groups] < np.log(_CHANCE), firsts[groups], rows)
    return rows[stands_for == rows], stands_for


def is_sorted(layout: Layout, parsed: ParsedRows, y: np.ndarray, by_class: bool) -> bool:
    """Whether the rows are sorted by a column or the target, or grouped by a category.

    ``by_class`` says whether rows that are grouped by their class count. A clock beside other
    columns says that this is the order of events, whatever else it is.
    """
    times = [
        at + calendar.NUMBERS - 1 for field, at, *_ in layout.places.values() if _is_time(field)
    ]
    numbers = [parsed.numbers[:, at] for at, c in enumerate(layout.owners) if c.kind != TIME]
    rising = [column for column in numbers if _is_monotone(column)]
    dated = any(_is_monotone(parsed.numbers[:, at]) for at in times)
    if len(layout.places) > 1 and (dated or any(map(_is_counter, rising))):
        return False
    if rising or any(_is_monotone(abs(column)) for column in numbers):
        return True
    if y.ndim > 1 and any(map(_is_monotone, y.T)):
        return True
    if not by_class:
        return False
    slots = [place.slot for place in layout.places.values() if place.field.category]
    return any(map(_is_grouped, parsed.keys.T[slots])) or (y.ndim == 1 and _is_grouped(y))


def _is_time(field: Field) -> bool:
    return field.quantity is not None and field.quantity.kind == TIME


def _steps(column: np.ndarray) -> np.ndarray:
    return np.diff(column[~np.isnan(column)])


def _is_monotone(column: np.ndarray) -> bool:
    """Nearly, so that a table of sorted pages counts."""
    steps = _steps(column)
    up, down = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(up + down and min(up, down) <= 0.05 * (up + down))


def _is_counter(column: np.ndarray) -> bool:
    """Whether it moves at nearly every row, by whole or equal steps."""
    steps = _steps(column)
    even = np.isclose(steps, np.median(steps), rtol=0.05, atol=0) | (steps % 1 == 0)
    return bool(np.mean(even & (steps != 0)) > 0.9)


def _is_grouped(column: np.ndarray) -> bool:
    """Whether each of its values comes in one run."""
    runs, values = 1 + np.count_nonzero(np.diff(column)), len(np.unique(column))
    return bool(1 < runs <= values <= len(column) / 2)

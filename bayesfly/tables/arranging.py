"""The order in which `fit` learns a whole table.

Rows in time order are learned as they stand. But a table may have been sorted, or have had rows
copied, and a learner of streams would take either for news about the world.
"""

import numpy as np

from bayesfly.tables.columns.layout import Events, Layout
from bayesfly.tables.columns.text import TIME

_FEWEST = 100  # distinct rows, below which equal ones are taken for equal events
_CHANCE = 1e-3  # expected twins of a row, below which its twins are copies


def without_copies(events: Events, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep, and for each row the one that stands for it.

    A row is a copy of an earlier, equal one if their values are too rare to have met by chance.
    """
    rows = np.arange(len(y))
    codes = [
        np.unique(column, return_inverse=True)[1] for column in (*events.numbers.T, *events.keys.T)
    ]
    whole = np.column_stack([*codes, events.amounts, y.reshape(len(y), -1)])
    _, firsts, groups = np.unique(whole, axis=0, return_index=True, return_inverse=True)
    if not _FEWEST <= len(firsts) < len(y):
        return rows, rows
    log_twins = np.full(len(firsts), np.log(len(firsts)))
    for code in codes:
        log_twins += np.log(np.bincount(code[firsts])[code[firsts]] / len(firsts))
    groups = groups.ravel()
    stands_for = np.where(log_twins[groups] < np.log(_CHANCE), firsts[groups], rows)
    return rows[stands_for == rows], stands_for


def is_sorted(layout: Layout, numbers: np.ndarray, y: np.ndarray) -> bool:
    """Whether the rows are grouped by class, or sorted by the target or by a measurement.

    A counter or a time beside other columns says that this is the order of events.
    """
    if y.ndim == 1 and 0 < np.count_nonzero(np.diff(y)) < len(np.unique(y)):
        return True
    if y.ndim > 1 and any(map(_is_monotone, y.T)):
        return True
    kinds = [column.kind for column in layout.owners]
    found = [column for column in numbers.T if _is_monotone(column)]
    counts = any((column % 1 == 0).all() and np.diff(column).all() for column in found)
    return bool(found) and not (len(layout.columns) > 1 and (counts or TIME in kinds))


def _is_monotone(column: np.ndarray) -> bool:
    steps = np.diff(column[~np.isnan(column)])
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))

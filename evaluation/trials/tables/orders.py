"""Orders in which a table may have been stored. Each gives the numbers of its rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from evaluation.trials.tables.streams import Table


class Order(NamedTuple):
    key: Callable[[Table], np.ndarray]
    columns: str = "normal"

    def sort(self, table: Table) -> Table:
        return table[np.argsort(self.key(table), kind="stable")]


ORDERS = {
    "by-x0": Order(lambda table: table.columns["x0"]),
    "by-x0-falling": Order(lambda table: -table.columns["x0"], "skewed"),
    "by-size-of-x0": Order(lambda table: np.abs(table.columns["x0"])),
    "by-other-column": Order(lambda table: table.columns["x1"]),
    "by-target": Order(lambda table: table.y),
    "by-target-within-pages": Order(lambda table: np.arange(len(table)) // 500 * 1e3 + table.y),
    "by-category": Order(lambda table: table.columns["shop"], "categories"),
    "by-time": Order(lambda table: table.columns["when"], "times"),
}

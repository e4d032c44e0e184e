"""Rows that are ready for a learner."""

from typing import NamedTuple

import numpy as np

from bayesfly.common.inputs import TaskKey


class Categories(NamedTuple):
    """The categories of some rows, each as the number of its unit in the model.

    Attributes:
        units: (n, slots) int32. Unit 0 stands for any category that was never learned from.
        amounts: How strongly each is present, (n, slots) float32. A slot with 0 is empty.
        columns: How many of the first slots belong to columns, which have one category a row.
    """

    units: np.ndarray
    amounts: np.ndarray
    columns: int

    def rows(self, chosen: slice | np.ndarray) -> "Categories":
        return Categories(self.units[chosen], self.amounts[chosen], self.columns)


class Batch(NamedTuple):
    """Rows for `Learner.learn` and `Learner.predict`. An estimator's ``encode`` makes one.

    Attributes:
        x: The inputs, one row a sample. With ``categories``, a table's standardised numbers.
        y: The targets, if the rows are to be learned.
        weight: How many times each row counts, for a head that learns in closed form.
        categories: Those of a table, for a `FlyModel`.
        task: The head of a `MultiHead`.
    """

    x: np.ndarray
    y: np.ndarray | None = None
    weight: np.ndarray | None = None
    categories: Categories | None = None
    task: TaskKey = None

    def rows(self, chosen: slice | np.ndarray) -> "Batch":
        y, weight = (None if part is None else part[chosen] for part in (self.y, self.weight))
        categories = self.categories and self.categories.rows(chosen)
        return Batch(self.x[chosen], y, weight, categories, self.task)

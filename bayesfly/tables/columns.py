"""A table's columns: their names, and the scale on which the model reads them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from bayesfly.common import inputs
from bayesfly.models.fly import WIDE
from bayesfly.models.standardise import centre_and_gain

_FARTHEST = 1e9  # in deviations. Beyond it a value is as strange as it can be.


@dataclass
class Columns:
    """Rows become (x - centre) gain."""

    names: list[str] | None
    centre: np.ndarray
    gain: np.ndarray

    def rescale(self, rows: np.ndarray) -> None:
        self.centre, self.gain = centre_and_gain(rows, may_share=rows.shape[1] >= WIDE)

    def standardised(self, rows: np.ndarray) -> np.ndarray:
        """In float64, so that a small change in a large value, as in a timestamp, survives."""
        return ((rows - self.centre) * self.gain).clip(-_FARTHEST, _FARTHEST).astype(np.float32)


def read(estimator: BaseEstimator, X: Any, known: Columns | None) -> tuple[np.ndarray, Columns]:
    """Clean float64 rows in the order of the known columns, or of new ones if there are none."""
    names = inputs.column_names(X) if hasattr(X, "columns") else None
    expected = None if known is None else known.names
    if names and expected and names != expected:
        order = inputs.column_order(names, expected)
        X, names = X.iloc[:, order] if hasattr(X, "iloc") else X.select(expected), expected
    plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f" and X.size
    if known is None or expected or not plain or X.shape[1] != len(known.centre):
        dtype = "numeric" if names is None else None  # a table's faults get their column's name
        X = validate_data(estimator, X, reset=known is None, dtype=dtype, ensure_all_finite=False)
    try:
        rows = inputs.clean_numbers(X, np.float64, names=names)
    except inputs.BadRowError as error:
        raise error.located(0) from None
    return rows, known or Columns(names, np.zeros(rows.shape[1]), np.ones(rows.shape[1]))

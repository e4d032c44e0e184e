"""Take arrays, sparse matrices, and pandas, polars and pyarrow tables apart into plain columns."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from bayesfly.common import checks
from bayesfly.common.batch import BadInputError

_CATEGORICAL = (nw.Categorical, nw.Enum)


class Table(NamedTuple):
    """Columns by position.

    Attributes:
        rows: The number of rows.
        width: The number of columns.
        names: The columns' names, if they have any.
        matrix: All columns, if all are numbers: an array, or a sparse matrix by rows.
        columns: Otherwise each column: numbers, ``datetime64``, ``timedelta64`` or objects.
        categorical: The positions of the columns whose type says that they hold categories.
        named_by_text: Whether the names were text to begin with, as scikit-learn wants them.
    """

    rows: int
    width: int
    names: list[str] | None = None
    matrix: Any = None
    columns: list[np.ndarray] | None = None
    categorical: frozenset[int] = frozenset()
    named_by_text: bool = False

    def column(self, position: int) -> np.ndarray:
        if self.columns is not None:
            return self.columns[position]
        found = self.matrix[:, [position]]
        return (found.toarray() if sparse.issparse(found) else found)[:, 0]


def as_table(x: Any) -> Table:
    if sparse.issparse(x):
        return _of_sparse(x)
    if nw.dependencies.is_polars_lazyframe(x):
        raise BadInputError("X is a LazyFrame: pass X.collect()")
    if nw.dependencies.is_dask_dataframe(x):
        raise BadInputError("X is a Dask frame: pass X.compute(), or one partition at a time")
    if type(x).__name__ == "RecordBatch":
        import pyarrow

        x = pyarrow.table(x)
    if nw.dependencies.is_into_dataframe(x):
        return _of_frame(x)
    return _of_array(x)


def _of_sparse(x: Any) -> Table:
    _check_shape_and_type(x)
    matrix = sparse.csr_array(x)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return Table(matrix.shape[0], matrix.shape[1], matrix=matrix)


def _of_array(x: Any) -> Table:
    if isinstance(x, np.ma.MaskedArray) and x.dtype.kind not in "fiub":
        array = np.where(np.ma.getmaskarray(x), np.array(None), x.data.astype(object))
    else:
        try:
            array = checks.as_array(x)
        except ValueError as error:
            raise BadInputError(f"X is not a rectangular array: {error}") from error
        if array.dtype.kind in "US" and isinstance(x, list | tuple):
            array = np.array(x, dtype=object)  # NumPy has turned the numbers into text too
    if array.dtype.names and array.ndim == 1:
        names = list(array.dtype.names)
        columns = [array[name] for name in names]
        return Table(len(array), len(names), names, columns=columns, named_by_text=True)
    if array.shape == (0,):
        return Table(0, 0)
    _check_shape_and_type(array)
    rows, width = array.shape
    if array.dtype.kind in "fiub":
        return Table(rows, width, matrix=array)
    return Table(rows, width, columns=list(array.T))


def _of_frame(x: Any) -> Table:
    try:
        frame = nw.from_native(x, eager_only=True)
    except nw.exceptions.DuplicateError as error:
        raise BadInputError(f"the columns cannot be matched by name: {error}") from None
    names, types = [str(name) for name in frame.columns], frame.schema.dtypes()
    by_text = all(isinstance(name, str) for name in frame.columns)
    table = Table(len(frame), len(names), names, named_by_text=by_text)
    if types and all(kind.is_float() for kind in types):
        matrix = frame.to_numpy()
        if matrix.dtype.kind == "f":
            return table._replace(matrix=matrix)
    categorical = (at for at, kind in enumerate(types) if kind in _CATEGORICAL)
    columns = [_of_series(series) for series in frame.iter_columns()]
    return table._replace(columns=columns, categorical=frozenset(categorical))


def _of_series(series: Any) -> np.ndarray:
    kind = series.dtype
    if kind == nw.Datetime and kind.time_zone is not None:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    # Integers with gaps stay integers: as floats, long codes would lose their last digits.
    if kind.is_float() or kind == nw.Datetime or (kind.is_integer() and not series.null_count()):
        return series.to_numpy()
    return np.fromiter(series.to_list(), object, len(series))


def _check_shape_and_type(x: Any) -> None:
    if x.dtype.kind == "c":
        raise BadInputError("Complex data not supported")
    if x.ndim != 2:
        raise BadInputError(
            f"Expected 2D array, got {x.ndim}D array instead. Reshape your data to (rows, features)"
        )

"""`Batch`, the one type for rows, and the conversions from data as users hold it."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from bayesfly.common import checks

# Squares and their sums have to fit in float32.
LARGEST_VALUE = 1e15


class BadInputError(ValueError):
    """Input that cannot be learned from. ``on_bad="skip"`` passes over it."""


class BadRowError(BadInputError):
    """A fault in one row of a block, whose place in the stream the caller knows."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(row, fault)
        self.row, self.fault = row, fault

    def located(self, origin: int) -> BadInputError:
        index = origin + self.row
        return BadInputError(f"sample {index + 1} (index {index}) {self.fault}")


class Bundle:
    """A dict or tuple of arrays with one row a sample, for models that take several inputs."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.arrays: list[np.ndarray] = tree_leaves(tree)

    def __len__(self) -> int:
        lengths = {len(array) if array.ndim else None for array in self.arrays}
        if len(lengths) != 1 or None in lengths:
            shapes = [array.shape for array in self.arrays]
            raise BadInputError(f"the parts of x must have one row a sample, got shapes {shapes}")
        return len(self.arrays[0])

    def __getitem__(self, rows: slice | np.ndarray | None) -> "Bundle":
        return self.map(lambda array: array[rows])

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Bundle":
        return Bundle(tree_map(function, self.tree))


Inputs = np.ndarray | Bundle
Shape = tuple[int, ...]
TaskKey = int | str | None  # picks a head of a MultiHead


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
    """Rows to learn or to predict. An estimator's ``encode`` makes one from a table.

    Attributes:
        x: The inputs, one row a sample: an array or a `Bundle`. With ``categories``, a table's
            standardised numbers.
        y: The targets as an array, if the rows are to be learned.
        weight: How many times each row counts, for a head that learns in closed form.
        categories: Those of a table, for a `FlyModel`.
        task: The head of a `MultiHead`.
        columns: The names of the features, if ``x`` came with some.
    """

    x: Any
    y: Any = None
    weight: np.ndarray | None = None
    categories: Categories | None = None
    task: TaskKey = None
    columns: list[str] | None = None

    def rows(self, chosen: slice | np.ndarray) -> "Batch":
        y, weight = (None if part is None else part[chosen] for part in (self.y, self.weight))
        categories = self.categories and self.categories.rows(chosen)
        return Batch(self.x[chosen], y, weight, categories, self.task, self.columns)


def are_class_labels(y: np.ndarray) -> bool:
    return y.ndim == 1 and y.dtype.kind == "i"


def array(value: Any, what: str) -> np.ndarray:
    """``value`` as an array of any type, without a copy where possible."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "toarray"):
        raise BadInputError(f"{what} is a sparse matrix: pass {what}.toarray()")
    if hasattr(type(value), "collect"):
        raise BadInputError(f"{what} is a {type(value).__name__}: pass {what}.collect()")
    try:
        return checks.as_array(value)
    except (ValueError, TypeError) as error:
        raise BadInputError(f"{what} is not a rectangular array: {error}") from error


def is_bundle(x: Any) -> bool:
    """Whether ``x`` is several inputs: a mapping, or a tuple or list that holds arrays."""
    if isinstance(x, Mapping):
        return True
    return isinstance(x, tuple | list) and bool(x) and isinstance(x[0], np.ndarray | torch.Tensor)


def bundle(x: Any) -> Bundle:
    if isinstance(x, Mapping):
        return Bundle({key: array(part, f"x[{key!r}]") for key, part in x.items()})
    return Bundle(tuple(array(part, "x") for part in x))


def column_names(x: Any) -> list[str] | None:
    """The feature names of a table, or of one of its rows."""
    # A pyarrow table's `columns` are its values.
    names = getattr(x, "column_names" if hasattr(type(x), "column_names") else "columns", None)
    if names is None and hasattr(x, "iloc") and x.index.dtype.kind not in "iu":
        names = x.index
    return None if names is None else [str(name) for name in names]


def column_order(names: list[str], expected: list[str]) -> list[int]:
    """Where each expected column stands among ``names``."""
    missing = [name for name in expected if name not in names]
    unknown = [name for name in names if name not in expected]
    if missing or unknown:
        sides = {"missing": missing, "unexpected": unknown}
        faults = ", ".join(f"{side} {found}" for side, found in sides.items() if found)
        raise BadInputError(f"the columns differ from those learned from: {faults}")
    counts = Counter(names) | Counter(expected)
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        raise BadInputError(f"the columns cannot be matched by name, since {repeated} repeat")
    return [names.index(name) for name in expected]


def clean_numbers(
    block: np.ndarray, dtype: type, part: str = "feature", names: list[str] | None = None
) -> np.ndarray:
    """A contiguous, writable block of finite floats, or a `BadRowError` at its first fault."""
    if block.dtype != dtype:
        if block.dtype.kind not in "fiubOUS":
            raise BadInputError(f"{part}s must be real numbers, got the type {block.dtype}")
        try:
            with np.errstate(over="ignore"):
                block = block.astype(dtype, order="C")
        except (TypeError, ValueError, OverflowError):
            raise _first_fault(block, part, names) from None
    elif not (block.flags.c_contiguous and block.flags.writeable and block.flags.aligned):
        block = block.copy()
    # One pass settles a small block. A large one is left alone, since BLAS would start threads.
    if block.size <= 4096 and np.vdot(block, block) <= LARGEST_VALUE**2:
        return block
    if not -LARGEST_VALUE <= block.min() <= block.max() <= LARGEST_VALUE:
        raise _first_fault(block, part, names)
    return block


def _first_fault(block: np.ndarray, part: str, names: list[str] | None) -> BadRowError:
    flat = block.reshape(len(block), -1)
    if flat.dtype.kind == "f":
        usable = np.abs(flat) <= LARGEST_VALUE
    else:
        usable = np.vectorize(_is_usable, otypes=[bool])(flat)
    row, column = map(int, np.argwhere(~usable)[0])
    value = flat[row, column : column + 1].tolist()[0]
    where = f"{part} {column}" + (f" ({names[column]!r})" if names else "")
    if not isinstance(value, float | int):
        return BadRowError(row, f"has {value!r}, which is not a number, in {where}")
    if value != value or abs(value) == np.inf:
        return BadRowError(row, f"has {'NaN' if value != value else 'an infinity'} in {where}")
    return BadRowError(row, f"has {value} in {where}, past the limit of {LARGEST_VALUE:g}")


def _is_usable(value: Any) -> bool:
    try:
        return abs(float(value)) <= LARGEST_VALUE
    except (TypeError, ValueError, OverflowError):
        return False

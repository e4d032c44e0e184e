"""What one value of a table is, and the key that stands for it as a category."""

import datetime
import decimal
import functools
import hashlib
import math
import numbers
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from bayesfly.common.batch import BadInputError
from bayesfly.tables.columns import text
from bayesfly.tables.columns.text import CLOCK, CODE, DURATION, LARGEST, MISSING, NUMBER, TIME, WORD

_NUMBERS = (float, int, np.bool_, numbers.Real, decimal.Decimal)


class BadValueError(BadInputError, TypeError):
    """A value that its column cannot hold. scikit-learn expects a TypeError of some."""

    @classmethod
    def of(cls, value: Any, reason: str = f"which is past the limit of {LARGEST:g}") -> Self:
        value = value.item() if isinstance(value, np.floating) else value
        shown = "an infinity" if isinstance(value, float) and np.isinf(value) else f"{value!r:.80}"
        return cls(f"{shown}, {reason}")

    def located(self, row: int, name: str, position: int | None = None) -> Self:
        """The same fault, with its row and its column."""
        where = repr(name) if position is None else str(position)
        if position is not None and name != where:
            where += f" ({name!r})"
        return type(self)(f"sample {row + 1} (index {row}) has {self}, in feature {where}")


def is_missing(value: Any) -> bool:
    """None, NaN, NaT, pandas' NA and NumPy's masked value are."""
    if value is None or value is np.ma.masked or type(value).__name__ == "NAType":
        return True
    return isinstance(value, Hashable) and bool(value != value)


def interpret(value: Any) -> tuple[str, Any]:
    """As `text.interpret`, for a value of any type. Whole numbers keep all their digits."""
    if type(value) is float and abs(value) <= LARGEST:
        return NUMBER, value
    if isinstance(value, str):
        return text.interpret(str.__str__(value))  # of an Enum that is text, its value
    if is_missing(value):
        return MISSING, None
    if isinstance(value, datetime.date):
        return TIME, text.seconds(value)
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return DURATION, float(np.timedelta64(value).astype("m8[us]").astype(np.int64) / 1e6)
    if isinstance(value, datetime.time):
        return CLOCK, 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, np.datetime64):
        return TIME, float(value.astype("M8[s]").astype(np.int64))
    if isinstance(value, _NUMBERS) or _is_scalar_array(value):
        found = int(value) if isinstance(value, numbers.Integral) else float(value)
        if abs(found) > LARGEST:
            raise BadValueError.of(value)
        return (NUMBER, found) if found == found else (MISSING, None)
    plain = type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__
    if plain or isinstance(value, complex) or not isinstance(value, Hashable):
        raise BadValueError.of(value, "but each argument must be a string, a number or a time")
    return WORD, None


def number(value: Any) -> float:
    """NaN for anything else."""
    kind, found = interpret(value)
    return float(found) if kind in (NUMBER, CODE) and found is not None else math.nan


def category(column: str, value: Any, found: Any) -> int:
    """The key of ``column=value``, given what `interpret` found.

    7, 7.0, "7" and "007" are one category, and so is a fraction as float32 and as float64.
    """
    if isinstance(found, float) and not found.is_integer():
        return key(column, str(np.float32(found)) if 1e-38 < abs(found) < 1e38 else repr(found))
    if isinstance(found, float | int):
        return key(column, str(int(found)))
    return _key_of_text(column, value)


def verbatim_category(column: str, value: Any) -> int:
    """The key under which checkpoint format 2 holds a category: text counts as it is spelled."""
    if isinstance(value, str):
        return _key_of_text(column, value)
    kind, found = interpret(value)
    if kind in (MISSING, WORD):
        return 0 if kind == MISSING else _key_of_text(column, value)
    return key(column, str(int(found)) if kind == NUMBER and found % 1 == 0 else repr(found))


@functools.lru_cache(maxsize=2**14)
def key(*parts: str) -> int:
    """A positive 62-bit hash, which is the same in every process."""
    spelled = repr(parts).encode(errors="backslashreplace")
    return 1 + (int.from_bytes(hashlib.blake2b(spelled, digest_size=8).digest(), "little") >> 2)


def _key_of_text(column: str, value: Any) -> int:
    spelled = str.__str__(value) if isinstance(value, str) else str(value)
    return key(column, spelled) if len(spelled) < 100 else key.__wrapped__(column, spelled)


def _is_scalar_array(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 and isinstance(value.item(), float | int)

"""What one value of a table is: missing, a number, a duration, a time or a category."""

import datetime
import decimal
import functools
import hashlib
import math
import numbers
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

NUMBER, DURATION, TIME, CATEGORY = "number", "duration", "time", "category"
LARGEST = 1e100  # squares have to fit in float64

_EPOCH = datetime.datetime(1970, 1, 1)
_SECOND = datetime.timedelta(seconds=1)
_FRACTION = re.compile(r"\s*[-+]?\d*\.\d+([eE][-+]?\d+)?\s*")
_NUMBERS = (float, int, np.bool_, numbers.Real, decimal.Decimal)


class BadValueError(ValueError, TypeError):
    """A value that its column cannot hold. The reader adds its row and its column."""

    def __init__(self, value: Any, reason: str) -> None:
        super().__init__(value, reason)
        self.value, self.reason = value, reason


def is_missing(value: Any) -> bool:
    """None, NaN, NaT, pandas' NA and NumPy's masked value are."""
    if value is None or value is np.ma.masked or type(value).__name__ == "NAType":
        return True
    return isinstance(value, Hashable) and bool(value != value)


def kind_of(value: Any) -> str:
    """The kind of column that starts with this value. Text such as "2.5" is a number."""
    if isinstance(value, str):
        return NUMBER if _FRACTION.fullmatch(value) else CATEGORY
    if isinstance(value, datetime.timedelta | np.timedelta64 | datetime.time):
        return DURATION
    if isinstance(value, datetime.date | np.datetime64):
        return TIME
    if isinstance(value, _NUMBERS) or _is_scalar_array(value):
        return NUMBER
    return CATEGORY


def number(value: Any) -> float:
    if type(value) is not float:
        if is_missing(value):
            return math.nan
        if not isinstance(value, str) and kind_of(value) != NUMBER:
            raise _not_a(NUMBER, value)
    try:
        found = float(value)
    except ValueError:
        if value.strip():
            raise _not_a(NUMBER, value) from None
        return math.nan
    except OverflowError:
        found = math.inf
    if abs(found) > LARGEST:
        raise BadValueError(value, f"which is past the limit of {LARGEST:g}")
    return found


def duration(value: Any) -> float:
    """In seconds, to the microsecond. A time of day is the duration since midnight."""
    if is_missing(value):
        return math.nan
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value, tzinfo=None) - _EPOCH
    if not isinstance(value, datetime.timedelta | np.timedelta64):
        raise _not_a(DURATION, value)
    return float(np.timedelta64(value).astype("m8[us]").astype(np.int64) / 1e6)


def instant(value: Any) -> float:
    """Whole seconds since 1970 in UTC. A time without a zone is taken to be in UTC."""
    if is_missing(value):
        return math.nan
    if isinstance(value, np.datetime64):
        return float(value.astype("M8[s]").astype(np.int64))
    if not isinstance(value, datetime.date):
        raise _not_a(TIME, value)
    seconds = 86_400 * (value.toordinal() - _EPOCH.toordinal())
    if isinstance(value, datetime.datetime):
        seconds += 3600 * value.hour + 60 * value.minute + value.second
        seconds -= (value.utcoffset() or datetime.timedelta()) // _SECOND
    return float(seconds)


READERS: dict[str, Callable[[Any], float]] = {NUMBER: number, DURATION: duration, TIME: instant}


def category(column: str, value: Any) -> int:
    """The key of ``column=value``, or 0 if it is missing. 7, 7.0 and "7" are one category."""
    if type(value) is not str:
        if is_missing(value):
            return 0
        value = _as_text(value)
    return key(column, value) if len(value) < 100 else key.__wrapped__(column, value)


@functools.lru_cache(maxsize=2**14)
def key(*parts: str) -> int:
    """A positive 62-bit hash, which is the same in every process."""
    text = repr(parts).encode(errors="backslashreplace")
    return 1 + (int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 2)


def _as_text(value: Any) -> str:
    kind = kind_of(value)
    if isinstance(value, str):
        return str.__str__(value)  # of an Enum that is text, its value
    if kind == NUMBER:
        exact = isinstance(value, numbers.Integral) or number(value).is_integer()
        return str(int(value)) if exact else repr(float(value))
    if kind != CATEGORY:
        return repr(READERS[kind](value))
    plain = type(value).__repr__ is object.__repr__ and type(value).__str__ is object.__str__
    if plain or isinstance(value, complex) or not isinstance(value, Hashable):
        raise BadValueError(value, "but each argument must be a string, a number or a time")
    return str(value)


def _is_scalar_array(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 and isinstance(value.item(), float | int)


def _not_a(kind: str, value: Any) -> BadValueError:
    reason = f"which is not a {kind}, as the column's first value was"
    if kind == NUMBER and isinstance(value, str):
        reason += " (for a column of codes, pass categorical=)"
    return BadValueError(value, reason)

"""Class labels of any type: checked, ordered, and stored without pickle."""

import datetime
import decimal
import enum
import fractions
import numbers
import uuid
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np

from bayesfly.common import checks

MOST_CLASSES = 50_000
_DATES: dict[str, Any] = {
    kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)
}
_FROM_TEXT: dict[str, Any] = {
    k.__name__: k for k in (decimal.Decimal, fractions.Fraction, uuid.UUID)
}


def array(y: Any) -> np.ndarray:
    """Labels as an array. A list of mixed types stays mixed, where NumPy would make it text."""
    if isinstance(y, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(y), np.array(None), array(y.data).astype(object))
    if isinstance(y, list | tuple):
        kinds = {type(label) for label in y}
        if len(kinds) > 1 or any(issubclass(kind, enum.Enum) for kind in kinds):
            return np.array(y, dtype=object)
        if kinds == {int} and max(map(abs, y)) >= 2**63:
            return np.array(y, dtype=object)
    found = np.asarray(y)
    if found.dtype.kind in "Mm":
        return found.astype(f"{found.dtype.kind}8[us]").astype(object)
    return found


def unseen(labels: list[Hashable], known: Collection[Hashable]) -> list[Hashable]:
    """The new labels, in the order of first appearance, once it is sure that they can be kept."""
    new = dict.fromkeys(label for label in labels if label not in known)
    if len(known) + len(new) > MOST_CLASSES:
        raise ValueError(
            f"y would make {len(known) + len(new):,} classes, past the limit of {MOST_CLASSES:,}. "
            "For a quantity, use FlyRegressor"
        )
    for label in new:
        to_json(label)
        for other in _lookalikes(label):
            if other in known or (other in new and isinstance(label, str)):
                checks.warn(f"The labels {other!r} and {label!r} look alike, but are two classes.")
    return list(new)


def _lookalikes(label: Any) -> list[Hashable]:
    """The same label, had it been read as text, or not as text."""
    if isinstance(label, bytes):
        return [label.decode(errors="replace")]
    if not isinstance(label, str):
        whole = [str(int(label)), f"{int(label)}.0"] if isinstance(label, int | float) else []
        return list({str(label), *whole})
    try:
        return [int(label.removesuffix(".0"))]
    except ValueError:
        return [{"True": True, "False": False}.get(label, label.encode(errors="replace"))]


def as_list(y: np.ndarray) -> list[Hashable]:
    if y.dtype.kind in "biuU" and y.ndim == 1:  # none of which can be missing
        return y.tolist()
    labels = [label.item() if isinstance(label, np.generic) else label for label in y.tolist()]
    for index, label in enumerate(labels):
        if not isinstance(label, Hashable):
            raise ValueError(
                f"sample {index + 1} (index {index}) has the unhashable label {label!r}"
            )
        # pandas' NA is not even unequal to itself.
        if label is None or (label == label) is not True or label in (np.inf, -np.inf):
            raise ValueError(
                f"sample {index + 1} (index {index}) has no label: y holds NaN or inf ({label})"
            )
        if isinstance(label, float) and not label.is_integer():
            raise ValueError(
                f"Unknown label type: continuous. Sample {index + 1} (index {index}) has the "
                f"fractional label {label}; if it names a class, pass the labels as text"
            )
    return labels


def order(labels: list[Any]) -> list[int]:
    """The positions that sort the labels. Numbers come first, then each other type."""

    def key(position: int) -> tuple[str, Any]:
        label = labels[position]
        if isinstance(label, numbers.Real):
            return "", label
        return type(label).__name__, str(label)

    return sorted(range(len(labels)), key=key)


def sorted_array(labels: list[Any]) -> np.ndarray:
    ordered = [labels[position] for position in order(labels)]
    kinds = {type(label) for label in labels}
    plain = kinds <= {int, float} or kinds in ({str}, {bool}, {bytes})
    if plain and (found := np.array(ordered)).tolist() == ordered:  # huge integers would change
        return found
    return np.fromiter(ordered, dtype=object)


def to_json(label: Any) -> Any:
    if isinstance(label, enum.Enum):
        return {"enum": [type(label).__module__, type(label).__qualname__, label.name]}
    if isinstance(label, str | int | float | None):
        return label
    if isinstance(label, np.generic):
        return to_json(label.item())
    if isinstance(label, datetime.timedelta):
        return {"timedelta": [label.days, label.seconds, label.microseconds]}
    if type(label).__name__ == "Interval" and hasattr(label, "closed"):  # pandas'
        return {"interval": [to_json(label.left), to_json(label.right), label.closed]}
    if type(label) in _FROM_TEXT.values():
        return {type(label).__name__: str(label)}
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if isinstance(label, tuple):
        return {"tuple": [to_json(part) for part in label]}
    for name, kind in _DATES.items():
        if isinstance(label, kind):
            return {name: label.isoformat()}
    raise TypeError(
        f"the label {label!r} could not be saved: labels may be text, numbers, bytes, times, "
        "members of an Enum, UUIDs, pandas' intervals, and tuples of those"
    )


def from_json(stored: Any) -> Hashable:
    if not isinstance(stored, dict):
        return stored
    ((kind, value),) = stored.items()
    if kind == "tuple":
        return tuple(map(from_json, value))
    if kind == "enum":
        return _member(*value)
    if kind == "timedelta":
        return datetime.timedelta(*value)
    if kind == "interval":
        import pandas

        ends = [from_json(end) for end in value[:2]]
        times = isinstance(ends[0], datetime.datetime | datetime.timedelta)
        return pandas.Interval(*pandas.Index(ends) if times else ends, closed=value[2])
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](value)
    return bytes.fromhex(value) if kind == "bytes" else _DATES[kind].fromisoformat(value)


def _member(module: str, qualified_name: str, name: str) -> enum.Enum:
    """Among the Enums that exist already, since loading imports nothing that a file names."""
    for kind in reversed(list(_subclasses(enum.Enum))):
        if (kind.__module__, kind.__qualname__) == (module, qualified_name):
            return kind[name]
    raise ValueError(f"its labels are members of {module}.{qualified_name}: import that first")


def _subclasses(kind: Any) -> Iterator[type[enum.Enum]]:
    for child in type.__subclasses__(kind):
        yield child
        yield from _subclasses(child)

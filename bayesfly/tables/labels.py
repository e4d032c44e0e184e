"""Class labels of any type: checked, ordered, and stored without pickle."""

import datetime
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np

_DATES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date}


def array(y: Any) -> np.ndarray:
    """Labels as an array. A list of mixed types stays mixed, where NumPy would make it text."""
    if isinstance(y, list | tuple) and len({type(label) for label in y}) > 1:
        return np.array(y, dtype=object)
    found = np.asarray(y)
    return found.astype("M8[us]").astype(object) if found.dtype.kind == "M" else found


def as_list(y: np.ndarray) -> list[Hashable]:
    labels = [label.item() if isinstance(label, np.generic) else label for label in y.tolist()]
    for index, label in enumerate(labels):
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
    if kinds <= {int, float} or kinds in ({str}, {bool}, {bytes}):
        return np.array(ordered)
    return np.fromiter(ordered, dtype=object)


def to_json(label: Any) -> Any:
    if isinstance(label, str | int | float):
        return label
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if isinstance(label, tuple):
        return {"tuple": [to_json(part) for part in label]}
    for name, kind in _DATES.items():
        if isinstance(label, kind):
            return {name: label.isoformat()}
    raise TypeError(
        f"the label {label!r} cannot be stored: a checkpoint takes text, numbers, bytes, dates "
        "and tuples of those"
    )


def from_json(stored: Any) -> Hashable:
    if not isinstance(stored, dict):
        return stored
    ((kind, value),) = stored.items()
    if kind == "tuple":
        return tuple(map(from_json, value))
    return bytes.fromhex(value) if kind == "bytes" else _DATES[kind].fromisoformat(value)

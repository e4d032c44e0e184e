"""A time as numbers and categories: where it lies in the day, the week and the year."""

from typing import Any

import numpy as np

from bayesfly.tables.columns.values import key

NUMBERS, CATEGORIES = 7, 3  # that a time becomes


def _cyclic(share: np.ndarray) -> list[np.ndarray]:
    """A place in a cycle as a ramp, a sine and a cosine, each with a variance of about 1."""
    angle = 2 * np.pi * share
    return [12**0.5 * (share - 0.5), 1.4 * np.sin(angle), 1.4 * np.cos(angle)]


_BY_MINUTE = np.column_stack(_cyclic(np.arange(1440) / 1440))
_BY_WEEKDAY = np.column_stack(_cyclic((np.arange(7) + 0.5) / 7))


def write(name: str, seconds: Any, numbers: np.ndarray, keys: np.ndarray) -> None:
    """Write one time, or an array of them, in whole seconds since 1970.

    The categories are the hour, the hour on a working day or at the weekend, and the hour of the
    week.
    """
    days, minute = seconds // 86_400, seconds % 86_400 // 60
    weekday, hour = (days + 3) % 7, minute // 60  # 1970 began on a Thursday
    numbers[..., :3], numbers[..., 3:6] = _BY_MINUTE[minute], _BY_WEEKDAY[weekday]
    numbers[..., 6] = 12**0.5 * (days / 365.2425 % 1 - 0.5)
    first = key(name)
    keys[..., 0] = first + 1 + hour
    keys[..., 1] = first + 25 + 24 * (weekday >= 5) + hour
    keys[..., 2] = first + 73 + 24 * weekday + hour


def nearest_times(name: str, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Times with these keys' hour of the week, near these numbers' place in the year."""
    weekday, hour = np.divmod((keys[:, 2] - key(name) - 73) % 168, 24)
    days = np.rint(365.2425 * (numbers[:, 6] / 12**0.5 + 0.5)).astype(np.int64).clip(3, 361)
    return 86_400 * (days + (weekday - days) % 7 - 3) + 3600 * hour

"""Metrics take whole arrays, or lists of the chunks in which those were computed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesfly.common import checks


def joined(values: Any, name: str, ndim: int = 1) -> np.ndarray:
    """Float64 scores (n,) or rows (n, width), free of NaN and not empty."""
    values = list(values) if isinstance(values, Iterator) else values
    if isinstance(values, list | tuple) and values and np.ndim(values[0]) >= ndim:
        values = np.concatenate([checks.as_array(chunk) for chunk in values])
    try:
        array = checks.as_array(values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    if ndim == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    if not array.size:
        raise ValueError(f"{name} is empty")
    if array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension(s), got the shape {array.shape}")
    if np.isnan(array).any():
        raise ValueError(f"{name} has NaN at index {np.argwhere(np.isnan(array))[0, 0]}")
    return array

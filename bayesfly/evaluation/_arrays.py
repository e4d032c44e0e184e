"""Metrics take whole arrays, or lists of the chunks in which those were computed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesfly.common import checks


def is_chunks(values: Any, ndim: int) -> bool:
    return isinstance(values, list | tuple) and bool(values) and np.ndim(values[0]) >= ndim


def whole(values: Any, in_chunks: bool) -> np.ndarray:
    if in_chunks:
        return np.concatenate([checks.as_array(chunk) for chunk in values])
    return np.atleast_1d(checks.as_array(values))


def joined(values: Any, name: str, ndim: int = 1) -> np.ndarray:
    """Float64 scores (n,) or rows (n, width), free of NaN and not empty."""
    values = list(values) if isinstance(values, Iterator) else values
    try:
        array = whole(values, is_chunks(values, ndim)).astype(np.float64)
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


def mean_and_error(runs: Any) -> tuple[Any, Any]:
    """Along the first axis: the mean, and its standard error, which for one run is 0."""
    values = np.array(runs, float)
    return values.mean(0), values.std(0) / np.sqrt(max(len(values) - 1, 1))

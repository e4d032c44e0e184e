"""Buffers that suit vector code. Importing this does not load numba."""

import math
from typing import Any

import numpy as np

LANES = 8  # of a sum along a row. It is the same on every CPU, and so is the order of the terms
_CACHE_LINE = 64


def aligned_zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """A buffer that starts on a cache line, so that no vector straddles two."""
    length = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(length + _CACHE_LINE, np.uint8)
    skipped = -raw.ctypes.data % _CACHE_LINE
    return raw[skipped : skipped + length].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(*array.shape, dtype=array.dtype.type)
    copy[...] = array
    return copy


def padded(width: Any) -> Any:
    """``width`` rounded up to whole vectors."""
    return (width + (LANES - 1)) & -LANES

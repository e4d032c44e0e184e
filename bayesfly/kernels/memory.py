"""Buffers that suit vector code."""

from typing import Any

import numpy as np

from bayesfly.kernels.compiler.simd import LANES

_CACHE_LINE = 64


def aligned_zeros(size: int, dtype: type = np.float32) -> np.ndarray:
    """A buffer that starts on a cache line, so that no vector straddles two."""
    length = size * np.dtype(dtype).itemsize
    raw = np.zeros(length + _CACHE_LINE, np.uint8)
    skipped = -raw.ctypes.data % _CACHE_LINE
    return raw[skipped : skipped + length].view(dtype)


def padded(width: Any) -> Any:
    """``width`` rounded up to whole vectors."""
    return (width + (LANES - 1)) & -LANES

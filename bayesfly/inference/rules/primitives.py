"""The functions, beside arithmetic, in which rules are written.

Each takes Python numbers, torch tensors, or the symbolic values from which the compiled backend
builds its kernels. That is why one formula serves both backends.
"""

import math
from numbers import Real
from typing import Any

import torch

# A Python number, a tensor, or a symbolic value of the compiled backend.
Elements = Any


def clip(x: Elements, low: Elements, high: Elements) -> Elements:
    """Hold ``x`` between ``low`` and ``high``."""
    return min(max(x, low), high) if isinstance(x, Real) else x.clamp(low, high)


def limit(x: Elements, bound: Elements) -> Elements:
    """Hold ``x`` within ``bound`` of zero. Compiled, it is faster than `clip`."""
    return clip(x, -bound, bound) if isinstance(x, Real | torch.Tensor) else x.limit(bound)


def sqrt(x: Elements) -> Elements:
    """The square root."""
    return math.sqrt(x) if isinstance(x, Real) else x.sqrt()


def exp(x: Elements) -> Elements:
    """The exponential."""
    return math.exp(x) if isinstance(x, Real) else x.exp()


def where(condition: Elements, a: Elements, b: Elements) -> Elements:
    """``a`` where ``condition`` holds, else ``b``."""
    if isinstance(condition, bool):
        return a if condition else b
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, a, b)
    return condition.select(a, b)

"""Argument checks and conversions that every part of the package shares."""

import inspect
import math
import numbers
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch


def count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return ``value`` as an int, or raise if it is not a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} is {value:,}, past the limit of {maximum:,}")
    return int(value)


def real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return ``value`` as a finite float in [low, high], or raise."""
    if not _is_number(value) or not math.isfinite(value) or not low <= value <= high:
        raise ValueError(f"{name} must be a finite number in [{low:g}, {high:g}], got {value!r}")
    return float(value)


def positive(name: str, value: Any, *, infinite: bool = False) -> float:
    """Return ``value`` as a float above zero, or raise."""
    if not _is_number(value) or not value > 0 or (math.isinf(value) and not infinite):
        kind = "a positive number" if infinite else "a positive, finite number"
        raise ValueError(f"{name} must be {kind}, got {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return ``value``, or raise and list the valid choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")
    return value


def draw_seed(seed: int | None) -> int:
    """The seed itself, or one drawn from torch's global generator."""
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return count("seed", seed, minimum=0) % 2**63


def as_array(value: Any) -> np.ndarray:
    """View a tensor, array, table or list as a NumPy array, without a copy where possible."""
    if isinstance(value, torch.Tensor):
        value = value.float() if value.dtype == torch.bfloat16 else value
        return value.numpy(force=True)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return np.asarray([as_array(item) for item in value])
    return np.asarray(value)


def warn(message: str) -> None:
    """Issue a warning that points at the first caller outside the package."""
    package, frame, level = str(Path(__file__).parents[1]), inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _is_number(value: Any) -> bool:
    return type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def constructor_arguments(instance: Any, skip: int = 0) -> dict[str, Any]:
    """The present values of the attributes that are named like the constructor's arguments."""
    names = list(inspect.signature(type(instance)).parameters)[skip:]
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on a device that has none."""
    return torch.float32 if device.type == "mps" else torch.float64

"""Named float64 fields for kernels to keep their state in, which a checkpoint stores as rows."""

import numpy as np


def record(**shapes: int | tuple[int, ...]) -> np.dtype:
    """A type with one field for each argument. The shape () is a single number."""
    return np.dtype([(name, np.float64, shape) for name, shape in shapes.items()])


def as_numbers(records: np.ndarray) -> np.ndarray:
    """A view with one more axis, along which each record's fields follow one another."""
    return records[..., None].view(np.float64)


def as_records(numbers: np.ndarray, kind: np.dtype) -> np.ndarray:
    """The inverse of `as_numbers`."""
    if numbers.dtype != np.float64 or numbers.shape[-1] * 8 != kind.itemsize:
        raise ValueError(f"records of {kind.itemsize // 8} numbers cannot have {numbers.shape}")
    return numbers.view(kind)[..., 0]


LARGEST_KEPT = 3  # the distances that `outliers` remembers
ALARM = record(rows=(), mean=(), variance=(), evidence=(), latest=(), count=())

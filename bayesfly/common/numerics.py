"""Constants and formulas that the torch code and the kernels share."""

from typing import Any

IGNORED = -100  # the label of a position that has none, as in torch
LEAST_PROBABILITY = 1e-30  # keeps the reported loss of a confident mistake finite
LABEL_MARGIN = 1e-3  # a lead in logits that float32 can still tell
# Added to each pre-activation's variance: the root has no gradient at an all-zero input.
VARIANCE_FLOOR = 1e-16


def next_noise(variance: Any, squared_error: Any, seen: Any, rows: Any) -> Any:
    """A running mean of the squared errors made before learning.

    It leans on the latest quarter of the stream, so that the untrained model's errors fade fast,
    and on no more than the last 2,000 rows or so, so that it follows drift.
    """
    memory = 1 / (4 / (seen + 40) + 1 / 2000)
    return (memory * variance + rows * (squared_error + 1e-20)) / (memory + rows)

"""What the stacks for classes and for regression share."""

import math
from typing import Any

import numpy as np

from bayesfly.common.lean import part

GROUP_RATE = 0.002  # at which the columns of categories are compared
READOUT_RATE = 0.01  # and the mean-field readouts, for `AdaptiveHead.weights`
_DRIFT = 1e-5  # of the stack's weights, in variance a row
_LARGEST_ODDS = 10.0


@part
def kalman_step(
    weights: np.ndarray,
    covariance: np.ndarray,
    direction: np.ndarray,
    gradient: float,
    curvature: float,
    gain: np.ndarray,
) -> None:
    """With k = C d: C -= k k^T h / (1 + h d k), and then w += C d g."""
    size, variance = len(weights), 0.0
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += covariance[i, j] * direction[j]
        gain[i] = total
        variance += total * direction[i]
    # The margin keeps the covariance positive under rounding.
    damping = 1 / (1 + curvature * abs(variance) * (1 + 1e-6))
    for i in range(size):
        weights[i] += gain[i] * gradient * damping
        for j in range(size):
            covariance[i, j] -= gain[i] * gain[j] * (curvature * damping)


@part
def drift(delay: int) -> float:
    """Late labels need a steadier stack, since what it learns is out of date when it is used."""
    return _DRIFT / (1 + delay / 50) ** 2


@part
def weigh_fallback(stack: Any, trust: Any, advantage: float, delay: int) -> None:
    """Add a plain guess's advantage on one row to its log odds, which forget over 500 rows."""
    odds = 0.998 * stack.lag + advantage / (1 + delay / 10)
    stack.lag = min(max(odds, -_LARGEST_ODDS), _LARGEST_ODDS)
    trust.fallback = 1 / (1 + math.exp(-stack.lag))


@part
def position_of_largest(values: np.ndarray, count: int) -> int:
    best = 0
    for i in range(count):
        if values[i] > values[best]:
            best = i
    return best

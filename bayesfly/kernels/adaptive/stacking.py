"""What the stacks for classes and for regression share."""

import math
from typing import Any

import numpy as np

from bayesfly.kernels.adaptive.state import STACK_PRIOR
from bayesfly.kernels.compiler.jit import subroutine

GROUP_RATE = 0.002  # at which the columns of categories are compared
READOUT_RATE = 0.01  # and the mean-field readouts, for the shares of their windows
_DRIFT = 1e-5  # of the stack's weights, in variance a row
_LARGEST_ODDS = 10.0
_SHARING = 100  # the most rows that share one run of luck while their labels are on the way
_ROUNDING = 1e-13


@subroutine
def kalman_step(
    weights: np.ndarray,
    covariance: np.ndarray,
    direction: np.ndarray,
    gradient: float,
    curvature: float,
    gain: np.ndarray,
) -> None:
    """With k = C d: C -= k k^T h / (1 + h d k), and then w += C d g.

    In exact arithmetic that leaves C positive definite. Each step also adds more to the diagonal
    than its rounding can have taken from any eigenvalue.
    """
    size, variance, trace = len(weights), 0.0, 0.0
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += covariance[i, j] * direction[j]
        gain[i] = total
        variance += total * direction[i]
        trace += covariance[i, i]
    damping = 1 / (1 + curvature * variance * (1 + 1e-6))
    for i in range(size):
        weights[i] += gain[i] * gradient * damping
        for j in range(size):
            covariance[i, j] -= gain[i] * gain[j] * (curvature * damping)
        covariance[i, i] += _ROUNDING * trace


@subroutine
def loosen(covariance: np.ndarray, i: int, drift: float) -> None:
    """Let a weight's variance rise towards the prior's. It is never lowered here."""
    covariance[i, i] += drift * max(1 - covariance[i, i] / STACK_PRIOR, 0.0)


@subroutine
def drift(horizon: int) -> float:
    """Late labels need a steadier stack, since what it learns is out of date when it is used."""
    return _DRIFT / (1 + horizon / 50) ** 2


@subroutine
def weigh_fallback(stack: Any, params: Any, advantage: float, horizon: int) -> None:
    """Add a plain guess's advantage on one row to its log odds, which forget slowly."""
    odds = stack.lag + (advantage - 0.002 * stack.lag) / (1 + min(horizon, _SHARING) / 10)
    stack.lag = min(max(odds, -_LARGEST_ODDS), _LARGEST_ODDS)
    params.fallback = 1 / (1 + math.exp(-stack.lag))


@subroutine
def drop_fallback(stack: Any, params: Any) -> None:
    """Its odds too, or the next single row would bring it back as it once stood."""
    stack.lag, params.fallback = -_LARGEST_ODDS, 0.0


@subroutine
def position_of_largest(values: np.ndarray, count: int) -> int:
    best = 0
    for i in range(count):
        if values[i] > values[best]:
            best = i
    return best

"""How large a regression's error is likely to be, and intervals that keep their coverage.

The expected absolute error is

    slow * sqrt(1 + leverage) * exp(w t + sum z u),

where slow is the mean of recent errors, t holds terms such as the size of the prediction and how
far the readouts disagree, and each active unit adds its own u. Both w and u follow the gradient of
a Laplace likelihood. On top of that, the width of the interval at each of a few levels grows after
a miss and shrinks after a hit, so that its long-run coverage is that level whatever the errors do
(adaptive conformal inference, in the form that tracks the quantile itself).
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from bayesfly.kernels.adaptive.stacking import kalman_step
from bayesfly.kernels.adaptive.state import FIRST_TARGETS, LEVELS, NOISE_TERMS, Work
from bayesfly.kernels.compiler.jit import subroutine

DEVIATION = math.sqrt(math.pi / 2)  # of a Gaussian whose mean absolute value is 1
_QUANTILES = np.array([NormalDist().inv_cdf((1 + level) / 2) for level in LEVELS])
_USUAL = LEVELS.index(0.9)


@subroutine
def expected_error(
    params: Any, unit_noise: np.ndarray, count: int, size: float, disagreement: float, work: Work
) -> float:
    """``size`` is the prediction in standard units, and ``disagreement`` is in the targets' own."""
    terms, slow = work.terms[2], params.slow_error
    terms[0] = 1.0
    terms[1] = math.log(min(params.fast_error / slow, 100.0) + 0.1)
    terms[2] = math.log(min(disagreement / slow, 100.0) + 0.2)
    terms[3] = min(max(size, -3.0), 3.0)
    terms[4] = abs(terms[3])
    total = 0.0
    for i in range(NOISE_TERMS):
        total += params.noise_weights[i] * terms[i]
    for i in range(count):
        total += work.activity[0, i] * unit_noise[work.units[i], 0]
    return float(slow * math.exp(min(max(total, -6.0), 6.0)))


@subroutine
def half_width(params: Any) -> float:
    """Of the 90% interval, in deviations."""
    return float(_QUANTILES[_USUAL] * math.exp(params.widths[_USUAL]))


@subroutine
def growth(params: Any, then: Any, work: Work) -> float:
    """By what factor the row's expected error has grown since ``then`` answered it.

    Late rows share their errors, and what the earlier ones have mended must not be mended again.
    """
    total = 0.0
    for i in range(NOISE_TERMS):
        total += (params.noise_weights[i] - then.noise_weights[i]) * work.terms[2, i]
    return float(params.slow_error / then.slow_error * math.exp(min(max(total, -6.0), 6.0)))


@subroutine
def learn(
    stack: Any,
    params: Any,
    unit_noise: np.ndarray,
    count: int,
    ratio: float,
    share: float,
    horizon: int,
    work: Work,
) -> None:
    """Learn that the error was ``ratio`` times as expected, by a ``share`` of a step."""
    caution = share / (1 + horizon / 10)
    gradient, terms = caution * (min(ratio, 5.0) - 1), work.terms
    for i in range(NOISE_TERMS):
        stack.noise_covariance[i, i] += 1e-6
    kalman_step(params.noise_weights, stack.noise_covariance, terms[2], gradient, caution, terms[1])
    for i in range(count):
        unit, value = work.units[i], work.activity[0, i]
        unit_noise[unit, 1] = min(unit_noise[unit, 1] + value * value, 30.0)
        unit_noise[unit, 0] += value * gradient / (5 + unit_noise[unit, 1])


@subroutine
def adjust_widths(
    params: Any, then: Any, ratio: float, share: float, horizon: int, rows: float
) -> None:
    """``then`` gave the row its intervals. Steps are small enough not to overshoot meanwhile."""
    step = share / (100 + 2.5 * horizon)
    # A young model's errors fall faster than late labels tell. Narrowing would count that twice.
    least = 0.0 if rows < 4 * horizon else -5.0
    for i in range(len(LEVELS)):
        missed = ratio > DEVIATION * _QUANTILES[i] * math.exp(then.widths[i])
        rate = step / math.sqrt(LEVELS[i] * (1 - LEVELS[i]))
        moved = params.widths[i] + rate * (missed - (1 - LEVELS[i]))
        params.widths[i] = min(max(moved, min(least, params.widths[i])), 5.0)


@subroutine
def track(
    params: Any, error: float, spread: float, rows: float, share: float, horizon: int
) -> None:
    """Update the means of recent errors. One wild error moves them little, and a run much."""
    usual = max(params.fast_error, params.slow_error) if rows > 2 else math.inf
    fast = max(share / (5 + horizon / 2), 1 / rows)
    slow = max(share / (50 + horizon), 1 / rows)
    params.fast_error += fast * (min(error, 20 * usual) - params.fast_error)
    params.slow_error += slow * (min(error, 5 * usual) - params.slow_error)
    if rows <= FIRST_TARGETS:  # an early wild error is forgiven once the scale has seen through it
        params.fast_error = min(params.fast_error, 3 * spread)
        params.slow_error = min(params.slow_error, 3 * spread)
    params.slow_error = max(params.slow_error, 1e-9 * spread)

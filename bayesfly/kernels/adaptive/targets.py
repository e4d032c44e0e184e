"""The running scale of a regression's targets, and the memory of the latest ones."""

import math
from typing import Any

import numpy as np

from bayesfly.kernels.adaptive.state import FILTERED, FIRST_TARGETS, SETTLED
from bayesfly.kernels.compiler.jit import subroutine
from bayesfly.kernels.tables import outliers

FAR = 8.0  # deviations, within which no target is an outlier
ENOUGH = 5  # targets, by which an outlier among them can be told
_RUN = 2  # outliers in a row, after which the next is believed
_SPAN = 10_000  # rows over which the scale is averaged


@subroutine
def spread_of(past: Any) -> float:
    if past.variance > 0:
        return float(max(math.sqrt(past.variance), 1e-12 * abs(past.centre)))
    return float(abs(past.centre)) if past.centre != 0 else 1.0


@subroutine
def rate_of(past: Any) -> float:
    """At which the centre and the variance follow the targets."""
    return float(1 / min(past.weight, _SPAN))


@subroutine
def _reach(past: Any) -> float:
    """How far from the centre a target may lie without being an outlier."""
    if past.weight < ENOUGH or past.variance == 0:
        return math.inf
    recurring = past.largest[outliers.KEPT - 1] if past.weight > FIRST_TARGETS else 0.0
    return float(max(FAR * spread_of(past), outliers.MARGIN * recurring))


@subroutine
def is_outlier(past: Any, target: float) -> bool:
    return bool(abs(target - past.centre) > _reach(past))


@subroutine
def remember(
    past: Any, own: np.ndarray, categories: np.ndarray, given: float, scores: np.ndarray
) -> float:
    """Note a target and what was predicted for it. Returns it in standard units.

    An outlier counts as what was predicted for it. A run of them that lie close together is a new
    level, to which the centre jumps, so that all that the readouts know goes on holding. Any other
    run is a new spread.
    """
    if past.weight == 0:
        past.centre = past.last = past.smooth = given
    spread, outlier = spread_of(past), is_outlier(past, given)
    together = outlier and past.far > 0 and abs(given - past.given) < FAR * spread
    if not together:
        outliers.note(past.largest, abs(given - past.centre))
    past.far, past.level = past.far + 1 if outlier else 0, past.level + 1 if together else 0
    if past.level >= _RUN:
        past.centre = past.last = past.smooth = given - spread * scores[SETTLED]
        past.far = past.level = 0
    target, centre, past.given = given, past.centre, given
    if past.far and past.far <= _RUN:
        target = centre + spread * scores[0]
    past.said[0], past.said[1] = centre + spread * scores[0], centre + spread * scores[1]
    past.said[2] = centre + spread * scores[FILTERED]
    for category in categories:
        if category:
            own[category, 0], own[category, 1] = target, past.said[0]
    past.before_last, past.last = past.last, target
    past.smooth += 0.2 * (target - past.smooth)
    past.weight += 1
    rate = rate_of(past)
    past.centre += rate * (target - centre)
    past.variance = (1 - rate) * (past.variance + rate * (target - centre) ** 2)
    if past.weight <= FIRST_TARGETS:
        _start(past, given)
        return float(min(max((target - past.centre) / spread_of(past), -FAR), FAR))
    return float((target - centre) / spread_of(past))


@subroutine
def _start(past: Any, target: float) -> None:
    """The scale of the first targets, each clipped to a few times their central range."""
    first, size = past.first, int(past.weight)
    place = size - 1
    while place and first[place - 1] > target:
        first[place] = first[place - 1]
        place -= 1
    first[place], trimmed = target, (size + 3) // 7
    low, high = first[trimmed], first[size - 1 - trimmed]
    reach = 3 * (high - low) if high > low else math.inf
    total = squares = 0.0
    for i in range(size):
        distance = min(max(first[i], low - reach), high + reach) - low
        total, squares = total + distance, squares + distance**2
    past.centre, past.variance = low + total / size, max(squares / size - (total / size) ** 2, 0.0)
    past.smooth = min(max(past.smooth, low - reach), high + reach)
    for i in range(size if size == FIRST_TARGETS else 0):
        first[i] = 0.0

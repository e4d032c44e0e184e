"""The running scale of a regression's targets, and the memory of the latest ones."""

import math
from typing import Any

import numpy as np

from bayesfly.common.lean import part
from bayesfly.models.heads.adaptive.state import FILTERED, FIRST_TARGETS

FAR = 8.0  # deviations, beyond which a target is clipped unless the two before it were too
ENOUGH = 5  # targets, by which a wild one among them can be told
_SPAN = 10_000  # rows over which the scale is averaged


@part
def spread_of(past: Any) -> float:
    if past.variance > 0:
        return float(max(math.sqrt(past.variance), 1e-12 * abs(past.centre)))
    return float(abs(past.centre)) if past.centre != 0 else 1.0


@part
def tamed(past: Any, target: float) -> float:
    """One wild target is clipped. A run of them is a new level."""
    if past.weight < ENOUGH or past.far >= 2 or past.variance == 0:
        return target
    reach = FAR * spread_of(past)
    return float(min(max(target, past.centre - reach), past.centre + reach))


@part
def remember(
    past: Any, own: np.ndarray, categories: np.ndarray, given: float, scores: np.ndarray
) -> float:
    """Note a target and what was predicted for it. Returns it in standard units."""
    if past.weight == 0:
        past.centre = past.last = past.smooth = given
    target, centre, spread = tamed(past, given), past.centre, spread_of(past)
    if past.variance == 0 and target != centre:
        spread = abs(target - centre)
    past.said[0], past.said[1] = centre + spread * scores[0], centre + spread * scores[1]
    past.said[2] = centre + spread * scores[FILTERED]
    for category in categories:
        if category:
            own[category, 0], own[category, 1] = target, past.said[0]
    past.far = past.far + 1 if abs(given - centre) > FAR * spread else 0
    past.before_last, past.last = past.last, target
    past.smooth += 0.2 * (target - past.smooth)
    past.weight += 1
    rate = 1 / min(past.weight, _SPAN)
    past.centre += rate * (target - centre)
    past.variance = (1 - rate) * (past.variance + rate * (target - centre) ** 2)
    if past.weight <= FIRST_TARGETS:
        _start(past, given)
    return float(min(max((target - centre) / spread, -FAR), FAR))


@part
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

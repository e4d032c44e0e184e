"""The running scale of a regression's targets, and the memory of the latest ones."""

import math
from typing import Any

import numpy as np

from bayesfly.common.lean import part
from bayesfly.models.heads.adaptive.state import FILTERED

FAR = 8.0  # deviations, beyond which a target is clipped unless the two before it were too
_SPAN = 10_000  # rows over which the scale is averaged


@part
def spread_of(past: Any) -> float:
    if past.variance > 0:
        return float(max(math.sqrt(past.variance), 1e-12 * abs(past.centre)))
    return float(abs(past.centre)) if past.centre != 0 else 1.0


@part
def tamed(past: Any, target: float) -> float:
    """One wild target is clipped. A run of them is a new level."""
    if past.weight < 10 or past.far >= 2 or past.variance == 0:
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
    return float(min(max((target - centre) / spread, -FAR), FAR))

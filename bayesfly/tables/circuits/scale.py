"""Standardise columns of numbers by running statistics that outliers do not move.

A value becomes u = (x - centre) / spread, squashed by 2 asinh(u / 2). The centre is the mean of the
earlier values. The spread is their root mean square about it, counting only values that differ from
the one before, so that a rare flag has the size of a common one. Values far out are clipped before
they are counted, unless most of the latest ones were far out too.

A column is young until it has changed 32 times. Until then its values are kept, and its statistics
are taken from them anew, about their median: so even its first value may be an outlier. If they
are positive, skewed and span orders of magnitude, the column is read on a logarithmic scale.
"""

import math
from typing import Any

import numpy as np

from bayesfly.common.lean import entry, part
from bayesfly.common.records import record

_YOUNG = 32
_SPAN = 10_000  # rows over which the statistics are averaged
_CLIP = 5.0  # spreads
_LARGEST = 6.0  # of a squashed value
_ASTRAY = 5.0  # spreads from a fixed centre, beyond which a value counts as astray

SCALE = record(
    given=(),  # whether the column comes standardised, as the calendar's do
    count=(),  # values seen
    changes=(),  # those of them that differed from the one before
    previous=(),
    mean=(),
    variance=(),
    far=(),  # the share of the latest values that were clipped
    knee=(),  # if it is not 0, the column is read as asinh(x / knee)
    centre=(),  # the two that are applied, which may have been fixed
    gain=(),
    astray=(),  # the share of the latest values that lay far from a fixed centre
    strayed=(),  # whether that has ever been most of them
    first=_YOUNG,  # a young column's values, sorted
    repeats=_YOUNG,  # and how often each came in a row
)


@part
def _bent(scale: Any, value: float) -> float:
    return math.asinh(value / scale.knee) if scale.knee else value


@part
def _standardised(scale: Any, value: float) -> float:
    """A missing value is 0. So is any value of a column that has had none."""
    if math.isnan(value):
        return 0.0
    if scale.given or not scale.count:
        return value if scale.given else 0.0
    distance = _bent(scale, value) - scale.centre
    if scale.gain == 0:  # a column that has been constant has no unit yet
        return math.copysign(1.5, distance) if _differs(value, scale.previous) else 0.0
    half = min(abs(distance) * scale.gain, 1e6) / 2
    return math.copysign(min(2 * math.log(half + math.sqrt(half * half + 1)), _LARGEST), distance)


@part
def _differs(value: float, other: float) -> bool:
    """By more than rounding."""
    return abs(value - other) > 1e-14 * abs(other)


@part
def _keep(scale: Any, value: float, changed: bool) -> None:
    """Put a young column's value in its place among the sorted first ones."""
    first, repeats, place = scale.first, scale.repeats, int(scale.changes)
    if not changed:
        for i in range(place):
            if first[i] == scale.previous:
                repeats[i] += 1
                return
    while place and first[place - 1] > value:
        first[place], repeats[place] = first[place - 1], repeats[place - 1]
        place -= 1
    first[place], repeats[place] = value, 1.0


@part
def _start(scale: Any) -> None:
    """Statistics of the first values, each clipped to a few times their central range."""
    first, size = scale.first, int(scale.changes)
    trimmed = (size + 3) // 7
    low, median, high = first[trimmed], first[size // 2], first[size - 1 - trimmed]
    spans_magnitudes = low > 0 and high > 30 * low and high - median > 5 * (median - low)
    if size == _YOUNG and first[0] > 0 and spans_magnitudes:
        scale.knee = first[0]
    low, high = _bent(scale, low), _bent(scale, high)
    reach = 2 * (high - low) if high > low else math.inf
    total = squares = 0.0
    for i in range(size):
        value = min(max(_bent(scale, first[i]), low - reach), high + reach)
        total += scale.repeats[i] * (value - low)
    scale.mean = low + total / scale.count
    for i in range(size):
        squares += (min(max(_bent(scale, first[i]), low - reach), high + reach) - scale.mean) ** 2
    scale.variance = squares / size if size > 1 else 0.0


@part
def _follow(scale: Any, value: float, changed: bool) -> None:
    distance, reach = _bent(scale, value) - scale.mean, _CLIP * math.sqrt(scale.variance)
    scale.far = 0.9 * scale.far + 0.1 * (abs(distance) > reach) + 1e-12
    if scale.far < 0.5:
        distance = min(max(distance, -reach), reach)
    scale.mean += distance / min(scale.count, _SPAN)
    if changed or scale.far >= 0.5:
        scale.variance += (distance**2 - scale.variance) / min(scale.changes, _SPAN)


@part
def _observe(scale: Any, value: float, fixed: bool) -> None:
    """Count one more value. A ``fixed`` scale goes on being applied, once the column is grown."""
    changed = scale.count == 0 or _differs(value, scale.previous)
    young = scale.changes < _YOUNG
    if young:
        _keep(scale, value, changed)
    scale.count += 1
    if changed:
        scale.changes += 1
        scale.previous = value
    if young:
        _start(scale)
    else:
        _follow(scale, value, changed)
    if young or not fixed:
        scale.gain = 1 / math.sqrt(scale.variance) if scale.variance > 0 else 0.0
        misplaced = abs(scale.mean - scale.centre) * scale.gain > 3
        if not fixed or misplaced or scale.count <= _YOUNG or scale.knee:
            scale.centre = scale.mean
    if fixed:
        astray = abs(_bent(scale, value) - scale.centre) * scale.gain > _ASTRAY
        scale.astray = 0.98 * scale.astray + 0.02 * astray + 1e-12
        if scale.astray > 0.5:
            scale.strayed = 1


@entry
def standardise(
    scales: np.ndarray, numbers: np.ndarray, learn: bool, fixed: bool, out: np.ndarray
) -> bool:
    """Write each row's standardised values to ``out``, and then count it if ``learn``.

    Returns whether that changed ``out``.
    """
    changed = False
    for row in range(len(numbers)):
        for column in range(len(scales)):
            value = numbers[row, column]
            found = np.float32(_standardised(scales[column], value))
            changed |= found != out[row, column]
            out[row, column] = found
            if learn and not math.isnan(value) and not scales[column].given:
                _observe(scales[column], value, fixed)
    return changed


def extended(scales: np.ndarray, given: list[bool]) -> np.ndarray:
    """With a fresh record for each further column. ``given`` covers the old columns too."""
    longer = np.zeros(len(given), SCALE)
    longer["given"] = given
    longer[: len(scales)] = scales
    return longer


def refix(scales: np.ndarray) -> None:
    """Apply the statistics as they now stand."""
    deviation = np.sqrt(scales["variance"])
    scales["centre"], scales["astray"], scales["strayed"] = scales["mean"], 0, 0
    scales["gain"] = np.divide(1, deviation, out=np.zeros(len(scales)), where=deviation > 0)

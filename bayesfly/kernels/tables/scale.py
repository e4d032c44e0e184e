"""Standardise columns of numbers by statistics that wild values and sentinels do not move.

A value becomes u = (x - centre) / spread, squashed by 2 asinh(u / 2). The statistics are running
means over short samples (`sample`), without each sample's wild values. The spread counts a value
that repeats once, so a rare flag has the size of a common one. A positive column whose first values
are skewed and span orders of magnitude is read on a logarithmic scale.

When a column stays for long in a range that its scale cannot resolve, as after a change of unit or
level, that range gets a scale of its own beside the old one. Its input is 0 outside the range, so
what a model knows of the old values goes on holding. A far value that keeps coming back, such as
-9999, gets a flag of its own in the same way, and counts as missing for the rest.
"""

import math
from typing import Any

import numpy as np

from bayesfly.kernels.compiler.jit import entry, subroutine
from bayesfly.kernels.records import record
from bayesfly.kernels.tables import sample

# A column's own scale; one that comes standardised, as the calendar's numbers do; that of a range;
# checkpoint format 1's, which is not squashed; and a flag for a sentinel.
OWN, GIVEN, RANGE, LINEAR, SENTINEL = range(5)
UNCHANGED, CHANGED, WANTS_MORE = range(3)

_SPAN = 10_000  # rows over which the statistics are averaged
_CLIP = 8.0  # deviations
_LARGEST, _MUTED = 6.0, 4.0  # of a squashed value; and of one whose column has a far range
_YOUTH = 64  # rows after a column's first change, for which it is held exactly, at most
_SAMPLE_WORTH = 1024  # rows times distinct values, at which a sample is complete
_UNRESOLVED = 0.3  # the squashed width of a range, below which it needs its own scale
_COARSE = 16.0  # the width of a range in spreads, above which most of it is squashed flat
_FAR, _RECURS = 5.0, 3  # deviations and times, that make a value a sentinel
_SENTINELS = 3  # of one column
_HASHES = 1_000_003
_FLAG = 2.0
_PATIENCE = 192  # rows in such a range. It doubles with each scale that the column gains.

SCALE = record(
    kind=(),
    source=(),  # which of a row's numbers it reads
    knee=(),  # if it is not 0, the column is read as asinh(x / knee)
    centre=(),  # the two that are applied. The spread of a constant column is 0.
    spread=(),
    emphasis=(),  # a factor on the result
    muted=(),  # whether far values have a range's input, which this one must not drown
    reach=(),  # of a range, from its centre. It also leaves out `deviation` about `mean`.
    rows=(),
    mean=(),
    deviation=(),
    grown=(),  # whether the first sample is complete
    anchor=(),  # the sample's values are (x - anchor) / deviation
    sampled=(),  # rows in the sample
    **sample.FIELDS,
    low=(),  # the range in which the latest samples lay
    high=(),
    stay=(),  # for how many rows
    ranges=(),  # that have a scale of their own
    wanted=(),  # whether the present one is due for that
    sentinels=_SENTINELS,  # their hashes
    suspect=(),  # the hash of the latest far value
    recurred=(),
    variety=(),  # the most distinct values that a sample has had
)


@subroutine
def _bent(scale: Any, value: float) -> float:
    return math.asinh(value / scale.knee) if scale.knee else value


@subroutine
def _squashed(scale: Any, bent: float) -> float:
    distance = bent - scale.centre
    if scale.spread == 0:  # a column that has been constant has no unit yet
        return math.copysign(1.5, distance) if abs(distance) > 1e-14 * abs(scale.centre) else 0.0
    half = min(abs(distance) / scale.spread, 1e6) / 2
    return math.copysign(min(2 * math.log(half + math.sqrt(half * half + 1)), _LARGEST), distance)


@subroutine
def _is_sentinel(scale: Any, value: float) -> bool:
    if not scale.sentinels[0]:
        return False
    found, hashed = False, sample.checksum(value, _HASHES)
    for sentinel in scale.sentinels:
        found |= sentinel == hashed
    return found


@subroutine
def _standardised(scale: Any, value: float) -> float:
    """A missing value is 0. So is any value of a column that has had none."""
    if math.isnan(value):
        return 0.0
    if scale.kind == GIVEN:
        return value
    if scale.kind == LINEAR:
        return min(max((value - scale.centre) / scale.spread, -1e9), 1e9) if scale.spread else 0.0
    if scale.kind == SENTINEL:
        return _FLAG if _is_sentinel(scale, value) else 0.0
    bent = _bent(scale, value)
    if not scale.rows or _is_sentinel(scale, value):
        return 0.0
    if scale.kind == RANGE and (
        abs(bent - scale.centre) > scale.reach or abs(bent - scale.mean) < scale.deviation
    ):
        return 0.0
    found = _squashed(scale, bent)
    return float((min(max(found, -_MUTED), _MUTED) if scale.muted else found) * scale.emphasis)


@subroutine
def _start(scale: Any) -> None:
    """Take the statistics from the first sample alone."""
    low, high = sample.bulk(scale)
    origin, top = sample.central_range(scale)
    unit = (top - origin) or 1.0
    rows = total = squares = kept = 0.0
    for i in range(int(scale.size)):
        if low <= scale.values[i] <= high:
            rows += scale.repeats[i]
            total += scale.repeats[i] * (scale.values[i] - origin)
    scale.mean = origin + total / rows
    for i in range(int(scale.size)):
        if low <= scale.values[i] <= high:
            squares, kept = squares + ((scale.values[i] - scale.mean) / unit) ** 2, kept + 1
    deviation = unit * math.sqrt(squares / kept)
    scale.deviation = deviation if deviation > 1e-14 * abs(scale.mean) else 0.0


@subroutine
def _bend_if_skewed(scale: Any) -> None:
    values, (low, high) = scale.values, sample.central_range(scale)
    middle = values[sample.SIZE // 2]
    if low > 0 and high > 30 * low and high - middle > 5 * (middle - low):
        scale.knee = (low + max(values[1], 0.0) + max(values[0], 0.0)) / 6
        for i in range(sample.SIZE):
            values[i] = _bent(scale, values[i])


@subroutine
def _observe_young(scale: Any, value: float, follows: bool) -> None:
    sample.add(scale, value, 0.0)
    scale.sampled += scale.size > 1
    if scale.size == sample.SIZE:
        _bend_if_skewed(scale)
    _start(scale)
    scale.spread = scale.deviation
    # Under a head that does not forget, a long constant stays at 0 when its column starts to move.
    misplaced = abs(scale.mean - scale.centre) > 3 * scale.deviation
    if follows or misplaced or scale.knee or scale.rows <= sample.SIZE:
        scale.centre = scale.mean
    if scale.size == sample.SIZE or scale.sampled >= _YOUTH:
        scale.grown, scale.anchor, scale.sampled = scale.deviation > 0, scale.mean, 0
        sample.clear(scale)


@subroutine
def _merge(scale: Any) -> None:
    """Add a sample's bulk, and all of it that is near the mean, to the running statistics."""
    low, high = sample.bulk(scale)
    offset = (scale.anchor - scale.mean) / scale.deviation
    rows = total = squares = kept = 0.0
    for i in range(int(scale.size)):
        value = scale.values[i]
        if abs(offset + value) <= _CLIP or low <= value <= high:
            u = min(max(offset + value, -_CLIP), _CLIP)
            rows, total = rows + scale.repeats[i], total + scale.repeats[i] * u
            squares, kept = squares + u * u, kept + 1
    rate = rows / max(min(scale.rows, _SPAN), rows)
    if kept:
        scale.mean += scale.deviation * rate * total / rows
    if kept > 1:
        scale.deviation *= math.sqrt(1 + min(rate, 0.5) * (squares / kept - 1))


@subroutine
def _follow_range(scale: Any) -> None:
    """Extend the range in which the samples have lain, or start it again from this one."""
    low, high = sample.central_range(scale)
    too_coarse = abs(low + high) / 2 > 8 * (high - low)  # the next, from a nearer anchor, is finer
    low, high = scale.anchor + scale.deviation * low, scale.anchor + scale.deviation * high
    middle = (low + high) / 2
    if scale.size > 1 and not too_coarse:
        wider = min(low, scale.low), max(high, scale.high)
        narrow = _squashed(scale, wider[1]) - _squashed(scale, wider[0]) < _UNRESOLVED
        overlaps = low <= scale.high and high >= scale.low  # as no two samples of a counter do
        if scale.stay and overlaps and (narrow or high - low > _COARSE * scale.spread):
            low, high = wider
            scale.wanted = scale.stay + scale.sampled >= _PATIENCE * 2**scale.ranges
        else:
            scale.stay = 0
        scale.low, scale.high, scale.stay = low, high, scale.stay + scale.sampled
    _merge(scale)
    if scale.size > 1:
        scale.anchor = middle


@subroutine
def _observe(scale: Any, value: float, follows: bool) -> None:
    scale.rows += 1
    scale.variety = max(scale.variety, scale.size)
    far = _FAR * (1 + (16 / max(scale.variety, 1)) ** 2)  # few values show little of the range
    if scale.deviation and abs(_bent(scale, value) - scale.mean) > far * scale.deviation:
        hashed = sample.checksum(value, _HASHES)
        scale.recurred, scale.suspect = scale.recurred + 1 if hashed == scale.suspect else 1, hashed
    if not scale.grown:
        _observe_young(scale, value, follows)
        return
    distance = min(max((_bent(scale, value) - scale.anchor) / scale.deviation, -1e150), 1e150)
    sample.add(scale, sample.rounded(distance), sample.checksum(value, 251))
    scale.sampled += 1
    if scale.sampled * scale.size >= _SAMPLE_WORTH or scale.size == sample.SIZE:
        _follow_range(scale)
        scale.sampled = 0
        sample.clear(scale)
        if follows:
            scale.centre, scale.spread = scale.mean, scale.deviation


@entry
def standardise(
    scales: np.ndarray, numbers: np.ndarray, learn: bool, follows: bool, out: np.ndarray
) -> tuple[int, int]:
    """Write each row's standardised values to ``out``, and then count it if ``learn``.

    Unless the scales ``follows`` their statistics, they stay as they are once a column is grown.
    Returns the rows done, which end at one that wants `with_added`, and what became of ``out``.
    """
    outcome = UNCHANGED
    for row in range(len(numbers)):
        for column in range(len(scales)):
            scale = scales[column]
            value = numbers[row, int(scale.source)]
            found = np.float32(_standardised(scale, value))
            if found != out[row, column]:
                outcome = max(outcome, CHANGED)
            out[row, column] = found
            if learn and scale.kind == OWN and value == value and not _is_sentinel(scale, value):
                _observe(scale, value, follows)
                if scale.wanted or (scale.recurred >= _RECURS and not scale.sentinels[-1]):
                    outcome = WANTS_MORE
        if outcome == WANTS_MORE:
            return row + 1, outcome
    return len(numbers), outcome


def extended(scales: np.ndarray, given: list[bool]) -> np.ndarray:
    """With a fresh scale for each further number. ``given`` covers the old numbers too."""
    old = np.count_nonzero(~np.isin(scales["kind"], (RANGE, SENTINEL)))
    if old == len(given):
        return scales
    new = np.zeros(len(given) - old, SCALE)
    new["kind"], new["source"] = np.where(given[old:], GIVEN, OWN), range(old, len(given))
    new["emphasis"] = 1
    return np.concatenate([scales, new])


def with_added(scales: np.ndarray, room: bool) -> np.ndarray:
    """With the ranges and the sentinels' flags that are due. Without ``room``, they are dropped."""
    new = []
    for at in scales["wanted"].nonzero()[0]:
        own = scales[at]
        own["wanted"] = own["stay"] = 0
        if room and (scale := _range(own, scales)) is not None:
            own["ranges"] += 1
            new.append(scale)
    for at in (scales["recurred"] >= _RECURS).nonzero()[0]:
        own = scales[at]
        own["recurred"] = 0
        if room and not own["sentinels"][-1]:
            own["sentinels"][np.count_nonzero(own["sentinels"])] = own["suspect"]
            new.append(_beside(own, SENTINEL))
            new[-1]["sentinels"][0, 0] = own["suspect"]
    return np.concatenate([scales, *new]) if new else scales


def _beside(own: Any, kind: int) -> np.ndarray:
    scale = np.zeros(1, SCALE)
    scale[["kind", "source", "knee", "rows", "emphasis"]] = kind, own["source"], own["knee"], 1, 1
    return scale


def _range(own: Any, scales: np.ndarray) -> np.ndarray | None:
    """A scale for the range in which a column has stayed, unless an earlier one resolves it."""
    middle, width = (own["low"] + own["high"]) / 2, own["high"] - own["low"]
    earlier = scales[(scales["kind"] == RANGE) & (scales["source"] == own["source"])]
    near = np.abs(middle - earlier["centre"]) < 4 * earlier["spread"]
    fitting = (width > _UNRESOLVED * earlier["spread"]) & (width < _COARSE * earlier["spread"])
    if width <= 0 or (near & fitting).any():
        return None
    scale, old = _beside(own, RANGE), 4 * own["spread"]
    scale[["centre", "spread", "reach"]] = middle, width / 3, 2 * width
    if abs(middle - own["centre"]) > old or width > 2 * old:  # the old values lie elsewhere
        scale[["mean", "deviation", "emphasis"]], own["muted"] = (own["centre"], old, 2), 1
        scale["reach"] = max(2 * width, abs(middle - own["centre"]) / 2)
    return scale


def refix(scales: np.ndarray) -> None:
    """Apply the statistics as they now stand."""
    own = scales["kind"] == OWN
    scales["centre"][own], scales["spread"][own] = scales["mean"][own], scales["deviation"][own]
    # Should a constant column start to move, that is news, which many others must not drown.
    constant = own & (scales["rows"] > 0) & (scales["spread"] == 0)
    gain = np.clip(np.sqrt(len(scales) / (32 * max(constant.sum(), 1))), 1, 8)
    scales["emphasis"][own] = np.where(constant, gain, 1)[own]

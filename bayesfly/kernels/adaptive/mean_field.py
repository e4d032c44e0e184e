"""Three mean-field readouts of the code, each with its own memory window.

A unit is brought up to date when it fires: with k = exp(-rows since / window), mu <- k mu and
var <- prior + (var - prior) k^2. With v = sum z^2 var, and the likelihood's gradient g and
curvature h, a step is

    mu += var z g / (1 + v h),    var -= (var z)^2 h / (1 + v h).

This is MESU's step with its expectations in closed form, normalised so that it needs no cap.

The settled means follow the first readout's with a lag of about a hundred rows. They are steadier,
and they stay wrong for a while after a change, which is what the drift alarm detects.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bayesfly.kernels.adaptive.state import (
    CURVATURES,
    GRADIENTS,
    MEANS,
    READOUTS,
    SETTLED,
    VARIANCES,
    WINDOWS,
    Rows,
    Work,
)
from bayesfly.kernels.compiler.jit import subroutine
from bayesfly.kernels.compiler.simd import I32, I64, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, inner

# Beside a code of length 1: the bias, the length of the inputs together, and a category.
_BIAS, _INPUTS, _CATEGORY = 0.3, 0.5, 0.4
_DECAYS = np.exp(-np.arange(512)[:, None] / WINDOWS).astype(np.float32)
_TINY = 1e-15  # added and taken away, it rounds off what would become subnormal


@subroutine
def gather(
    fired: np.ndarray,
    categories: int,
    now: int,
    forgetting: float,
    rows: Rows,
    row: int,
    work: Work,
) -> int:
    """List the row's active units, with their values and decays. Returns their number."""
    units, activity, inputs = work.units, work.activity, rows.inputs.shape[1]
    first_category = len(fired) - categories
    units[0], activity[0, 0], count = 0, _BIAS, 1
    for i in range(rows.cells.shape[1]):
        units[count], activity[0, count] = 1 + rows.cells[row, i], rows.values[row, i]
        count += 1
    gain = _INPUTS / math.sqrt(inputs)
    for i in range(inputs):
        units[count], activity[0, count] = first_category - inputs + i, gain * rows.inputs[row, i]
        count += 1
    for i in range(rows.categories.shape[1]):
        if rows.amounts[row, i] != 0:
            units[count] = first_category + rows.categories[row, i]
            activity[0, count] = _CATEGORY * rows.amounts[row, i]
            count += 1
    for i in range(count):
        elapsed = now - fired[units[i]]
        for readout in range(READOUTS):
            if elapsed < len(_DECAYS):
                activity[1 + readout, i] = _DECAYS[elapsed, readout]
            else:
                activity[1 + readout, i] = math.exp(-min(elapsed / WINDOWS[readout], 20.0))
        if forgetting:  # no window is longer than N
            most = np.float32(math.exp(-min(elapsed * forgetting, 20.0)))
            for readout in range(READOUTS):
                activity[1 + readout, i] = min(activity[1 + readout, i], most)
    return count


class _Group(NamedTuple):
    """Emits the loops over some of a row's active units.

    A unit's readouts lie one after another, and are taken as one vector. So two classes fill six
    lanes, and not two. Outputs that are not yet in use have no gradient, and rest at the prior.
    """

    code: Emitter
    arrays: tuple[Pointer, Pointer]
    work: Any
    room: Value  # for outputs
    stride: Value  # of `Work.activity`
    first: Value
    stop: Value

    def moments(self, kind: int, readout: int = 0) -> Pointer:
        return self.work.moments + (kind * (READOUTS + 1) + readout) * self.room

    def readouts(self, span: Span) -> Value:
        """The readout that each lane belongs to."""
        lanes, found = self.code.iota() + span.start, self.code.zeros(I32)
        for readout in range(1, READOUTS):
            found = (lanes >= readout * self.room).select(readout, found)
        return found

    def units(self) -> Iterator[tuple[Pointer, Pointer, Value, list[Value]]]:
        """Each unit's means and variances, its value, and its readouts' decays."""
        (means, variances), activity = self.arrays, self.work.activity
        for i in self.code.range(self.first, self.stop):
            at = self.work.units[i].to(I64) * self.room
            value, *decays = (activity[row * self.stride + i] for row in range(1 + READOUTS))
            yield means + at * (READOUTS + 1), variances + at * READOUTS, value, decays

    def settled(self, means: Pointer, span: Span, lag: Value) -> Value:
        slow = means[span]
        return slow + lag * ((means + SETTLED * self.room)[span] - slow)


def _groups(
    code: Emitter, arrays: tuple[Array, Array], work: Any, count: Value
) -> Iterator[_Group]:
    """All units at once if they are small. Long ones are read faster one after another."""
    room, stride = arrays[0].shape[2], work.activity.shape[1]
    size = (room > 48).select(1, count)
    for group in code.range(0, (count + size - 1) // size):
        first = group * size
        yield _Group(code, arrays, work, room, stride, first, (first + size).min(count))


def _of_readout(readouts: Value, decays: list[Value]) -> Value:
    found = decays[0].splat()
    for readout in range(1, READOUTS):
        found = (readouts == readout).select(decays[readout].splat(), found)
    return found


@inner
def read(code: Emitter, arrays: tuple[Array, Array], work: Any, count: Value) -> None:
    """Each readout's mean, and its variance as a share of the prior's, from ``arrays`` of both."""
    room = arrays[0].shape[2]
    for group in _groups(code, arrays, work, count):
        totals, begun = (group.moments(MEANS), group.moments(VARIANCES)), group.first > 0
        for span in code.spans(READOUTS * room):
            readouts = group.readouts(span)
            mean, variance = (code.variable(begun.select(total[span], 0)) for total in totals)
            for means, variances, value, decays in group.units():
                decay = _of_readout(readouts, decays)
                mean.value += value * decay * means[span]
                variance.value += value * value * (1 + (variances[span] - 1) * (decay * decay))
            totals[0][span], totals[1][span] = mean.value, variance.value
        for span in code.spans(room):
            mean = code.variable(begun.select(group.moments(MEANS, SETTLED)[span], 0))
            for means, _, value, decays in group.units():
                mean.value += value * group.settled(means, span, decays[-1])
            group.moments(MEANS, SETTLED)[span] = mean.value


@inner
def _step(code: Emitter, arrays: tuple[Array, Array], work: Any, count: Value) -> None:
    room = arrays[0].shape[2]
    for group in _groups(code, arrays, work, count):
        for span in code.spans(room):
            for means, _, _, decays in group.units():
                settled = group.settled(means, span, decays[-1])
                (means + SETTLED * room)[span] = (settled + _TINY) - _TINY
        for span in code.spans(READOUTS * room):
            readouts = group.readouts(span)
            gradient, curvature = group.moments(GRADIENTS)[span], group.moments(CURVATURES)[span]
            for means, variances, value, decays in group.units():
                decay = _of_readout(readouts, decays)
                share = 1 + (variances[span] - 1) * (decay * decay)
                gain = share * value
                means[span] = (decay * means[span] + gain * gradient + _TINY) - _TINY
                variances[span] = (share - gain * gain * curvature).max(0)


@subroutine
def step(means: np.ndarray, variances: np.ndarray, count: int, work: Work) -> None:
    """Learn from gradients and curvatures that have been multiplied by the prior's variance."""
    moments = work.moments
    for readout in range(READOUTS):
        for c in range(means.shape[2]):
            v, h = moments[VARIANCES, readout, c], moments[CURVATURES, readout, c]
            moments[GRADIENTS, readout, c] /= np.float32(1) + v * h
            moments[CURVATURES, readout, c] /= np.float32(1) + v * h
    _step((means, variances), work, count)

"""Three mean-field readouts of the code, each with its own memory window.

A unit is brought up to date when it fires: with k = exp(-rows since / window), mu <- k mu and
var <- prior + (var - prior) k^2. With v = sum z^2 var, and the likelihood's gradient g and
curvature h, a step is

    mu += var z g / (1 + v h),    var -= (var z)^2 h / (1 + v h).

This is MESU's step with its expectations in closed form, normalised so that it needs no cap.

The settled means follow the first readout's with a lag of about a hundred rows. They are steadier,
and they stay wrong for a while after a change, which is what the drift alarm listens for.
"""

import math

import numpy as np

from bayesfly.common.lean import part
from bayesfly.models.heads.adaptive.state import (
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

# Beside a code of length 1: the bias, the length of the inputs together, and a category.
_BIAS, _INPUTS, _CATEGORY = 0.3, 0.5, 0.4
_DECAYS = np.exp(-np.arange(512)[:, None] / WINDOWS).astype(np.float32)
_ZERO, _ONE = np.float32(0), np.float32(1)
_TINY = np.float32(1e-15)  # added and taken away, it rounds off what would become subnormal


@part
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


@part
def read(means: np.ndarray, variances: np.ndarray, count: int, outputs: int, work: Work) -> None:
    """Each readout's mean, and its variance as a share of the prior's."""
    moments = work.moments
    for readout in range(READOUTS + 1):
        for c in range(outputs):
            moments[MEANS, readout, c] = moments[VARIANCES, readout, c] = 0
    for i in range(count):
        unit, value, lag = work.units[i], work.activity[0, i], work.activity[READOUTS, i]
        for readout in range(READOUTS):
            decay = work.activity[1 + readout, i]
            for c in range(outputs):
                share = _ONE + (variances[unit, readout, c] - _ONE) * (decay * decay)
                moments[MEANS, readout, c] += value * decay * means[unit, readout, c]
                moments[VARIANCES, readout, c] += value * value * share
        for c in range(outputs):
            slow = means[unit, 0, c]
            moments[MEANS, SETTLED, c] += value * (slow + lag * (means[unit, SETTLED, c] - slow))


@part
def step(means: np.ndarray, variances: np.ndarray, count: int, outputs: int, work: Work) -> None:
    """Learn from gradients and curvatures that have been multiplied by the prior's variance."""
    moments = work.moments
    for readout in range(READOUTS):
        for c in range(outputs):
            v, h = moments[VARIANCES, readout, c], moments[CURVATURES, readout, c]
            moments[GRADIENTS, readout, c] /= _ONE + v * h
            moments[CURVATURES, readout, c] /= _ONE + v * h
    for i in range(count):
        unit, value, lag = work.units[i], work.activity[0, i], work.activity[READOUTS, i]
        for c in range(outputs):
            slow = means[unit, 0, c]
            settled = slow + lag * (means[unit, SETTLED, c] - slow)
            means[unit, SETTLED, c] = (settled + _TINY) - _TINY
        for readout in range(READOUTS):
            decay = work.activity[1 + readout, i]
            for c in range(outputs):
                share = _ONE + (variances[unit, readout, c] - _ONE) * (decay * decay)
                gain = share * value
                mean = decay * means[unit, readout, c] + gain * moments[GRADIENTS, readout, c]
                means[unit, readout, c] = (mean + _TINY) - _TINY
                share -= gain * gain * moments[CURVATURES, readout, c]
                variances[unit, readout, c] = share if share > _ZERO else _ZERO

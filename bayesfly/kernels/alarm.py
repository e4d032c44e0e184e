"""A drift alarm: Page's cumulative sum over a stream of losses."""

import math
from typing import Any

from bayesfly.kernels.compiler.jit import subroutine

_SPAN = 1000  # rows over which the usual loss is averaged
_QUIET = 50  # rows without an alarm, at the start and after each one
_SLACK, _LARGEST, _THRESHOLD = 0.3, 3.0, 26.0  # in deviations of the loss
_LEAST_DEVIATION = 0.05


@subroutine
def update_alarm(alarm: Any, loss: float) -> None:
    """Take one more loss, of order 1, and count an alarm if losses have risen beyond chance.

        evidence <- max(0, evidence + min((loss - mean) / deviation, 3) - 0.3)

    One wild row adds little, so an alarm takes at least ten. ``alarm`` is a `records.ALARM`.
    """
    excess = loss - alarm.mean
    if alarm.rows >= alarm.latest + _QUIET:
        surprise = excess / max(math.sqrt(alarm.variance), _LEAST_DEVIATION)
        alarm.evidence = max(0.0, alarm.evidence + min(surprise, _LARGEST) - _SLACK)
    alarm.rows += 1
    if alarm.evidence > _THRESHOLD:
        alarm.latest, alarm.evidence = alarm.rows, 0.0
        alarm.count += 1
    rate = max(2 / (alarm.rows + 1), 1 / _SPAN)
    alarm.mean += rate * excess
    alarm.variance = (1 - rate) * (alarm.variance + rate * excess**2)

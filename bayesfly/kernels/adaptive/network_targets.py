"""How the network predicts real targets, and learns from them.

While no target has been negative it predicts centre * exp(r output), with r the targets' spread
over their centre and at most 1, and takes the noise's variance to grow with that prediction. So
effects multiply, as they do in prices and counts. For a small r that is the same as adding them.
"""

import math
from typing import Any

import numpy as np

from bayesfly.kernels.adaptive import network, targets
from bayesfly.kernels.adaptive.state import NETWORK_GRADIENTS, NETWORK_OUTPUTS, Network, NetworkWork
from bayesfly.kernels.compiler.jit import subroutine

# In `Network.residuals`: their number and mean square, whether any target was negative, and the
# mean of what clipping takes off them. That is put back, so that skewed targets keep their mean.
_COUNT, _SQUARE, _SIGNED, _SKEW = range(4)
_CLIP = 3.0  # deviations, beyond which an error's pull grows no further
_FIRST = 10  # targets, before which their scale is too unsure to learn in
_MEMORY, _SKEW_MEMORY = 1000, 3000  # rows


@subroutine
def _predicted(past: Any, residuals: np.ndarray, output: float) -> tuple[float, float, float]:
    """The prediction in standard units, its slope, and its noise's variance over the usual one."""
    if residuals[_SIGNED] or past.centre <= 0:
        return output, 1.0, 1.0
    relative = targets.spread_of(past) / past.centre
    rate = min(relative, 1.0)
    growth = math.expm1(min(max(rate * output, -8.0), 8.0))
    return growth / relative, (1 + growth) * rate / relative, 1 + growth


@subroutine
def score(past: Any, residuals: np.ndarray, output: float) -> float:
    """The prediction in standard units. It is the centre until the network has had a target."""
    return _predicted(past, residuals, output)[0] if residuals[_COUNT] else 0.0


@subroutine
def teach(
    net: Network,
    copy: int,
    pasts: np.ndarray,
    given: np.ndarray,
    weight: float,
    forgetting: float,
    is_new: bool,
    work: NetworkWork,
) -> None:
    """Learn the row that was read last. Its outliers are left out."""
    along = length = mean = 0.0
    for c in range(len(given)):
        past, residuals = pasts[c], net.residuals[copy, c]
        work.outputs[NETWORK_GRADIENTS, c] = 0
        if past.weight >= _FIRST and past.variance and not targets.is_outlier(past, given[c]):
            value, slope, size = _predicted(past, residuals, work.outputs[NETWORK_OUTPUTS, c])
            error = (given[c] - past.centre) / targets.spread_of(past) - value
            if is_new or not residuals[_COUNT]:  # a row that comes again would understate the noise
                usual = residuals[_SQUARE] if residuals[_COUNT] else 1.0
                residuals[_COUNT] += 1
                change = min(error * error / size + 1e-6, 25 * usual) - usual
                residuals[_SQUARE] = usual + change / min(2.5 + residuals[_COUNT] / 4, _MEMORY)
            deviation = math.sqrt(residuals[_SQUARE] * size)
            error, slope = error / deviation, slope / deviation
            share = 1 / max(1.0, abs(error) / _CLIP)
            change = min(max(error * (1 - share), -30.0), 30.0) - residuals[_SKEW]
            residuals[_SKEW] += is_new * change / min(residuals[_COUNT] + 30, _SKEW_MEMORY)
            gradient = weight * slope * (error * share + residuals[_SKEW])
            curvature = weight * slope * slope * share
            work.outputs[NETWORK_GRADIENTS, c] = gradient
            along, length = along + curvature * gradient**2, length + gradient**2
            mean += curvature / len(given)
        if given[c] < 0 and not targets.is_outlier(past, given[c]):
            residuals[_SIGNED] = 1
    if length:
        network.step(net, copy, len(given), along / length, mean, 1.0, forgetting, is_new, work)

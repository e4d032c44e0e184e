"""Three Kalman filters onto the one-hot label or the target, with one covariance for all outputs.

The first reads rectified random features, the bias and the inputs; the others only the last two.
With features f, unit noise and the gain k = C f, a step is

    w += k (y - w f) / (1 + f k),    C -= k k^T / (1 + f k),    C_ii += q (1 - C_ii / prior).
"""

import math

import numpy as np

from bayesfly.kernels.adaptive.state import FILTERED, FILTERS, HIDDEN, Rows, Work
from bayesfly.kernels.adaptive.vectors import add_multiple, combine, dot, shrink
from bayesfly.kernels.compiler.jit import subroutine

_FIRST_FEATURES = (0, HIDDEN, HIDDEN)
_PRIORS = (10.0, 1.0, 10.0)
_DRIFTS = (3e-5, 1e-4, 0.03)  # q
_LINEAR, _RECTIFIED = 0.3, np.float32(0.8)  # the sizes of the two kinds of feature
_MIXING = 48  # rectified features that also read two categories, so that columns can interact
_MARKS = _LINEAR * np.random.RandomState(0).standard_normal(4099).astype(np.float32)
_WILD = 3.5
_ZERO = np.float32(0)


@subroutine
def featurise(
    projection: np.ndarray, groups: int, rows: Rows, row: int, features: np.ndarray
) -> None:
    hidden, linear, inputs = features[:HIDDEN], features[HIDDEN:], rows.inputs[row]
    for i in range(len(features)):
        features[i] = 0
    width = len(projection) - 1
    gain = _LINEAR / math.sqrt(math.ceil(len(inputs) / width))
    linear[0] = _LINEAR
    for i in range(len(inputs)):
        linear[1 + (i if i < width else i % width)] += gain * inputs[i]
    for i in range(len(projection)):
        add_multiple(hidden, linear[i], projection[i])
    for i in range(_MIXING if groups else 0):
        for slot in (i % groups, (i + 1 + i // groups) % groups):
            category = rows.categories[row, slot]
            hidden[i] += _MARKS[(category * _MIXING + i) % len(_MARKS)] if category else _ZERO
    for i in range(HIDDEN):
        hidden[i] = hidden[i] * _RECTIFIED if hidden[i] > _ZERO else _ZERO


@subroutine
def read(coefficients: np.ndarray, features: np.ndarray, outputs: int, scores: np.ndarray) -> None:
    for which in range(FILTERS):
        first = _FIRST_FEATURES[which]
        for c in range(outputs):
            scores[c, FILTERED + which] = dot(coefficients[which, c, first:], features[first:])


@subroutine
def rescale(coefficients: np.ndarray, c: int, factor: float, shift: float) -> None:
    """Keep what the quickest filter says of output ``c`` while the targets' scale moves.

    It would otherwise lag behind a centre that is still on its way to where the targets now lie.
    """
    linear = coefficients[FILTERS - 1, c, HIDDEN:]
    for i in range(len(linear)):
        linear[i] *= factor
    linear[0] -= shift / _LINEAR


@subroutine
def step(
    coefficients: np.ndarray,
    covariances: np.ndarray,
    weight: float,
    forgetting: float,
    outputs: int,
    work: Work,
) -> None:
    largest = _ZERO
    for value in work.features[0, HIDDEN:]:
        largest = max(largest, abs(value))
    # A few rows with a wild input would decide its slope, so they count less.
    weight *= max(min(float(_WILD * _LINEAR / largest), 1.0) ** 4, 0.1)
    for which in range(FILTERS):
        first, prior = _FIRST_FEATURES[which], _PRIORS[which]
        covariance = covariances[which]
        features, gain = work.features[0, first:], work.features[1, first:]
        combine(covariance[first, first:], len(covariance), features, work.nonzero, gain)
        # The margin keeps the covariance positive in float32, however heavy the row.
        total = 1 / (weight * prior) + dot(features, gain) * 1.001
        for c in range(outputs):
            error = work.target[c] - work.scores[c, FILTERED + which]
            add_multiple(coefficients[which, c, first:], error / total, gain)
        drift = max(_DRIFTS[which] / prior, min(forgetting / 10, 0.1))
        shrink(covariance, first, gain, 1 / math.sqrt(total), drift)

"""Three Kalman filters onto the one-hot label or the target, with one covariance for all outputs.

The first reads rectified random features, the bias and the inputs; the others only the last two.
With features f, unit noise and the gain k = C f, a step is

    w += k (y - w f) / (1 + f k),    C -= k k^T / (1 + f k),    C_ii += q (1 - C_ii / prior).

C then moves a millionth of the way to the prior. That adds more to its least eigenvalue than
float32's rounding can have taken, so it stays positive definite under any rows.
"""

import math
from collections.abc import Iterator

import numpy as np

from bayesfly.kernels.adaptive.state import FILTERED, FILTERS, HIDDEN, Rows, Work
from bayesfly.kernels.compiler.jit import subroutine
from bayesfly.kernels.compiler.simd import F32, I64, LANES, Emitter, Pointer, Span, Value
from bayesfly.kernels.compiler.tracing import Array, inner

_FIRST_FEATURES = (0, HIDDEN, HIDDEN)
_PRIORS = (10.0, 1.0, 10.0)
_DRIFTS = (3e-5, 1e-4, 0.03)  # q
_LINEAR, _RECTIFIED = 0.3, np.float32(0.8)  # the sizes of the two kinds of feature
_MIXING = 48  # rectified features that also read two categories, so that columns can interact
_MARKS = _LINEAR * np.random.RandomState(0).standard_normal(4099).astype(np.float32)
_WILD = 3.5
_RETURN = 2.0**-20
_ZERO, _TINY = np.float32(0), np.float32(1e-12)


@subroutine
def _add_multiple(total: np.ndarray, factor: np.float32, vector: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += factor * vector[i]


@subroutine
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    """In four running sums, which do not wait for each other."""
    a = b = c = d = _ZERO
    whole = len(left) // 4 * 4
    for i in range(0, whole, 4):
        a += left[i] * right[i]
        b += left[i + 1] * right[i + 1]
        c += left[i + 2] * right[i + 2]
        d += left[i + 3] * right[i + 3]
    for i in range(whole, len(left)):
        a += left[i] * right[i]
    return float((a + b) + (c + d))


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
        _add_multiple(hidden, linear[i], projection[i])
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
            scores[c, FILTERED + which] = _dot(coefficients[which, c, first:], features[first:])


@subroutine
def rescale(coefficients: np.ndarray, c: int, factor: float, shift: float) -> None:
    """Keep what the quickest filter says of output ``c`` while the targets' scale moves.

    It would otherwise lag behind a centre that is still on its way to where the targets now lie.
    """
    linear = coefficients[FILTERS - 1, c, HIDDEN:]
    for i in range(len(linear)):
        linear[i] *= factor
    linear[0] -= shift / _LINEAR


def _tiles(code: Emitter, size: Value) -> Iterator[list[Span]]:
    """Loop over a row of whole vectors, by as many as stay in registers."""
    for tile in code.tiles(0, size // LANES, 8):
        yield [Span(vector * LANES) for vector in tile]


@inner
def _multiply(
    code: Emitter,
    covariance: Pointer,
    stride: Value,
    features: Array,
    listed: Pointer,
    gain: Pointer,
) -> None:
    """gain = C f. Half the features are 0, at random, so the others are listed without a branch."""
    size, count = features.shape[0], code.number(0, I64)
    for i in code.range(0, size):
        listed[count.value] = i
        count.value += (features[i] != 0).select(1, 0)
    for spans in _tiles(code, size):
        totals = [code.variable() for _ in spans]
        for place in code.range(0, count.value):
            i = listed[place].to(I64)
            for total, span in zip(totals, spans, strict=True):
                total.value += features[i] * (covariance + i * stride)[span]
        for total, span in zip(totals, spans, strict=True):
            gain[span] = total.value


@inner
def _subtract_square(code: Emitter, covariance: Pointer, stride: Value, gain: Array) -> None:
    """C = (C - gain gain^T) (1 - _RETURN)."""
    size, keep = gain.shape[0], code.constant(1 - _RETURN, F32)
    for spans in _tiles(code, size):
        parts = [gain[span] for span in spans]
        for i in code.range(0, size):
            row, factor = covariance + i * stride, gain[i]
            for vector, span in zip(parts, spans, strict=True):
                row[span] = (row[span] - factor * vector) * keep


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
        covariance, stride = covariances[which, first:], covariances.shape[2]
        features, gain = work.features[0, first:], work.features[1, first:]
        _multiply(covariance[0, first:], stride, features, work.nonzero, gain)
        # The margin keeps the covariance positive in float32, however heavy the row.
        total = 1 / (weight * prior) + _dot(features, gain) * 1.001
        root = np.float32(1 / math.sqrt(total))
        for i in range(len(gain)):
            gain[i] = gain[i] * root if abs(gain[i]) > _TINY else _ZERO
        for c in range(outputs):
            error = np.float32(work.target[c] - work.scores[c, FILTERED + which])
            _add_multiple(coefficients[which, c, first:], error * root, gain)
        drift = max(_DRIFTS[which] / prior, min(forgetting / 10, 0.1))
        _subtract_square(covariance[0, first:], stride, gain)
        for i in range(len(gain)):
            covariance[i, first + i] += _RETURN + drift * max(1 - covariance[i, first + i], 0.0)

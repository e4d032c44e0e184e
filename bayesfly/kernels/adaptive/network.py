"""The readout that learns its own features: two hidden layers under a matrix posterior.

Each column adds a vector to the first layer: a category its embedding, and a number a linear term
and the embeddings of the two knots around it. That vector is multiplied by the column's relevance.

A row is one step of an extended Kalman filter. A layer with the input a and the Jacobian j has the
covariances C over its inputs and U over its outputs. With the likelihood's gradient g and
curvature h along that Jacobian, and v the sum over all parts of (a C a)(j U j),

    W += (C a)(U j)^T g / (1 + h v),    C^-1 += a a^T h (j U j) / width.

U loses a fixed share of its variance along j, and drifts back. An embedding has one variance in
place of C, and so has a relevance. The gradient of a relevance comes from rows that were not yet
learned, so it falls to zero for a column that only helps to memorise: noise, or ids.
"""

import math

import numpy as np

from bayesfly.kernels.adaptive.state import (
    GROUPS,
    KNOTS,
    NETWORK_GRADIENTS,
    NETWORK_OUTPUTS,
    WIDTH,
    Network,
    NetworkWork,
    Rows,
)
from bayesfly.kernels.adaptive.vectors import add_multiple, add_outer, combine, dot, shrink, times
from bayesfly.kernels.compiler.jit import subroutine
from bayesfly.kernels.compiler.simd import I64, WIDE, Emitter, Pointer
from bayesfly.kernels.compiler.tracing import inner

# The priors' variances: of a weight in each layer, and in an embedding.
_FIRST, _SECOND, _LAST, _EMBEDDING = 0.44, 2.5 / WIDTH, 1.6 / WIDTH, 0.2
_EVIDENCE = 3.0 / WIDTH  # of a row, for a hidden layer's C
_OUTPUT_SHARE = 0.016  # that U loses along a row's Jacobian
_OUTPUT_DRIFT = 0.4 * _OUTPUT_SHARE / WIDTH
_DRIFT, _RELEVANCE_DRIFT = 5e-6, 1e-6
_LEAST_RELEVANCE, _MOST_RELEVANCE = 1e-3, 2.0
_LARGEST, _KNOTTED = 8.0, 3.0  # the inputs' bound, and that of the range that the knots cover
_SOFTNESS = 0.09
_SLOTS = 1 + GROUPS  # relevances: one for each column of categories, after one for all other slots
# The rows of `NetworkWork.layers`, in pairs for the two hidden layers; and those of `covariances`.
_ACTIVITIES, _SLOPES, _JACOBIANS, _OUTPUT_GAINS, _INPUT_GAINS = range(0, 10, 2)
_U, _C = 0, 2


@inner
def _activate(code: Emitter, activities: Pointer, slopes: Pointer) -> None:
    """A smooth rectifier through 0, in place. The last unit is the next layer's bias."""
    for span in code.spans(code.constant(WIDTH, I64), WIDE):
        z = activities[span]
        root = z.fma(z, _SOFTNESS).sqrt()
        activities[span], slopes[span] = (z + root - math.sqrt(_SOFTNESS)) / 2, (1 + z / root) / 2
    activities[WIDTH - 1], slopes[WIDTH - 1] = 1, 0


@subroutine
def _embed(
    embeddings: np.ndarray, unit: int, amount: float, column: int, work: NetworkWork
) -> None:
    """Add an embedding to its column's vector, and list it for `step`."""
    add_multiple(work.columns[column], amount, embeddings[unit])
    at = work.active[0]
    work.units[at], work.amounts[at] = unit, amount * work.relevance[0, column]
    work.active[0] = at + 1


@subroutine
def read(
    net: Network, copy: int, groups: int, rows: Rows, row: int, outputs: int, work: NetworkWork
) -> None:
    """The forward pass."""
    first, embeddings, relevance = net.first[copy], net.embeddings[copy], net.relevance[copy, 0]
    given, inputs, numbers = rows.inputs[row], work.inputs[0], len(relevance) - _SLOTS
    for i in range(numbers):
        inputs[1 + i] = 0
    gain = 1 / math.sqrt(math.ceil(len(given) / numbers))
    for i in range(len(given)):
        inputs[1 + (i if i < numbers else i % numbers)] += gain * given[i]
    inputs[0], work.active[0] = 1, 0
    for column in range(len(relevance)):
        is_used = column <= groups or column >= _SLOTS
        work.relevance[0, column] = relevance[column] if is_used else 0
        for unit in range(WIDTH if is_used else 0):
            work.columns[column, unit] = 0
    for i in range(numbers):
        x, column = min(max(inputs[1 + i], -_LARGEST), _LARGEST), _SLOTS + i
        add_multiple(work.columns[column], x, first[1 + i])
        place = (min(max(x / _KNOTTED, -1.0), 1.0) + 1) / 2 * (KNOTS - 1)
        knot = min(int(place), KNOTS - 2)
        _embed(embeddings, i * KNOTS + knot, knot + 1 - place, column, work)
        _embed(embeddings, i * KNOTS + knot + 1, place - knot, column, work)
        inputs[1 + i] = x * relevance[column]
    for slot in range(rows.categories.shape[1]):
        if rows.amounts[row, slot] != 0:
            unit, column = (
                numbers * KNOTS + rows.categories[row, slot],
                (1 + slot) * (slot < groups),
            )
            _embed(embeddings, unit, rows.amounts[row, slot], column, work)
    hidden, slopes = work.layers[_ACTIVITIES:], work.layers[_SLOPES:]
    combine(work.columns, WIDTH, work.relevance[0], work.listed, hidden[0])
    add_multiple(hidden[0], 1.0, first[0])
    _activate(hidden[0], slopes[0])
    times(hidden[0], net.second[copy], hidden[1])
    _activate(hidden[1], slopes[1])
    for c in range(outputs):
        work.outputs[NETWORK_OUTPUTS, c] = dot(hidden[1], net.last[copy, c])


@subroutine
def _backward(net: Network, copy: int, direction: np.ndarray, work: NetworkWork) -> None:
    """The Jacobians of the outputs' sum along ``direction``, at both hidden layers."""
    jacobians, slopes = work.layers[_JACOBIANS:], work.layers[_SLOPES:]
    combine(net.last[copy], WIDTH, direction, work.listed, jacobians[1])
    for unit in range(WIDTH):
        jacobians[1, unit] *= slopes[1, unit]
    for unit in range(WIDTH):
        jacobians[0, unit] = slopes[0, unit] * dot(jacobians[1], net.second[copy, unit])


@subroutine
def _variance(covariance: np.ndarray, of: np.ndarray, gain: np.ndarray) -> float:
    """x C x, with C x left in ``gain``."""
    times(of, covariance, gain)
    return max(dot(of, gain), 0.0)


@subroutine
def _observe(
    covariance: np.ndarray, gain: np.ndarray, variance: float, precision: float, drift: float
) -> None:
    shrink(covariance, 0, gain, math.sqrt(precision / (1 + precision * variance * 1.001)), drift)


@subroutine
def step(
    net: Network,
    copy: int,
    outputs: int,
    curvature: float,
    mean_curvature: float,
    spread: float,
    forgetting: float,
    is_new: bool,
    work: NetworkWork,
) -> None:
    """Learn the row that was read last, from the outputs' gradients.

    Args:
        curvature: Along those gradients.
        mean_curvature: Of one output.
        spread: A factor on the variance of the last layer's prior.
        is_new: Whether the network has not learned this row before.
    """
    direction, gradient = work.outputs[NETWORK_GRADIENTS, :outputs], 0.0
    for c in range(outputs):
        gradient += float(direction[c]) ** 2
    gradient = math.sqrt(gradient)
    if not gradient > 1e-15:
        return
    for c in range(outputs):
        share = direction[c] / gradient
        direction[c] = share if abs(share) > 1e-6 else 0
    _backward(net, copy, direction, work)

    layers, covariances = work.layers, net.covariances[copy]
    jacobians, outward, inward = layers[_JACOBIANS:], layers[_OUTPUT_GAINS:], layers[_INPUT_GAINS:]
    # U is held as a share of twice the identity.
    out_first = 2 * _variance(covariances[_U], jacobians[0], outward[0])
    out_second = 2 * _variance(covariances[_U + 1], jacobians[1], outward[1])
    in_first = _variance(net.input_covariance[copy], work.inputs[0], work.inputs[1])
    in_second = _variance(covariances[_C], layers[_ACTIVITIES], inward[0])
    in_last = _variance(covariances[_C + 1], layers[_ACTIVITIES + 1], inward[1])
    variances = net.embedding_variances[copy]
    relevance, uncertain = net.relevance[copy, 0], net.relevance[copy, 1]
    embedded, last = _FIRST * in_first, _LAST * spread
    for i in range(work.active[0]):
        embedded += _EMBEDDING * variances[work.units[i]] * work.amounts[i] ** 2
    variance, effects = embedded * out_first + _SECOND * in_second * out_second, work.relevance[1]
    for column in range(len(effects) if is_new else 0):
        effects[column] = (
            dot(jacobians[0], work.columns[column]) if work.relevance[0, column] else 0
        )
        variance += uncertain[column] * effects[column] ** 2
    damping = 1 / (1 + curvature * (variance + last * in_last))
    size, drift = gradient * damping, max(_DRIFT, min(forgetting / 10, 0.1))

    add_outer(net.first[copy], WIDTH, work.inputs[1], outward[0], 2 * _FIRST * size, 1.0)
    add_outer(net.second[copy], WIDTH, inward[0], outward[1], 2 * _SECOND * size, 1.0)
    add_outer(net.last[copy], WIDTH, direction, inward[1], last * size, 1.0)
    evidence = _EVIDENCE * curvature * out_first
    for i in range(work.active[0]):
        unit, amount = work.units[i], work.amounts[i]
        gain = _EMBEDDING * variances[unit] * amount
        add_multiple(net.embeddings[copy, unit], 2 * gain * size, outward[0])
        variances[unit] *= 1 - gain * amount * evidence / (1 + evidence * embedded * 1.001)
        variances[unit] += drift * (1 - variances[unit])
    _observe(net.input_covariance[copy], work.inputs[1], in_first, _FIRST * evidence, drift)
    evidence = _EVIDENCE * curvature * out_second
    _observe(covariances[_C], inward[0], in_second, _SECOND * evidence, drift)
    _observe(covariances[_C + 1], inward[1], in_last, last * mean_curvature, drift)
    if not is_new:
        return
    for layer, along in enumerate((out_first, out_second)):
        root = math.sqrt(2 * _OUTPUT_SHARE / (along + 1e-20))
        shrink(covariances[_U + layer], 0, outward[layer], root, _OUTPUT_DRIFT)
    for column in range(len(effects)):
        if work.relevance[0, column]:
            gain = uncertain[column] * effects[column]
            moved = relevance[column] + gain * size
            relevance[column] = min(max(moved, _LEAST_RELEVANCE), _MOST_RELEVANCE)
            uncertain[column] += (
                _RELEVANCE_DRIFT * (1 - uncertain[column]) - gain**2 * curvature * damping
            )

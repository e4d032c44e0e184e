"""The adaptive head's kernels for classes.

Each class has the same scores S: the log probabilities of the mean-field readouts and the network,
the Kalman filters' outputs, what the latest labels were, and its log frequency. The prediction is
softmax(S w), with weights that all classes share, and that a small extended Kalman filter learns.
While the classes' plain frequencies do better, as they may when labels come very late, they take
its place.
"""

import math
from typing import Any

import numpy as np

from bayesfly.kernels.adaptive import arguments, network, readouts, stacking
from bayesfly.kernels.adaptive.convex import LONG
from bayesfly.kernels.adaptive.state import (
    CURVATURES,
    EPISTEMIC,
    FURTHER,
    GRADIENTS,
    LAST,
    MEAN,
    MEANS,
    NETWORK,
    NETWORK_GRADIENTS,
    NETWORK_OUTPUTS,
    OWN_LAST,
    OWN_SECOND,
    PREDICT,
    READOUTS,
    REVISIT,
    SETTLED,
    SMOOTH,
    VARIANCES,
    Network,
    NetworkWork,
    Work,
)
from bayesfly.kernels.alarm import update_alarm
from bayesfly.kernels.compiler.jit import entry, subroutine

_PRIORS = (6.0, 30.0, 300.0)  # the variances of the mean-field readouts' weights
_FLOOR = 1e-4  # under a readout's probabilities, so that it cannot veto a class
_OF_NETWORK = READOUTS + 1  # its row of `Work.probs`
_FREQUENCY, _USED = FURTHER, FURTHER + 1  # the last score, and the number of scores


@subroutine
def _softmax(values: np.ndarray, classes: int) -> None:
    largest, total = values[stacking.position_of_largest(values, classes)], 0.0
    for c in range(classes):
        values[c] = math.exp(max(values[c] - largest, -30.0)) if values[c] != largest else 1.0
        total += values[c]
    for c in range(classes):
        values[c] /= total


@subroutine
def _frequency(past: np.ndarray, c: int, classes: int) -> float:
    """With half a row of each class imagined."""
    return float((past[c].centre * past[0].weight + 0.5) / (past[0].weight + 0.5 * classes))


@subroutine
def _score(past: np.ndarray, own: np.ndarray, classes: int, work: Work) -> None:
    """Fill in the scores. ``own`` is the memory of the row's category in the best column."""
    scores, floor = work.scores, _FLOOR / max(1, classes / 50)
    for c in range(classes):
        for readout in range(READOUTS + 1):
            scores[c, readout] = math.log(work.probs[readout, c] + floor)
        scores[c, NETWORK] = math.log(work.probs[_OF_NETWORK, c] + floor)
        scores[c, LAST], scores[c, SMOOTH] = past[c].last, past[c].smooth
        scores[c, OWN_LAST], scores[c, OWN_SECOND] = own[c, 0], own[c, 1]
        scores[c, _FREQUENCY] = math.log(_frequency(past, c, classes))


@subroutine
def _stack(params: Any, scores: np.ndarray, classes: int, probs: np.ndarray) -> None:
    for c in range(classes):
        total = 0.0
        for i in range(_USED):
            total += params.weights[i] * scores[c, i]
        probs[c] = total
    _softmax(probs, classes)


@subroutine
def _answer(
    past: np.ndarray,
    own: np.ndarray,
    categories: np.ndarray,
    classes: int,
    work: Work,
    out: np.ndarray,
) -> None:
    params = work.stack_params[0]
    group = int(params.group)
    _score(past, own[categories[group] if group < len(categories) else 0], classes, work)
    _stack(params, work.scores, classes, work.stacked)
    for c in range(classes):
        plain = _frequency(past, c, classes) - work.stacked[c]
        out[MEAN, c] = work.stacked[c] + params.fallback * plain
        out[EPISTEMIC, c] = _PRIORS[0] * work.moments[VARIANCES, 0, c]


@subroutine
def _fit_stack(
    stack: Any,
    params: Any,
    label: int,
    weight: float,
    rest: float,
    horizon: int,
    classes: int,
    work: Work,
) -> None:
    """The stack learns from the scores that the row had when it was predicted.

    With the gradient g = S^T (y - p), its covariance takes a rank-one update along g / (1 - p_y),
    with the curvature (1 - p_y) max(p_y, 0.1). ``rest`` is the share of the rarer classes.
    """
    scores, probs, direction = work.scores, work.stacked, work.terms[0]
    advantage = scores[label, _FREQUENCY] - math.log(max(probs[label], _FLOOR))
    stacking.weigh_fallback(stack, params, min(weight, 1.0) * advantage, horizon)
    if horizon:  # the weights have moved on since
        _stack(params, scores, classes, probs)
    # Where nearly all rows have one class, the others' rates take many rows to measure.
    missed, drift = 1 - probs[label], stacking.drift(horizon) * min(rest / 0.1, 1.0) ** 2
    for i in range(_USED):
        gradient = 0.0
        for c in range(classes):
            gradient += probs[c] * (scores[label, i] - scores[c, i])
        direction[i] = gradient / max(missed, 1e-12)
        stacking.loosen(stack.covariance, i, drift)
    # Rows that were predicted before any of their labels came share their errors, and count less.
    weights, pull = params.weights[:_USED], weight * missed / (1 + horizon / 10)
    if horizon >= LONG:  # a spell in which all scores fail, as after a change, must not dominate
        pull *= 1 - 0.9 * params.fallback
    curvature = pull * max(probs[label], 0.1)
    stacking.kalman_step(weights, stack.covariance, direction, pull, curvature, work.terms[1])
    for readout in range(READOUTS):
        change = -scores[label, readout] - stack.readout_losses[readout]
        stack.readout_losses[readout] += stacking.READOUT_RATE * change


@subroutine
def _choose_group(
    stack: Any, params: Any, own: np.ndarray, categories: np.ndarray, label: int, frequency: float
) -> None:
    """Find the column whose categories repeat their own last labels most beyond chance."""
    for slot in range(len(categories)):
        if categories[slot]:
            gain = own[categories[slot], label, 0] - frequency
            stack.group_gains[slot] += stacking.GROUP_RATE * (gain - stack.group_gains[slot])
    params.group = stacking.position_of_largest(stack.group_gains, len(categories))


@subroutine
def _remember(
    past: np.ndarray,
    own: np.ndarray,
    categories: np.ndarray,
    label: int,
    weight: float,
    classes: int,
    work: Work,
) -> None:
    """Note the label, and work out the readouts' gradients and curvatures."""
    past[0].weight += weight
    for c in range(classes):
        target = work.target[c] = 1.0 if c == label else 0.0
        for readout in range(READOUTS):
            p, scale = work.probs[readout, c], weight * _PRIORS[readout]
            # Without the second term, a sure and wrong readout of few classes would overshoot.
            curvature = p * (1 - p) + 0.6 / classes * (target - p) ** 2
            work.moments[GRADIENTS, readout, c] = scale * (target - p)
            work.moments[CURVATURES, readout, c] = scale * curvature
        past[c].last = target
        past[c].smooth = _smoothed(past[c].smooth, target)
        past[c].centre += (target - past[c].centre) * weight / past[0].weight
        for category in categories:
            if category:
                own[category, c, 0] = target
                own[category, c, 1] = _smoothed(own[category, c, 1], target)


@subroutine
def _smoothed(mean: float, target: float) -> float:
    return 0.8 * mean + 0.2 * target if mean > 1e-9 else 0.2 * target


@subroutine
def _network_probs(classes: int, work: Work, net_work: NetworkWork) -> None:
    for c in range(classes):
        work.probs[_OF_NETWORK, c] = net_work.outputs[NETWORK_OUTPUTS, c]
    _softmax(work.probs[_OF_NETWORK], classes)


@subroutine
def _teach_network(
    net: Network,
    copy: int,
    label: int,
    weight: float,
    probs: np.ndarray,
    forgetting: float,
    is_new: bool,
    net_work: NetworkWork,
) -> None:
    """The curvature along the gradient is that of two classes: the label, and all others."""
    classes, missed, length = len(probs), max(1 - probs[label], 1e-12), 0.0
    for c in range(classes):
        error = (c == label) - probs[c]
        net_work.outputs[NETWORK_GRADIENTS, c], length = weight * error, length + error * error
    curvature = weight * max(probs[label], 0.14) * length / missed
    spread = 2 * (classes / 2) ** 0.7  # more rivals take larger logits to beat
    network.step(
        net, copy, classes, curvature, curvature / classes, spread, forgetting, is_new, net_work
    )


@entry
def run(packed: np.ndarray, classes: int, mode: int, again: bool) -> None:
    """Answer or learn the rows of the ``packed`` arguments, in a mode of `readouts`.

    ``again`` says that there is one row, which has not changed since the last call.
    """
    state, net, held, rows, work, net_work, out = arguments.fetch(packed)
    delay, stack = len(state.stack_params) - 1, state.stacks[0]
    probs, forgetting = work.probs[_OF_NETWORK, :classes], state.counters[0].forgetting
    if mode == REVISIT:
        groups = readouts.groups_of(state.counters, rows)
        for row in range(len(out)):
            weight, label = rows.targets[row, 0], int(rows.targets[row, 1])
            network.read(net, 0, groups, rows, row, classes, net_work)
            _network_probs(classes, work, net_work)
            _teach_network(net, 0, label, weight, probs, forgetting, False, net_work)
        return
    for number in range(len(out)):
        now, horizon = int(state.counters[0].rows), readouts.horizon(state, mode, len(out))
        params = state.stack_params[readouts.select_params(state, mode, number, 1, work), 0]
        for phase in range(3):
            copy, clock, answers, learns = readouts.plan(phase, mode, now, delay)
            if not answers and not learns:
                continue
            source, row = (held, clock % delay) if phase == 2 and clock < now else (rows, number)
            past, own = state.past[copy], state.own[copy]
            categories = source.categories[row, : readouts.groups_of(state.counters, source)]
            weight, label = source.targets[row, 0], int(source.targets[row, 1])
            if not (again and readouts.has_read(state, clock, work)):
                readouts.read(state, net, copy, clock, source, row, classes, work, net_work)
                _network_probs(classes, work, net_work)
                for readout in range(READOUTS + 1):
                    for c in range(classes):
                        work.probs[readout, c] = work.moments[MEANS, readout, c]
                    _softmax(work.probs[readout], classes)
                if answers:
                    _answer(past, own, categories, classes, work, out[row])
            if answers and mode != PREDICT:
                rest = 1.0
                for c in range(classes):
                    rest = min(rest, 1 - past[c].centre)
                _fit_stack(stack, params, label, weight, rest, horizon, classes, work)
                _choose_group(stack, params, own, categories, label, past[label].centre)
            if learns:
                if copy == 0:
                    update_alarm(state.alarm[0], 1.0 - work.probs[SETTLED, label])
                _remember(past, own, categories, label, weight, classes, work)
                readouts.step(state, copy, clock, weight, work.latest[1], classes, work)
                _teach_network(net, copy, label, weight, probs, forgetting, True, net_work)
        readouts.finish(state, mode, rows, number, held)

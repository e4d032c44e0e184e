"""The adaptive head's kernels for regression.

The readouts learn targets that are standardised by the earlier ones. Each output has its own stack:
a Kalman filter over the readouts' predictions, the latest targets, and what the readouts had
predicted for those, which lets it carry their errors forward. While repeating a last target does
better, that takes its place. When labels come late, `convex` gives the weights.
"""

import math
from typing import Any

import numpy as np

from bayesfly.kernels.adaptive import (
    arguments,
    convex,
    kalman,
    network,
    network_targets,
    noise,
    readouts,
    stacking,
    targets,
)
from bayesfly.kernels.adaptive.state import (
    CURVATURES,
    EPISTEMIC,
    FIRST_TARGETS,
    FIT_STACK,
    FURTHER,
    GRADIENTS,
    HIGH,
    LAST,
    LOW,
    MEAN,
    MEANS,
    NETWORK,
    NETWORK_OUTPUTS,
    NOISE,
    OWN_LAST,
    OWN_SECOND,
    PREDICT,
    READOUTS,
    REVISIT,
    SCORES,
    SETTLED,
    SMOOTH,
    VARIANCES,
    Work,
)
from bayesfly.kernels.alarm import update_alarm
from bayesfly.kernels.compiler.jit import entry, subroutine

_PRIOR = 0.5  # the variance of the mean-field readouts' weights
_CLIP = 0.5  # deviations, beyond which an error's pull on the stack grows no further
_BEFORE_LAST, _SAID = FURTHER, FURTHER + 1


@subroutine
def _score(past: Any, own: np.ndarray, known: bool, scores: np.ndarray) -> None:
    """Add the scores that come from the latest targets. ``own`` is a category's, if ``known``."""
    scores[LAST], scores[SMOOTH], scores[_BEFORE_LAST] = past.last, past.smooth, past.before_last
    scores[OWN_LAST] = own[0] if known else past.last
    scores[OWN_SECOND] = own[1] if known else past.said[0]
    for i in range(len(past.said)):
        scores[_SAID + i] = past.said[i]
    spread = targets.spread_of(past)
    for i in range(LAST, SCORES):
        scores[i] = (scores[i] - past.centre) / spread
        if past.weight <= FIRST_TARGETS:  # it may have been noted before it could be seen as wild
            scores[i] = min(max(scores[i], -targets.FAR), targets.FAR)


@subroutine
def _stacked(params: Any, scores: np.ndarray) -> float:
    total = 0.0
    for i in range(SCORES):
        total += params.weights[i] * scores[i]
    return total


@subroutine
def _answer(
    past: Any, params: Any, unit_noise: np.ndarray, count: int, c: int, work: Work, out: np.ndarray
) -> None:
    scores, spread = work.scores[c], targets.spread_of(past)
    stacked = work.stacked[c] = _stacked(params, scores)
    guess = scores[OWN_LAST if params.own_is_better else LAST]
    size = stacked + params.fallback * (guess - stacked)
    disagreement = (abs(scores[0] - size) + abs(scores[SETTLED + 1] - size) + abs(guess - size)) / 3
    error = noise.expected_error(params, unit_noise, count, size, spread * disagreement, work)
    leverage = _PRIOR * work.moments[VARIANCES, 0, c] / past.noise[0]
    out[MEAN, c] = past.centre + spread * size
    out[NOISE, c] = (noise.DEVIATION * error) ** 2
    out[EPISTEMIC, c] = out[NOISE, c] * leverage
    reach = noise.half_width(params) * math.sqrt(out[NOISE, c] + out[EPISTEMIC, c])
    out[LOW, c], out[HIGH, c] = out[MEAN, c] - reach, out[MEAN, c] + reach


@subroutine
def _filter(
    stack: Any,
    params: Any,
    target: float,
    weight: float,
    rate: float,
    deviation: float,
    spread: float,
    horizon: int,
    c: int,
    work: Work,
) -> None:
    """A step of the stack's Kalman filter, given the ``deviation`` that was predicted for the row.

    A large error counts less. What that takes off the errors is put back on average, so the stack
    aims at the mean however skewed the targets are. A score's weight drifts less the worse that
    score is beside the stack, since it must be known all the more exactly.
    """
    scores = work.scores[c]
    own_miss = target - work.stacked[c]
    plain_miss = target - scores[OWN_LAST if work.stack_params[c].own_is_better else LAST]
    # The long memory of the noise keeps a run of zeros from making the last target look good. But
    # where categories have levels, it is the memory of their first rows, which dwarf the present.
    reference = stack.noise
    if stack.spreads[OWN_LAST] < stack.spreads[LAST] / 2:
        reference = min(reference, (max(params.fast_error, params.slow_error) / spread) ** 2)
    gain = 0.05 * (own_miss**2 - plain_miss**2) / reference
    stacking.weigh_fallback(stack, params, min(weight, 1.0) * gain, horizon)
    for i in range(SCORES):
        stack.spreads[i] += rate * ((scores[i] - target) ** 2 + 1e-12 - stack.spreads[i])
        drift = stacking.drift(horizon) * min(3 * stack.noise / stack.spreads[i], 1.0)
        stacking.loosen(stack.covariance, i, drift)
    deviation = math.sqrt(0.5 * stack.noise + 0.5 * deviation**2)
    error = (target - _stacked(params, scores)) / deviation
    share = 1 / max(1.0, abs(error) / _CLIP)
    stack.skew += rate * (min(max(error * (1 - share), -30.0), 30.0) - stack.skew)
    gradient, curvature = (error * share + stack.skew) / deviation, share / deviation**2
    stacking.kalman_step(
        params.weights,
        stack.covariance,
        scores,
        weight * gradient,
        weight * curvature,
        work.terms[1],
    )


@subroutine
def _fit_stack(
    stack: Any,
    params: Any,
    past: Any,
    given: float,
    weight: float,
    deviation: float,
    horizon: int,
    c: int,
    work: Work,
) -> None:
    """The stack learns from the scores that the row had when it was predicted."""
    scores, spread = work.scores[c], targets.spread_of(past)
    target, rate = (given - past.centre) / spread, min(weight, 1.0) / min(past.weight, 500)
    squared = (target - _stacked(params, scores)) ** 2 + 1e-12
    if horizon >= convex.LONG:
        convex.note(stack, scores, target, weight / max(stack.noise, squared / 100), horizon)
        stack.noise += max(rate, min(weight, 1.0) / 50) * (squared - stack.noise)
    else:
        stack.noise += rate * (squared - stack.noise)
        _filter(stack, params, target, weight, rate, deviation / spread, spread, horizon, c, work)
    for readout in range(READOUTS):
        loss = min(abs(target - scores[readout]) / math.sqrt(past.noise[0]), 4.0)
        stack.readout_losses[readout] += stacking.READOUT_RATE * (
            loss - stack.readout_losses[readout]
        )


@subroutine
def _choose_group(
    stack: Any,
    params: Any,
    own: np.ndarray,
    fired: np.ndarray,
    categories: np.ndarray,
    target: float,
    last: float,
) -> None:
    """Find the column whose categories' own last targets gain most over the last of all."""
    for slot in range(len(categories)):
        category = categories[slot]
        gain = abs(target - last) - abs(target - own[category, 0]) if fired[category] else 0.0
        stack.group_gains[slot] += stacking.GROUP_RATE * (gain - stack.group_gains[slot])
    best = stacking.position_of_largest(stack.group_gains, len(categories))
    params.group, params.own_is_better = best, stack.group_gains[best] > 0


@subroutine
def _differentiate(past: Any, weight: float, c: int, work: Work) -> None:
    """Each mean-field readout's gradient and curvature, under its own running noise."""
    for readout in range(READOUTS):
        error = work.target[c] - work.scores[c, readout]
        past.noise[readout] += (error**2 + 1e-6 - past.noise[readout]) / min(past.weight + 1, 500)
        precision = weight * _PRIOR / past.noise[readout]
        work.moments[GRADIENTS, readout, c] = precision * error
        work.moments[CURVATURES, readout, c] = precision


@entry
def run(packed: np.ndarray, outputs: int, mode: int, again: bool) -> None:
    """As `classes.run`, with the noise in the answers too."""
    state, net, held, rows, work, net_work, out = arguments.fetch(packed)
    delay, forgetting = len(state.stack_params) - 1, state.counters[0].forgetting
    if mode == REVISIT:
        groups = readouts.groups_of(state.counters, rows)
        for row in range(len(out)):
            weight, y = rows.targets[row, 0], rows.targets[row, 1 : 1 + outputs]
            network.read(net, 0, groups, rows, row, outputs, net_work)
            network_targets.teach(net, 0, state.past[0], y, weight, forgetting, False, net_work)
        return
    for number in range(len(out)):
        now, horizon = int(state.counters[0].rows), readouts.horizon(state, mode, len(out))
        place, alarm_loss = readouts.select_params(state, mode, number, outputs, work), 0.0
        for phase in range(3):
            copy, clock, answers, learns = readouts.plan(phase, mode, now, delay)
            if not answers and not learns:
                continue
            source, row = (held, clock % delay) if phase == 2 and clock < now else (rows, number)
            if not (again and readouts.has_read(state, clock, work)):
                readouts.read(state, net, copy, clock, source, row, outputs, work, net_work)
            count = work.latest[1]
            categories = source.categories[row, : readouts.groups_of(state.counters, source)]
            fired = state.fired[copy, state.fired.shape[1] - state.own.shape[1] :]
            weight, y = source.targets[row, 0], source.targets[row, 1 : 1 + outputs]
            for c in range(outputs):
                output, residuals = net_work.outputs[NETWORK_OUTPUTS, c], net.residuals[copy, c]
                work.scores[c, NETWORK] = network_targets.score(
                    state.past[copy, c], residuals, output
                )
            if learns:
                network_targets.teach(
                    net, copy, state.past[copy], y, weight, forgetting, True, net_work
                )
            for c in range(outputs):
                past, own, scores = state.past[copy, c], state.own[copy, :, c], work.scores[c]
                stack, params, unit_noise = (
                    state.stacks[c],
                    state.stack_params[place, c],
                    state.unit_noise[:, c],
                )
                given, spread = y[c], targets.spread_of(past)
                for readout in range(READOUTS + 1):
                    scores[readout] = work.moments[MEANS, readout, c]
                if answers:
                    slot = int(work.stack_params[c].group)
                    category = categories[slot] if slot < len(categories) else 0
                    _score(past, own[category], fired[category] > 0, scores)
                    _answer(past, work.stack_params[c], unit_noise, count, c, work, out[row])
                if answers and mode != PREDICT and past.weight:
                    miss, share = abs(given - out[row, MEAN, c]), min(weight, 1.0)
                    deviation = math.sqrt(out[row, NOISE, c] + out[row, EPISTEMIC, c])
                    if past.weight > 2:
                        ratio = noise.DEVIATION * miss / deviation
                        grown = noise.growth(params, work.stack_params[c], work) if horizon else 1.0
                        # No row of a batch has met the corrections for any other.
                        left, lag = ratio / grown, len(out) if mode == FIT_STACK else horizon
                        noise.learn(stack, params, unit_noise, count, left, share, lag, work)
                        noise.adjust_widths(
                            params, work.stack_params[c], ratio, share, lag, past.weight
                        )
                    noise.track(params, miss, spread, past.weight, share, horizon)
                    if not targets.is_outlier(past, given):
                        if past.variance and past.weight >= targets.ENOUGH:
                            _fit_stack(
                                stack, params, past, given, weight, deviation, horizon, c, work
                            )
                        _choose_group(stack, params, own, fired, categories, given, past.last)
                    due = number == len(out) - 1 if mode == FIT_STACK else now % convex.LONG == 0
                    if due and horizon >= convex.LONG:
                        convex.solve(stack, params, work.terms[0])
                if learns:
                    if copy == 0 and past.weight:
                        miss = abs((given - past.centre) / spread - scores[SETTLED])
                        alarm_loss += min(miss / math.sqrt(past.noise[0]), 4.0) / outputs
                    had_scale = past.variance > 0 and past.weight >= FIRST_TARGETS
                    work.target[c] = targets.remember(past, own, categories, given, scores)
                    if had_scale:
                        factor = spread / targets.spread_of(past)
                        shift = work.target[c] * targets.rate_of(past)
                        kalman.rescale(state.coefficients[copy], c, factor, shift)
                    _differentiate(past, weight, c, work)
            if learns:
                if copy == 0:
                    update_alarm(state.alarm[0], alarm_loss)
                readouts.step(state, copy, clock, weight, count, outputs, work)
        readouts.finish(state, mode, rows, number, held)

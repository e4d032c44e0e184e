"""The sketch's kernel that learns from rows. Its arrays are those of `measuring`."""

import math
from functools import partial

from bayesfly.kernels.compiler.simd import F64, I64, Emitter, Pointer, Value
from bayesfly.kernels.compiler.tracing import Array, traced
from bayesfly.kernels.ood import layout
from bayesfly.kernels.ood.layout import (
    AGE,
    LATELY,
    LIFETIME,
    MASS,
    MEASURES,
    PICKED,
    REST,
    SKIP,
    TOTAL,
    VARIANCES,
)
from bayesfly.kernels.ood.measuring import TINY, Sketch

_GOLDEN = 0.6180339887498949  # its multiples fall evenly on any periodic stream
_DRIFT_RATE, _DRIFT_STEP = 1 / 16, 9.0  # the second caps a row's square there, as the next does
_DRIFT_SURPRISE = 10.0  # a steady class seems to change at a rate below exp(-this)
_DORMANT, _AFAR = 0.1, 1.0  # a cluster's LATELY, and a share of its variance
_SUSPECT = 0.4  # of the bound on that mean
_LASTING = 1.03  # a factor for each row, which nearly doubles a steady mean
_ROUNDING = 1e-12  # of a squared distance, in float32
_SETTLED = 16  # rows, before which a cluster cannot tell a change
_LARGEST_STEP = 25.0  # a row's squared distance counts for at most so many times the usual one


def _choose_cluster(
    sketch: Sketch, first: Value, per_class: Value, seeds: Value
) -> tuple[Value, Value, Value]:
    """The cluster that takes the row, the class's stalest, and whether that one is in use.

    That is the nearest, but a free one among the first ``seeds`` takes any row that is not a
    repeat, a new regime's takes all until it has settled, and a dormant one takes none from afar.
    """
    code = sketch.code
    chosen, spare = code.variable(first), code.variable(first)
    nearest, oldest = (code.number(math.inf) for _ in range(2))
    for c in code.range(first, first + per_class):
        stats = sketch.stats(c)
        gap = code.variable((c - first < seeds).select(TINY, layout.FAR))
        seen = code.number()
        with code.when((stats[MASS] > 0) & (sketch.idle(c) <= LIFETIME)):
            # The mean of n rows is itself off, by 1 / n of their squared spread.
            square = sketch.square_from_mean(c) / (1 + 1 / stats[PICKED])
            passes = (stats[LATELY] < _DORMANT) & (square > _AFAR * stats[TOTAL])
            new = (c - first >= seeds) & (stats[PICKED] <= _SETTLED)
            gap.value = new.select(0, passes.select(layout.FAR / 2, square))
            seen.value = stats[layout.SEEN]
        with code.when(gap.value < nearest.value):
            chosen.value, nearest.value = c, gap.value
        with code.when(seen.value < oldest.value):
            spare.value, oldest.value = c, seen.value
    return chosen.value, spare.value, oldest.value > 0


def _is_recent(sketch: Sketch, chosen: Value, c: Value) -> Value:
    """Whether a row that is being learned is measured against a cluster. Most past ones are far."""
    return (c == chosen) | (sketch.stats(c)[LATELY] > _DORMANT**4)


def _drift(sketch: Sketch, c: Value, drift: Pointer, least: Value) -> Value:
    """Add the row's offset to its class's running mean, and give its square over a bound.

    The bound on a steady class's mean is that of Laurent and Massart (2000) for Gaussian rows.
    """
    code, stats = sketch.code, sketch.stats(c)
    found = code.number()
    with code.when((least > 0) & (stats[PICKED] > _SETTLED) & (sketch.idle(c) <= LIFETIME)):
        sketch.start_from_mean(c)
        square, limit = sketch.dot(sketch.rest, sketch.rest), _DRIFT_STEP * stats[TOTAL]
        step = _DRIFT_RATE * (limit < square).select((limit / square).sqrt(), 1)
        for span in sketch.spans():
            drift[span] = drift[span] * (1 - _DRIFT_RATE) + sketch.rest[span] * step
        squares, largest = (code.number() for _ in range(2))
        for i in code.range(VARIANCES, VARIANCES + sketch.rank):
            squares.value += stats[i] * stats[i]
            largest.value = stats[i].max(largest.value)
        tail = 2 * (_DRIFT_SURPRISE * squares.value).sqrt() + 2 * _DRIFT_SURPRISE * largest.value
        chance = (stats[TOTAL] + tail) * (_DRIFT_RATE / (2 - _DRIFT_RATE))
        moved = sketch.dot(drift, drift)
        found.value = moved / (chance.max(least * stats[TOTAL]) + TINY)
        # No cluster learns from suspect rows, so a lasting offset has to end in a new one.
        with code.when((found.value >= _SUSPECT) & (moved > chance)):
            for span in sketch.spans():
                drift[span] *= _LASTING
    return found.value


def _void_latest(sketch: Sketch, c: Value, history: Pointer, places: Value) -> None:
    """The rows that began a new regime were unfamiliar indeed, and are no reference."""
    stats, own, size = sketch.stats(c), history + c * places * MEASURES, places * MEASURES
    voided = (1.25 * stats[LATELY] + 0.7).to(I64) * MEASURES
    for i in sketch.code.range(0, size):
        own[i] = (i + voided < size).select(own[(i + voided).min(size - 1)], layout.VOID)
    stats[LATELY] = 0


def _count_row(sketch: Sketch, c: Value, weight: Value) -> None:
    stats, idle = sketch.stats(c), sketch.idle(c)
    kept = (idle <= LIFETIME).select((-idle).exp(), 0)
    stats[MASS], stats[PICKED] = stats[MASS] * kept + weight, stats[PICKED] * kept + 1
    stats[AGE], stats[layout.SEEN] = sketch.clock[layout.WINDOWS], sketch.clock[layout.ROWS]


def _error_prob(code: Emitter, probs: Pointer, classes: Value) -> Value:
    error_prob = code.variable((classes > 0).select(1.0, layout.UNKNOWN))
    for label in code.range(0, classes):
        error_prob.value = (1 - probs[label].to(F64)).min(error_prob.value)
    return error_prob.value


def _start_cluster(sketch: Sketch, c: Value) -> None:
    """A first row gives only a mean, and leaves nothing of a former life."""
    for span in sketch.spans():
        sketch.mean(c)[span] = sketch.row[span]
    for i in sketch.code.range(TOTAL, VARIANCES + sketch.rank):
        sketch.stats(c)[i] = 0


def _move_mean(sketch: Sketch, c: Value, rate: Value) -> None:
    """Leave in ``rest`` the row's offset, scaled so that its square is the variance's sample."""
    stats, mean = sketch.stats(c), sketch.mean(c)
    sketch.start_from_mean(c)
    square, limit = sketch.dot(sketch.rest, sketch.rest), _LARGEST_STEP * stats[TOTAL]
    outlier = (stats[PICKED] > 8) & (limit > 0) & (limit < square)
    shrink = outlier.select((limit / square).sqrt(), 1)
    scale = shrink * (1 - rate).sqrt()
    for span in sketch.spans():
        mean[span] += sketch.rest[span] * (rate * shrink)
        sketch.rest[span] *= scale
    stats[TOTAL] += rate * (square * scale * scale - stats[TOTAL])


def _turn_directions(sketch: Sketch, c: Value, rate: Value) -> None:
    """Candid covariance-free incremental PCA (Weng, Zhang and Hwang, 2003).

    variance v <- (1 - rate) variance v + rate (u . v) u, after which u loses its part along v.
    """
    code, stats, u = sketch.code, sketch.stats(c), sketch.rest
    for i in code.range(0, sketch.rank):
        v = sketch.direction(c, i)
        p, left = sketch.dot(u, v), sketch.dot(u, u)
        # Rows of a low rank leave only rounding, which would shrink until its inverse overflows.
        spent = left < _ROUNDING * stats[TOTAL] + 1e-30
        p, left = spent.select(0, p), spent.select(0, left)
        kept = (1 - rate) * stats[VARIANCES + i]
        new = kept < 1e-12 * rate * left  # a new direction, along what is left of the row
        old, along = new.select(0, kept), rate * new.select(left.sqrt(), p)
        variance = (old * old + 2 * old * along * p + along * along * left).max(0).sqrt()
        stats[VARIANCES + i] = variance
        with code.when((variance > 0) & ~spent):
            a, b = old / variance, along / variance
            for span in sketch.spans():
                v[span] = turned = v[span] * a + u[span] * b
                u[span] -= turned * (a * p + b * left)
    stats[REST] += rate * (sketch.dot(u, u) - stats[REST])


@traced
def learn(
    code: Emitter,
    x: Array,
    labels: Array,
    probs: Array,
    arrays: list[Array],
    history: Array,
    latest: Array,
    drifts: Array,
    per_class: Value,
    may_grow: Value,
    tick: Value,
    pace: Array,
) -> Value:
    """Measure a sample of the rows and then learn from them.

    Returns 0, or the rows that it took before it stopped for a class that needs one more cluster.

    Args:
        history: Each cluster's latest measures, newest first, (clusters, kept, MEASURES).
        latest: Working memory, (1, MEASURES).
        may_grow: Whether to stop for that. If not, a new cluster replaces the stalest.
        tick: The share of the window that one row takes.
        pace: The fields of a `Pace`.
    """
    count, labelled, classes, places = x.shape[0], labels.shape[0], probs.shape[1], history.shape[1]
    class_rows, stream_rows, least, recency, shift, seeds = (pace[i] for i in range(6))
    sketch = Sketch(code, arrays)
    row, stop = code.number(0, I64), code.variable(count)
    for _ in code.while_(lambda: row.value < stop.value):
        sketch.clock[layout.ROWS] += 1
        sketch.clock[layout.WINDOWS] += tick
        first = code.number(0, I64)
        with code.when(labelled > 0):
            first.value = labels[row.value] * per_class % sketch.clusters
        of_class, turn = sketch.stats(first.value), sketch.clock[layout.ROWS] * _GOLDEN
        with code.when(turn - turn.to(I64) >= of_class[SKIP]):
            weight = 1 / (1 - of_class[SKIP])
            sketch.load_row(x + row.value * sketch.width)
            c, spare, is_full = _choose_cluster(sketch, first.value, per_class, seeds)
            sketch.measure(latest, partial(_is_recent, sketch, c))
            drift = drifts + first.value // per_class * sketch.width
            drifted = _drift(sketch, c, drift, shift)
            changed = drifted > 1
            waits = changed & is_full & (may_grow > 0)
            stop.value, changed = waits.select(row.value, stop.value), changed & ~waits
            for other in code.range(first.value, first.value + per_class):
                with code.when(changed):
                    _void_latest(sketch, other, history, places)
                sketch.stats(other)[LATELY] *= 1 - _DRIFT_RATE
            c = changed.select(spare, c)
            stats = sketch.stats(c)
            stats[LATELY] += 1
            with code.when(changed):
                stats[MASS] = stats[PICKED] = 0
                for span in sketch.spans():
                    drift[span] *= 0
            _count_row(sketch, c, weight)
            recent = sketch.clock[layout.ROWS].min(1 / tick)
            share = class_rows / stats[MASS] + stream_rows / recent
            of_class[SKIP] = 1 - share.clamp(least, 1)

            missed = latest[layout.BEST].to(I64) // per_class != c // per_class
            latest[layout.MISS] = missed.select(1, 0)
            latest[layout.ERROR_PROB] = _error_prob(code, probs + row.value * classes, classes)
            for place in code.range(c * places, (c + 1) * places):
                record = history + place * MEASURES
                for i in range(MEASURES):
                    record[i], latest[i] = latest[i], record[i]

            with code.when(stats[PICKED] == 1):
                _start_cluster(sketch, c)
            # Rows that may be of a new regime would spoil the old cluster, and hide the change.
            with code.when((stats[PICKED] != 1) & (drifted < _SUSPECT)):
                rate = recency * weight / (stats[MASS] + (recency - 1) * weight)
                _move_mean(sketch, c, rate)
                _turn_directions(sketch, c, rate)
        row.value += 1
    return (stop.value < count).select(row.value, 0)

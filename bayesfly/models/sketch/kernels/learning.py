"""The sketch's kernel that learns from rows. Its arrays are those of `measuring`."""

import math

from bayesfly.common.simd import F64, I64, Emitter, Pointer, Value
from bayesfly.common.tracing import entry, inner
from bayesfly.models.sketch import layout
from bayesfly.models.sketch.kernels.measuring import TINY, Array, Sketch
from bayesfly.models.sketch.layout import (
    AGE,
    LIFETIME,
    MASS,
    MEASURES,
    PICKED,
    REST,
    SKIP,
    STREAK,
    TOTAL,
    VARIANCES,
)

_GOLDEN = 0.6180339887498949  # its multiples fall evenly on any periodic stream
_ASTRAY = 1.6  # times the usual squared distance, beyond which a row may be of a new regime
_LARGEST_STEP = 25.0  # a row's squared distance counts for at most so many times the usual one


def _choose_cluster(
    sketch: Sketch, first: Value, per_class: Value, patience: Value
) -> tuple[Value, Value]:
    """The cluster that takes the row, and the rows that the class's clusters stand for.

    That is the nearest one. But after ``patience`` rows in succession that were far from all of
    them, the one that has waited longest for a row starts afresh.
    """
    code = sketch.code
    chosen, spare = code.variable(first), code.variable(first)
    nearest, oldest = (code.variable(code.constant(math.inf, F64)) for _ in range(2))
    class_mass = code.variable(code.constant(0, F64))
    for c in code.range(first, first + per_class):
        stats, idle = sketch.stats(c), sketch.idle(c)
        # Without patience, a free cluster takes any row that is not a repeat.
        gap = code.variable((patience != 0).select(layout.FAR, TINY))
        seen = code.variable(code.constant(0, F64))
        with code.when((stats[MASS] > 0) & (idle <= LIFETIME)):
            class_mass.value += stats[MASS] * (-idle).exp()
            # The mean of n rows is itself off, by 1 / n of their squared spread.
            gap.value = sketch.square_from_mean(c) / (1 + 1 / stats[PICKED])
            seen.value = stats[layout.SEEN]
        with code.when(gap.value < nearest.value):
            chosen.value, nearest.value = c, gap.value
        with code.when(seen.value < oldest.value):
            spare.value, oldest.value = c, seen.value

    stats, of_class = sketch.stats(chosen.value), sketch.stats(first)
    astray = (stats[PICKED] > 8) & (nearest.value > _ASTRAY * stats[TOTAL])
    of_class[STREAK] = astray.select(of_class[STREAK] + 1, 0)
    with code.when((patience > 0) & (patience <= of_class[STREAK])):
        chosen.value, stats = spare.value, sketch.stats(spare.value)
        stats[MASS] = stats[PICKED] = of_class[STREAK] = 0
    return chosen.value, class_mass.value


def _count_row(sketch: Sketch, c: Value, weight: Value) -> None:
    stats, idle = sketch.stats(c), sketch.idle(c)
    kept = (idle <= LIFETIME).select((-idle).exp(), 0)
    stats[MASS], stats[PICKED] = stats[MASS] * kept + weight, stats[PICKED] * kept + 1
    stats[AGE], stats[layout.SEEN] = sketch.clock[layout.WINDOWS], sketch.clock[layout.ROWS]


def _doubt(code: Emitter, probs: Pointer, classes: Value) -> Value:
    doubt = code.variable((classes > 0).select(1.0, layout.UNKNOWN))
    for label in code.range(0, classes):
        doubt.value = (1 - probs[label].to(F64)).min(doubt.value)
    return doubt.value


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
        kept = (1 - rate) * stats[VARIANCES + i]
        new = kept < 1e-12 * rate * left  # a new direction, along what is left of the row
        old, along = new.select(0, kept), rate * new.select(left.sqrt(), p)
        variance = (old * old + 2 * old * along * p + along * along * left).max(0).sqrt()
        stats[VARIANCES + i] = variance
        with code.when(variance > 0):
            a, b = old / variance, along / variance
            for span in sketch.spans():
                v[span] = turned = v[span] * a + u[span] * b
                u[span] -= turned * (a * p + b * left)
    stats[REST] += rate * (sketch.dot(u, u) - stats[REST])


@inner
def _learn(
    code: Emitter,
    rows: tuple[Pointer, Value, Pointer, Value, Pointer, Value],
    arrays: tuple[Pointer, ...],
    shape: list[Value],
    shortlist: Value,
    records: tuple[Pointer, Value, Pointer],
    per_class: Value,
    tick: Value,
    pace: Pointer,
) -> Value:
    x, count, labels, labelled, probs, classes = rows
    history, places, latest = records
    class_rows, stream_rows, least, recency, patience = (pace[i] for i in range(5))
    sketch, picked = Sketch(code, arrays, shape, shortlist), code.variable(code.constant(0, I64))
    for row in code.range(0, count):
        sketch.clock[layout.ROWS] += 1
        sketch.clock[layout.WINDOWS] += tick
        first = code.variable(code.constant(0, I64))
        with code.when(labelled > 0):
            first.value = labels[row] * per_class % sketch.clusters
        of_class, turn = sketch.stats(first.value), sketch.clock[layout.ROWS] * _GOLDEN
        with code.when(turn - turn.to(I64) >= of_class[SKIP]):
            picked.value += 1
            weight = 1 / (1 - of_class[SKIP])
            sketch.measure(x + row * sketch.width, latest)
            c, class_mass = _choose_cluster(sketch, first.value, per_class, patience)
            recent = sketch.clock[layout.ROWS].min(1 / tick)
            share = class_rows / (class_mass + weight) + stream_rows / recent
            of_class[SKIP] = 1 - share.clamp(least, 1)
            _count_row(sketch, c, weight)

            missed = latest[layout.MISS].to(I64) // per_class != c // per_class
            latest[layout.MISS] = missed.select(1, 0)
            latest[layout.DOUBT] = _doubt(code, probs + row * classes, classes)
            for place in code.range(c * places, (c + 1) * places):
                record = history + place * MEASURES
                for i in range(MEASURES):
                    record[i], latest[i] = latest[i], record[i]

            stats = sketch.stats(c)
            with code.when(stats[PICKED] == 1):
                _start_cluster(sketch, c)
            with code.when(stats[PICKED] != 1):
                rate = recency * weight / (stats[MASS] + (recency - 1) * weight)
                _move_mean(sketch, c, rate)
                _turn_directions(sketch, c, rate)
    return picked.value


@entry
def learn(
    x: Array,
    labels: Array,
    probs: Array,
    gain: Array,
    vectors: Array,
    stats: Array,
    clock: Array,
    work: Array,
    near: Array,
    history: Array,
    latest: Array,
    per_class: int,
    tick: float,
    pace: Array,
) -> bool:
    """Measure a sample of the rows and then learn from them. Returns whether any was picked.

    Args:
        history: Each cluster's latest measures, newest first, (clusters, kept, MEASURES).
        latest: Working memory, (1, MEASURES).
        tick: The share of the window that one row takes.
        pace: The fields of a `Pace`.
    """
    rows = x, len(x), labels, len(labels), probs, probs.shape[1]
    arrays, records = (gain, vectors, stats, clock, work, near), (history, history.shape[1], latest)
    return _learn(rows, arrays, vectors.shape, near.shape[1], records, per_class, tick, pace) > 0

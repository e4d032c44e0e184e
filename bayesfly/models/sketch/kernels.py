"""The sketch's loops. They allocate nothing and use no array expression, to compile quickly.

``vectors`` is (clusters, 1 + rank, width): a mean, then directions of unit length. ``stats`` has a
row a cluster, as in `layout`. ``work`` is (2, width), and ``near`` is (2, shortlist).
"""

import functools
import math

import numpy as np

from bayesfly.common import jit
from bayesfly.models.sketch.layout import (
    AGE,
    ANGLE,
    DOUBT,
    FAR,
    LIFETIME,
    MARGIN,
    MASS,
    MEASURES,
    MISS,
    PICKED,
    REST,
    ROWS,
    SEEN,
    SIZE,
    SKIP,
    STREAK,
    TOTAL,
    UNKNOWN,
    VARIANCES,
    WINDOWS,
)

Array = np.ndarray
_kernel = functools.partial(jit.kernel, fastmath={"reassoc", "contract"})
_GOLDEN = 0.6180339887498949  # its multiples fall evenly on any periodic stream
_TINY = 1e-30
_FLOOR = 1e-4  # added to every variance, as a share of the mean one
_ASTRAY = 1.6  # times the usual squared distance, beyond which a row may be of a new regime
_LARGEST_STEP = 25.0  # a row's squared distance counts for at most so many times the usual one


@_kernel
def measure(
    x: Array,
    start: int,
    stop: int,
    gain: Array,
    vectors: Array,
    stats: Array,
    clock: Array,
    work: Array,
    near: Array,
    out: Array,
) -> None:
    """Measure rows against the few clusters with the nearest means, into ``out`` from its top.

    With u = x - mean, projections p_i and the residual r that they leave, the squared Mahalanobis
    distance is sum p_i^2 / variance_i + |r|^2 / (rest / (width - rank)).
    """
    rank, width, shortlist = vectors.shape[1] - 1, vectors.shape[2], near.shape[1]
    for row in range(start, stop):
        length = np.float32(0)
        for j in range(width):
            work[0, j] = x[row, j] * gain[j]
            length += work[0, j] * work[0, j]
        listed = 0
        for c in range(len(stats)):
            if stats[c, PICKED] <= 1 or clock[WINDOWS] - stats[c, AGE] > LIFETIME:
                continue
            square = np.float32(0)
            for j in range(width):
                square += (work[0, j] - vectors[c, 0, j]) * (work[0, j] - vectors[c, 0, j])
            at = listed  # an insertion sort, whose last entry may fall off the list
            while at > 0 and near[0, at - 1] > square:
                if at < shortlist:
                    near[0, at], near[1, at] = near[0, at - 1], near[1, at - 1]
                at -= 1
            if at < shortlist:
                near[0, at], near[1, at] = square, c
            listed += listed < shortlist

        size = best = second = FAR
        for at in range(listed):
            c = int(near[1, at])
            floor = _FLOOR * stats[c, TOTAL] / width + _TINY
            for j in range(width):
                work[1, j] = work[0, j] - vectors[c, 0, j]
            distance = 0.0
            for i in range(rank):
                p = np.float32(0)
                for j in range(width):
                    p += work[1, j] * vectors[c, 1 + i, j]
                for j in range(width):
                    work[1, j] -= p * vectors[c, 1 + i, j]
                distance += p / (stats[c, VARIANCES + i] + floor) * p
            residual = np.float32(0)
            for j in range(width):
                residual += work[1, j] * work[1, j]
            outside = width - rank if width > rank else 1
            distance += residual / (stats[c, REST] / outside + floor)
            size = distance if distance < size else size
            if residual < best:
                best, second, out[row - start, MISS] = float(residual), best, c
            elif residual < second:
                second = float(residual)
        out[row - start, SIZE] = math.log(size + _TINY)
        out[row - start, ANGLE] = math.log((best + _TINY) / (length + _TINY))
        out[row - start, MARGIN] = math.log((best + _TINY) / (second + _TINY))


@_kernel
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

    The directions follow candid covariance-free incremental PCA (Weng, Zhang and Hwang, 2003):
    variance v <- (1 - rate) variance v + rate (u . v) u, after which u loses its part along v.

    Args:
        history: Each cluster's latest measures, newest first, (clusters, kept, MEASURES).
        latest: Working memory, (1, MEASURES).
        tick: The share of the window that one row takes.
        pace: The fields of a `Pace`.
    """
    rank, width, changed = vectors.shape[1] - 1, vectors.shape[2], False
    class_rows, stream_rows, least, recency, patience = pace[0], pace[1], pace[2], pace[3], pace[4]
    for row in range(len(x)):
        clock[ROWS] += 1
        clock[WINDOWS] += tick
        first = labels[row] * per_class % len(stats) if len(labels) else 0
        turn = clock[ROWS] * _GOLDEN
        if turn - int(turn) < stats[first, SKIP]:
            continue
        changed, weight = True, 1 / (1 - stats[first, SKIP])
        # This also leaves the scaled row in work[0].
        measure(x, row, row + 1, gain, vectors, stats, clock, work, near, latest)

        c, nearest, spare, oldest, class_mass = first, math.inf, first, math.inf, weight
        for other in range(first, first + per_class):
            idle = clock[WINDOWS] - stats[other, AGE]
            # Without patience, a free cluster takes any row that is not a repeat.
            gap, seen = FAR if patience else _TINY, 0.0
            if stats[other, MASS] > 0 and idle <= LIFETIME:
                class_mass += stats[other, MASS] * math.exp(-idle)
                square = np.float32(0)
                for j in range(width):
                    square += (work[0, j] - vectors[other, 0, j]) * (
                        work[0, j] - vectors[other, 0, j]
                    )
                # The mean of n rows is itself off, by 1 / n of their squared spread.
                gap, seen = square / (1 + 1 / stats[other, PICKED]), stats[other, SEEN]
            if gap < nearest:
                c, nearest = other, gap
            if seen < oldest:
                spare, oldest = other, seen
        astray = stats[c, PICKED] > 8 and nearest > _ASTRAY * stats[c, TOTAL]
        stats[first, STREAK] = stats[first, STREAK] + 1 if astray else 0
        if 0 < patience <= stats[first, STREAK]:
            c = spare
            stats[c, MASS] = stats[c, PICKED] = stats[first, STREAK] = 0
        recent = clock[ROWS] if clock[ROWS] * tick < 1 else 1 / tick
        share = class_rows / class_mass + stream_rows / recent
        stats[first, SKIP] = 0.0 if share > 1 else 1 - (share if share > least else least)
        idle = clock[WINDOWS] - stats[c, AGE]
        kept = math.exp(-idle) if idle <= LIFETIME else 0.0
        stats[c, MASS], stats[c, PICKED] = (
            stats[c, MASS] * kept + weight,
            stats[c, PICKED] * kept + 1,
        )
        stats[c, AGE], stats[c, SEEN] = clock[WINDOWS], clock[ROWS]

        doubt = 1.0 if len(probs) else UNKNOWN
        for label in range(probs.shape[1]):
            doubt = 1 - probs[row, label] if 1 - probs[row, label] < doubt else doubt
        latest[0, DOUBT], latest[0, MISS] = doubt, latest[0, MISS] // per_class != c // per_class
        for place in range(history.shape[1]):
            for i in range(MEASURES):
                history[c, place, i], latest[0, i] = latest[0, i], history[c, place, i]

        rate = recency * weight / (stats[c, MASS] + (recency - 1) * weight)
        if stats[c, PICKED] == 1:  # a first row: only a mean, and nothing of a former life
            for j in range(width):
                vectors[c, 0, j] = work[0, j]
            for i in range(TOTAL, stats.shape[1]):
                stats[c, i] = 0
            continue
        square = np.float32(0)
        for j in range(width):
            work[1, j] = work[0, j] - vectors[c, 0, j]
            square += work[1, j] * work[1, j]
        limit = _LARGEST_STEP * stats[c, TOTAL]
        shrink = math.sqrt(limit / square) if stats[c, PICKED] > 8 and 0 < limit < square else 1.0
        step, scale = np.float32(rate * shrink), np.float32(shrink * math.sqrt(1 - rate))
        for j in range(width):
            vectors[c, 0, j] += step * work[1, j]
            work[1, j] *= scale
        stats[c, TOTAL] += rate * (square * scale * scale - stats[c, TOTAL])
        left = 0.0
        for i in range(rank + 1):
            p, square = np.float32(0), np.float32(0)
            for j in range(width):
                p += work[1, j] * vectors[c, 1 + i if i < rank else 0, j]
                square += work[1, j] * work[1, j]
            left = float(square)
            if i == rank:
                break
            old = (1 - rate) * stats[c, VARIANCES + i]
            if old < 1e-12 * rate * left:  # a new direction, along what is left of the row
                old, along = 0.0, rate * math.sqrt(left)
            else:
                along = rate * p
            variance = math.sqrt(old * old + 2 * old * along * p + along * along * left)
            stats[c, VARIANCES + i] = variance
            if variance <= 0:
                continue
            a, b = np.float32(old / variance), np.float32(along / variance)
            projection = a * p + b * square
            for j in range(width):
                vectors[c, 1 + i, j] = a * vectors[c, 1 + i, j] + b * work[1, j]
                work[1, j] -= projection * vectors[c, 1 + i, j]
        stats[c, REST] += rate * (left - stats[c, REST])
    return changed


@_kernel
def combine(vectors: Array, clusters: Array, lengths: Array, out: Array) -> None:
    """Each row of ``out`` becomes its cluster's mean, plus these lengths of its directions."""
    for row in range(len(out)):
        c = clusters[row]
        for j in range(out.shape[1]):
            out[row, j] = vectors[c, 0, j]
        for i in range(lengths.shape[1]):
            length = lengths[row, i]
            for j in range(out.shape[1]):
                out[row, j] += length * vectors[c, 1 + i, j]

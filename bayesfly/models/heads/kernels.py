"""The conjugate heads' loops over active cells. Importing this module loads numba."""

import math

import numpy as np

from bayesfly.common.jit import kernel

_RECENCY = 10


@kernel
def _by_cell(cells: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, where it stands in the flattened codes, in rising order."""
    flat, starts = cells.ravel(), np.zeros(width + 2, np.int64)
    for cell in flat:
        starts[cell + 2] += 1
    starts = np.cumsum(starts)
    places = np.empty(len(flat), np.int32)
    for place, cell in enumerate(flat):
        places[starts[cell + 1]] = place
        starts[cell + 1] += 1
    return starts, places


@kernel
def add_outer_products(
    gram: np.ndarray, width: int, cells: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> None:
    """Add each code's weighted outer product to a lower triangle that is packed by rows.

    It goes a row of the triangle at a time, which then stays in cache. Each entry still receives
    its terms in the stream's order, so the result does not depend on the size of the block.
    """
    starts, places = _by_cell(cells, width)
    for cell in range(width):
        row = gram[cell * (cell + 1) // 2 :]
        for place in places[starts[cell] : starts[cell + 1]]:
            sample, position = divmod(place, cells.shape[1])
            others, activities = cells[sample], values[sample]
            factor = weights[sample] * activities[position]
            for i in range(position + 1):
                row[np.uint32(others[i])] += factor * activities[i]


@kernel
def add_to_classes(
    sums: np.ndarray,
    totals: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> None:
    for sample in range(len(y)):
        totals[y[sample]] += weights[sample]
        for i in range(cells.shape[1]):
            sums[cells[sample, i], y[sample]] += weights[sample] * values[sample, i]


@kernel
def unpack(gram: np.ndarray, out: np.ndarray) -> None:
    for cell in range(len(out)):
        for other in range(cell + 1):
            out[cell, other] = gram[cell * (cell + 1) // 2 + other]


@kernel
def combine_rows(matrix: np.ndarray, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Codes times a matrix (cells, width)."""
    out = np.zeros((len(cells), matrix.shape[1]))
    for sample in range(len(cells)):
        total = out[sample]
        for i in range(cells.shape[1]):
            row, value = matrix[cells[sample, i]], values[sample, i]
            for column in range(len(total)):
                total[column] += value * row[column]
    return out


@kernel
def quadratic_forms(matrix: np.ndarray, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """z^T M z for each code z, from the lower triangle of a symmetric M."""
    out = np.zeros(len(cells))
    starts, places = _by_cell(cells, len(matrix))
    for cell in range(len(matrix)):
        row = matrix[cell]
        for place in places[starts[cell] : starts[cell + 1]]:
            sample, position = divmod(place, cells.shape[1])
            others, activities = cells[sample], values[sample]
            even, odd = 0.0, row[cell] * activities[position] / 2
            for i in range(0, position - 1, 2):  # two sums, so that neither waits for the other
                even += row[np.uint32(others[i])] * activities[i]
                odd += row[np.uint32(others[i + 1])] * activities[i + 1]
            if position % 2:
                even += row[others[position - 1]] * activities[position - 1]
            out[sample] += 2 * activities[position] * (even + odd)
    return out


@kernel
def vote(
    counts: np.ndarray,
    scales: np.ndarray,
    prior: float,
    cells: np.ndarray,
    values: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
) -> float:
    """Mean and variance of one code's activity-weighted vote. Returns its mean inverse count."""
    classes, activity, inverse = len(scales), 0.0, 0.0
    for value in values:
        activity += value
    mean[:], variance[:] = 0, 0
    for i in range(len(cells)):
        share = values[i] / activity if activity > 0 else 1 / len(cells)
        row, strength = counts[cells[i]], prior * classes
        for label in range(classes):
            strength += row[label] * scales[label]
        spread, unit = share * share / (strength + 1), 1 / strength
        for label in range(classes):
            chance = (row[label] * scales[label] + prior) * unit
            mean[label] += share * chance
            variance[label] += spread * chance * (1 - chance)
        inverse += share / (strength + 1)
    return inverse


@kernel
def votes(
    counts: np.ndarray, scales: np.ndarray, prior: float, cells: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    mean, variance = np.empty((len(cells), len(scales))), np.empty((len(cells), len(scales)))
    inverse = np.empty(len(cells))
    for i in range(len(cells)):
        inverse[i] = vote(counts, scales, prior, cells[i], values[i], mean[i], variance[i])
    return mean, variance, inverse


@kernel
def class_scales(totals: np.ndarray, weight: float, balanced: bool) -> np.ndarray:
    """Factors from stored sums to counts. Under ``balanced`` they even out the classes."""
    scales = np.full(len(totals), 1 / weight)
    seen = np.count_nonzero(totals)
    if balanced and seen:
        typical = totals.sum() / seen
        for label in range(len(totals)):
            scales[label] *= typical / max(totals[label], min(weight, typical))
    return scales


@kernel
def best_power(powers: np.ndarray, by_class: np.ndarray) -> float:
    """The minimum of the parabola through the best power on a geometric grid and its neighbours."""
    losses = by_class.sum(axis=1)
    best = int(np.argmin(losses))
    if best == 0 or best == len(powers) - 1:
        return powers[best]
    left, right = losses[best - 1] - losses[best], losses[best + 1] - losses[best]
    return powers[best] * (powers[1] / powers[0]) ** ((left - right) / (2 * (left + right)))


@kernel
def vote_and_count(
    counts: np.ndarray,
    totals: np.ndarray,
    losses: np.ndarray,
    powers: np.ndarray,
    prior: float,
    balanced: bool,
    cells: np.ndarray,
    values: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
) -> None:
    """For each step: predict, score every candidate power on that prediction, then count."""
    batch = len(y) // len(scores)
    mean, variance = np.empty(len(totals)), np.empty(len(totals))
    for step in range(len(scores)):
        rows = slice(step * batch, (step + 1) * batch)
        weight, power = weights[rows.start], best_power(powers, losses)
        scales = class_scales(totals, weight, balanced)
        for i in range(rows.start, rows.stop):
            vote(counts, scales, prior, cells[i], values[i], mean, variance)
            scores[step, 1] += np.argmax(mean) == y[i]
            logits = np.log(mean / mean.max())
            scores[step, 0] += _cross_entropy(logits, power, y[i])
            # Each class keeps the losses of about its latest tenth of samples, scaled up to its
            # count. Its early ones, when little was known of it, say nothing about today's votes.
            rate = min(_RECENCY * weight / (totals[y[i]] + weight), 0.1)
            for candidate in range(len(powers)):
                loss = totals[y[i]] * _cross_entropy(logits, powers[candidate], y[i])
                losses[candidate, y[i]] += rate * (loss - losses[candidate, y[i]])
        add_to_classes(counts, totals, cells[rows], values[rows], y[rows], weights[rows])


@kernel
def _cross_entropy(logits: np.ndarray, power: float, label: int) -> float:
    """For logits whose maximum is 0."""
    norm = 0.0
    for logit in logits:
        if power * logit > -20:
            norm += math.exp(power * logit)
    return math.log(norm) - power * logits[label]


@kernel
def mirror(matrix: np.ndarray) -> None:
    """Copy the lower triangle onto the upper one, in blocks that fit the cache."""
    for start in range(0, len(matrix), 32):
        for other in range(len(matrix)):
            for cell in range(max(start, other + 1), min(start + 32, len(matrix))):
                matrix[other, cell] = matrix[cell, other]


@kernel
def mix_compartments(
    probs: np.ndarray,
    y: np.ndarray,
    hits: np.ndarray,
    sharpness: float,
    discount: float,
    scores: np.ndarray,
) -> None:
    """Score the mixture of ``probs`` (compartments, rows, classes) step by step, and count hits."""
    batch, mixed = len(y) // len(scores), np.empty(probs.shape[2])
    for step in range(len(scores)):
        weights = np.exp(sharpness * (hits - hits.max()))
        weights /= weights.sum()
        for row in range(step * batch, (step + 1) * batch):
            mixed[:] = 0
            for part in range(len(hits)):
                for label in range(len(mixed)):
                    mixed[label] += weights[part] * probs[part, row, label]
                hits[part] = discount * hits[part] + (np.argmax(probs[part, row]) == y[row])
            scores[step, 0] -= math.log(max(mixed[y[row]], 1e-30))
            scores[step, 1] += np.argmax(mixed) == y[row]

"""The Dirichlet head's loops over active cells. Importing this module loads numba."""

import math

import numpy as np

from bayesfly.kernels.compiler.jit import kernel
from bayesfly.kernels.heads.products import class_scales
from bayesfly.kernels.heads.sums import add_to_classes

_RECENCY = 10
_FLATTEST = 0.1  # the least power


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
def best_power(
    powers: np.ndarray, by_class: np.ndarray, totals: np.ndarray, scales: np.ndarray, balanced: bool
) -> float:
    """The minimum of the parabola through the best power on a geometric grid and its neighbours.

    Balanced classes count equally. A rare class's votes are then so noisy that they may need to be
    flattened. Below the grid the neighbour is the power 0, which makes all classes equally likely.
    """
    losses, flat = np.zeros(len(powers)), 0.0
    for label in range(len(totals)):
        scale = scales[label] if balanced else 1.0
        flat += scale * totals[label] * math.log(len(totals))
        for candidate in range(len(powers)):
            losses[candidate] += scale * by_class[candidate, label]
    best = int(np.argmin(losses))
    if best == 0 and balanced and losses[0] > 0:
        first, second = (losses[0] - flat) / powers[0], (losses[1] - flat) / powers[1]
        curvature = (second - first) / (powers[1] - powers[0])
        if curvature > 0:
            return min(max((powers[0] - first / curvature) / 2, _FLATTEST), powers[0])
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
    units: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
) -> None:
    """For each step: predict, score every candidate power on that prediction, then count.

    ``units`` is the stored weight of one fresh sample at each row, and ``weights`` the row's own.
    """
    batch = len(y) // len(scores)
    means, variance = np.empty((batch, len(totals))), np.empty(len(totals))
    for step in range(len(scores)):
        rows = slice(step * batch, (step + 1) * batch)
        scales = class_scales(totals, units[rows.start], balanced)
        for i in range(rows.start, rows.stop):
            vote(counts, scales, prior, cells[i], values[i], means[i - rows.start], variance)
        given = y[rows], units[rows], weights[rows]
        score(means, totals, losses, powers, balanced, *given, scores[step])
        add_to_classes(counts, totals, cells[rows], values[rows], y[rows], weights[rows])


@kernel
def score(
    means: np.ndarray,
    totals: np.ndarray,
    losses: np.ndarray,
    powers: np.ndarray,
    balanced: bool,
    y: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Score the powers on one step's mean votes, and add its loss and hits to ``out``."""
    power = best_power(powers, losses, totals, class_scales(totals, units[0], balanced), balanced)
    for i, mean in enumerate(means):
        out[1] += np.argmax(mean) == y[i]
        logits = np.log(mean / mean.max())
        out[0] += _cross_entropy(logits, power, y[i])
        # Each class keeps the losses of about its latest tenth of samples, scaled up to its
        # count. Its early ones, when little was known of it, say nothing about today's votes.
        rate = min(_RECENCY * units[i] / (totals[y[i]] + units[i]), 0.1)
        if weights[i] != units[i]:
            rate = 1 - (1 - rate) ** (weights[i] / units[i])
        for candidate in range(len(powers)):
            loss = totals[y[i]] * _cross_entropy(logits, powers[candidate], y[i])
            losses[candidate, y[i]] += rate * (loss - losses[candidate, y[i]])


@kernel
def _cross_entropy(logits: np.ndarray, power: float, label: int) -> float:
    """For logits whose maximum is 0."""
    norm = 0.0
    for logit in logits:
        if power * logit > -20:
            norm += math.exp(power * logit)
    return math.log(norm) - power * logits[label]

"""The mean-field heads' loops over past predictions. Importing this module loads numba."""

import math

import numpy as np

from bayesfly.common.numerics import LABEL_MARGIN
from bayesfly.kernels.compiler.jit import kernel

_HEAD_START = 3.0  # nats for no correction, so that a short run of hits or misses moves nothing


@kernel
def score_corrections(
    probs: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
    losses: np.ndarray,
    shares: np.ndarray,
    warm_up: int,
    memory: float,
) -> None:
    """Add each row's log loss under every power and share to ``losses``, and count its label.

    The powers double from one row of ``losses`` to the next but one, and the last is 2.
    """
    raised, chances = np.empty(len(counts)), np.empty(len(losses))
    for row in range(len(y)):
        label, seen = y[row], 0.0
        for count in counts:
            seen += count
        if seen >= warm_up:
            for top in range(2):  # square roots lead down from the powers 2 and 1.5
                for other in range(len(counts)):
                    chance = np.float64(probs[row, other])
                    raised[other] = chance * (math.sqrt(chance) if top else chance)
                for power in range(len(losses) - 1 - top, -1, -2):
                    total, own = 0.0, raised[label]
                    for other in range(len(counts)):
                        total += raised[other]
                        raised[other] = math.sqrt(raised[other])
                    chances[power] = own / total
            frequency = (counts[label] + 1 / len(counts)) / (seen + 1)
            kept = 1 - 1 / min(seen / 4, memory / 4)
            for power in range(len(losses)):
                for at, share in enumerate(shares):
                    chance = (1 - share) * chances[power] + share * frequency
                    losses[power, at] = kept * losses[power, at] - math.log(max(chance, 1e-12))
        if seen >= memory:
            for other in range(len(counts)):
                counts[other] *= 1 - 1 / memory
        counts[label] += 1


@kernel
def correct(
    probs: np.ndarray,
    counts: np.ndarray,
    losses: np.ndarray,
    powers: np.ndarray,
    shares: np.ndarray,
) -> None:
    """In place, under the mean power and share, each weighted by its likelihood."""
    least, total, power, share, seen = np.inf, 0.0, 0.0, 0.0, 1.0
    for loss in losses.flat:
        least = min(least, loss)
    for i in range(len(powers)):
        for j in range(len(shares)):
            start = _HEAD_START if powers[i] == 1 and shares[j] == 0 else 0.0
            weight = math.exp(start + least - losses[i, j])
            total, power = total + weight, power + weight * powers[i]
            share += weight * shares[j]
    power, share = power / total, share / total
    for count in counts:
        seen += count
    for row in probs:
        label, total = np.argmax(row), 0.0
        for c in range(len(row)):
            row[c] **= power
            total += row[c]
        rival = 0.0
        for c in range(len(row)):
            row[c] = (1 - share) * row[c] / total + share * (counts[c] + 1 / len(row)) / seen
            rival = max(rival, row[c] if c != label else 0.0)
        if row[label] <= rival:  # the label keeps the lead
            total = 1 + rival * math.exp(LABEL_MARGIN) - row[label]
            row[label] = rival * math.exp(LABEL_MARGIN)
            for c in range(len(row)):
                row[c] /= total


@kernel
def mean_probs(
    mu: np.ndarray, sigma: np.ndarray, cells: np.ndarray, values: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """One code's softmax, (1, classes), averaged over the ``noise`` (draws, 1, classes)."""
    means, deviations, odds = np.zeros((3, len(mu)))
    for c in range(len(mu)):
        mean = variance = 0.0
        for i in range(cells.shape[1]):
            mean += mu[c, cells[0, i]] * values[0, i]
            variance += (sigma[c, cells[0, i]] * values[0, i]) ** 2
        means[c], deviations[c] = mean, math.sqrt(variance)
    probs = np.zeros((1, len(mu)))
    for draw in range(len(noise)):
        largest, total = -np.inf, 0.0
        for c in range(len(mu)):
            odds[c] = means[c] + deviations[c] * noise[draw, 0, c]
            largest = max(largest, odds[c])
        for c in range(len(mu)):
            odds[c] = math.exp(odds[c] - largest)
            total += odds[c]
        for c in range(len(mu)):
            probs[0, c] += odds[c] / (total * len(noise))
    return probs

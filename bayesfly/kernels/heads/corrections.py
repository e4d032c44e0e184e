"""The mean-field heads' loops over past predictions. Importing this module loads numba."""

import math

import numpy as np

from bayesfly.kernels.compiler.jit import kernel


@kernel
def mix_compartments(
    probs: np.ndarray,
    y: np.ndarray,
    hits: np.ndarray,
    sharpness: float,
    discount: float,
    scores: np.ndarray,
    mixture: np.ndarray,
) -> None:
    """Score the mixture of ``probs`` (compartments, rows, classes) step by step, and count hits.

    The mixed probabilities go to ``mixture``, (rows, classes), which starts at zero.
    """
    batch = len(y) // len(scores)
    for step in range(len(scores)):
        weights = np.exp(sharpness * (hits - hits.max()))
        weights /= weights.sum()
        for row in range(step * batch, (step + 1) * batch):
            mixed = mixture[row]
            for part in range(len(hits)):
                for label in range(len(mixed)):
                    mixed[label] += weights[part] * probs[part, row, label]
                hits[part] = discount * hits[part] + (np.argmax(probs[part, row]) == y[row])
            scores[step, 0] -= math.log(max(mixed[y[row]], 1e-30))
            scores[step, 1] += np.argmax(mixed) == y[row]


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

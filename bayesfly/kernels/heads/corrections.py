"""The mean-field heads' loops over past predictions. Importing this module loads numba."""

import math

import numpy as np

from bayesfly.kernels.compiler.jit import kernel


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

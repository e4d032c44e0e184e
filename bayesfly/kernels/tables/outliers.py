"""Tell an outlying target from a large one that recurs.

A stream's three largest distances from its centre are remembered, and fade. A target is an outlier
if it lies several times as far out as the least of the three. Outliers are remembered too, so the
fourth of a kind is let through, and a rare large claim keeps its share of the mean.
"""

import math

import numpy as np

from bayesfly.kernels.compiler.jit import entry, subroutine
from bayesfly.kernels.records import LARGEST_KEPT as KEPT

MARGIN = 4.0
_FADING = 1 - 1 / 5000  # a row
ENOUGH = 100  # rows, before which even three equal targets do not make a different one an outlier


@subroutine
def note(largest: np.ndarray, distance: float) -> None:
    """``largest`` is in falling order. It holds powers of two, faded, so never a target itself."""
    distance = 2.0 ** round(math.log2(distance)) if distance > largest[KEPT - 1] else 0.0
    for i in range(KEPT):
        largest[i], distance = _FADING * max(largest[i], distance), min(largest[i], distance)


@entry
def find(largest: np.ndarray, distances: np.ndarray, seen: int, outliers: np.ndarray) -> None:
    """Mark the rows in which any output is an outlier, judging each by the rows before it."""
    for row in range(len(distances)):
        for output in range(distances.shape[1]):
            fence = MARGIN * largest[output, KEPT - 1]
            if distances[row, output] > fence and (fence > 0 or seen + row >= ENOUGH):
                outliers[row] = True
            note(largest[output], distances[row, output])

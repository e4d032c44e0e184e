"""The kernel that finds out whether a class has stopped appearing. Importing this loads numba."""

import math

import numpy as np

from bayesfly.kernels.compiler.jit import kernel

# A class's row of the table.
ROWS, FIRST, LAST, LONGEST_GAP, WAS_ABSENT, RECURS = range(6)
FIELDS = 6
# The verdicts: no class is absent, absent ones tend to come back soon, or they do not.
PRESENT, RECURRING, GONE = range(3)
_SURPRISE = 16.0  # in nats. A shuffled stream gets there about once in ten million checks.
_MOST_PATIENCE = 1000.0  # rows


@kernel
def tally(
    table: np.ndarray, y: np.ndarray, seen: int, batch: int, period: int, age: float, verdict: int
) -> tuple[int, int]:
    """Count steps of labels into ``table``, until the verdict changes. Returns the steps and it.

    The verdict is renewed by each step that passes a multiple of ``period`` rows. A class of n rows
    is absent if its wait is unlikely for a shuffled stream, (1 + wait / span)^(1 - n), is twice any
    that it has come back from, and has not passed ``age``, at which the class is forgotten.
    """
    for step in range(len(y) // batch):
        for row in range(step * batch, (step + 1) * batch):
            own = table[y[row]]
            seen += 1
            if own[ROWS] == 0:
                own[FIRST] = own[LAST] = seen
            gap = seen - own[LAST]
            if own[WAS_ABSENT]:
                own[WAS_ABSENT], own[RECURS] = 0.0, 1.0 if gap < 2 * _MOST_PATIENCE else 0.0
            own[ROWS], own[LAST], own[LONGEST_GAP] = own[ROWS] + 1, seen, max(own[LONGEST_GAP], gap)
        if seen % period < batch:
            absent, recurring, classes = 0, 0.0, 0
            for own in table:
                wait, patience = seen - own[LAST], min(2 * own[LONGEST_GAP], _MOST_PATIENCE)
                if own[ROWS] > 1 and wait <= age:
                    recurring, classes = recurring + own[RECURS], classes + 1
                    surprise = (own[ROWS] - 1) * math.log1p(wait / (own[LAST] - own[FIRST]))
                    if wait > max(period, patience) and surprise > _SURPRISE:
                        own[WAS_ABSENT], absent = 1.0, absent + 1
            found = PRESENT if not absent else RECURRING if 4 * recurring >= classes else GONE
            if found != verdict:
                return step + 1, found
    return len(y) // batch, verdict

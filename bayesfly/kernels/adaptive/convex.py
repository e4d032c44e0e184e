"""A regression's stack for labels that come long after their rows were predicted.

All rows of a batch meet the same readouts, so a few batches say little about weights of either
sign that would cancel the readouts' errors. The weights are therefore those of the best convex
combination of the scores and the running mean (stacked regression, after Breiman). With E the mean
product of their errors, they are v / sum(v), where v >= 0 minimises v E v / 2 - sum(v).
"""

from typing import Any

import numpy as np

from bayesfly.kernels.adaptive import stacking
from bayesfly.kernels.adaptive.state import LAST, NETWORK, SCORES
from bayesfly.kernels.compiler.jit import subroutine

LONG = 32  # the horizon from which this takes the place of the Kalman filter
_MEMORY = 10  # horizons
_CAUTION = 0.3  # the share by which a score's excess over the best one's error is overstated
_PAST_PENALTY = 0.5  # added to the error of a past target, which a batch tries only once
_QUICKEST = NETWORK - 1  # the filter that remembers a few rows, and so counts as such a target
_SWEEPS = 60


@subroutine
def note(stack: Any, scores: np.ndarray, target: float, weight: float, horizon: int) -> None:
    """The ``weight`` is over the stack's recent squared error, so a bad spell cannot dominate."""
    errors, keep = stack.errors, 1 - 1 / (_MEMORY * horizon)
    for i in range(SCORES + 1):
        error = (target - scores[i] if i < SCORES else target) * weight
        for j in range(SCORES):
            errors[i, j] = keep * errors[i, j] + error * (target - scores[j])
        errors[i, SCORES] = keep * errors[i, SCORES] + error * target


@subroutine
def solve(stack: Any, params: Any, shares: np.ndarray) -> None:
    """By coordinate descent, in the scratch ``shares``."""
    errors, best = stack.errors, stack.errors[0, 0]
    for i in range(SCORES + 1):
        best, shares[i] = min(best, errors[i, i]), 0.0
    if not best > 0:
        return
    total = 0.0
    for _ in range(_SWEEPS):
        total = 0.0
        for i in range(SCORES + 1):
            pull = best
            for j in range(SCORES + 1):
                pull -= errors[i, j] * shares[j] if j != i else 0.0
            is_past = LAST <= i < SCORES or i == _QUICKEST
            margin = _CAUTION * (errors[i, i] - 0.99 * best) + _PAST_PENALTY * best * is_past
            shares[i] = max(pull, 0.0) / (errors[i, i] + margin)
            total += shares[i]
    for i in range(SCORES):
        params.weights[i] = shares[i] / total
    stacking.drop_fallback(stack, params)

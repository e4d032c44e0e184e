"""Say "I don't know" to the least familiar inputs."""

import bisect
import math
from collections import deque
from typing import Any

import numpy as np

from bayesfly.common import checks
from bayesfly.evaluation._arrays import joined


class Abstainer:
    """Rejects a chosen fraction of a stream, by a threshold on novelty that follows drift.

    The threshold is a quantile of the latest scores. A quantile lags behind a trend, so its level
    is corrected by the rejections that were really made.

    Args:
        rate: The fraction to reject.
        window: The number of recent scores that set the threshold.

    >>> abstainer = Abstainer(rate=0.1)
    >>> rejected = abstainer.update(np.random.default_rng(0).random(5000))
    >>> round(float(rejected.mean()), 2), abstainer.rejects([0.5, 0.99]).tolist()
    (0.1, [False, True])
    """

    def __init__(self, rate: float = 0.1, window: int = 500) -> None:
        self.rate = checks.real("rate", rate, 0, 1)
        self.window = checks.count("window", window)
        self._level = 1 - self.rate
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    @property
    def threshold(self) -> float:
        """Scores above it are rejected. It is infinite until enough of them have been seen."""
        rank = math.ceil(self._level * (len(self._sorted) + 1))
        if rank > len(self._sorted):
            return math.inf
        return self._sorted[rank - 1] if rank > 0 else -math.inf

    def rejects(self, novelty: Any) -> np.ndarray:
        """Which of these scores lie above the threshold, which stays as it is."""
        return joined(novelty, "novelty") > self.threshold

    def update(self, novelty: Any) -> np.ndarray:
        """Judge each score by those before it, then take it in. Returns which were rejected."""
        rejected = []
        for score in joined(novelty, "novelty").tolist():
            rejected.append(score > self.threshold)
            self._level += (rejected[-1] - self.rate) / self.window
            self._recent.append(score)
            bisect.insort(self._sorted, score)
            if len(self._recent) > self.window:
                del self._sorted[bisect.bisect_left(self._sorted, self._recent.popleft())]
        return np.array(rejected)


def accuracy_coverage(novelty: Any, correct: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold on novelty, the fraction of rows that is answered, and their accuracy.

    >>> accuracy_coverage([0.1, 0.9, 0.2, 0.2], [True, False, True, True])
    (array([0.25, 0.75, 1.  ]), array([1.  , 1.  , 0.75]))
    """
    scores, hits = joined(novelty, "novelty"), joined(correct, "correct")
    if len(scores) != len(hits):
        raise ValueError(f"novelty and correct differ in length: {len(scores)} and {len(hits)}")
    if not np.isin(hits, (0, 1)).all():
        raise ValueError("correct must be true or false for each row, such as labels == y")
    _, group, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    answered = sizes.cumsum()
    return answered / len(scores), np.bincount(group, hits).cumsum() / answered

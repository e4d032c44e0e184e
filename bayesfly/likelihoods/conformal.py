"""Sets of classes that hold the true one at a given rate."""

from typing import NamedTuple

import numpy as np

_KEPT = 6000
# The scores' weights decay over this share of the stream, so that an early model's fade fast.
_LATEST, _SHORTEST, _LONGEST = 1 / 8, 100, 1500
_SUREST = 1 - 1e-6  # above it, float32 probabilities differ by rounding alone


class ConformalScores(NamedTuple):
    """The probability that each of the latest rows' classes got before the row was learned.

    Attributes:
        hits: Those probabilities, the newest last. The array is never written to.
        seen: How many there have been in all.
    """

    hits: np.ndarray = np.zeros(0, np.float32)
    seen: int = 0

    def extended(self, hits: np.ndarray) -> "ConformalScores":
        kept = np.concatenate([self.hits, hits], dtype=np.float32)[-_KEPT:]
        return ConformalScores(kept, self.seen + len(hits))

    def sets(self, probs: np.ndarray, level: float) -> np.ndarray:
        """The classes whose probability reaches the scores' lower weighted quantile.

        The row that is asked about counts as one more score, of 0. So while the scores are too few
        to vouch for a level, every class is in the set.
        """
        memory = np.clip(_LATEST * self.seen, _SHORTEST, _LONGEST)
        weights = np.exp(np.arange(-len(self.hits), 1) / memory)
        scores = np.append(self.hits, 0.0)
        order = np.argsort(scores, kind="stable")
        below = np.cumsum(weights[order]) / weights.sum()
        place = max(int(np.searchsorted(below, 1 - level, side="right")) - 1, 0)
        return probs >= min(scores[order[place]], _SUREST)


def sets_by_mass(probs: np.ndarray, level: float) -> np.ndarray:
    """The likeliest classes, up to ``level`` of each row's probability (Romano et al., 2020).

    The class that crosses the level is taken at the rate which makes that exact. The chance comes
    from the low digits of the row's probabilities, so that an answer repeats.
    """
    order = np.argsort(-probs, axis=-1, kind="stable")
    ranked = np.take_along_axis(probs, order, -1).astype(np.float64)
    chance = 1000 * np.log(ranked[..., 1:2] + 1e-300).sum(-1, keepdims=True) % 1
    found = np.empty(probs.shape, bool)
    np.put_along_axis(found, order, ranked.cumsum(-1) - (1 - chance) * ranked <= level, -1)
    return found

"""Sets and intervals that hold the truth at a given rate, and a temperature for probabilities."""

from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bayesfly.likelihoods.outputs import Calibration, IntervalScale

_KEPT = 6000
# The scores' weights decay over this share of the stream, so that an early model's fade fast.
_LATEST, _SHORTEST, _LONGEST = 1 / 8, 100, 1500
_SUREST = 1 - 1e-6  # above it, float32 probabilities differ by rounding alone
_ENOUGH, _TAIL = 16, 3.0  # errors to scale an interval by, and those beyond a level to vouch for it
_POWERS = np.geomspace(1 / 8, 8, 97)
_AROUND = np.linspace(-1, 1, 9)
_FADES_IN = 2000  # further rows, in which the model outgrows a temperature


class ConformalScores(NamedTuple):
    """The probability that each of the latest rows' classes got before the row was learned.

    In regression it is the size of each error instead, in predictive standard deviations.

    Attributes:
        hits: Those probabilities, the newest last. The array is never written to.
        seen: How many there have been in all.
        power: The inverse temperature that suited held-out rows.
        since: What ``seen`` was then.
    """

    hits: np.ndarray = np.zeros(0, np.float32)
    seen: int = 0
    power: float = 1.0
    since: int = 0

    @classmethod
    def of_held_out(cls, probs: np.ndarray, y: np.ndarray) -> "ConformalScores":
        """From one model's probabilities, whose scores therefore all count about the same.

        The power makes the mean confidence equal the accuracy, with one more miss and one more
        hit. Among the powers that come within one standard error, it is the nearest to 1.
        """
        accuracy = (np.sum(probs.argmax(1) == y) + 1) / (len(y) + 2)
        gaps = np.array([abs(_raised(p, probs).max(1).mean() - accuracy) for p in _POWERS])
        fits = _POWERS[gaps <= max(gaps.min(), np.sqrt(accuracy * (1 - accuracy) / len(y)))]
        power, seen = float(fits[np.abs(np.log(fits)).argmin()]), round(_LONGEST / _LATEST)
        return cls(probs[np.arange(len(y)), y].astype(np.float32), seen, power, seen)

    @classmethod
    def of_held_out_errors(cls, errors: np.ndarray) -> "ConformalScores":
        return cls(errors.astype(np.float32)[-_KEPT:], round(_LONGEST / _LATEST))

    @property
    def interval_scale(self) -> IntervalScale | None:
        return self._half_width if len(self.hits) >= _ENOUGH else None

    def _half_width(self, level: float) -> float:
        """The errors' quantile, smoothed over its own standard error. Past them, a normal tail."""
        order = np.argsort(self.hits, kind="stable")
        weights = self._weights()[:-1][order]
        weights /= weights.sum()
        count = 1 / np.square(weights).sum()
        within = min(level, 1 - _TAIL / count)
        places = (weights.cumsum() - weights / 2) * count / (count + 1)
        asked = within + _AROUND * np.sqrt(within * (1 - within) / count)
        found = np.exp(np.interp(asked, places, np.log(self.hits[order] + 1e-12)).mean())
        normal = NormalDist().inv_cdf
        return float(found * normal((1 + level) / 2) / normal((1 + within) / 2))

    def _weights(self) -> np.ndarray:
        """Of each score, and last of the row that is asked about."""
        memory = np.clip(_LATEST * self.seen, _SHORTEST, _LONGEST)
        return np.exp(np.arange(-len(self.hits), 1) / memory)

    @property
    def calibration(self) -> Calibration | None:
        power = self.power ** np.exp((self.since - self.seen) / _FADES_IN)
        return None if abs(power - 1) < 1e-3 else partial(_raised, power)

    def extended(self, hits: np.ndarray) -> "ConformalScores":
        kept = np.concatenate([self.hits, hits], dtype=np.float32)[-_KEPT:]
        return self._replace(hits=kept, seen=self.seen + len(hits))

    def sets(self, probs: np.ndarray, level: float) -> np.ndarray:
        """The classes whose probability reaches the scores' lower weighted quantile.

        The row that is asked about counts as one more score, of 0. So while the scores are too few
        to vouch for a level, every class is in the set.
        """
        weights, scores = self._weights(), np.append(self.hits, 0.0)
        order = np.argsort(scores, kind="stable")
        below = np.cumsum(weights[order]) / weights.sum()
        place = max(int(np.searchsorted(below, 1 - level, side="right")) - 1, 0)
        return probs >= min(scores[order[place]], _SUREST)


def _raised(power: float, probs: np.ndarray) -> np.ndarray:
    raised = (probs / probs.max(1, keepdims=True)).astype(np.float64) ** power
    return raised / raised.sum(1, keepdims=True)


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

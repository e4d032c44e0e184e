"""A running mean and variance that forget, and are the same however the rows are cut into calls."""

from typing import NamedTuple

import numpy as np

_PERIOD = 256  # rows between two applications of forgetting
_LONGEST = 20_000  # rows, so that no stretch of the stream counts for good


class Moments(NamedTuple):
    """Of each column of the rows so far.

    Attributes:
        sums: (5, width): the rows seen, an origin near the mean, and the weighted sums of the
            zeroth, first and second powers about it. The array is never written to.
    """

    sums: np.ndarray

    @classmethod
    def of(cls, width: int) -> "Moments":
        return cls(np.zeros((5, width)))

    @classmethod
    def given(cls, rows: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> "Moments":
        return cls(np.stack([rows, mean, rows, 0 * mean, rows * variance]))

    @property
    def mean(self) -> np.ndarray:
        _, origin, mass, first, _ = self.sums
        return origin + first / mass

    @property
    def variance(self) -> np.ndarray:
        _, _, mass, first, second = self.sums
        return (second / mass - (first / mass) ** 2).clip(0)

    def extended(self, rows: np.ndarray, window: float) -> "Moments":
        sums = self.sums.copy()
        while len(rows):
            seen = int(sums[0, 0])
            # The origin moves to the mean after 2, 4, 8, ... rows, so it is no row's own value.
            due = min(2 ** seen.bit_length(), seen + _PERIOD - seen % _PERIOD)
            part, rows = rows[: due - seen], rows[due - seen :]
            if not seen:
                sums[1] = part[0]
            powers = (part - sums[1])[:, None] ** np.arange(3)[:, None]
            sums[2:] = np.cumsum(np.concatenate([sums[None, 2:], powers]), 0)[-1]  # in order
            sums[0] += len(part)
            if sums[0, 0] == due:
                _recentre(sums)
            if sums[0, 0] % _PERIOD == 0:
                sums[2:] *= np.exp(-_PERIOD / min(window, _LONGEST))
        return Moments(sums)


def _recentre(sums: np.ndarray) -> None:
    _, origin, mass, first, second = sums
    shift = (origin + first / mass) - origin  # as far as the origin can move after rounding
    second += shift * (mass * shift - 2 * first)
    first -= mass * shift
    origin += shift

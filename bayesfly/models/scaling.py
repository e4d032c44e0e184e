"""A centre and a gain for a stream's columns, which stay at 0 and 1 while they roughly suit it."""

from typing import NamedTuple

import numpy as np

# The rows of the table. The sums are over the rows since the last check, in scaled units.
_CENTRE, _GAIN, _COUNT, _SUM, _SQUARES, _CLIPPED_SUM, _CLIPPED_SQUARES, _CLIPS = range(8)
_CLIP = 10.0
_EARLY = 512  # rows. Up to here each one counts, and the scale is checked at each power of two.
# After that, the rows between two checks and between two samples. A table that needed a scale is
# watched more closely: its slow columns outgrow what the first rows showed.
_PACE, _CLOSE_PACE = (2048, 61), (256, 7)
_WIDE, _FEW = 64, 8  # columns, which may then share a unit; and rows, which show no spread


class RunningScale(NamedTuple):
    """Early on it follows the stream. Later only a gross misfit moves it, as learning rests on it.

    Attributes:
        table: (8, width). It is never written to.
        seen: The rows that have passed.
        label: The class of all rows so far, -1 if there were several or none, or -2 before any.
        applied: Whether the scale has moved from 0 and 1.
    """

    table: np.ndarray
    seen: int = 0
    label: int = -2
    applied: bool = False

    @classmethod
    def of(cls, width: int) -> "RunningScale":
        return cls(np.eye(8)[_GAIN, :, None].repeat(width, 1))

    @classmethod
    def from_array(cls, array: np.ndarray) -> "RunningScale":
        return cls(array[3:].reshape(8, -1).copy(), int(array[0]), int(array[1]), bool(array[2]))

    def array(self) -> np.ndarray:
        return np.r_[self.seen, self.label, self.applied, self.table.ravel()]

    @property
    def affine(self) -> np.ndarray:
        """The centre and the gain, (2, width)."""
        return self.table[:_COUNT]

    @property
    def is_early(self) -> bool:
        return self.seen < _EARLY

    @property
    def rows_to_check(self) -> int:
        """How many more rows bring the next check, the last of them included."""
        period = 1 << self.seen.bit_length() if self.is_early else self.pace[0]
        return period - self.seen % period

    @property
    def pace(self) -> tuple[int, int]:
        return _CLOSE_PACE if self.applied and self.table.shape[1] < _WIDE else _PACE

    def observed(self, rows: np.ndarray, labels: np.ndarray | None) -> "RunningScale":
        """With these rows in its sums, which are the same however a stream is cut."""
        early, seen, label = max(_EARLY - self.seen, 0), self.seen + len(rows), self.label
        if label != -1:
            label = -1 if labels is None else int(labels[0]) if label == -2 else label
            label = label if labels is None or (labels == label).all() else -1
        first = early + -(self.seen + early + 1) % (stride := self.pace[1])
        if not early and first >= len(rows):
            return RunningScale(self.table, seen, label, self.applied)
        table, sampled = self.table.copy(), np.concatenate([rows[:early], rows[first::stride]])
        for z in (sampled.reshape(len(sampled), -1) - table[_CENTRE]) * table[_GAIN]:
            clipped = z.clip(-_CLIP, _CLIP)
            table[_COUNT] += 1
            table[_SUM:] += z, z * z, clipped, clipped * clipped, z != clipped
        return RunningScale(table, seen, label, self.applied)

    def checked(self, early: bool, length_matters: bool, reluctant: bool) -> "RunningScale":
        """With the scale that its latest rows call for.

        Args:
            early: `is_early`, as of before those rows' step.
            length_matters: Whether the model would notice a factor on all columns.
            reluctant: Whether a late change costs the model what it has learned.
        """
        table, count, applied = self.table.copy(), self.table[_COUNT, 0], self.applied
        sums, move = table[_SUM:] / max(count, 1), None
        # Under a scale that suits, the rare large values are outliers.
        wild = sums[4] > 1 / 4
        mean, square = np.where(wild | (not applied), sums[:2], sums[2:4])
        variance = (square - mean**2) * (square - mean**2 > 1e-13 * square)
        if early and (applied or self._misfits(sums[2], sums[3], length_matters)):
            if applied and count > _FEW:
                # The present scale stands for the earlier half of the rows, if it is near.
                near = (square if len(mean) < _WIDE else square.mean()) > 1 / 16
                variance = np.where(near, (1 + variance) / 2 + mean**2 / 4, variance)
                mean = np.where(near, mean / 2, mean)
            move = shift, spread = _standardising(mean, variance, count, least=float(applied))
            if applied and np.abs(np.log(spread)).max() < 0.25 and np.abs(shift).max() < 0.5:
                move = None
        elif not early and count:
            outgrown = (sums[4] > 1 / 2) & (square > (30 if reluctant else _CLIP) ** 2)
            size = np.sqrt(sums[3].mean())
            wide = len(mean) >= _WIDE  # then many columns may be sparse
            shrunk = not reluctant and 0 < size < 0.02
            if length_matters and (shrunk or (size > 4 if wide else outgrown.all())):
                move = _standardising(mean, variance, count, least=1.0)
            elif outgrown.any() and (
                size < 2 or not wide
            ):  # so that the old range and the new one both fit
                move = outgrown * mean / 2, np.where(outgrown, np.sqrt(square), 1)
        if move is not None:
            table[_CENTRE] += move[0] / table[_GAIN]
            finest = 1e-7 * np.abs(table[_CENTRE]) + 1e-30  # that float32 can resolve
            table[_GAIN] = np.minimum(table[_GAIN] / move[1], 1 / finest)
        table[_COUNT:] *= 0 if self.is_early or move is not None else 1 / 4
        return self._replace(table=table, applied=applied or move is not None)

    def _misfits(self, mean: np.ndarray, square: np.ndarray, length_matters: bool) -> bool:
        """Whether columns with these clipped moments are too far from standard to learn from."""
        count, variance = self.table[_COUNT, 0], (square - mean**2).clip(0)
        size, spread = np.sqrt([square.mean(), variance.mean()])
        # One class may well be a tight cluster to one side, and a few rows may well be alike.
        wide = len(mean) >= _WIDE
        mixed = self.label == -1 and count >= (_FEW if wide else 64)
        aside = abs(mean.mean()) > (0.67 if mixed else 0.9) * size
        if wide:
            off_scale = size > 0 and not 0.12 < size < 2.2 and length_matters
            uneven = count >= _FEW and (square > 36).any() and np.median(square[square > 0]) < 9
        elif count < _FEW:
            return bool(size > 6 or (count > 1 and 0 < size < 1e-3))
        else:
            off_scale, aside = size > 0 and not 0.2 < size < 3, aside and mixed and len(mean) > 2
            faint = (variance > square / 20) & (square < 0.001)
            uneven = (square > 25).any() or (mixed and faint.any())
        return bool(off_scale or aside or uneven or (mixed and 0 < spread < 0.2 * size))


def _standardising(
    mean: np.ndarray, variance: np.ndarray, count: float, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """A centre and a spread for each column.

    Many columns in one unit, as pixels and embeddings are, share theirs. Scaling them apart would
    blow up those that rarely vary.
    """
    deviation, ones = np.sqrt(variance), np.ones_like(mean)
    varying = deviation[deviation > 0]
    if len(mean) >= _WIDE and (
        count < _FEW or not varying.size or varying.max() < 10 * np.median(varying)
    ):
        whole, within = np.sqrt(variance.mean() + mean.var()), np.sqrt(variance.mean())
        if count >= _FEW and 0 < within < whole / 3:
            return mean, within * ones
        return mean.mean() * ones, (whole or 1) * ones
    # A constant column has shown no scale, so it gets one that keeps it from swamping the others.
    guess = np.maximum(np.abs(mean), least)
    return mean, np.where((deviation > 0) & (count >= 4), deviation, np.where(guess, guess, 1))

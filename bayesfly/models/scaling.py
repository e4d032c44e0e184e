"""Let the package's own networks set the scale of their inputs and targets from the stream.

A column's centre and gain stay at 0 and 1 while they roughly suit it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from bayesfly.common.batch import Batch, are_class_labels
from bayesfly.common.state import State
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.ood.detector import OODDetector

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

    def state_dict(self) -> State:
        """One array, whose key is just the prefix that its owner gives it."""
        return {"": np.r_[self.seen, self.label, self.applied, self.table.ravel()]}

    @classmethod
    def from_state_dict(cls, state: State) -> "RunningScale":
        (seen, label, applied), table = np.split(state[""], [3])
        return cls(table.reshape(8, -1).copy(), int(seen), int(label), bool(applied))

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


Scales = dict[str, RunningScale]  # of a network's "inputs" and "targets"


class Scaler:
    """Feeds a network's running scales, and puts them into its end layers.

    A step that brings a check is learned under the scale that its own rows have led to.

    Args:
        ends: For "inputs" and "targets", the scales of the network that meets them, and its layer.
        detector: It holds inputs as they are scaled.
        closed_form: Whether the network's head learns so.
    """

    def __init__(
        self, ends: dict[str, tuple[Scales, Any]], detector: OODDetector, closed_form: bool
    ) -> None:
        self._ends, self._detector, self._closed_form = ends, detector, closed_form
        self._input_scales = ends["inputs"][0] if "inputs" in ends else {}
        self._applied: tuple[object, np.ndarray | None] = None, None

    @property
    def applied(self) -> np.ndarray | None:
        """The inputs' centre and gain, (2, width), unless they are left as they come."""
        scale = self._input_scales.get("inputs")
        if scale is None or not scale.applied:
            return None
        if scale.table is not self._applied[0]:
            self._applied = scale.table, scale.affine.astype(np.float32)
        return self._applied[1]

    def scales(self) -> Scales:
        """Those that it follows."""
        return {name: own[name] for name, (own, _) in self._ends.items() if name in own}

    def start(self, batch: Batch, likelihood: Likelihood) -> None:
        """Before a model's first step: begin to follow, unless its weights rest on the scale."""
        if not all(_is_fresh(layer) for _, layer in self._ends.values()):
            return
        targets = batch.y if likelihood._needs_standard_targets else None
        for name, (own, layer) in self._ends.items():
            rows = batch.x if name == "inputs" else targets
            width = layer.in_features if name == "inputs" else layer.out_features
            if isinstance(rows, np.ndarray) and rows.dtype.kind == "f" and rows[0].size == width:
                own.setdefault(name, RunningScale.of(width))

    def observe(self, batch: Batch, scales: Scales) -> None:
        """Add rows to the present `scales`."""
        labels = batch.y if are_class_labels(batch.y) else None
        for name, scale in scales.items():
            rows = batch.x if name == "inputs" else batch.y
            if isinstance(rows, np.ndarray) and rows.size == len(rows) * scale.table.shape[1]:
                self._ends[name][0][name] = scale.observed(rows, labels)

    def check(self, step: Batch, scales: Scales, likelihood: Likelihood) -> None:
        """`observe` the step that brings a check, and move each scale that is due to."""
        self.observe(step, scales)
        for name, scale in self.scales().items():
            earlier, layer = scales[name], self._ends[name][1]
            if earlier.rows_to_check <= len(step.y) and scale is not earlier:
                moved = scale.checked(earlier.is_early, _heeds_length(layer), self._closed_form)
                self.set(name, moved, likelihood)

    def set(self, name: str, scale: RunningScale, likelihood: Likelihood) -> None:
        own, layer = self._ends[name]
        (old_centre, old_gain), (centre, gain) = own[name].affine, scale.affine
        sketch = self._detector.sketch
        own[name] = scale
        if (centre == old_centre).all() and (gain == old_gain).all():
            return
        neutral = not scale.applied
        if name == "targets":
            gain = np.exp2(np.log2(gain).round())  # so that the noise changes units exactly
            layer._set_scale(
                "output_scale", None if neutral else torch.tensor(np.stack([centre, gain]))
            )
            likelihood._restart(gain)
            return
        if isinstance(layer, FlyExpansion):
            layer.centre.copy_(torch.from_numpy(centre))
            layer.gain.copy_(torch.from_numpy(gain))
        else:
            layer._set_scale("input_scale", None if neutral else torch.from_numpy(scale.affine))
        if sketch is not None and not sketch.of_features and sketch.width == len(gain):
            sketch.rescale(gain / old_gain, (old_centre - centre) * gain)


def rows_to_check(scales: Scales) -> float:
    """How many more rows bring the next check of any."""
    return min([scale.rows_to_check for scale in scales.values()]) if scales else math.inf


def _is_fresh(layer: nn.Module) -> bool:
    """Whether neither `adapt` nor an optimizer has been at work."""
    if isinstance(layer, FlyExpansion):
        return not layer.centre.any() and bool((layer.gain == 1).all())
    found = (m for m in layer.modules() if isinstance(m, GaussianParameter))
    return all(g.mu.grad is None and g.sigma.min() == g.sigma.max() for g in found)


def _heeds_length(layer: nn.Module) -> bool:
    return not isinstance(layer, FlyExpansion) or layer.offsets is not None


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

"""Warn when early inputs or targets are on a bad scale, and the model is not one that sets its own.

Capped steps never diverge, so a bad scale would otherwise end silently at chance level.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.batch import Batch
from bayesfly.inference.backends.binding import Binding
from bayesfly.models.expansion import FlyExpansion

_ROWS = 256  # looked at, at the start of a learner's life
_ENOUGH = 8  # rows before anything but a gross excess is judged
_ADVICE = "Standardise them to a mean of 0 and a deviation of 1"


@dataclass
class ScaleCheck:
    """Looks at the first rows of a stream, and warns at most once."""

    _x: list[np.ndarray] = field(default_factory=list)
    _y: list[np.ndarray] = field(default_factory=list)
    _seen: int = 0

    def look(self, binding: Binding, batch: Batch) -> bool:
        """Returns whether it wants further rows."""
        structure, room, before, x, y = (
            binding.model.structure,
            _ROWS - self._seen,
            self._seen,
            batch.x,
            batch.y,
        )
        first = structure.expansion or next(m for m in binding.module.modules() if not m._modules)
        self._seen += len(y)
        scales = binding.model.scaler.scales()
        scaled = "inputs" in scales or "Norm" in type(first).__name__
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and not scaled:
            rows = x[:room].reshape(min(room, len(x)), -1)
            if isinstance(first, FlyExpansion):
                rows = (rows - first.centre.numpy(force=True)) * first.gain.numpy(force=True)
            if self._x and self._x[0].shape[1] != rows.shape[1]:
                self._x = []
            self._x.append(rows.copy())
        scaled = "targets" in scales or structure.closed_form
        if binding.likelihood._needs_standard_targets and not scaled:
            self._y.append(y[:room].reshape(min(room, len(y)), -1).copy())
        # Judge each time the count passes a power of two.
        fault = self._seen.bit_length() > before.bit_length() and self._judge(first)
        if fault:
            checks.warn(f"{fault}, a scale at which learning may fail. {_ADVICE}.")
        return not fault and self._seen < _ROWS

    def __getstate__(self) -> dict[str, Any]:
        """Without the rows. A copy starts over."""
        return vars(ScaleCheck())

    def _judge(self, first: nn.Module) -> str | None:
        fault = _judge_inputs(np.concatenate(self._x, dtype=float), first) if self._x else None
        if fault or not self._y or self._seen < _ENOUGH:
            return fault
        for rms in np.sqrt(np.mean(np.concatenate(self._y, dtype=float) ** 2, axis=0)):
            if rms > 10 or 0 < rms < 0.05:
                return f"The targets have a root mean square of {rms:.3g}"
        return None


def _judge_inputs(x: np.ndarray, first: nn.Module) -> str | None:
    squares = np.square(x)
    rms, enough = np.sqrt(squares.mean()), len(x) >= _ENOUGH
    length_matters = True
    if isinstance(first, FlyExpansion):
        length_matters = first.offsets is not None or not first.unit_length
        if first.centre.any() or (first.gain != 1).any():  # adapt has chosen the scale already
            far = enough and np.sqrt(np.median(squares.mean(axis=1))) > 30
            return f"After adapt, the inputs have a root mean square of {rms:.3g}" if far else None
    if length_matters and (rms > 30 or (enough and (rms > 5 or 0 < rms < 0.05))):
        return f"The inputs have a root mean square of {rms:.3g}"
    if not enough or rms == 0:
        return None
    # Zeros are left out, so that a rarely lit pixel does not count as a tiny feature.
    lit = np.count_nonzero(x, axis=0)
    used = np.flatnonzero(lit)
    sizes = np.sqrt(squares.sum(axis=0)[used] / lit[used])
    # Nor does one that centring has left at a small constant.
    lively = sizes[np.mean(x[1:] != x[:-1], axis=0)[used] > 0.5]
    # An embedding has a few dimensions that training has switched off, and does well without them.
    least = np.sort(np.append(lively, sizes.max()))[len(lively) // 64]
    if sizes.max() > 100 * least:
        return (
            f"The inputs' feature {used[sizes.argmax()]} is of size {sizes.max():.3g} "
            f"and another of size {least:.3g}"
        )
    if 0 < (spread := np.sqrt(x.var(axis=0).mean())) < 0.05 * rms:
        return f"The inputs vary by only {spread:.3g} around values of size {rms:.3g}"
    return None

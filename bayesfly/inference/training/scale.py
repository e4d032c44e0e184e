"""Warn when early inputs or targets are on a scale that the model will fail to learn from.

Capped steps never diverge, so a bad scale would otherwise end silently at chance level.
"""

import numpy as np
from torch import nn

from bayesfly.common import checks
from bayesfly.common.inputs import Inputs

_ROWS = 256  # watched at the start of a learner's life
_ENOUGH = 8  # rows before anything but a gross excess is judged
_ADVICE = "Standardise them to a mean of 0 and a deviation of 1"


class ScaleWatch:
    """Looks at the first rows of a stream, and warns at most once."""

    def __init__(self, model: nn.Module) -> None:
        first = next((m for m in model.modules() if not list(m.children())), model)
        self._normalises = "Norm" in type(first).__name__
        self._any_length = bool(getattr(first, "unit_length", False))
        self._gain = getattr(first, "gain", None)
        self._centre = getattr(first, "centre", None)
        self._offsets = getattr(first, "offsets", None) is not None
        self._x: list[np.ndarray] = []
        self._y: list[np.ndarray] = []
        self._seen = 0
        self.watching = True

    def look(self, x: Inputs, y: np.ndarray) -> None:
        room, before = _ROWS - self._seen, self._seen
        self._seen += len(y)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and not self._normalises:
            rows = x[:room].reshape(min(room, len(x)), -1)
            if self._gain is not None and self._centre is not None:
                rows = (rows - self._centre.numpy(force=True)) * self._gain.numpy(force=True)
            if self._x and self._x[0].shape[1] != rows.shape[1]:
                self._x = []
            self._x.append(rows.copy())
        if y.ndim == 2:
            self._y.append(y[:room].copy())
        # Judge each time the count passes a power of two.
        fault = self._seen.bit_length() > before.bit_length() and self._judge()
        if fault or self._seen >= _ROWS:
            self.watching, self._x, self._y = False, [], []
        if fault:
            checks.warn(f"{fault}, a scale at which learning may fail. {_ADVICE}.")

    def _judge(self) -> str | None:
        fault = self._judge_inputs(np.concatenate(self._x, dtype=float)) if self._x else None
        if fault or not self._y or self._seen < _ENOUGH:
            return fault
        for rms in np.sqrt(np.mean(np.concatenate(self._y, dtype=float) ** 2, axis=0)):
            if rms > 10 or 0 < rms < 0.05:
                return f"The targets have a root mean square of {rms:.3g}"
        return None

    def _judge_inputs(self, x: np.ndarray) -> str | None:
        squares = np.square(x)
        rms, enough = np.sqrt(squares.mean()), len(x) >= _ENOUGH
        length_matters = self._offsets or not self._any_length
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
        least = lively.min(initial=sizes.max())
        if sizes.max() > 100 * least:
            return (
                f"The inputs' feature {used[sizes.argmax()]} is of size {sizes.max():.3g} "
                f"and another of size {least:.3g}"
            )
        if 0 < (spread := np.sqrt(x.var(axis=0).mean())) < 0.05 * rms:
            return f"The inputs vary by only {spread:.3g} around values of size {rms:.3g}"
        return None

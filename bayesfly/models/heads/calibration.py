"""A running correction of the mean-field heads' probabilities.

Independent weights are too sure of noisy labels and of rare classes, and not sure enough among many
classes. So the probabilities p are raised to a power, and mixed with the classes' frequencies::

    corrected = (1 - share) * p^power / sum(p^power) + share * frequencies

Every pair on a grid is scored on each prediction made before learning, over about the latest
quarter of the stream. The grid holds no correction at all, and the frequencies alone.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesfly.likelihoods.outputs import Calibration
from bayesfly.models.heads.base import Head
from bayesfly.models.heads.link import keep_labels, softmax

_POWERS = np.array([0.25, 0.375, 0.5, 0.75, 1.0, 1.5, 2.0])
_SHARES = np.array([0, 0.003, 0.02, 0.08, 0.25, 0.5, 0.75, 1.0])
_WARM_UP = 100  # rows whose losses say nothing about the trained head
_MEMORY = 20_000.0  # rows, for the frequencies
# In nats. Without it, a short run of hits or misses would move the probabilities.
_HEAD_START = 3.0 * np.outer(_POWERS == 1, _SHARES == 0)


class _Arrays(NamedTuple):
    counts: np.ndarray
    losses: np.ndarray
    addresses: tuple[int, int] | None  # of the buffers, or None if these are copies


_views: weakref.WeakKeyDictionary[Head, _Arrays] = weakref.WeakKeyDictionary()


class CalibratedHead(Head):
    """A head that corrects its layers' probabilities by how they have fared."""

    label_counts: Tensor
    correction_losses: Tensor
    _optional_state: tuple[str, ...] = ("label_counts", "correction_losses")

    def _start_calibration(self) -> None:
        with torch.inference_mode(False):
            self.register_buffer("label_counts", torch.zeros(self.out_features))
            self.register_buffer("correction_losses", torch.zeros(len(_POWERS), len(_SHARES)))

    def _widen_calibration(self) -> None:
        """Follow ``out_features``."""
        missing = self.out_features - len(self.label_counts)
        self.label_counts = torch.nn.functional.pad(self.label_counts, (0, missing))

    def observe(self, probs: np.ndarray, y: np.ndarray) -> None:
        from bayesfly.kernels.heads import corrections

        counts, losses, addresses = self._on_host()
        corrections.score_corrections(probs, y, counts, losses, _SHARES, _WARM_UP, _MEMORY)
        if addresses is None:
            self.label_counts.copy_(torch.from_numpy(counts))
            self.correction_losses.copy_(torch.from_numpy(losses))

    def calibration(self) -> Calibration | None:
        counts, losses, _ = self._on_host()
        return partial(_corrected, counts.copy(), losses.copy()) if losses[0, 0] else None

    def _on_host(self) -> _Arrays:
        """Views where that is possible. They are kept, since making them would slow a live step."""
        buffers: Any = self._buffers
        counts, losses = buffers["label_counts"], buffers["correction_losses"]
        addresses, found = (counts.data_ptr(), losses.data_ptr()), _views.get(self)
        if found is not None and found.addresses == addresses:
            return found
        if not all(buffer.is_cpu and buffer.itemsize >= 4 for buffer in (counts, losses)):
            return _Arrays(counts.cpu().float().numpy(), losses.cpu().float().numpy(), None)
        found = _views[self] = _Arrays(counts.numpy(), losses.numpy(), addresses)
        return found


def _corrected(counts: np.ndarray, losses: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Under the pairs' mean, each weighted by its likelihood."""
    if probs.shape[1:] != counts.shape:  # later layers have changed what the outputs mean
        return probs
    evidence = _HEAD_START - losses
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()
    power, share = weights.sum(axis=1) @ _POWERS, weights.sum(axis=0) @ _SHARES
    raised, frequencies = probs**power, counts.astype(np.float64) + 1 / len(counts)
    mixed = (1 - share) * raised / raised.sum(axis=1, keepdims=True)
    mixed += share * frequencies / frequencies.sum()
    return softmax(keep_labels(np.log(mixed + 1e-300), probs.argmax(axis=1)))

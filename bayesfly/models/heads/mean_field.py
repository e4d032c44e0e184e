"""The mean-field Gaussian head, with a running correction of its probabilities.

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
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.likelihoods.outputs import Belief, Calibration
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.heads.base import CodeBlock, Defaults, Head
from bayesfly.models.heads.labels import keep_labels
from bayesfly.models.layer import Posterior
from bayesfly.models.linear import SCALES, BayesianLinear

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


class MBONHead(BayesianLinear, Head):
    """A Gaussian on each synapse from a Kenyon cell to an output neuron, for codes of length 1.

    It starts at its prior, so a cell that has never fired is as uncertain as it can be.

    Args:
        kenyon_cells: Width of the code.
        n_classes: Number of outputs.
        sigma: The prior's standard deviation. Its mean is 0.

    >>> head = MBONHead(2000, 2)
    >>> head.add_classes(3)
    >>> head.weight.shape
    torch.Size([5, 2000])
    """

    label_counts: Tensor
    correction_losses: Tensor

    likelihoods = None
    _closed_form = False
    _optional_state = ("label_counts", "correction_losses", *SCALES)
    defaults = Defaults(2000, 0.05, 3.0), Defaults(30_000, 0.01, 2.0)

    def __init__(self, kenyon_cells: int, n_classes: int, *, sigma: float = 2.0) -> None:
        Head.__init__(self, kenyon_cells, n_classes)
        spread, means = checks.positive("sigma", sigma), torch.zeros(n_classes, kenyon_cells)
        self.posterior = Posterior(GaussianParameter(means, spread, sigma_prior=spread), None)
        self.sampling, self.sigma = "local", spread
        with torch.inference_mode(False):
            self.register_buffer("label_counts", torch.zeros(self.out_features))
            self.register_buffer("correction_losses", torch.zeros(len(_POWERS), len(_SHARES)))
        self._room: dict[str, Tensor] = {}

    def belief(self, code: CodeBlock) -> Belief:
        weight = self.posterior.weight
        mu, sigma = (part.numpy(force=True)[:, code.cells] for part in (weight.mu, weight.sigma))
        variance = np.square(sigma * code.values).sum(2).T * weight.stochastic
        mean = self._unscaled(torch.from_numpy((mu * code.values).sum(2).T).to(weight.mu))
        gain = 1 if (scale := self._scale("output_scale")) is None else scale[1].numpy(force=True)
        return Belief(mean.numpy(force=True), np.sqrt(variance) / gain)

    @torch.no_grad()
    def add_classes(self, n: int) -> None:
        """Append ``n`` outputs at the prior. The others keep what they have learned."""
        if not checks.count("n", n, minimum=0):
            return
        weight = self.posterior.weight
        for name, fill in (("mu", 0.0), ("sigma", float(weight.sigma_prior))):
            old = getattr(weight, name)
            new, self._room[name] = _add_rows(old, n, fill, self._room.get(name))
            setattr(weight, name, nn.Parameter(new, old.requires_grad))
        self.out_features = len(weight.mu)
        if weight._matrix is not None:
            weight._matrix.reset_outputs(self.out_features)
        self.label_counts = nn.functional.pad(self.label_counts, (0, n))

    def _observe(self, probs: np.ndarray, y: np.ndarray) -> None:
        from bayesfly.kernels.heads import corrections

        counts, losses, addresses = self._on_host()
        corrections.score_corrections(probs, y, counts, losses, _SHARES, _WARM_UP, _MEMORY)
        if addresses is None:
            self.label_counts.copy_(torch.from_numpy(counts))
            self.correction_losses.copy_(torch.from_numpy(losses))

    def _calibration(self) -> Calibration | None:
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

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_room": {}}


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
    kept = np.exp(keep_labels(np.log(mixed + 1e-300), probs.argmax(axis=1)))
    return kept / kept.sum(axis=1, keepdims=True)


def _add_rows(table: Tensor, n: int, fill: float, room: Tensor | None) -> tuple[Tensor, Tensor]:
    """``table`` with ``n`` more rows of ``fill``, and the room to pass in at the next call."""
    rows = len(table) + n
    if room is None or room.data_ptr() != table.data_ptr() or len(room) < rows:
        room = table.new_empty((rows + rows // 4, *table.shape[1:]))
        room[: len(table)] = table
        room[len(table) :] = fill
    room[len(table) : rows] = fill
    return room[:rows], room

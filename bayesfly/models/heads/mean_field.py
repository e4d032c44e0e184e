"""The mean-field Gaussian head, with a running correction of its probabilities.

Independent weights are too sure of noisy labels and of rare classes, and not sure enough among many
classes. So the probabilities p are raised to a power, and mixed with the classes' frequencies::

    corrected = (1 - share) * p^power / sum(p^power) + share * frequencies

Every pair on a grid is scored on each prediction made before learning, over about the latest
quarter of the stream. The grid holds no correction at all, and the frequencies alone.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.batch import Batch
from bayesfly.likelihoods.noise import SAMPLES, stratified_array
from bayesfly.likelihoods.outputs import Belief, Calibration
from bayesfly.models import codes
from bayesfly.models.expansion import FlyExpansion
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.heads.base import CodeBlock, Defaults, Head, Views
from bayesfly.models.layer import Posterior
from bayesfly.models.linear import SCALES, BayesianLinear

_POWERS = np.array([0.25, 0.375, 0.5, 0.75, 1.0, 1.5, 2.0])
_SHARES = np.array([0, 0.003, 0.02, 0.08, 0.25, 0.5, 0.75, 1.0])
_WARM_UP = 100  # rows whose losses say nothing about the trained head
_MEMORY = 20_000.0  # rows, for the frequencies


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
        self._views: Views[list[np.ndarray] | None] = Views()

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

    def _predict_one(self, batch: Batch, expansion: FlyExpansion, seed: int) -> list[float] | None:
        from bayesfly.kernels.heads.corrections import correct, mean_probs

        weight, views = self._weight, self._on_host()
        if views is None or weight._matrix or not weight.stochastic or self.out_features < 2:
            return None
        counts, losses, mu, sigma = views
        if not counts[0] and not counts.any():  # so it has not learned classes
            return None
        noise = stratified_array(SAMPLES, len(mu), seed)
        probs = mean_probs(mu, sigma, *codes.encode(expansion, batch.x), noise)
        if losses[0, 0]:
            correct(probs, counts, losses, _POWERS, _SHARES)
        return probs[0].tolist()

    def _observe(self, probs: np.ndarray, y: np.ndarray) -> None:
        from bayesfly.kernels.heads.corrections import score_corrections

        counts, losses, *_ = (views := self._on_host()) or self._copies()
        score_corrections(probs, y, counts, losses, _SHARES, _WARM_UP, _MEMORY)
        if views is None:
            self.label_counts.copy_(torch.from_numpy(counts))
            self.correction_losses.copy_(torch.from_numpy(losses))

    def _calibration(self) -> Calibration | None:
        counts, losses, *_ = self._on_host() or self._copies()
        return partial(_corrected, counts.copy(), losses.copy()) if losses[0, 0] else None

    @property
    def _weight(self) -> Any:
        """``posterior.weight``, without torch's slow search for attributes."""
        modules: Any = self._modules
        return modules["posterior"]._modules["weight"]

    def _on_host(self) -> list[np.ndarray] | None:
        """Views of the counts, the losses, the means and the sigmas, if NumPy can have them."""
        own: Any = self._buffers
        weight = self._weight._parameters
        tensors = own["label_counts"], own["correction_losses"], weight["mu"], weight["sigma"]

        def views() -> list[np.ndarray] | None:
            usable = all(tensor.is_cpu and tensor.itemsize >= 4 for tensor in tensors)
            return [tensor.detach().numpy() for tensor in tensors] if usable else None

        return self._views.of(tensors, self.out_features, views)

    def _copies(self) -> list[np.ndarray]:
        return [t.cpu().float().numpy() for t in (self.label_counts, self.correction_losses)]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_room": {}}


def _corrected(counts: np.ndarray, losses: np.ndarray, probs: np.ndarray) -> np.ndarray:
    from bayesfly.kernels.heads import corrections

    if probs.shape[1:] == counts.shape:  # else later layers have changed what the outputs mean
        probs = np.array(probs, np.float64, order="C")
        corrections.correct(probs, counts, losses, _POWERS, _SHARES)
    return probs


def _add_rows(table: Tensor, n: int, fill: float, room: Tensor | None) -> tuple[Tensor, Tensor]:
    """``table`` with ``n`` more rows of ``fill``, and the room to pass in at the next call."""
    rows = len(table) + n
    if room is None or room.data_ptr() != table.data_ptr() or len(room) < rows:
        room = table.new_empty((rows + rows // 4, *table.shape[1:]))
        room[: len(table)] = table
        room[len(table) :] = fill
    room[len(table) : rows] = fill
    return room[:rows], room

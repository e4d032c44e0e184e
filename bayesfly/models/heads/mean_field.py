"""The mean-field Gaussian head."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.heads.base import Defaults, Head
from bayesfly.models.heads.calibration import CalibratedHead
from bayesfly.models.heads.growth import add_rows
from bayesfly.models.layer import Posterior
from bayesfly.models.linear import SCALES, BayesianLinear


class MBONHead(BayesianLinear, CalibratedHead):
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

    likelihoods = None
    _observes = True
    _optional_state = (*CalibratedHead._optional_state, *SCALES)
    defaults = Defaults(2000, 0.05, 3.0), Defaults(30_000, 0.01, 2.0)

    def __init__(self, kenyon_cells: int, n_classes: int, *, sigma: float = 2.0) -> None:
        Head.__init__(self, kenyon_cells, n_classes)
        spread, means = checks.positive("sigma", sigma), torch.zeros(n_classes, kenyon_cells)
        self.posterior = Posterior(GaussianParameter(means, spread, sigma_prior=spread), None)
        self.sampling = "local"
        self._start_calibration()
        self._room: dict[str, Tensor] = {}

    def options(self) -> dict[str, Any]:
        return {"sigma": float(self.posterior.weight.sigma_prior)}

    def layers(self) -> list[nn.Module]:
        return [self]

    @torch.no_grad()
    def add_classes(self, n: int) -> None:
        """Append ``n`` outputs at the prior. The others keep what they have learned."""
        if not checks.count("n", n, minimum=0):
            return
        weight = self.posterior.weight
        for name, fill in (("mu", 0.0), ("sigma", float(weight.sigma_prior))):
            old = getattr(weight, name)
            new, self._room[name] = add_rows(old, n, fill, self._room.get(name))
            setattr(weight, name, nn.Parameter(new, old.requires_grad))
        self.out_features = len(weight.mu)
        self._widen_calibration()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_room": {}}

"""The mean-field Gaussian head."""

import torch
from torch import nn

from bayesfly.common import checks
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.layer import GaussianLayer, Posterior
from bayesfly.models.linear import BayesianLinear


class MBONHead(BayesianLinear):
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

    def __init__(self, kenyon_cells: int, n_classes: int, *, sigma: float = 2.0) -> None:
        shape = checks.count("n_classes", n_classes), checks.count("kenyon_cells", kenyon_cells)
        spread = checks.positive("sigma", sigma)
        weight = GaussianParameter(torch.zeros(shape), spread, sigma_prior=spread)
        GaussianLayer.__init__(self, Posterior(weight, None), "local")
        self.out_features, self.in_features = shape

    @torch.no_grad()
    def add_classes(self, n: int) -> None:
        """Append ``n`` outputs at the prior. The others keep what they have learned."""
        if not checks.count("n", n, minimum=0):
            return
        weight = self.posterior.weight
        for name, fill in (("mu", 0.0), ("sigma", float(weight.sigma_prior))):
            old = getattr(weight, name)
            new = old.new_full((n, self.in_features), fill)
            setattr(weight, name, nn.Parameter(torch.cat([old, new]), old.requires_grad))
        self.out_features = len(weight.mu)

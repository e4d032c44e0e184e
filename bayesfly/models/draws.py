"""One function from a model's posterior."""

import numpy as np
import torch
from torch import nn

from bayesfly.common import checks
from bayesfly.models.convert import to_deterministic
from bayesfly.models.copying import copy_of
from bayesfly.models.heads.base import Head
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.structure import gaussians
from bayesfly.models.training_state import training_state


def draw(model: nn.Module, seed: int | None = None) -> nn.Module:
    """A deterministic copy of ``model`` whose weights are one draw from its posterior.

    All rows meet the same function, at every call, which is what Thompson sampling needs. It works
    for Gaussian layers in any network, and for the full head. The copy is in evaluation mode and
    frozen, and ``model`` is left as it was.

    Args:
        model: A module with Gaussian layers or a full head, trained or not.
        seed: Fixes the draw. By default it is drawn from torch's generator.

    >>> from bayesfly.models import BayesianMLP
    >>> function, x = draw(BayesianMLP([4, 16, 3]), seed=0), torch.ones(1, 4)
    >>> torch.equal(function(x), function(x))
    True
    """
    rng, training = np.random.default_rng(checks.draw_seed(seed)), training_state(model)
    heads = {
        name: part
        for name, part in model.named_modules()
        if isinstance(part, Head) and part._closed_form
    }
    if not heads and not any(weight.stochastic for weight in gaussians(model).values()):
        raise ValueError(
            "the model has no posterior to draw from: it needs a full head, or Gaussian layers "
            "that a Bayesian rule trains. models.bayesianize converts a plain network"
        )
    with training.lock:
        function = copy_of(model)
        for name, head in heads.items():
            head._check(training.likelihood)
            if not name:
                return head.draw(rng).eval()
            function.set_submodule(name, head.draw(rng))
    weights = gaussians(function).values()
    with torch.no_grad():
        drawn = {weight: weight.sample(int(rng.integers(2**63))) for weight in weights}
        for layer in function.modules():
            if isinstance(layer, GaussianLayer) and (weight := layer.posterior.weight)._matrix:
                source = torch.Generator(weight.mu.device).manual_seed(int(rng.integers(2**63)))
                drawn |= layer.posterior.draw(source)
        for weight, value in drawn.items():
            weight.mu = nn.Parameter(value)
    return (to_deterministic(function) if weights else function).requires_grad_(False).eval()

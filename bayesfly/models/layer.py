"""What Gaussian layers share: their initialisation and the two ways to sample them."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from bayesfly.common import checks
from bayesfly.common.numerics import VARIANCE_FLOOR
from bayesfly.models import passes
from bayesfly.models.gaussian import GaussianParameter, Posterior

# name: (bound of the uniform means, sigma), both in units of 1 / sqrt(fan_in).
INITS = {"paper": (4.0, 2.0), "deep": (math.sqrt(6), 0.5)}
SAMPLINGS = ("local", "weights")


def initial_posterior(
    shape: tuple[int, ...], bias: bool, init: str, sigma: float | None, seed: int | None
) -> Posterior:
    """Fresh Gaussians for a weight of shape (outputs, ...) and, optionally, its bias."""
    root_fan_in = math.sqrt(math.prod(shape[1:]))
    bound, spread = (value / root_fan_in for value in INITS[checks.one_of("init", init, INITS)])
    if sigma is not None:
        spread = checks.positive("sigma", sigma)
    source = torch.Generator().manual_seed(checks.draw_seed(seed))
    mu = torch.empty(shape).uniform_(-bound, bound, generator=source)
    return Posterior(
        GaussianParameter(mu, spread),
        GaussianParameter(torch.zeros(shape[0]), spread) if bias else None,
    )


class GaussianLayer(nn.Module, ABC):
    """A map that is linear in its Gaussian weight and bias."""

    _sizes: tuple[str, ...]  # the attributes that say what kind of map

    def __init__(self, posterior: Posterior, sampling: str) -> None:
        super().__init__()
        self.posterior = posterior
        self.sampling = checks.one_of("sampling", sampling, SAMPLINGS)

    @abstractmethod
    def _map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output for plain weights."""

    @property
    def weight(self) -> Tensor:
        """A draw during a sampling pass, else the means."""
        return passes.read(self.posterior.weight)

    @property
    def bias(self) -> Tensor | None:
        """A draw during a sampling pass, else the means. None without a bias."""
        return None if self.posterior.bias is None else passes.read(self.posterior.bias)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation of each output under the posterior."""
        weight, bias = self.posterior.weight, self.posterior.bias
        mean = self._map(x, weight.mu, None if bias is None else bias.mu)
        # In half precision sigma^2 underflows, and a small noise is rounded off the mean.
        wide = torch.promote_types(weight.sigma.dtype, torch.float32)
        with _full_precision(x.device):
            x, spread = x.to(wide), weight.sigma.to(wide)
            variance = self._map(
                x * x, spread**2, None if bias is None else bias.sigma.to(wide) ** 2
            )
            # Fast convolution algorithms can round a sum of squares to just below zero.
            deviation = (variance.clamp_min(0) + VARIANCE_FLOOR).sqrt()
        return mean.to(weight.mu.dtype), deviation.to(weight.mu.dtype)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.posterior.weight, self.posterior.bias
        this = passes.pass_for(weight, self.training)
        if this.sample and this.local and self.sampling == "local" and weight.stochastic:
            return this.perturb(*self._moments(x), weight)
        drawn = this.read(weight)
        if bias is None:
            return self._map(x, drawn, None)
        return self._map(x, drawn, passes.pass_for(bias, self.training).read(bias))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*self._sizes, "sampling"))


def _full_precision(device: torch.device) -> AbstractContextManager[object]:
    mixed = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if mixed else nullcontext()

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
from bayesfly.models.taps import tap_of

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


def is_initial_draw(weight: Tensor) -> bool:
    """Whether these means have the bound and the spread that one of `INITS` gives them.

    Training soon carries some past the bound. A layer too small to tell by counts as trained.
    """
    scaled = weight.detach().float() * math.sqrt(weight[0].numel())
    largest, rms = float(scaled.abs().max()), float(scaled.square().mean().sqrt())
    error = 1 / math.sqrt(weight.numel())  # four standard errors of rms / bound
    return weight.numel() >= 64 and any(
        largest <= bound * (1 + 1e-6) and abs(rms / bound - 3**-0.5) < error
        for bound, _ in INITS.values()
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

    @abstractmethod
    def _output_rows(self, output: Tensor) -> Tensor:
        """An output, or its gradient, with a row for each sample, token or patch."""

    @abstractmethod
    def _input_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """What the weights multiply to give these of the `_output_rows`."""

    def _scaled(self, x: Tensor) -> Tensor:
        """The input as the weights meet it."""
        return x

    def _unscaled(self, y: Tensor) -> Tensor:
        return y

    @property
    def weight(self) -> Tensor:
        """A draw during a sampling pass, else the means."""
        return self._read(self.posterior.weight)

    @property
    def bias(self) -> Tensor | None:
        """A draw during a sampling pass, else the means. None without a bias."""
        return None if self.posterior.bias is None else self._read(self.posterior.bias)

    def _read(self, parameter: GaussianParameter) -> Tensor:
        if self.posterior.weight._matrix is None:
            return passes.read(parameter)
        if (tap := tap_of(self)) is not None:
            tap.was_read = True
            return parameter.mu
        this = passes.pass_for(parameter, training=False, may_be_local=False)
        this.draw_together(self.posterior)
        return this.read(parameter)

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
        return self._unscaled(self._sample(self._scaled(x)))

    def _sample(self, x: Tensor) -> Tensor:
        weight, bias = self.posterior.weight, self.posterior.bias
        if (tap := tap_of(self)) is not None:
            if tap.outputs is None and weight.mu.grad is None:  # the gradients have been cleared
                tap.calls.clear()
            return tap.watch(x, self._map(x, weight.mu, None if bias is None else bias.mu))
        this = passes.pass_for(weight, self.training)
        if weight._matrix is not None:
            this.draw_together(self.posterior)
            return self._map(x, this.read(weight), None if bias is None else this.read(bias))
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

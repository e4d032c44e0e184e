"""Forward passes in which Gaussian layers draw their weights, or use their means."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from bayesfly.models.gaussian import GaussianParameter


@dataclass
class Pass:
    """One forward pass. A parameter is drawn once in it, however often it is read."""

    sample: bool
    local: bool = True
    draws: dict[GaussianParameter, Tensor] = field(default_factory=dict)

    def read(self, parameter: GaussianParameter) -> Tensor:
        if not self.sample:
            return parameter.mu
        if parameter not in self.draws:
            self.draws[parameter] = parameter.sample()
        return self.draws[parameter]


current: ContextVar[Pass | None] = ContextVar("bayesfly_pass", default=None)


@contextmanager
def sampling(enabled: bool = True, *, local: bool = True) -> Iterator[None]:
    """Run one forward pass on a draw from the posterior, whatever the model's mode.

    Outside this context a layer samples in training mode and uses its means in evaluation mode.

    Args:
        enabled: False uses the means instead.
        local: False makes every layer draw its weights, so that all rows see one network.

    >>> import torch
    >>> from bayesfly.models import BayesianLinear
    >>> layer = BayesianLinear(3, 2).eval()
    >>> with sampling():
    ...     torch.equal(layer.weight, layer.posterior.weight.mu)
    False
    """
    token = current.set(Pass(enabled, local))
    try:
        yield
    finally:
        current.reset(token)

"""Forward passes in which Gaussian layers draw their weights, or use their means."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bayesfly.models.gaussian import GaussianParameter


@dataclass
class Pass:
    """One forward pass. A parameter is drawn once in it, however often it is read."""

    sample: bool
    local: bool = True
    draws: dict[GaussianParameter, Tensor] = field(default_factory=dict)
    owner: nn.Module | None = None  # the network whose hook began the pass
    generator: torch.Generator | None = None  # the source of the draws, if not torch's own

    def read(self, parameter: GaussianParameter) -> Tensor:
        if not self.sample:
            return parameter.mu
        if parameter not in self.draws:
            self.draws[parameter] = parameter.draw(self.generator)
        return self.draws[parameter]


current: ContextVar[Pass | None] = ContextVar("bayesfly_pass", default=None)


@contextmanager
def running(this: Pass) -> Iterator[None]:
    token = current.set(this)
    try:
        yield
    finally:
        current.reset(token)


def sampling(enabled: bool = True, *, local: bool = True) -> AbstractContextManager[None]:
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
    return running(Pass(enabled, local))


def enter(module: nn.Module, inputs: object) -> None:
    """A forward pre-hook that makes each call of a network one pass.

    Layers such as attention read their children's ``weight`` without calling them, and tied layers
    must share a draw. Neither works layer by layer.
    """
    if current.get() is None:
        current.set(Pass(module.training, owner=module))


def leave(module: nn.Module, inputs: object, output: object) -> None:
    this = current.get()
    if this is not None and this.owner is module:
        current.set(None)


def hook(module: nn.Module) -> None:
    if enter not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave, always_call=True)

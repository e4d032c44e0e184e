"""Make the weights of any layer Gaussian, and leave its own ``forward`` to use them.

The layer's parameters move into a `Posterior`, and its class gets one more base, which answers for
their names with a draw. Nothing here knows what the layer computes.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from bayesfly.models import passes
from bayesfly.models.gaussian import Posterior


class DrawnWeights(nn.Module):
    """A layer whose weights read as a draw during a sampling pass, and else as their means."""

    plain_class: type[nn.Module]
    posterior: Posterior

    def __getattr__(self, name: str) -> Any:
        posterior = vars(self).get("_modules", {}).get("posterior")
        if posterior is None or name not in posterior._modules:
            return super().__getattr__(name)
        parameter = posterior._modules[name]
        return self._without_noisy_padding(passes.read(parameter), parameter.mu)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The class is made at run time, so a pickle names the plain one."""
        return _blank, (self.plain_class,), self.__getstate__()

    def _without_noisy_padding(self, weights: Tensor, means: Tensor) -> Tensor:
        """An embedding's padding row never learns, so it would keep its first noise for good."""
        padding = vars(self).get("padding_idx")
        if padding is None or weights is means or means.ndim != 2:
            return weights
        rows = torch.arange(len(means), device=means.device)
        return torch.where(rows[:, None] == padding, means.detach(), weights)


@functools.cache
def class_for(plain: type) -> Any:
    return type(f"Bayesian{plain.__name__}", (DrawnWeights, plain), {"plain_class": plain})


def _blank(plain: Any) -> nn.Module:
    return object.__new__(class_for(plain))

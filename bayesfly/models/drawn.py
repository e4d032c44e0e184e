"""Make the weights of any layer Gaussian, and leave its own ``forward`` to use them.

The layer's parameters move into a `Posterior`, and its class gets one more base, which answers for
their names with a draw. Nothing here knows what the layer computes.
"""

import functools
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from bayesfly.models import passes
from bayesfly.models.gaussian import GaussianParameter, Posterior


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


def attach(layer: nn.Module, gaussians: Mapping[str, GaussianParameter]) -> None:
    """Put Gaussians in the place of the layer's parameters of the same names."""
    if hasattr(layer, "posterior"):
        raise ValueError(
            f"cannot convert {type(layer).__name__}: it has an attribute named 'posterior', "
            "which is where its Gaussians would be kept"
        )
    for name in gaussians:
        del layer._parameters[name]
    layer.posterior = Posterior(**gaussians).train(layer.training)
    layer.__class__ = _drawn_class(cast(Any, type(layer)))
    passes.hook(layer)  # so that it samples when it is called by itself


def detach(layer: DrawnWeights) -> None:
    """Give the layer back its class, and the means as its parameters."""
    gaussians: dict[str, Any] = dict(layer.posterior._modules)
    del layer.posterior
    layer.__class__ = layer.plain_class  # type: ignore[assignment]
    for name, gaussian in gaussians.items():
        setattr(layer, name, gaussian.mu)


@functools.cache
def _drawn_class(plain: type) -> Any:
    return type(f"Bayesian{plain.__name__}", (DrawnWeights, plain), {"plain_class": plain})


def _blank(plain: Any) -> nn.Module:
    return object.__new__(_drawn_class(plain))

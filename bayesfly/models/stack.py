"""A plain chain of linear layers and ReLU, whose draws can all be taken in one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesfly.common.numerics import VARIANCE_FLOOR
from bayesfly.models.expansion import Code, FlyExpansion
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.linear import BayesianLinear

# Standard normal noise that broadcasts to (samples, rows, width), given a layer's mean output.
Noise = Callable[[Tensor], Tensor]


class LayerCall(NamedTuple):
    """What went into a linear layer, and what came out of it before any ReLU."""

    x: Tensor | Code
    output: Tensor
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Dense:
    """A linear layer, Gaussian or plain.

    Attributes:
        weights: The weight, and the bias if there is one.
        relu: Whether ReLU follows it.
    """

    module: BayesianLinear | nn.Linear
    weights: list[GaussianParameter | Tensor]
    relu: bool = False

    def __call__(self, x: Tensor | Code, noise: Noise, calls: list[LayerCall] | None) -> Tensor:
        found, own = self.weights, self.module if isinstance(self.module, BayesianLinear) else None
        x = own._scaled(x) if own and isinstance(x, Tensor) else x
        means = [w.mu if isinstance(w, GaussianParameter) else w for w in found]
        mean = _affine(x, *means)
        if calls is not None and mean.requires_grad:
            calls.append(LayerCall(x, mean, *means))
        spreads = [w.sigma**2 for w in found if isinstance(w, GaussianParameter) and w.stochastic]
        if own and spreads and (matrix := own.posterior.weight._matrix) is not None:
            deviation = matrix.deviation(x.dense(own.in_features) if isinstance(x, Code) else x)
            mean = torch.addcmul(mean, deviation, matrix.correlated(noise(mean)))
        elif spreads:
            squares = Code(x.cells, x.values**2) if isinstance(x, Code) else x * x
            deviation = (_affine(squares, *spreads) + VARIANCE_FLOOR).sqrt()
            mean = torch.addcmul(mean, deviation, noise(mean))
        mean = own._unscaled(mean) if own else mean
        return mean.relu() if self.relu else mean


@dataclass(frozen=True)
class Stack:
    """An optional fly expansion, then linear layers.

    Attributes:
        local: Whether every Gaussian layer trains by local reparameterisation.
    """

    expansion: FlyExpansion | None
    layers: tuple[Dense, ...]
    local: bool

    def sample(
        self, x: Tensor | Code, noise: Noise, calls: list[LayerCall] | None = None
    ) -> Tensor:
        """Outputs (samples, rows, out_features), all samples at once, from rows or their codes."""
        if self.expansion is not None and not isinstance(x, Code):
            x = Code(*self.expansion.encode(x))
        device = (x.values if isinstance(x, Code) else x).device
        with torch.autocast(
            device.type, enabled=False
        ):  # both backends keep the weights' precision
            out = self.layers[0](x, noise, calls)
            for layer in self.layers[1:]:
                out = layer(out, noise, calls)
        return out if out.ndim == 3 else out[None]


def _affine(x: Tensor | Code, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(x, Code):
        return functional.linear(x, weight, bias)
    cells, columns = x.cells, weight
    if cells.numel() < weight.shape[1]:  # then only the active columns are worth transposing
        columns = weight[:, cells.flatten()]
        cells = torch.arange(cells.numel(), device=cells.device).view_as(cells)
    table = columns.T.contiguous()
    out = functional.embedding_bag(cells, table, per_sample_weights=x.values, mode="sum")
    return out if bias is None else out + bias

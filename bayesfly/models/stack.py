"""Recognise models that are a plain chain of linear layers and ReLU, which have fast paths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesfly.common.numerics import VARIANCE_FLOOR
from bayesfly.models.chain import Chain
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
    """A linear layer, Gaussian or plain, and whether ReLU follows it."""

    module: BayesianLinear | nn.Linear
    relu: bool = False

    @property
    def weights(self) -> list[GaussianParameter | Tensor]:
        """The weight, and the bias if there is one."""
        owner = self.module.posterior if isinstance(self.module, BayesianLinear) else self.module
        return [weight for weight in (owner.weight, owner.bias) if weight is not None]

    def scale(self, name: str) -> np.ndarray | None:
        """`BayesianLinear.scale`, which kernels leave to their callers."""
        found = self.module._buffers.get(name)
        return None if found is None else found.numpy(force=True)

    def __call__(self, x: Tensor | Code, noise: Noise, calls: list[LayerCall] | None) -> Tensor:
        found, own = self.weights, self.module if isinstance(self.module, BayesianLinear) else None
        x = own._scaled(x) if own and isinstance(x, Tensor) else x
        means = [w.mu if isinstance(w, GaussianParameter) else w for w in found]
        mean = _affine(x, *means)
        if calls is not None and mean.requires_grad:
            calls.append(LayerCall(x, mean, *means))
        spreads = [w.sigma**2 for w in found if isinstance(w, GaussianParameter) and w.stochastic]
        if spreads:
            squares = Code(x.cells, x.values**2) if isinstance(x, Code) else x * x
            deviation = (_affine(squares, *spreads) + VARIANCE_FLOOR).sqrt()
            mean = torch.addcmul(mean, deviation, noise(mean))
        mean = own._unscaled(mean) if own else mean
        return mean.relu() if self.relu else mean


@dataclass(frozen=True)
class Stack:
    """An optional fly expansion, then linear layers."""

    expansion: FlyExpansion | None
    layers: tuple[Dense, ...]

    @property
    def in_features(self) -> int:
        return (self.expansion or self.layers[0].module).in_features

    @property
    def out_features(self) -> int:
        return self.layers[-1].module.out_features

    @property
    def local(self) -> bool:
        """Whether every Gaussian layer trains by local reparameterisation."""
        return all(getattr(layer.module, "sampling", "local") == "local" for layer in self.layers)

    def scaled(self, x: np.ndarray) -> np.ndarray:
        """Rows as the first layer's weights meet them."""
        scale = self.layers[0].scale("input_scale")
        return x if scale is None else (x - scale[0]) * scale[1]

    def unscaled(self, outputs: np.ndarray) -> np.ndarray:
        scale = self.layers[-1].scale("output_scale")
        return outputs if scale is None else outputs / scale[1] + scale[0]

    def sample(
        self, x: Tensor | Code, noise: Noise, calls: list[LayerCall] | None = None
    ) -> Tensor:
        """Outputs (samples, rows, out_features), all samples at once, from rows or their codes."""
        if self.expansion is not None and not isinstance(x, Code):
            x = Code(*self.expansion.encode(x))
        device = (x.values if isinstance(x, Code) else x).device
        with torch.autocast(device.type, enabled=False):  # both engines keep the weights' precision
            out = self.layers[0](x, noise, calls)
            for layer in self.layers[1:]:
                out = layer(out, noise, calls)
        return out if out.ndim == 3 else out[None]


def as_stack(model: nn.Module) -> Stack | str:
    """The model as a `Stack`, or the reason why it is not one."""
    if any(map(is_altered, model.modules())):
        return "the model has forward hooks"
    expansion = None
    layers: list[Dense] = []
    for module in in_order(model):
        if computes_like(module, BayesianLinear) or type(module) is nn.Linear:
            assert isinstance(module, BayesianLinear | nn.Linear)
            layers.append(Dense(module))
        elif type(module) is nn.ReLU and layers:
            layers[-1] = replace(layers[-1], relu=True)
        elif computes_like(module, FlyExpansion) and not layers and expansion is None:
            assert isinstance(module, FlyExpansion)
            expansion = module
        elif type(module) is nn.Flatten and not layers and expansion is None:
            continue
        elif type(module) is not nn.Identity:
            return f"{type(module).__name__} is not a linear layer, a ReLU or a leading expansion"
    if not layers:
        return "the model has no linear layer"
    inner = [layer.scale("input_scale") for layer in layers[expansion is None :]]
    inner += [d.scale("output_scale") for d in layers if d is not layers[-1] or d.relu]
    if any(scale is not None for scale in inner):
        return "an inner layer has a scale of its own"
    weights = [id(weight) for layer in layers for weight in layer.weights]
    if len(set(weights)) < len(weights):
        return "some layers share their weights"
    width = expansion.kenyon_cells if expansion else layers[0].module.in_features
    for layer in layers:
        if layer.module.in_features != width:
            return f"a layer of {layer.module.in_features} inputs follows one of {width} outputs"
        shape = layer.module.out_features, width
        for weight, wanted in zip(layer.weights, (shape, shape[:1]), strict=False):
            parts = (weight.mu, weight.sigma) if isinstance(weight, GaussianParameter) else [weight]
            if any(part.shape != wanted for part in parts):
                return "a layer's weights do not have the shape that it declares"
        width = layer.module.out_features
    return Stack(expansion, tuple(layers))


def is_altered(module: nn.Module) -> bool:
    """Whether a hook, or a ``forward`` of the instance's own, may change what it computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def computes_like(module: nn.Module, kind: type[nn.Module]) -> bool:
    return isinstance(module, kind) and type(module).forward is kind.forward


def in_order(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that a plain chain calls one after another, however it is nested."""
    plain = computes_like(module, nn.Sequential) or computes_like(module, Chain)
    if plain and not is_altered(module):
        assert isinstance(module, nn.Sequential)
        for child in module:
            yield from in_order(child)
    else:
        yield module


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

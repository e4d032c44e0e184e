"""Draw the outputs of linear layers, all draws at once, by local reparameterisation."""

import functools
import itertools
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bayesfly.common.inputs import Inputs, TaskKey
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.codes import Coder, encode, has_fused_encoder
from bayesfly.inference.prepared.noise import stratified_noise
from bayesfly.inference.prepared.route import Route
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models.expansion import Code
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.stack import Stack

if TYPE_CHECKING:
    from bayesfly.inference.engines.fused.predictor import Predictor


class StackRoute(Route):
    """Through the prediction kernel if every layer draws, and else through torch.

    Both make the same draws.
    """

    def __init__(self, stack: Stack, coder: Coder | None) -> None:
        self._stack, self._coder = stack, coder
        self._device, self._dtype = calling.placement(stack.layers[0].module)
        weights = [weight for layer in stack.layers for weight in layer.weights]
        self._gaussians = [weight for weight in weights if isinstance(weight, GaussianParameter)]
        self._fusable = len(self._gaussians) == len(weights) and all(
            _is_readable(tensor) for g in self._gaussians for tensor in (g.mu, g.sigma)
        )

    def sample(self, x: Inputs, samples: int, seed: int, task: TaskKey) -> Outputs:
        if self._is_fused():
            assert isinstance(x, np.ndarray)
            cells, values = (
                (None, self._stack.scaled(x)) if self._coder is None else self._coder.sparse(x)
            )
            return Outputs(self._stack.unscaled(self._predictor.draw(values, cells, samples, seed)))
        if self._coder is None:
            rows = calling.to_device(x, self._device, self._dtype)
        else:
            rows = device_code(self._coder, x)
        return Outputs(through_layers(self._stack, rows, samples, seed))

    @property
    def width(self) -> int:  # type: ignore[override]
        """The kernel holds hidden layers for a few rows only."""
        layers = self._stack.layers[-1:] if self._is_fused() else self._stack.layers
        return max(layer.module.out_features for layer in layers)

    def _is_fused(self) -> bool:
        return self._fusable and all(gaussian.stochastic for gaussian in self._gaussians)

    @functools.cached_property
    def _predictor(self) -> "Predictor":
        from bayesfly.inference.engines.fused.predictor import Predictor

        return Predictor(self._stack.layers, stratified_noise)


def _is_readable(tensor: Tensor) -> bool:
    """Whether a kernel can read it where it lies."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def device_code(coder: Coder, x: Inputs) -> Code:
    if has_fused_encoder(coder.expansion):
        return Code(*map(torch.from_numpy, coder.sparse(x)))
    return encode(coder.expansion, x)


@torch.no_grad()
def through_layers(stack: Stack, rows: Tensor | Code, samples: int, seed: int) -> np.ndarray:
    layers = itertools.count()

    def noise(mean: Tensor) -> Tensor:
        return stratified_noise(samples, mean.shape[-1], seed, next(layers)).to(mean)

    return stack.sample(rows, noise).numpy(force=True)

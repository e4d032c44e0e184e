"""Draw the outputs of linear layers, all draws at once, by local reparameterisation."""

import itertools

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
from bayesfly.models.stack import Stack


class StackRoute(Route):
    def __init__(self, stack: Stack, coder: Coder | None) -> None:
        self._stack, self._coder = stack, coder
        self._device, self._dtype = calling.placement(stack.layers[0].module)
        self.width = max(layer.module.out_features for layer in stack.layers)

    def sample(self, x: Inputs, samples: int, seed: int, task: TaskKey) -> Outputs:
        if self._coder is None:
            rows = calling.to_device(x, self._device, self._dtype)
        else:
            rows = device_code(self._coder, x)
        return Outputs(through_layers(self._stack, rows, samples, seed))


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

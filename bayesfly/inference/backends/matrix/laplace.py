"""A Kronecker-factored Laplace approximation around a trained model's weights."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from bayesfly.inference.backends.binding import Binding
from bayesfly.inference.backends.laplace import Laplace
from bayesfly.inference.backends.matrix import algebra, network
from bayesfly.inference.backends.matrix.layer import Call, MatrixLayer
from bayesfly.inference.rules.matrix_mesu import MatrixMESU
from bayesfly.likelihoods.base import Likelihood
from bayesfly.models.matrix import in_blocks

# A converged network has a small Fisher, and the more so the longer it trained.
_EVIDENCE = 50.0


class MatrixLaplace(Laplace):
    """`MatrixMESU`'s pass with the means held. The other Gaussians get the diagonal one."""

    def __init__(self, binding: Binding, likelihood: Likelihood, seed: int) -> None:
        super().__init__(binding, likelihood, seed)
        assert isinstance(binding.rule, MatrixMESU)
        self._layers = network.matrix_layers(binding.module, binding.rule)
        self._precisions: dict[MatrixLayer, Tensor] = {}
        self._rows = 0

    def _observing(self) -> AbstractContextManager[None]:
        return network.tapped(self._layers)

    def _gather(self, outputs: Tensor, y: Tensor) -> None:
        super()._gather(outputs, y)
        self._rows += len(y)
        with torch.no_grad():
            for layer in self._layers:
                if calls := [Call(x, draw, draw) for x, draw in layer.tap.calls]:
                    rows = in_blocks(layer.evidence(calls, len(y)).inputs, layer.matrix.input_root)
                    self._precisions[layer] = self._precisions.get(layer, 0) + rows.mT @ rows
                    layer.count(len(y))

    @torch.no_grad()
    def narrow(self, strength: float) -> None:
        super().narrow(strength)
        for layer, precision in self._precisions.items():
            matrix, root = layer.matrix, layer.matrix.input_root
            algebra.add_precision(root, strength * _EVIDENCE * precision)
            matrix.output_fisher.mul_(max(strength * _EVIDENCE, 1))
            layer.refresh_outputs()
            matrix.disturbance = (
                matrix.outputs * float((precision @ root * root).sum()) / self._rows
            )
        if self._precisions:
            network.temper(self._precisions)
        for layer in self._precisions:
            layer.write_sigmas()

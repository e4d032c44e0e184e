"""Catch what the last layer of a general module reads: the network's own features."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from bayesfly.common.inputs import LARGEST_VALUE
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.linear import BayesianLinear

_LAYERS = (nn.Linear, _ConvNd, GaussianLayer)


class LastLayer:
    """The last trained linear or convolutional layer that a pass calls with an input a row.

    Attributes:
        features: After `reading`, that input as (rows, width), averaged over any positions. None
            if there was no such layer.
    """

    def __init__(self, model: nn.Module, rows: int) -> None:
        self._model, self._rows, self._thread = model, rows, threading.get_ident()
        self._latest: tuple[nn.Module, Tensor] | None = None
        self.features: np.ndarray | None = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        layers = [module for module in self._model.modules() if isinstance(module, _LAYERS)]
        # A frozen layer may be skipped, where an earlier pass has left its result.
        trained = [layer for layer in layers if any(p.requires_grad for p in layer.parameters())]
        with ExitStack() as hooks:
            for layer in trained or layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._note))
            yield
        if self._latest is not None:
            self.features = _pooled(*self._latest)

    def _note(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        x = args[0] if args and threading.get_ident() == self._thread else None
        if isinstance(x, Tensor) and x.ndim > 1 and not x.is_nested and len(x) == self._rows:
            self._latest = layer, x


def _pooled(layer: nn.Module, x: Tensor) -> np.ndarray:
    if not isinstance(layer, nn.Linear | BayesianLinear):
        x = x.movedim(1, -1)  # a convolution has its channels first
    rows = x.detach().float().reshape(len(x), -1, x.shape[-1]).mean(1)
    return rows.nan_to_num().clamp(-LARGEST_VALUE, LARGEST_VALUE).contiguous().numpy(force=True)

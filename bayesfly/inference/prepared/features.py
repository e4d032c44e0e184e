"""Catch a general module's own features: what its frozen layers give, or its last layer reads."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from bayesfly.common.batch import LARGEST_VALUE
from bayesfly.models.gaussian import GaussianParameter
from bayesfly.models.layer import GaussianLayer
from bayesfly.models.linear import BayesianLinear

_LAYERS = (nn.Linear, _ConvNd, GaussianLayer)


class FeatureTap:
    """The input of one linear or convolutional layer, which a pass calls with an input a row.

    That is the first trained layer behind a frozen backbone, and otherwise the last trained one. A
    backbone's features stand still, and keep much that later layers drop as useless for the labels.

    Attributes:
        features: After `reading`, that input as (rows, width), averaged over any positions. None
            if there was no such layer.
    """

    def __init__(self, model: nn.Module, rows: int) -> None:
        self._model, self._rows, self._thread = model, rows, threading.get_ident()
        self._found: tuple[nn.Module, Tensor] | None = None
        self._settled = False
        self._entrance: nn.Module | None = None
        self.features: np.ndarray | None = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        layers = [module for module in self._model.modules() if isinstance(module, _LAYERS)]
        # A frozen layer may be skipped, where an earlier pass has left its result.
        trained = [layer for layer in layers if any(p.requires_grad for p in layer.parameters())]
        self._entrance = _behind_the_backbone(layers, trained)
        with ExitStack() as hooks:
            for layer in trained or layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._note))
            yield
        if self._found is not None:
            self.features = _pooled(*self._found)

    def _note(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        x = args[0] if args and threading.get_ident() == self._thread else None
        if not isinstance(x, Tensor) or x.ndim < 2 or x.is_nested or len(x) != self._rows:
            return
        if not self._settled:
            self._found = layer, x
            # A mean over tokens would depend on how far the batch is padded.
            self._settled = layer is self._entrance and (x.ndim == 2 or not _is_linear(layer))


def _behind_the_backbone(
    layers: Sequence[nn.Module], trained: Sequence[nn.Module]
) -> nn.Module | None:
    """The first trained layer, if at least half of all layers come before it."""
    if not trained or 2 * layers.index(trained[0]) < len(layers):
        return None
    # Where others are Gaussian, a plain layer is skipped in prediction, like a frozen one.
    gaussian = [any(isinstance(m, GaussianParameter) for m in t.modules()) for t in trained]
    return trained[0] if gaussian[0] or not any(gaussian) else None


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | BayesianLinear)


def _pooled(layer: nn.Module, x: Tensor) -> np.ndarray:
    if not _is_linear(layer):
        x = x.movedim(1, -1)  # a convolution has its channels first
    rows = x.detach().float().reshape(len(x), -1, x.shape[-1]).mean(1)
    return rows.nan_to_num().clamp(-LARGEST_VALUE, LARGEST_VALUE).contiguous().numpy(force=True)
